"""The host's side of problem.cuh."""

from typing import Any

from ....handle.attribute import Attribute
from ....handle.cuda.nvrtc import Constant
from ....handle.dtype import int32
from ....handle.layout import Shape
from ....handle.tensor import Tensor
from ....opr.conv.conv_bias import ConvShape, stays_integer, sum_scale
from ....opr.conv.conv_bias_param import ConvBiasParam, ConvMode
from ....opr.core.algorithm import Args, Tensors, Unavailable
from ....opr.core.param import INT32_MAX

EXACTLY = Attribute.REPRODUCIBLE | Attribute.EXACT
_LARGEST_PRODUCT = 128 * 128
TOO_DEEP = Unavailable(f"a sum has over {INT32_MAX // _LARGEST_PRODUCT} terms, which could overflow its int32")


def largest_sum(args: Args[ConvBiasParam]) -> int:
    """What a sum of int8 products can reach."""
    shape: ConvShape = args.problem
    return shape.terms * _LARGEST_PRODUCT


def is_deep(args: Args[ConvBiasParam]) -> bool:
    """Whether the sums are integers that int32 may not hold."""
    return args.layouts["src"].dtype.is_quantized and largest_sum(args) > INT32_MAX


def pair(sizes: Shape) -> dict[str, int]:
    return dict(zip("hw", sizes, strict=True))


def problem_constants(args: Args[ConvBiasParam]) -> dict[str, Constant]:
    dtype = args.layouts["dst"].dtype
    return {
        "Elem": args.layouts["src"].dtype,
        "BiasElem": int32 if dtype.is_quantized else dtype,
        "DstElem": dtype,
        "LANES": args.param.format.lanes,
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
        "z_scale": layouts["z"].dtype.scale if "z" in layouts else None,
        "dst_scale": layouts["dst"].dtype.scale,
        "nonlinearity": param.nonline_mode.value,
        "stays_integer": stays_integer(param, layouts),
    }
