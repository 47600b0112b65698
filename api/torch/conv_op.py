"""`oprkit::conv_bias`, for inference."""

from collections.abc import Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from ..functional.calls import Arrays
from ..functional.channels_last import as_nchw, has_channels_last
from ..functional.convolution import PADDING_FORMS, Outputs, conv_fields, convolve
from ..handle.dtype import float32
from ..handle.enums import as_enum
from ..handle.errors import ArgumentError, UnsupportedError
from ..handle.layout import TensorLayout
from ..opr.conv.conv_bias import ConvBiasForward, conv_shape
from ..opr.conv.conv_bias_param import ConvMode, Format, NonlineMode, Sparse
from .common import autocast, refuse_forward_mode, require_one_device, run_operator
from .plain_values import as_int_pair, as_number, as_optional_float, require_tensors

_ENUMS = {"format": Format, "sparse": Sparse, "mode": ConvMode, "nonline_mode": NonlineMode}
_TENSORS = ("src", "filter", "bias", "z", "filter_scale")


def _fields(geometry: Sequence[Sequence[int]], names: Sequence[str]) -> dict[str, Any]:
    return conv_fields(*map(tuple, geometry)) | dict(zip(_ENUMS, names, strict=True))


def _run(like: Tensor, arrays: Arrays, outputs: Outputs, fields: dict[str, Any]) -> Arrays:
    return run_operator(ConvBiasForward, arrays, fields, outputs)


@torch.library.custom_op("oprkit::conv_bias", mutates_args=())
def _conv_bias(
    src: Tensor,
    filter: Tensor,
    bias: Tensor | None,
    z: Tensor | None,
    channel_scales: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    format: str,
    sparse: str,
    mode: str,
    nonline_mode: str,
    src_scale: float | None,
    filter_scale: float | None,
    z_scale: float | None,
    dst_scale: float | None,
    channels_last: bool = False,
    src_zero_point: int = 0,
    z_zero_point: int = 0,
    dst_zero_point: int = 0,
) -> Tensor:
    of_filter = filter_scale if channel_scales is None else channel_scales
    scales = (src_scale, of_filter, z_scale, dst_scale, src_zero_point, z_zero_point, dst_zero_point)
    fields = _fields((stride, padding, dilation), (format, sparse, mode, nonline_mode))
    # Detached, it is no view, which autograd would not let the caller change in place.
    return convolve(_run, (src, filter, bias, z), scales, fields, channels_last).detach()


@_conv_bias.register_fake
def _(src: Tensor, filter: Tensor, *rest: Any) -> Tensor:
    require_one_device(src, filter, *rest)
    param = ConvBiasForward.Param(**_fields(rest[3:6], rest[6:10]))
    shape = conv_shape(
        param, {name: TensorLayout(map(int, x.shape), float32) for name, x in (("src", src), ("filter", filter))}
    )
    kind = torch.float32 if not src.is_floating_point() and rest[13] is None else src.dtype
    if any(rest[14:15]) and param.format is Format.NCHW:
        return as_nchw(src.new_empty((shape.batch, *shape.result, shape.channels), dtype=kind)).detach()
    return src.new_empty(param.format.shape(shape.batch, shape.channels, *shape.result), dtype=kind)


@torch.library.custom_op("oprkit::conv_bias_backward", mutates_args=())
def _refuse_gradient(diff: Tensor, name: str) -> Tensor:
    """An op, so that torch.compile, which traces the backward pass unasked, meets the error only if that runs."""
    raise UnsupportedError(
        f"{name} requires grad, but conv_bias is for inference and has no gradient for autograd; "
        "detach its inputs, call it under torch.no_grad(), or train with torch.nn.functional.conv2d"
    )


@_refuse_gradient.register_fake
def _(diff: Tensor, name: str) -> Tensor:
    return diff.new_empty(())


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tensors = zip(_TENSORS, inputs, strict=False)
    ctx.shapes = {name: each.shape for name, each in tensors if each is not None and each.requires_grad}


def _differentiate(ctx: Any, diff: Tensor) -> tuple[Tensor | None, ...]:
    gradients = [
        _refuse_gradient(diff, name).expand(ctx.shapes[name]) if name in ctx.shapes else None for name in _TENSORS
    ]
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


_conv_bias.register_autograd(_differentiate, setup_context=_keep)


def _both_axes(name: str, value: Any) -> tuple[int, int]:
    if isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0:
        return as_int_pair(name, value)
    both = as_number(name, value, int)
    return both, both


