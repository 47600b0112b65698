"""What the attributes and the constants of ONNX's nodes mean in oprkit's terms."""

from typing import Any, NamedTuple

import numpy as np

import oprkit as ok

_CPU = ok.create_handle("cpu")
_NONLINEARITIES = {"Relu": "RELU", "Sigmoid": "SIGMOID", "HardSwish": "H_SWISH", "Gelu": "GELU", "Clip": "RELU6"}
ACTIVATIONS = tuple(_NONLINEARITIES)


class Weights(NamedTuple):
    """A constant that a DequantizeLinear node reads."""

    stored: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray | None
    axis: int = 0

    @property
    def real(self) -> np.ndarray:
        """Of one with a single axis, or a single scale."""
        return (self.stored - np.float64(0 if self.zero_point is None else self.zero_point)) * self.scale.ravel()

    def transposed(self) -> "Weights":
        return self._replace(stored=self.stored.T, axis=1 - self.axis % 2)


def require(holds: object, reason: str) -> None:
    if not holds:
        raise ValueError(reason)


def dtype_of(scale: Any, zero_point: Any, storage: np.dtype) -> ok.DType:
    """`storage` counts only without a zero point. int8 is held as uint8, each value 128 more: what follows a ReLU
    then has a zero point of 0, and padding costs nothing."""
    require(isinstance(scale, np.ndarray) and isinstance(zero_point, np.ndarray | None), "its scale is not constant")
    require(scale.size == 1, "it has a scale for each channel, which only a filter may have")
    storage, shift = (storage, 0) if zero_point is None else (zero_point.dtype, zero_point.item())
    require(storage in (np.int8, np.uint8), f"it is quantised to {storage}, and not to int8 or uint8")
    return ok.Quantized8Asymm(scale.item(), shift + 128 * (storage == np.int8))


def nonlinearity_of(op_type: str, attributes: dict[str, Any], limits: list[Any]) -> str:
    require(attributes.get("approximate", b"none") == b"none", "only the exact GELU is built in")
    if op_type == "Clip":
        low, high = (*limits, None, None)[:2] if limits else (attributes.get("min"), attributes.get("max"))
        require(low == 0 and high in (6, None), f"it clips from {low} to {high}; only ReLU and ReLU6 are built in")
        return "RELU" if high is None else "RELU6"
    return _NONLINEARITIES[op_type]


def window_of(attributes: dict[str, Any], image: tuple[int, ...], taps: tuple[int, ...]) -> dict[str, int]:
    """The strides and the padding, as fields of a Param."""
    require(len(taps) == 2, f"it is {len(taps)}-D, and not 2-D")
    strides, pads = attributes.get("strides", (1, 1)), list(attributes.get("pads", (0, 0, 0, 0)))
    for axis, dilation in enumerate(attributes.get("dilations", (1, 1))):
        side, stride, reach = image[axis], strides[axis], (taps[axis] - 1) * dilation + 1
        if (mode := attributes.get("auto_pad", b"")).startswith(b"SAME"):
            total = max((side - 1) // stride * stride + reach - side, 0)
            pads[axis] = total // 2 if mode == b"SAME_UPPER" else total - total // 2
            pads[axis + 2] = total - pads[axis]
        elif attributes.get("ceil_mode") and (rest := (side + pads[axis] + pads[axis + 2] - reach) % stride):
            last_start = side + pads[axis + 2] - reach - rest + stride
            pads[axis + 2] += (stride - rest) * (last_start < side)
    names = ("pad_h", "pad_w", "pad_bottom", "pad_right", "stride_h", "stride_w")
    return dict(zip(names, (*pads, *strides), strict=True))


def conv_constants(weights: Any, bias: Any, groups: int, src: ok.DType, dst: ok.DType) -> dict[str, ok.Tensor]:
    """`weights` are [OC, IC / G, FH, FW]. `bias` is None, floats or Weights."""
    require(isinstance(weights, Weights), "its weights are not quantised constants")
    stored, outputs = weights.stored, len(weights.stored)
    require(stored.dtype in (np.int8, np.uint8), f"its weights are {stored.dtype}, and not int8")
    middle, zero_point = 128 * (stored.dtype == np.uint8), 0 if weights.zero_point is None else weights.zero_point
    require(np.all(zero_point == middle), "its weights have a zero point; quantise them symmetrically, to QInt8")
    is_by_output = weights.axis % stored.ndim == 0 and weights.scale.shape == (outputs,)
    require(weights.scale.size == 1 or is_by_output, "its weights have scales along another axis than the outputs")
    scales = np.broadcast_to(weights.scale.ravel(), outputs).astype(np.float32)
    filter = (stored.astype(np.int16) - middle).astype(np.int8).transpose(0, 2, 3, 1)
    constants = {
        "filter": _CPU.tensor(np.ascontiguousarray(filter).reshape(groups, -1, *filter.shape[1:]), ok.QuantizedS8(1)),
        "filter_scale": _CPU.tensor(scales),
    }
    if bias is None:
        return constants
    require(isinstance(bias, Weights | np.ndarray), "its bias is not constant")
    real = np.broadcast_to(np.float64(bias.real), (1, 1, 1, outputs))
    if not dst.is_quantized:
        return constants | {"bias": _CPU.tensor(real.astype(np.float32))}
    units = np.rint(real / (np.float32(src.scale) * scales)).clip(-(2**31), 2**31 - 1)
    return constants | {"bias": _CPU.tensor(units.astype(np.int32), ok.QuantizedS32(src.scale))}


def identity_constants(channels: int) -> dict[str, ok.Tensor]:
    return {"filter": _CPU.tensor(np.ones((channels, 1, 1, 1, 1), np.int8), ok.QuantizedS8(1))}
