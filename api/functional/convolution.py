"""Convolution, and its formats."""

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any, TypeVar, cast

from ..handle.dtype import DType, Quantized8Asymm, QuantizedS8, QuantizedS32, as_whole_zero_point, float32
from ..handle.enums import as_enum
from ..handle.errors import ArgumentError, ArgumentTypeError
from ..handle.interop import as_tensor, device_of, is_torch_tensor
from ..handle.tensor import Tensor
from ..opr.conv.conv_bias import ConvBiasForward
from ..opr.conv.conv_bias_param import ConvMode, Format, NonlineMode, Sparse
from ..opr.conv.relayout_format import RelayoutFormat, RelayoutMode
from .calls import Arrays, shared_handle
from .channels_last import as_dense_nhwc, as_nchw, as_nhwc, can_permute, has_channels_last
from .generic import call
from .scales import with_scale

A = TypeVar("A")
Outputs = dict[str, DType | None]
PADDING_FORMS = "one number, (height, width) or (top, left, bottom, right)"


def _is_plain(array: Any, dtype: str) -> bool:
    return not isinstance(array, Tensor) and str(getattr(array, "dtype", "")).removeprefix("torch.") == dtype


def _as_quantized(name: str, array: Any, scale: float | None, zero_point: int = 0) -> Any:
    is_unsigned = _is_plain(array, "uint8") and name != "filter"
    if scale is None:
        if is_unsigned or _is_plain(array, "int8"):
            raise ArgumentError(f"{name} is {'u' * is_unsigned}int8, so it needs {name}_scale")
        _refuse_lone_zero_point(name, zero_point)
    if array is None or scale is None:
        return array
    return as_tensor(array, (Quantized8Asymm if is_unsigned else QuantizedS8)(scale, zero_point))


def _refuse_lone_zero_point(name: str, zero_point: int) -> None:
    if as_whole_zero_point(name, zero_point) != 0:
        raise ArgumentError(f"{name}_zero_point is {zero_point}, so it needs {name}_scale")


def _by_axis(name: str, field: str, value: int | Sequence[int]) -> dict[str, int]:
    pair = value if isinstance(value, Sequence) else (value, value)
    if len(pair) != 2:
        raise ArgumentError(f"{name} is {value!r}; it must be one number, or (height, width)")
    return {f"{field}_h": pair[0], f"{field}_w": pair[1]}


def _conv_arguments(
    src: Any,
    filter: Any,
    bias: Any,
    z: Any,
    src_scale: float | None,
    filter_scale: Any,
    z_scale: float | None,
    dst_scale: float | None,
    src_zero_point: int,
    z_zero_point: int,
    dst_zero_point: int,
) -> tuple[Arrays, Outputs]:
    """The inputs with their scales attached, and the dtype of `dst` if that must be given."""
    if _is_plain(filter, "uint8"):
        raise ArgumentTypeError("filter is uint8; it must be symmetric int8. If its zero point is 128, subtract that")
    arrays = {"src": _as_quantized("src", src, src_scale, src_zero_point), "bias": bias}
    if isinstance(filter_scale, Real | None):
        arrays["filter"] = _as_quantized("filter", filter, cast(float | None, filter_scale))
    else:
        whole = _as_quantized("filter", filter, 1 if _is_plain(filter, "int8") else None)
        arrays |= {"filter": whole, "filter_scale": filter_scale}
    arrays["z"] = _as_quantized("z", z, z_scale, z_zero_point)
    kinds = [x.dtype if isinstance(x := arrays[name], Tensor) else float32 for name in ("src", "filter")]
    if kinds[0].is_quantized and kinds[1].is_quantized and _is_plain(bias, "int32"):
        arrays["bias"] = as_tensor(bias, QuantizedS32(kinds[0].unit * kinds[1].unit))
    if dst_scale is not None:
        like_src = Quantized8Asymm if kinds[0].name == "quint8" else QuantizedS8
        return arrays, {"dst": like_src(dst_scale, dst_zero_point)}
    _refuse_lone_zero_point("dst", dst_zero_point)
    return arrays, {"dst": float32} if kinds[0].is_quantized else {}


