"""The host side of problem.cuh, and the limits that the tensor-core algorithms share."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ....handle.cuda.nvrtc import Constant
from ....handle.dtype import HALF_FLOATS, DType, float32
from ....opr.attention.forward import AttnShape, FusedAttnParam
from ....opr.basic.random_state import recorded_state
from ....opr.core.algorithm import Args, Availability, Tensors, Unavailable
from ....opr.core.rules import Layouts
from ...toolkit.dropout import dropout_fields
from ..shared.fields import score_constants, score_fields, sequences_fields, window_fields, with_axes
from ..shared.product_cap import fits_product_cap

MAX_HEAD_SIZE = 256
WIDEST_HEADS = 576, 512
"""Of keys and values, for the kernels that take heads over MAX_HEAD_SIZE."""
# Under this, the product of scale and log2(e) may be flushed to zero, and -inf times that is NaN.
_SMALLEST_PLAIN_SCALE = 1e-30


def channels_a_word(layouts: Layouts) -> int:
    """Kernels move heads in words of 16 bytes of q's dtype."""
    return 16 // layouts["q"].dtype.itemsize


def fits_tensor_cores(
    args: Args[FusedAttnParam],
    names: Iterable[str] = ("q", "k", "v", "out"),
    widest: tuple[int, int] = (MAX_HEAD_SIZE, MAX_HEAD_SIZE),
    dtypes: tuple[DType, ...] = HALF_FLOATS,
) -> Availability:
    """`names` are the arguments that are read or written a head at a time."""
    layouts = args.layouts
    if layouts["q"].dtype not in dtypes:
        return Unavailable(f"q is {layouts['q'].dtype}; it takes {' and '.join(map(str, dtypes))}")
    word = channels_a_word(layouts)
    for name, most in zip("qv", widest, strict=True):
        size = layouts[name].shape[-1]
        if size % word or not 0 < size <= most:
            return Unavailable(f"{name}'s head size is {size}; it takes multiples of {word} up to {most}")
    for name in names:
        alignment = word * layouts[name].dtype.itemsize
        if not layouts[name].has_aligned_rows(alignment):
            return Unavailable(f"{name} is {layouts[name]}; each head must be dense and aligned to {alignment} bytes")
    return True


def without_functions(param: FusedAttnParam) -> FusedAttnParam:
    """For the fields of a kernel that meets no score, and so is compiled without them."""
    return replace(param, score_mod=None, mask_mod=None) if param.has_functions else param


def _has_terms(args: Args[FusedAttnParam]) -> bool:
    return "bias" in args.layouts or "alibi_slopes" in args.layouts or args.param.has_functions


def only_caps(args: Args[FusedAttnParam], shape: AttnShape) -> bool:
    """Whether the forward pass can treat its scores as plain ones, and cap them in the exponential."""
    layouts = args.layouts
    is_scaled = "k_scale" in layouts or layouts["q"].dtype.is_quantized or layouts["k"].dtype.is_quantized
    is_coarse = layouts["q"].dtype in HALF_FLOATS  # the polynomial is too rough for float32
    return is_coarse and not (is_scaled or _has_terms(args)) and fits_product_cap(args.param.softcap, shape.scale)


def adjusts_scores(args: Args[FusedAttnParam], shape: AttnShape) -> bool:
    """Whether anything but a positive scale and a mask acts on the scores. float32 counts too, since the way of plain
    scores rounds lse twice more."""
    if args.layouts["q"].dtype == float32:
        return True
    scale = shape.scale * args.layouts["q"].dtype.unit * args.layouts["k"].dtype.unit
    return _has_terms(args) or args.param.softcap > 0 or scale < _SMALLEST_PLAIN_SCALE


def problem_constants(args: Args[FusedAttnParam], shape: AttnShape) -> dict[str, Constant]:
    return {
        "Elem": args.layouts["q"].dtype,
        "HEAD_SIZE": shape.head_size,
        "VALUE_SIZE": shape.value_size,
        "ADJUST_SCORES": adjusts_scores(args, shape) and not only_caps(args, shape),
        "DROPOUT": args.param.has_dropout,
        **score_constants(args.layouts, args.param),
    }


def problem_fields(param: FusedAttnParam, shape: AttnShape, tensors: Tensors) -> dict[str, Any]:
    return {
        **{name: with_axes(tensors.get(name), 4) for name in ("q", "k", "v", "out")},
        "lse": with_axes(tensors.get("lse"), 3),
        "queries": sequences_fields(shape.queries, tensors),
        "keys": sequences_fields(shape.keys, tensors),
        "rules": score_fields(param, tensors, shape.scale, tensors["q"].dtype.unit * tensors["k"].dtype.unit)
        | window_fields(param, shape.queries, tensors),
        "dropout": dropout_fields(param.dropout_prob, recorded_state(tensors.get("reservespace"))),
        "heads": shape.heads,
        "group_size": shape.group_size,
        "value_scale": tensors["v"].dtype.unit / (1 - param.dropout_prob),
    }
