"""From an ONNX file, in QDQ form or with QLinear operators, to layers that each round as the file does."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

import oprkit as ok

from .layers import Layer, Model, UnsupportedModelError, View
from .nodes import (
    ACTIVATIONS,
    Weights,
    conv_constants,
    dtype_of,
    identity_constants,
    nonlinearity_of,
    require,
    window_of,
)

_CPU = ok.create_handle("cpu")
_PADS = ("pad_h", "pad_w", "pad_bottom", "pad_right")
_TAKE_PADS = ("Conv", "QuantizeLinear", "DequantizeLinear")
_UNKNOWN, _UNKNOWN_CONSTANT = object(), object()
"""What a node gives that cannot run, and what is worked out from the shape of that."""
# For each QLinear operator, its plain form, and where its inputs' scales and its output's start.
_QLINEAR = {
    "QLinearConv": ("Conv", (0, 3), 6),
    "QLinearMatMul": ("MatMul", (0, 3), 6),
    "QGemm": ("Gemm", (0, 3), 7),
    "QLinearAdd": ("Add", (0, 3), 6),
    "QLinearSigmoid": ("Sigmoid", (0,), 3),
    "QLinearMul": ("Mul", (0, 3), 6),
    "QLinearAveragePool": ("AveragePool", (0,), 3),
    "QLinearGlobalAveragePool": ("GlobalAveragePool", (0,), 3),
}


class _HardGate(NamedTuple):
    """HardSigmoid of `src`."""

    src: View


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


def _label(node: onnx.NodeProto) -> str:
    return f"{node.name or node.output[0]} ({node.op_type})"


def input_shape(model: onnx.ModelProto) -> tuple[str, list[int]]:
    """The name and the shape of its one input. A length that the file leaves open is 0."""
    constants = {each.name for each in model.graph.initializer}
    inputs = [each for each in model.graph.input if each.name not in constants]
    kinds = [(each.type.tensor_type.elem_type, len(each.type.tensor_type.shape.dim)) for each in inputs]
    require(kinds == [(onnx.TensorProto.FLOAT, 4)], "the model must have one input, of float32 images in NCHW")
    return inputs[0].name, [max(each.dim_value, 0) for each in inputs[0].type.tensor_type.shape.dim]


class _Reader:
    def __init__(self, model: onnx.ModelProto, shape: tuple[int, ...]) -> None:
        self.opsets, graph = {each.domain: each.version for each in model.opset_import}, model.graph
        self.input = View(input_shape(model)[0], ok.TensorLayout(shape, ok.float32).permute(0, 2, 3, 1))
        self.values: dict[str, Any] = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
        """By name: a constant, Weights, a View or _UNKNOWN."""
        self.values |= {"": None, self.input.name: self.input}
        self.users: dict[str, list[onnx.NodeProto | None]] = defaultdict(list)
        for name, user in [
            *((x, node) for node in graph.node for x in node.input),
            *((x.name, None) for x in graph.output),
        ]:
            self.users[name].append(user)
        self.real = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
        """Names under which ONNX has a quantised tensor's real values."""
        self.layers: list[Layer] = []
        self.node, self.attributes = onnx.NodeProto(), {}
        self.quantised_as: ok.DType | None = None
        """By the present node itself, if it is a QLinear operator."""

    def read(self, nodes: list[onnx.NodeProto]) -> None:
        reasons, waiting = [], []
        # Constants come first, as a layer looks ahead to the nodes that finish it.
        for constants_only, queue in ((True, nodes), (False, waiting)):
            for node in queue:
                if constants_only and not all(
                    isinstance(self.values.get(x, self), np.ndarray | None) for x in node.input
                ):
                    waiting.append(node)
                elif node.output[0] not in self.values:
                    try:
                        self.values[node.output[0]] = self._read_node(node)
                    except (ValueError, NotImplementedError, ok.OprkitError) as error:
                        reasons.append(f"{_label(node)}: {error}")
                        self.values[node.output[0]] = _UNKNOWN
        if reasons:
            raise UnsupportedModelError(reasons)

    def _read_node(self, node: onnx.NodeProto) -> Any:
        self.node, self.attributes, self.quantised_as = node, _attributes(node), None
        inputs = [self.values.get(name, _UNKNOWN) for name in node.input]
        if all(isinstance(each, np.ndarray | None) for each in inputs):
            return self._fold(inputs)
        kind = _QLINEAR.get(node.op_type, (node.op_type,))[0]
        method = self._activation if kind in ACTIVATIONS else getattr(self, f"_on_{kind.lower()}", None)
        if node.op_type == "Shape" and inputs[0] is _UNKNOWN:
            return _UNKNOWN_CONSTANT
        if all(each is _UNKNOWN_CONSTANT or isinstance(each, np.ndarray | None) for each in inputs):
            return _UNKNOWN_CONSTANT
        require(method and node.domain in ("", "ai.onnx", "com.microsoft"), "oprkit has no such operator")
        if any(each is _UNKNOWN or each is _UNKNOWN_CONSTANT for each in inputs):
            return _UNKNOWN
        if isinstance(inputs[0], _HardGate) and "uantizeLinear" in kind:
            return inputs[0]
        require(not any(self.users[name] for name in node.output[1:] if name), "it has a second output")
        inputs = self._dequantised(inputs) if node.op_type in _QLINEAR else inputs
        is_gated = any(isinstance(each, _HardGate) for each in inputs)
        require(kind == "Mul" or not is_gated, "it reads a HardSigmoid, which oprkit has only as part of HardSwish")
        require(kind == "Mul" or isinstance(inputs[0], View), "its first input is constant")
        is_padded = any(any(each.pads) for each in inputs if isinstance(each, View))
        require(not is_padded or kind in _TAKE_PADS, "it follows a Pad, which only a convolution takes")
        return method(*inputs)

    def _fold(self, inputs: list[Any]) -> Any:
        if self.node.op_type == "DequantizeLinear":
            return Weights(*(*inputs, None)[:3], self.attributes.get("axis", 1))
        feeds = dict(zip(self.node.input, inputs, strict=True))
        return np.asarray(ReferenceEvaluator(self.node, opsets=self.opsets).run(None, feeds)[0])

    def _dequantised(self, inputs: list[Any]) -> list[Any]:
        """A QLinear operator's inputs, as its plain form takes them."""
        (_, starts, output), inputs, plain = _QLINEAR[self.node.op_type], [*inputs, None, None, None], []
        require(not self.attributes.get("channels_last"), "its channels are last")
        for value, scale, zero_point in (inputs[start : start + 3] for start in starts):
            if isinstance(value, View):
                plain.append(value.labelled(dtype_of(scale, zero_point, value.layout.dtype.storage)))
            elif isinstance(value, _HardGate):
                plain.append(value)
            else:
                is_by_column = self.node.op_type != "QLinearConv" and not self.attributes.get("transB")
                plain.append(Weights(value, scale, zero_point, int(is_by_column)))
        if inputs[output] is not None:
            self.quantised_as = dtype_of(
                inputs[output], inputs[output + 1], getattr(inputs[2], "dtype", np.dtype(np.uint8))
            )
        bias = {"QLinearConv": inputs[8:9], "QGemm": inputs[6:7]}.get(self.node.op_type, [None])[0]
        return plain if bias is None else [*plain, Weights(bias, inputs[1] * inputs[4], None)]

    def _sole_user(self, name: str, *op_types: str) -> onnx.NodeProto | None:
        user, *others = self.users[name] or [None]
        is_ready = user and not others and all(each in self.values for each in user.input[1:])
        return user if is_ready and user.op_type in op_types else None

    def _dtype_from(self, quantiser: onnx.NodeProto) -> ok.DType:
        storage = onnx.helper.tensor_dtype_to_np_dtype(
            _attributes(quantiser).get("output_dtype") or onnx.TensorProto.UINT8
        )
        return dtype_of(*[*(self.values[name] for name in quantiser.input[1:]), None][:2], storage)

    def _ending(self, *activations: str) -> tuple[list[onnx.NodeProto], str, ok.DType]:
        """The present node with those that finish it, their nonlinearity, and the dtype that they give."""
        nodes, nonlinearity = [self.node], "IDENTITY"
        if self.quantised_as:
            return nodes, nonlinearity, self.quantised_as
        if activation := self._sole_user(self.node.output[0], *activations):
            limits = [self.values[name] for name in activation.input[1:]]
            nodes, nonlinearity = (
                [self.node, activation],
                nonlinearity_of(activation.op_type, _attributes(activation), limits),
            )
        if quantiser := self._sole_user(nodes[-1].output[0], "QuantizeLinear"):
            return [*nodes, quantiser], nonlinearity, self._dtype_from(quantiser)
        return nodes, nonlinearity, ok.float32

    def _dtype_after_flattening(self, name: str) -> ok.DType:
        user, *others = [each for each in self.users[name] if not each or each.op_type != "Shape"] or [None]
        if not user or others or user.op_type not in ("Reshape", "Flatten", "Squeeze", "QuantizeLinear"):
            return ok.float32
        return (
            self._dtype_from(user) if user.op_type == "QuantizeLinear" else self._dtype_after_flattening(user.output[0])
        )

    def _add_layer(self, nodes: list[onnx.NodeProto], layer: Layer, dtype: ok.DType, is_flat: bool) -> View:
        """Its dst is deduced here, and is then the value of all these nodes."""
        operator = _CPU.create_operator(layer.operator, **layer.param)
        layouts = {name: view.layout for name, view in layer.inputs.items()}
        layer.dst = View(
            nodes[-1].output[0], operator.deduce_layout(**layouts, **layer.constants, dst=dtype)["dst"], is_flat
        )
        layer.nodes = list(map(_label, nodes))
        self.values |= {node.output[0]: layer.dst for node in nodes}
        self.layers.append(layer)
        return layer.dst

    def _convolve(self, src: View, weights: Any, bias: Any, groups: int, param: dict[str, Any]) -> View:
        require(src.layout.dtype.is_quantized, "its input is not quantised")
        nodes, nonlinearity, dtype = self._ending(*ACTIVATIONS)
        param |= {"format": "NHWC", "sparse": "GROUP", "nonline_mode": nonlinearity}
        constants = conv_constants(weights, bias, groups, src.layout.dtype, dtype)
        return self._add_layer(
            nodes, Layer([], "ConvBiasForward", {"src": src}, src, param, constants), dtype, src.is_flat
        )

    def _on_conv(self, src: View, weights: Any, bias: Any = None) -> View:
        require(isinstance(weights, Weights), "its weights are not quantised constants")
        image = [
            side + before + after
            for side, before, after in zip(src.layout.shape[1:3], src.pads[:2], src.pads[2:], strict=True)
        ]
        param = window_of(self.attributes, tuple(image), weights.stored.shape[2:])
        param |= {name: param[name] + more for name, more in zip(_PADS, src.pads, strict=True)}
        param["dilate_h"], param["dilate_w"] = self.attributes.get("dilations", (1, 1))
        return self._convolve(src, weights, bias, self.attributes.get("group", 1), param)

    def _on_gemm(self, src: View, weights: Any, bias: Any = None) -> View:
        """As a convolution whose filter covers the image."""
        settings = [self.attributes.get(name, usual) for name, usual in (("alpha", 1), ("beta", 1), ("transA", 0))]
        require(settings == [1, 1, 0] and src.is_flat, "it is not a plain product of flat features")
        require(isinstance(weights, Weights) and weights.stored.ndim == 2, "its weights are not a quantised matrix")
        weights, (_, height, width, channels) = (
            weights if self.attributes.get("transB") else weights.transposed(),
            src.layout.shape,
        )
        filter = weights._replace(stored=weights.stored.reshape(-1, channels, height, width), axis=weights.axis % 2)
        return self._convolve(src, filter, bias, 1, {})

    _on_matmul = _on_gemm

    def _activate(self, nodes: list[onnx.NodeProto], src: View, nonlinearity: str, dtype: ok.DType) -> View:
        require(src.layout.dtype.is_quantized, "its input is not quantised")
        param, constants = (
            {"format": "NHWC", "sparse": "GROUP", "nonline_mode": nonlinearity},
            identity_constants(src.layout.shape[3]),
        )
        layer = Layer([], "ConvBiasForward", {"src": src}, src, param, constants, is_activation=True)
        return self._add_layer(nodes, layer, dtype, src.is_flat)

    def _activation(self, src: View, *limits: Any) -> View:
        nodes, _, dtype = self._ending()
        kind = _QLINEAR.get(self.node.op_type, (self.node.op_type,))[0]
        return self._activate(nodes, src, nonlinearity_of(kind, self.attributes, list(limits)), dtype)

    def _on_hardsigmoid(self, src: View) -> _HardGate:
        slope, offset = self.attributes.get("alpha", 0.2), self.attributes.get("beta", 0.5)
        require(np.isclose(slope, 1 / 6) and offset == 0.5, "oprkit has it only as part of HardSwish")
        return _HardGate(src)

    def _on_mul(self, *factors: Any) -> View:
        """Exporters write SiLU as x * sigmoid(x), and HardSwish likewise."""
        sigmoids = (x for x in self.layers if x.is_activation and x.param["nonline_mode"] == "SIGMOID")
        gated = {layer.dst.name: layer.inputs["src"] for layer in sigmoids}
        for src, gate in (factors, factors[::-1]):
            is_hard = isinstance(gate, _HardGate)
            if isinstance(src, View) and src == (gate.src if is_hard else gated.get(getattr(gate, "name", ""))):
                nodes, _, dtype = self._ending()
                return self._activate(nodes, src, "H_SWISH" if is_hard else "SILU", dtype)
        raise ValueError("the only products that oprkit has are SiLU and HardSwish")

    def _on_add(self, a: View, b: Any) -> View:
        require(isinstance(b, View), "it adds a constant")
        a, b = sorted((a, b), key=lambda view: -view.layout.size)
        nodes, nonlinearity, dtype = self._ending("Relu", "Clip")
        require(
            all(x.is_quantized for x in (a.layout.dtype, b.layout.dtype, dtype)),
            "its inputs and its sum are not all quantised",
        )
        total = self._add_layer(
            nodes[:1] if nonlinearity != "IDENTITY" else nodes, Layer([], "Add", {"a": a, "b": b}, a), dtype, a.is_flat
        )
        # Rounding keeps order, so clipping may come after it.
        return total if nonlinearity == "IDENTITY" else self._activate(nodes[1:], total, nonlinearity, dtype)

    def _pool(self, src: View, mode: str, window: tuple[int, ...], is_flat: bool = False) -> View:
        require(not src.is_flat and set(self.attributes.get("dilations", ())) <= {1}, "it is flat or dilated")
        param = window_of(self.attributes, src.layout.shape[1:3], window)
        param |= {"format": "NHWC", "mode": mode, "window_h": window[0], "window_w": window[1]}
        nodes, dtype = [self.node], src.layout.dtype
        if mode != "MAX" and dtype.is_quantized:
            nodes, _, dtype = self._ending()
            dtype = dtype if dtype.is_quantized else self._dtype_after_flattening(self.node.output[0])
            require(dtype.is_quantized, "its input is quantised, and its result is not")
        return self._add_layer(nodes, Layer([], "PoolingForward", {"src": src}, src, param), dtype, is_flat)

    def _on_maxpool(self, src: View) -> View:
        return self._pool(src, "MAX", tuple(self.attributes["kernel_shape"]))

    def _on_averagepool(self, src: View) -> View:
        counts_padding = self.attributes.get("count_include_pad") and any(self.attributes.get("pads", ()))
        require(not (counts_padding and self.attributes.get("ceil_mode")), "it counts only some of its padding")
        is_plain = counts_padding or (self.attributes.get("count_include_pad") and not self.attributes.get("ceil_mode"))
        return self._pool(
            src, "AVERAGE" if is_plain else "AVERAGE_COUNT_EXCLUDE_PADDING", tuple(self.attributes["kernel_shape"])
        )

    def _on_globalaveragepool(self, src: View) -> View:
        return self._pool(src, "AVERAGE", src.layout.shape[1:3])

    def _on_reducemean(self, src: View, axes: Any = None) -> View:
        axes = self.attributes.get("axes", ()) if axes is None else axes
        require(sorted(np.mod(axes, 4)) == [2, 3], "it is not the mean of each channel's pixels")
        return self._pool(src, "AVERAGE", src.layout.shape[1:3], is_flat=not self.attributes.get("keepdims", 1))

    def _on_quantizelinear(self, src: View, *_: Any) -> View:
        if (dtype := self._dtype_from(self.node)) == src.layout.dtype:
            return src
        converted = self._add_layer([self.node], Layer([], "TypeCvt", {"src": src}, src), dtype, src.is_flat)
        self.layers[-1].dst = converted._replace(pads=src.pads)
        return self.layers[-1].dst

    def _on_dequantizelinear(self, src: View, scale: Any, zero_point: Any = None) -> View:
        return src.labelled(dtype_of(scale, zero_point, src.layout.dtype.storage))

    def _on_pad(self, src: View, pads: Any = None, value: Any = None, axes: Any = None) -> View:
        pads = np.reshape(self.attributes["pads"] if pads is None else pads, (2, -1))
        value = (
            value.real if isinstance(value, Weights) else self.attributes.get("value", 0.0) if value is None else value
        )
        value = np.asarray(value)
        is_real = self.node.input[0] in self.real or not src.layout.dtype.is_quantized
        is_zero = (
            value == 0 if is_real else value.item() + 128 * (value.dtype == np.int8) == src.layout.dtype.zero_point
        )
        is_plain = axes is None and pads.shape[1] == 4 and not pads[:, :2].any() and pads.min() >= 0
        require(
            is_plain and is_zero and self.attributes.get("mode", b"constant") == b"constant",
            "it does not surround images with zeros",
        )
        return src._replace(pads=tuple(pads[:, 2:].ravel().tolist()))

    def _on_flatten(self, src: View) -> View:
        require(self.attributes.get("axis", 1) == 1, "it does not keep the batch apart")
        return src._replace(is_flat=True)

    def _on_squeeze(self, src: View, axes: Any = None) -> View:
        axes = self.attributes.get("axes", ()) if axes is None else axes
        require(not src.is_flat and sorted(np.mod(axes, 4)) == [2, 3], "it does more than drop the axes of one pixel")
        return src._replace(is_flat=True)

    def _on_softmax(self, src: View) -> View:
        require(src.is_flat and src.layout.shape[1:3] == (1, 1), "it is not over the classes of each image")
        require(self.attributes.get("axis", -1) in (1, -1), "it is not over the classes of each image")
        if src.layout.dtype.is_quantized:
            dequantiser = onnx.helper.make_node("DequantizeLinear", [], [self.node.input[0]])
            src = self._add_layer([dequantiser], Layer([], "TypeCvt", {"src": src}, src), ok.float32, True)
        return self._add_layer([self.node], Layer([], "SoftmaxForward", {"src": src}, src), ok.float32, True)

    def _on_reshape(self, src: View, shape: Any) -> View:
        require(isinstance(shape, np.ndarray), "its shape is not constant")
        lengths = [length or old for length, old in zip(shape.tolist(), (*src.onnx_shape, *[0] * 8), strict=False)]
        wanted, flat = np.broadcast_to(0, src.onnx_shape).reshape(lengths).shape, src._replace(is_flat=True)
        require(wanted in (src.onnx_shape, flat.onnx_shape), "it does more than flatten each image")
        return src if wanted == src.onnx_shape else flat

    def _on_shape(self, src: View) -> np.ndarray:
        return np.array(src.onnx_shape[self.attributes.get("start", 0) : self.attributes.get("end")], np.int64)

    def _on_identity(self, src: View) -> View:
        return src


def read_model(model: onnx.ModelProto, shape: tuple[int, ...]) -> Model:
    """For inputs of this shape, in NCHW. It raises UnsupportedModelError, which names every node that cannot run."""
    reader = _Reader(model, shape)
    reader.read(list(model.graph.node))
    outputs = {each.name: reader.values.get(each.name) for each in model.graph.output}
    for name, view in outputs.items():
        require(isinstance(view, View) and not any(view.pads), f"the output {name} is not the result of a layer")
    return Model(reader.input, reader.layers, outputs)
