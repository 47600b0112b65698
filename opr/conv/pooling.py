"""PoolingForward: the maximum or the average of each window."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

from ...handle.dtype import FLOAT_NAMES, QUANTIZED_BYTES, DType
from ...handle.errors import ArgumentError
from ...handle.layout import Shape, TensorLayout
from ..core.operator import Deduced, Operator, register_operator
from ..core.rules import Layouts, require, require_kind
from .conv_bias_param import MAX_EXTENT, Format, WindowParam

MAX_WINDOW = 1 << 23
"""Pixels. It keeps a sum of bytes within int32."""


class PoolingMode(Enum):
    MAX = 0
    AVERAGE = 1
    AVERAGE_COUNT_EXCLUDE_PADDING = 2


@dataclass(frozen=True)
class PoolingParam(WindowParam):
    mode: PoolingMode = PoolingMode.MAX
    pad_h: int = 0
    pad_w: int = 0
    stride_h: int = 2
    stride_w: int = 2
    window_h: int = 2
    window_w: int = 2
    format: Format = Format.NCHW

    def check(self) -> None:
        super().check()
        self.require_range("window_h window_w", 1, MAX_WINDOW)
        if self.window_h * self.window_w > MAX_WINDOW:
            raise ArgumentError(
                f"the window is {self.window_h}x{self.window_w}; it must have at most {MAX_WINDOW} pixels"
            )

    @property
    def window(self) -> Shape:
        return self.window_h, self.window_w


def _result_of(param: PoolingParam, layouts: Layouts, image: list[int]) -> list[int]:
    padded, result = param.padded(image), []
    for side, whole, pad, window, stride in zip(image, padded, param.pad, param.window, param.stride, strict=True):
        rule = f"padded it is {padded[0]}x{padded[1]}, which must hold the {param.window_h}x{param.window_w} window"
        require(window <= whole, layouts, "src", rule)
        require(whole <= MAX_EXTENT, layouts, "src", f"padded, its sides must be at most {MAX_EXTENT}")
        result.append((whole - window) // stride + 1)
        meets_image = side > 0 and pad < window and (result[-1] - 1) * stride < pad + side
        rule = f"a window lies wholly in its padding, and so has no {param.mode.name}"
        require(meets_image or param.mode is PoolingMode.AVERAGE, layouts, "src", rule)
    return result


@register_operator
class PoolingForward(Operator[PoolingParam]):
    """The maximum or the average of each window, in floats or quantised bytes. `dst` has the dtype of `src`, but a
    quantised average may be given another scale, zero point and kind of byte."""

    aliases = ("Pooling",)
    Param = PoolingParam
    inputs = ("src",)
    outputs = ("dst",)
    has_zero_points = True

    @classmethod
    def deduce(cls, param: PoolingParam, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduced:
        src, form = layouts["src"], param.format
        require_kind("src", src, *FLOAT_NAMES, *QUANTIZED_BYTES)
        fits = src.ndim == form.ndim and form.lanes in (1, src.shape[-1])
        require(fits, layouts, "src", f"in {form} it must be [{form.axes(*'NCHW')}]")
        dtype = src.dtype
        if dtype.is_quantized and param.mode is not PoolingMode.MAX:
            require_kind("dst", dtype := output_dtypes.get("dst", dtype), *QUANTIZED_BYTES)
        batch, blocks, *image, lanes = form.in_blocks(src).shape
        return {"dst": TensorLayout(form.shape(batch, blocks * lanes, *_result_of(param, layouts, image)), dtype)}
