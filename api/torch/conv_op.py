"""`oprkit::conv_bias`, for inference."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..functional.calls import caller
from ..functional.convolution import conv_arguments, conv_fields
from ..handle.dtype import QuantizedS8, float32
from ..handle.layout import TensorLayout
from ..opr.conv_bias import ConvBiasForward, conv_shape
from .common import attributes, autocast, refuse_forward_mode


def _fields(geometry: Sequence[Sequence[int]], names: Sequence[str]) -> dict[str, Any]:
    return conv_fields(*map(tuple, geometry)) | dict(
        zip(("format", "sparse", "mode", "nonline_mode"), names, strict=True)
    )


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
) -> Tensor:
    of_filter = filter_scale if channel_scales is None else channel_scales
    arrays, outputs = conv_arguments(src, filter, bias, z, src_scale, of_filter, z_scale, dst_scale)
    fields = _fields((stride, padding, dilation), (format, sparse, mode, nonline_mode))
    return caller(ConvBiasForward, tuple(outputs.items()), attributes(), **fields)(src, **arrays)["dst"]


@_conv_bias.register_fake
def _(src: Tensor, filter: Tensor, *rest: Any) -> Tensor:
    param, dtype = (
        ConvBiasForward.Param(**_fields(rest[3:6], rest[6:10])),
        QuantizedS8(1) if src.dtype == torch.int8 else float32,
    )
    shape = conv_shape(
        param, {name: TensorLayout(map(int, x.shape), dtype) for name, x in (("src", src), ("filter", filter))}
    )
    kind = torch.float32 if src.dtype == torch.int8 and rest[-1] is None else src.dtype
    return src.new_empty(param.format.shape(shape.batch, shape.channels, *shape.result), dtype=kind)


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
) -> Tensor:
    """`oprkit.functional.conv_bias` as an op. It has no gradient."""
    refuse_forward_mode()
    if src.is_floating_point():
        src, filter, bias, z = autocast(src, filter, bias, z)
    by_channel, whole = (filter_scale, None) if isinstance(filter_scale, Tensor) else (None, filter_scale)
    geometry = [(each, each) if isinstance(each, int) else each for each in (stride, padding, dilation)]
    names = [getattr(each, "name", each) for each in (format, sparse, mode, nonline_mode)]
    return _conv_bias(src, filter, bias, z, by_channel, *geometry, *names, src_scale, whole, z_scale, dst_scale)
