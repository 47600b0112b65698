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
    """What `PoolingForward` computes of each window.

    Attributes:
        MAX: The maximum. It ignores padding, and passes NaN on.
        AVERAGE: The mean, with padding counted as real zeros.
        AVERAGE_COUNT_EXCLUDE_PADDING: The mean of the pixels that lie inside the image.
    """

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
    """2-D max or average pooling, in floats or quantised 8-bit integers.

    Inputs:

    - `src`: `[N, C, H, W]`, or the same in another `Format`; float32, float16, bfloat16, `QuantizedS8` or
      `Quantized8Asymm`.

    Outputs:

    - `dst`: `[N, C, OH, OW]` in that format, where a side is `(padded side - window) // stride + 1`. It has the dtype
      of `src`, but a quantised average may be given either quantised dtype, with its own scale and zero point.

    Parameters of `create_operator`:

    - `mode="MAX"`: a `PoolingMode`.
    - `window_h=2`, `window_w=2`: at most 2^23 pixels together.
    - `stride_h=2`, `stride_w=2`.
    - `pad_h=0`, `pad_w=0`: the padding at the top and on the left.
    - `pad_bottom=None`, `pad_right=None`: None is the same as `pad_h` and `pad_w`.
    - `format="NCHW"`: a `Format`.

    Raises:
        ArgumentError: `src` does not match the format, the window is larger than the padded image, or, except with
            `AVERAGE`, a window lies wholly in the padding.
        ArgumentTypeError: An argument is missing or unknown, or has the wrong dtype.
    """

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
