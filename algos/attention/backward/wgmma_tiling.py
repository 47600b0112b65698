"""Tile sizes and work order for the wgmma passes. Pure functions of the problem and the GPU."""

from dataclasses import dataclass

from ....handle.cuda.handle import Gpu
from ....handle.layout import round_up
from ....opr.attention.block_mask import SIDE
from ....opr.attention.forward import AttnShape
from ..forward.wgmma_tiling import Extras, slab_bytes
from .problem import Pass, terms_bytes

ROWS = 128
THREADS = 384
WIDEST_BESIDE_A_BIAS = 128
"""Wider heads leave no room to stage one."""
_BARRIER_BYTES = 256


@dataclass(frozen=True)
class Tiling:
    columns: int
    stages: int
    row_stages: int
    drain: bool
    stages_bias: bool

    def shared_bytes(self, shape: AttnShape, sweep: Pass) -> int:
        widths = [round_up(2 * size, slab_bytes(shape)) for size in (shape.head_size, shape.value_size)]
        for_rows = self.row_stages * ROWS * (max(widths) if sweep is Pass.VALUES else sum(widths))
        if sweep.has_key_rows:
            for_terms = self.stages * terms_bytes(self.columns, has_extras=True)
        else:
            for_terms = self.row_stages * terms_bytes(ROWS, has_extras=False)
        for_columns = self.stages * self.columns * (sum(widths) + 2 * ROWS * self.stages_bias)
        return for_rows + for_columns + round_up(for_terms + _BARRIER_BYTES, 1024)


def tiling_for(shape: AttnShape, sweep: Pass, extras: Extras, is_listed: bool, has_bias: bool, gpu: Gpu) -> Tiling:
    """The most columns that the registers allow. A third stage of them is worth more than a second one of rows.
    `has_bias` is whether one could be staged."""
    width = sweep.summed_width(shape)
    stages_bias = has_bias and max(shape.head_size, shape.value_size) <= WIDEST_BESIDE_A_BIAS
    most = 128 if width <= 64 else 96 if width <= 128 else 64
    if extras is not Extras.NONE:
        most = 64 if width <= 128 or extras is Extras.FEW else 32
    for columns in (each for each in range(most, 31, -16) if not (is_listed and SIDE % each)):
        for stages, row_stages in ((4, 2), (3, 2), (4, 1), (3, 1), (2, 2), (2, 1)):
            tiling = Tiling(columns, stages, row_stages, drain=stages == 2 or width > 192, stages_bias=stages_bias)
            if tiling.shared_bytes(shape, sweep) <= gpu.shared_bytes:
                return tiling
    raise AssertionError("32 columns fit at every head size")
