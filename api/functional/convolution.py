"""Convolution, and its formats."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeVar, cast

from ..handle.dtype import DType, QuantizedS8, QuantizedS32, float32
from ..handle.errors import ArgumentError
from ..handle.interop import as_tensor
from ..handle.tensor import Tensor
from ..opr.conv_bias import ConvBiasForward
from ..opr.conv_bias_param import ConvMode, Format, NonlineMode, Sparse
from ..opr.relayout_format import RelayoutFormat, RelayoutMode
from .generic import call, with_scale

A = TypeVar("A")


def _is_plain(array: Any, dtype: str) -> bool:
    return not isinstance(array, Tensor) and str(getattr(array, "dtype", "")).removeprefix("torch.") == dtype


def _by_axis(name: str, value: int | Sequence[int]) -> dict[str, int]:
    pair = value if isinstance(value, Sequence) else (value, value)
    if len(pair) != 2:
        raise ArgumentError(f"{name} is {value!r}; it must be one number, or (height, width)")
    return {f"{name}_h": pair[0], f"{name}_w": pair[1]}


def conv_arguments(
    src: Any,
    filter: Any,
    bias: Any,
    z: Any,
    src_scale: float | None,
    filter_scale: Any,
    z_scale: float | None,
    dst_scale: float | None,
) -> tuple[dict[str, Any], dict[str, DType | None]]:
    """The inputs with their scales attached, and the dtype of `dst` if that must be given."""
    for name, array, scale in (("src", src, src_scale), ("filter", filter, filter_scale), ("z", z, z_scale)):
        if _is_plain(array, "int8") and scale is None:
            raise ArgumentError(f"{name} is int8, so it needs {name}_scale")
    arrays = {"src": with_scale(src, src_scale), "bias": bias, "z": with_scale(z, z_scale)}
    if isinstance(filter_scale, Real | None):
        arrays["filter"] = with_scale(filter, cast(float | None, filter_scale))
    else:
        arrays |= {"filter": with_scale(filter, 1 if _is_plain(filter, "int8") else None), "filter_scale": filter_scale}
    scales = [arrays[name].dtype.scale if isinstance(arrays[name], Tensor) else None for name in ("src", "filter")]
    if scales[0] and scales[1] and _is_plain(bias, "int32"):
        arrays["bias"] = as_tensor(bias, QuantizedS32(scales[0] * scales[1]))
    if dst_scale is not None:
        return arrays, {"dst": QuantizedS8(dst_scale)}
    return arrays, {"dst": float32} if scales[0] else {}


def conv_fields(
    stride: int | Sequence[int], padding: int | Sequence[int], dilation: int | Sequence[int]
) -> dict[str, Any]:
    return _by_axis("stride", stride) | _by_axis("pad", padding) | _by_axis("dilate", dilation)


def conv_bias(
    src: A,
    filter: A,
    bias: A | None = None,
    z: A | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    format: Format | str = Format.NCHW,
    sparse: Sparse | str = Sparse.DENSE,
    mode: ConvMode | str = ConvMode.CROSS_CORRELATION,
    nonline_mode: NonlineMode | str = NonlineMode.IDENTITY,
    src_scale: float | None = None,
    filter_scale: float | A | None = None,
    z_scale: float | None = None,
    dst_scale: float | None = None,
) -> A:
    """ConvBiasForward. int8 arrays need their scales; the filter's may be an array, by output channel. An int32 bias
    is in units of `src_scale * filter_scale`. int8 gives int8 with `dst_scale`, and without
    it float32, with a float32 bias."""
    arrays, outputs = conv_arguments(src, filter, bias, z, src_scale, filter_scale, z_scale, dst_scale)
    fields = {"format": format, "sparse": sparse, "mode": mode, "nonline_mode": nonline_mode}
    return cast(A, call(ConvBiasForward, src, arrays, outputs, fields | conv_fields(stride, padding, dilation))["dst"])


def relayout(src: A, mode: RelayoutMode | str, *, oc: int = 0, group: int = 1) -> A:
    """RelayoutFormat. Values are copied as they are, so int8 needs no scale."""
    arrays = {"src": with_scale(src, 1 if _is_plain(src, "int8") else None)}
    return cast(A, call(RelayoutFormat, src, arrays, {}, {"mode": mode, "oc": oc, "group": group})["dst"])