def _padding_fields(padding: int | Sequence[int]) -> dict[str, int]:
    if isinstance(padding, Sequence) and not isinstance(padding, str):
        if len(padding) == 4:
            return dict(zip(("pad_h", "pad_w", "pad_bottom", "pad_right"), padding, strict=True))
        if len(padding) != 2:
            raise ArgumentError(f"padding is {padding!r}; it must be {PADDING_FORMS}")
    return _by_axis("padding", "pad", padding)


def conv_fields(
    stride: int | Sequence[int], padding: int | Sequence[int], dilation: int | Sequence[int]
) -> dict[str, Any]:
    return _by_axis("stride", "stride", stride) | _padding_fields(padding) | _by_axis("dilation", "dilate", dilation)


def convolve(
    run: Callable[[Any, Arrays, Outputs, dict[str, Any]], Arrays],
    operands: tuple[Any, Any, Any, Any],
    scales: tuple[Any, ...],
    fields: dict[str, Any],
    channels_last: bool,
) -> Any:
    """`dst`, from `run(like, arrays, outputs, fields)`. The operands are src, filter, bias and z, and the scales those
    of src, filter, z and dst, and then the zero points of src, z and dst. An NCHW problem with `channels_last` runs as
    NHWC, so `dst` has its channels last too."""
    src, filter, bias, z = operands
    if not (
        channels_last
        and as_enum("format", fields["format"], Format) is Format.NCHW
        and all(
            can_permute(each) and each.ndim >= 4 for each in (src, filter, *(x for x in (bias, z) if x is not None))
        )
    ):
        return run(src, *_conv_arguments(*operands, *scales), fields)["dst"]
    arguments = _conv_arguments(as_nhwc(src), as_dense_nhwc(filter), as_nhwc(bias), as_nhwc(z), *scales)
    try:
        return as_nchw(run(src, *arguments, fields | {"format": Format.NHWC})["dst"])
    except ArgumentError as error:
        refusal = error
    # A wrong shape is named again, in the caller's order of axes.
    arrays, _ = _conv_arguments(*operands, *scales)
    layouts = {name: as_tensor(array).layout for name, array in arrays.items() if array is not None}
    ConvBiasForward.make_args(shared_handle(device_of(src)), ConvBiasForward.Param(**fields), layouts | arguments[1])
    raise refusal


def _has_channels_last(src: Any) -> bool:
    return can_permute(src) and has_channels_last(src.shape, src.stride() if is_torch_tensor(src) else src.strides)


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
    src_zero_point: int = 0,
    z_zero_point: int = 0,
    dst_zero_point: int = 0,
) -> A:
    """2-D convolution, `nonlinearity(conv(src, filter) + bias + z)`, in floats or quantised 8-bit integers.

    It runs `ConvBiasForward`, and records no gradient. The result is the same kind of array as `src`.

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
    """
    operands = (src, filter, bias, z)
    scales = (src_scale, filter_scale, z_scale, dst_scale, src_zero_point, z_zero_point, dst_zero_point)
    fields = {"format": format, "sparse": sparse, "mode": mode, "nonline_mode": nonline_mode}
    fields |= conv_fields(stride, padding, dilation)
    return cast(A, convolve(partial(call, ConvBiasForward), operands, scales, fields, _has_channels_last(src)))


def relayout(src: A, mode: RelayoutMode | str, *, oc: int = 0, group: int = 1) -> A:
    """Copy an image or a filter to another of convolution's formats.

    It runs `RelayoutFormat`, and records no gradient. Values are copied as they are, so int8 needs no scale, and
    channels are padded with stored zeros.

    Args:
        src: An array in the source format of `mode`.
        mode: A `RelayoutMode` or its name, such as `"NCHW_NHWC"`, which gives the shapes.
        oc: For `NCHW4_NCHW`, the channels to keep; 0 keeps all.
        group: For `NCHW_NCHW4` and `NCHW4_NCHW`, the groups of channels, each of which is padded by itself.

    Returns:
        A new array in the target format, with the dtype of `src`.

    Raises:
        ArgumentError: The shape of `src` does not match `mode`, `group` or `oc`.
        UnknownNameError: `mode` names no `RelayoutMode`.
    """
    arrays = {"src": with_scale(src, 1 if _is_plain(src, "int8") else None)}
    return cast(A, call(RelayoutFormat, src, arrays, {}, {"mode": mode, "oc": oc, "group": group})["dst"])
