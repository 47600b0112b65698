"""The host side of staged_bias.cuh, and the copy that lets TMA read a bias of any length."""

import math
from collections.abc import Callable

from ....handle.base import Launch
from ....handle.dtype import HALF_FLOATS
from ....handle.layout import TensorLayout, round_up
from ....handle.tensor import Tensor
from ....handle.workspace import WorkspaceBundle
from ....opr.attention.forward import FusedAttnParam
from ....opr.basic.elementwise import Relayout
from ....opr.core.algorithm import Args, Tensors
from ....opr.core.rules import Layouts
from ...basic.relayout.strided import StridedRelayout
from .sequence_map import fit_sequence_maps, sequence_map_fields

ALIGNED_BIAS = "aligned_bias"
"""The copy's name among the chunks of workspace."""
# Under these, the copy takes about as long as it saves.
_FEWEST_USES, _FEWEST_SCORES = 4, 1 << 23


def may_stage_bias(layouts: Layouts) -> bool:
    """Whether kernels should have room for its tiles. A row that all queries share is cheaper to read directly."""
    bias = layouts.get("bias")
    if bias is None or bias.dtype not in HALF_FLOATS or bias.ndim < 2 or "page_table" in layouts:
        return False
    return all(length > 1 and step > 0 for length, step in zip(bias.shape[-2:], bias.strides[-2:], strict=True))


def _distinct(bias: TensorLayout) -> TensorLayout:
    """Without the repeats of an axis whose stride is 0."""
    shape = [length if step else 1 for length, step in zip(bias.shape, bias.strides, strict=True)]
    return TensorLayout(shape, bias.dtype, bias.strides, bias.alignment)


def is_worth_aligning(args: Args[FusedAttnParam]) -> bool:
    if not may_stage_bias(args.layouts) or (bias := args.layouts["bias"]).has_aligned_rows(16):
        return False
    scores = math.prod(args.problem.scores)
    return bool(scores >= _FEWEST_SCORES and scores >= _FEWEST_USES * _distinct(bias).size)


def aligned_bias_chunks(layouts: Layouts) -> dict[str, TensorLayout]:
    bias = _distinct(layouts["bias"])
    padded = TensorLayout((*bias.shape[:-1], round_up(bias.shape[-1], 8)), bias.dtype)
    return {ALIGNED_BIAS: TensorLayout(bias.shape, bias.dtype, padded.strides)}


def prepare_aligning(args: Args[FusedAttnParam]) -> Callable[[Tensors], Launch]:
    layouts = {"src": _distinct(args.layouts["bias"]), "dst": aligned_bias_chunks(args.layouts)[ALIGNED_BIAS]}
    copy = StridedRelayout().prepare(Relayout.make_args(args.handle, Relayout.Param(), layouts), None)
    return lambda tensors: copy({"src": tensors["bias"], "dst": tensors[ALIGNED_BIAS]}, WorkspaceBundle(None, ()))


def staged_bias_fields(tensors: Tensors, box_queries: int, keys: int) -> dict[str, object] | None:
    """Its map, if TMA can read it. That changes with the number of keys, and so is not compiled in."""
    bias: Tensor = tensors.get(ALIGNED_BIAS) or tensors["bias"]
    rows = bias.broadcast_to((1, 1, *bias.shape)[-4:]).permute(0, 2, 1, 3)
    if rows.layout.has_aligned_rows(16) and fit_sequence_maps({"bias": rows.layout}, ["bias"]):
        return sequence_map_fields(rows, 64 if keys % 64 else 128, box_queries)
    return None
