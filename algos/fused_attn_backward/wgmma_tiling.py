"""Tile sizes and work order for the wgmma passes. Pure functions of the problem and the GPU."""

from dataclasses import dataclass

from ...handle.cuda.handle import Gpu
from ...handle.layout import ceil_div, round_up
from ...opr.fused_attn import AttnShape, FusedAttnParam
from ..fused_attn.wgmma_tiling import heads_in_l2, is_banded, slab_bytes
from .problem import Pass, terms_bytes

_BARRIER_BYTES = 256
_MOST_STAGES = 4


@dataclass(frozen=True)
class Tiling:
    consumers: int
    """Warpgroups of 64 rows each."""
    columns: int
    stages: int
    row_stages: int
    drain: bool = False
    overlap: bool = True
    take_turns: bool = False

    @property
    def rows(self) -> int:
        return 64 * self.consumers

    def shared_bytes(self, shape: AttnShape, sweep: Pass, renormalizes: bool) -> int:
        widths = [round_up(2 * size, slab_bytes(shape)) for size in (shape.head_size, shape.value_size)]
        for_rows = self.row_stages * self.rows * (max(widths) if sweep is Pass.VALUES else sum(widths))
        if sweep.has_key_rows:
            for_terms = self.stages * terms_bytes(self.columns, renormalizes)
        else:
            for_terms = self.row_stages * terms_bytes(self.rows, renormalizes=False)
        return for_rows + self.stages * self.columns * sum(widths) + round_up(for_terms + _BARRIER_BYTES, 1024)


def tiling_for(shape: AttnShape, sweep: Pass, needs_registers: bool, renormalizes: bool, gpu: Gpu) -> Tiling:
    """The most columns that the registers allow, then as many stages as shared memory does."""
    width = sweep.summed_width(shape)
    most = 128 if width <= 64 else 96 if width <= 128 else 64
    if needs_registers:
        most = 64 if width <= 128 else 32
    for row_stages in (2, 1):
        for columns in range(most, min(most, 64 if row_stages == 2 else 32) - 1, -16):
            for stages in range(_MOST_STAGES, 1, -1):
                tiling = Tiling(2, columns, stages, row_stages, drain=width > 192)
                if tiling.shared_bytes(shape, sweep, renormalizes) <= gpu.shared_bytes:
                    return tiling
    raise AssertionError("32 columns fit at every head size")


def schedule_fields(
    param: FusedAttnParam, shape: AttnShape, sweep: Pass, tiling: Tiling, gpu: Gpu
) -> dict[str, object]:
    """Under a causal mask, tiles run longest first within sections of heads whose columns stay in L2."""
    if not is_banded(param):
        return {"heads_a_section": 1, "dynamic": shape.queries.is_ragged or shape.keys.is_ragged}
    if not sweep.has_key_rows:
        return {"heads_a_section": heads_in_l2(shape, shape.keys, gpu) * shape.group_size, "dynamic": True}
    # A section of too few tiles would end on a long one.
    enough = ceil_div(2 * gpu.sm_count, ceil_div(max(shape.keys.bound, 1), tiling.rows))
    return {"heads_a_section": max(heads_in_l2(shape, shape.queries, gpu) // shape.group_size, enough), "dynamic": True}
