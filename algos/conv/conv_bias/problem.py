"""The host's side of problem.cuh."""

from dataclasses import replace
from typing import Any

from ....handle.attribute import Attribute
from ....handle.cuda.nvrtc import Constant
from ....handle.dtype import QUANTIZED_BYTES, int32, to_float32
from ....handle.symbols import maximum
from ....handle.tensor import Tensor
from ....opr.conv.conv_bias import ConvShape, has_full_bias, stays_integer, sum_scale
from ....opr.conv.conv_bias_param import ConvBiasParam, ConvMode, Format, NonlineMode
from ....opr.core.algorithm import Args, Tensors, Unavailable
from ....opr.core.param import INT32_MAX
from ....opr.core.rules import Layouts
from ...toolkit.quantized import WITH_ZERO_POINTS, steps_fields
from ..pixels import WORD_BYTES, pair, widest_piece

EXACTLY = Attribute.REPRODUCIBLE | Attribute.EXACT
EVERY_CONVOLUTION = replace(
    WITH_ZERO_POINTS,
    params=(
        ...,
        "pad_bottom",
        "pad_right",
        *ConvBiasParam.quantisation_fields,
        *(f"nonline_mode={each.name}" for each in NonlineMode),
    ),
)
TRADING_BYTES = 1 << 10
_ROUNDER = 3 << 22
_IN_STEPS = (NonlineMode.IDENTITY, NonlineMode.RELU, NonlineMode.RELU6)


def _largest_product(args: Args[ConvBiasParam]) -> int:
    dtype = args.layouts["src"].dtype
    return 128 * (255 if dtype.name == "quint8" or dtype.zero_point else 128)


def largest_sum(args: Args[ConvBiasParam]) -> int:
    """What a sum of quantised products can reach."""
    shape: ConvShape = args.problem
    return shape.terms * _largest_product(args)


def is_deep(args: Args[ConvBiasParam]) -> bool:
    """Whether the sums are integers that int32 may not hold."""
    return args.layouts["src"].dtype.is_quantized and largest_sum(args) > INT32_MAX


def too_deep(args: Args[ConvBiasParam]) -> Unavailable:
    return Unavailable(f"a sum has over {INT32_MAX // _largest_product(args)} terms, which could overflow its int32")


def attribute_of_tiling(args: Args[ConvBiasParam]) -> Attribute:
    """Of a kernel with a quick and an exact epilogue. Floats have no integer result for the quick one to spoil."""
    return EXACTLY if args.config.is_exact or not args.layouts["src"].dtype.is_quantized else Attribute.REPRODUCIBLE


def may_fold_scales(args: Args[ConvBiasParam]) -> bool:
    """Whether quantised sums have a quick epilogue."""
    return args.layouts["dst"].dtype.name in QUANTIZED_BYTES and not has_full_bias(args.param, args.layouts)


def dst_piece(args: Args[ConvBiasParam], channels: int) -> int:
    """How many of each so many channels are adjacent and aligned in both dst and z."""
    images = (args.layouts[name] for name in ("dst", "z") if name in args.layouts)
    return min(widest_piece(image, args.param.format, channels, WORD_BYTES) for image in images)


def trades_rows(args: Args[ConvBiasParam], piece: int) -> bool:
    """Whether row_stores.cuh goes through shared memory, of which it then needs TRADING_BYTES for each warp."""
    dst = args.layouts["dst"]
    return bool(args.param.format is Format.NHWC and dst.strides[3] == 1 and piece * dst.dtype.itemsize <= 4)


def problem_constants(args: Args[ConvBiasParam]) -> dict[str, Constant]:
    dtype = args.layouts["dst"].dtype
    return {
        "Elem": args.layouts["src"].dtype,
        "BiasElem": int32 if dtype.is_quantized else dtype,
        "ZElem": args.layouts.get("z", args.layouts["dst"]).dtype,
        "DstElem": dtype,
        "LANES": args.param.format.lanes,
    }


def epilogue_constants(args: Args[ConvBiasParam], is_exact: bool, piece: int) -> dict[str, Constant]:
    """Those of epilogue.cuh, with those of problem.cuh."""
    return problem_constants(args) | {
        "NONLINEARITY": args.param.nonline_mode.value,
        "HAS_Z": "z" in args.layouts,
        "HAS_FULL_BIAS": has_full_bias(args.param, args.layouts),
        "HAS_INNER_STEPS": args.param.inner_scale is not None and not is_exact,
        "IS_EXACT": is_exact,
        "DST_PIECE": piece,
    }


def padding_word(layouts: Layouts) -> int:
    """Four bytes of real zero, as src stores it."""
    return layouts["src"].dtype.zero_point % 256 * 0x01010101


def _folding_fields(args: Args[ConvBiasParam]) -> dict[str, float] | None:
    if (dst := args.layouts["dst"].dtype).name not in QUANTIZED_BYTES:
        return None
    z, inner = args.layouts.get("z", args.layouts["dst"]).dtype, args.param.inner_dtype or dst
    unit = dst.unit if args.param.nonline_mode in _IN_STEPS else 1
    return {
        "to_steps": to_float32(1 / dst.unit),
        "z_factor": to_float32(z.unit / unit),
        "inner_low": _ROUNDER - 128 - inner.zero_point,
        "inner_high": _ROUNDER + 127 - inner.zero_point,
        "inner_factor": to_float32(inner.unit / unit),
        "z_origin": 2**23 + 128 * (z.name == "qint8") + z.zero_point,
        "zero": dst.zero_point,
        "six": to_float32(6 / dst.unit + dst.zero_point),
        "safe_bias": maximum(INT32_MAX - largest_sum(args), 0),
    }


def as_correlation(param: ConvBiasParam, filter: Tensor) -> Tensor:
    """[G, OC / G, IC / G / lanes, FH, FW, lanes], with its taps in the order of the image's pixels."""
    blocks = param.filter_in_blocks(filter)
    return blocks[..., ::-1, ::-1, :] if param.mode is ConvMode.CONVOLUTION else blocks


def problem_fields(args: Args[ConvBiasParam], tensors: Tensors) -> dict[str, Any]:
    param, layouts, shape = args.param, args.layouts, args.problem
    images = {name: param.format.in_blocks(tensors[name]) for name in tensors.keys() & {"src", "bias", "z", "dst"}}
    return {
        "bias": None,
        "z": None,
        **images,
        "filter": as_correlation(param, tensors["filter"]),
        "filter_scale": tensors.get("filter_scale"),
        **{name: getattr(shape, name) for name in ("pixels", "groups", "inputs", "outputs")},
        **{name: pair(getattr(shape, name)) for name in ("image", "taps", "result")},
        **{name: pair(getattr(param, name)) for name in ("pad", "stride", "dilation")},
        "sum_scale": sum_scale(layouts),
        "zero_point": layouts["src"].dtype.zero_point,
        "padding": padding_word(layouts),
        "inner_steps": steps_fields(inner) if (inner := param.inner_dtype) else None,
        "z_steps": steps_fields(layouts["z"].dtype) if "z" in layouts else None,
        "dst_steps": steps_fields(layouts["dst"].dtype),
        "folding": _folding_fields(args),
        "nonlinearity": param.nonline_mode.value,
        "stays_integer": stays_integer(param, layouts),
    }
