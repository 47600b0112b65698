"""A model's layers, bound to memory on a device."""

from collections import Counter
from collections.abc import Callable

import numpy as np

import oprkit as ok

from .layers import Layer, Model, View


def in_onnx_order(view: View, nhwc: np.ndarray) -> np.ndarray:
    return nhwc.transpose(0, 3, 1, 2).reshape(view.onnx_shape)


class Network:
    """All memory is allocated and every kernel compiled here, so that running it only launches."""

    def __init__(self, handle: ok.Handle, model: Model) -> None:
        self.handle, self.model = handle, model
        self.tensors = {model.input.name: handle.empty(model.input.layout)}
        self.algorithms: Counter[str] = Counter()
        plans = [self._plan(layer) for layer in model.layers]
        # Layers run one after another, and so can share a workspace.
        workspace = handle.alloc_workspace(max((plan.workspace_in_bytes for plan, _ in plans), default=0))
        self.steps = [plan.bind(**arguments, workspace=workspace) for plan, arguments in plans]

    def _plan(self, layer: Layer) -> tuple[ok.Plan, dict[str, object]]:
        operator = self.handle.create_operator(layer.operator, **layer.param)
        arguments = {name: self._view(view) for name, view in layer.inputs.items()}
        layout = layer.dst.layout
        if layer.operator == "TypeCvt":  # in the order of its source, so that it runs at the speed of a copy
            layout = ok.TensorLayout(layout.shape, layout.dtype, arguments["src"].strides)
        arguments["dst"] = self.tensors[layer.dst.name] = self.handle.empty(layout)
        if constants := {name: self.handle.tensor(values) for name, values in layer.constants.items()}:
            arguments["preprocessed_filter"] = operator.plan(**arguments, **constants).preprocess(**constants)
        plan = operator.plan(**arguments)
        self.algorithms[f"{layer.operator} on {plan.algorithm}"] += 1
        return plan, arguments

    def _view(self, view: View) -> ok.Tensor:
        tensor = self.tensors[view.name]
        return tensor.view(ok.TensorLayout(tensor.shape, view.layout.dtype, tensor.strides))

    def write(self, view: View, values: np.ndarray) -> None:
        """`values` are stored ones, as ONNX orders them."""
        target = self._view(view)
        nhwc = values.reshape(view._replace(is_flat=False).onnx_shape).transpose(0, 2, 3, 1)
        source = self.handle.tensor(np.ascontiguousarray(nhwc), target.dtype)
        self.handle.create_operator("Relayout").exec(source, target)

    def read(self, view: View) -> np.ndarray:
        return in_onnx_order(view, self._view(view).numpy())

    def run(self) -> None:
        for step in self.steps:
            step()

    def capture(self) -> Callable[[], None]:
        """`run` as one CUDA graph, or on the CPU as it is."""
        if self.handle.device.kind == "cpu":
            return self.run
        import cupy

        self.handle.synchronize()
        with cupy.cuda.Device(self.handle.device.ordinal), cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            self.run()
            graph = stream.end_capture()

        def launch() -> None:
            with cupy.cuda.Device(self.handle.device.ordinal):
                graph.launch()

        return launch

    def results(self) -> dict[str, np.ndarray]:
        """The outputs of the last run, as real values."""
        convert = self.handle.create_operator("TypeCvt")
        real = {
            name: convert(self._view(view), dst=ok.float32).dst.numpy() for name, view in self.model.outputs.items()
        }
        return {name: in_onnx_order(self.model.outputs[name], values) for name, values in real.items()}