def _as_padding(value: Any) -> tuple[int, ...]:
    if isinstance(value, str) or not (isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0) or len(value) == 2:
        return _both_axes("padding", value)
    if len(value) != 4:
        raise ArgumentError(f"padding is {value!r}; it must be {PADDING_FORMS}")
    return tuple(as_number("padding", each, int) for each in value)


def _name(name: str, value: Any) -> str:
    if isinstance(value, str):
        return value
    return str((value if isinstance(value, Enum) else as_enum(name, value, _ENUMS[name])).name)


def conv_bias(
    src: Tensor,
    filter: Tensor,
    bias: Tensor | None = None,
    z: Tensor | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    format: str = "NCHW",
    sparse: str = "DENSE",
    mode: str = "CROSS_CORRELATION",
    nonline_mode: str = "IDENTITY",
    src_scale: float | None = None,
    filter_scale: float | Tensor | None = None,
    z_scale: float | None = None,
    dst_scale: float | None = None,
    src_zero_point: int = 0,
    z_zero_point: int = 0,
    dst_zero_point: int = 0,
) -> Tensor:
    """2-D convolution for inference, `nonlinearity(conv(src, filter) + bias + z)`, in floats or 8-bit integers.

    It is `oprkit.functional.conv_bias` as a torch op. It takes tensors that require grad, but has no gradient.

    The shapes are those of NCHW; `Format` has the others. An NCHW `src` whose channels are last in memory gives such a
    result. An int8 or uint8 element stands for `(stored - zero_point) * scale`. The filter is repacked on every call;
    `ConvBiasForward` can do that once.

    Args:
        src: `[N, IC, H, W]`; float32, float16, bfloat16, int8 or uint8.
        filter: `[OC, IC, FH, FW]`, or `[G, OC / G, IC / G, FH, FW]` in G groups. It has the dtype of a float `src`, or
            else is int8 with no zero point.
        bias: `[1, OC, 1, 1]` or the result's shape. It has the dtype of a float result, or else is int32 in units of
            `src_scale * filter_scale`.
        z: A residual with the result's shape. It has the dtype of a float result, or else is int8 or uint8.
        stride: One number, or `(height, width)`.
        padding: One number, `(height, width)` or `(top, left, bottom, right)`. It stands for real zeros.
        dilation: One number, or `(height, width)`.
        format: The `Format` of every array, such as `"NHWC"`.
        sparse: `"GROUP"` makes it a grouped or depthwise convolution.
        mode: A `ConvMode`. `"CONVOLUTION"` flips the filter.
        nonline_mode: The activation, a `NonlineMode` such as `"RELU"`.
        src_scale: The scale that an integer `src` needs.
        filter_scale: The scale that an int8 filter needs: a number, or float32 `[OC]` for one by output channel.
        z_scale: The scale that an integer `z` needs.
        dst_scale: The scale of the result, which then has the integer dtype of `src`. Without it, an integer `src`
            gives float32.
        src_zero_point: The zero point of `src`.
        z_zero_point: The zero point of `z`.
        dst_zero_point: The zero point of the result.

    Returns:
        The result, `[N, OC, OH, OW]`. It has the dtype of a float `src`; otherwise `dst_scale` decides.

    Raises:
        ArgumentError: Shapes disagree, the filter does not fit in the padded image, or an integer array or a zero point
            has no scale.
        ArgumentTypeError: The dtypes do not combine.
        UnsupportedError: A backward pass reaches it.
    """
    refuse_forward_mode()
    require_tensors(2, src=src, filter=filter, bias=bias, z=z)
    # Decided out here, since a compiler may change the strides that the op sees.
    channels_last = src.layout == torch.strided and has_channels_last(src.shape, src.stride())
    if src.is_floating_point():
        src, filter, bias, z = autocast(src, filter, bias, z)
    by_channel, whole = (filter_scale, None) if isinstance(filter_scale, Tensor) else (None, filter_scale)
    geometry = _both_axes("stride", stride), _as_padding(padding), _both_axes("dilation", dilation)
    names = [_name(*each) for each in zip(_ENUMS, (format, sparse, mode, nonline_mode), strict=True)]
    given = {"src_scale": src_scale, "filter_scale": whole, "z_scale": z_scale, "dst_scale": dst_scale}
    scales = [as_optional_float(*each) for each in given.items()]
    shifts = {"src_zero_point": src_zero_point, "z_zero_point": z_zero_point, "dst_zero_point": dst_zero_point}
    zero_points = [as_number(name, value, int) for name, value in shifts.items()]
    return _conv_bias(src, filter, bias, z, by_channel, *geometry, *names, *scales, channels_last, *zero_points)
