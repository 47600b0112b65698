"""The host side of staged_bias.cuh."""

from ....handle.dtype import HALF_FLOATS
from ....handle.tensor import Tensor
from ....opr.core.rules import Layouts
from .sequence_map import fit_sequence_maps, sequence_map_fields


def may_stage_bias(layouts: Layouts) -> bool:
    """Whether kernels should have room for its tiles. A row that all queries share is cheaper to read directly."""
    bias = layouts.get("bias")
    if bias is None or bias.dtype not in HALF_FLOATS or bias.ndim < 2 or "page_table" in layouts:
        return False
    return all(length > 1 and step > 0 for length, step in zip(bias.shape[-2:], bias.strides[-2:], strict=True))


def staged_bias_fields(bias: Tensor, box_queries: int, keys: int) -> dict[str, object] | None:
    """Its map, if TMA can read it. That changes with the number of keys, and so is not compiled in."""
    rows = bias.broadcast_to((1, 1, *bias.shape)[-4:]).permute(0, 2, 1, 3)
    if rows.layout.has_aligned_rows(16) and fit_sequence_maps({"bias": rows.layout}, ["bias"]):
        return sequence_map_fields(rows, 64 if keys % 64 else 128, box_queries)
    return None
