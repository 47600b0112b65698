"""The step kernel's use of shared memory, and the costs that it plans with."""

from dataclasses import dataclass

from ....handle.layout import round_up
from ....opr.attention.forward import FusedAttnParam
from ....opr.core.algorithm import Args
from ..shared.schedule import l2_room
from .step_workspace import TILE_ROWS
from .wgmma import extras_of
from .wgmma_tiling import slab_bytes, usual_tiling

_SMALL_BYTES = 3072
_EXCHANGE_BYTES_A_KEY = 148  # as ThinExchange has
_MOST_STAGES = 6
# Measured on an H100 at head size 128. StepCosts in step_plan.cuh has their units.
COSTS = {"to_start": 1.3, "to_leave": 2.7, "to_merge": 0.015, "to_meet": 2.7, "last_part": 0.43, "spare_sms": 0.3}
COSTS_BY_ITEMSIZE = {
    2: {"light_block": 0.7, "dram_block": 0.0148, "light_in_flight": 2, "heavy_in_flight": 1},
    1: {"light_block": 0.6, "dram_block": 0.0074, "light_in_flight": 2, "heavy_in_flight": 2},
}


@dataclass(frozen=True)
class StepGeometry:
    keys: int
    stages: int
    holds_queries: bool
    slab_bytes: int
    shared_bytes: int


def geometry_of(args: Args[FusedAttnParam]) -> StepGeometry:
    """As many stages as fit. Only unquantised pages must meet the blocks of keys that training does."""
    shape, layouts = args.problem, args.layouts
    tiling, slab = usual_tiling(shape, extras_of(args)), slab_bytes(shape)
    key_bytes, value_bytes = (round_up(2 * size, slab) for size in (shape.head_size, shape.value_size))
    token_scales = sum(4 for name in ("k_scale", "v_scale") if name in layouts and layouts[name].ndim == 3)
    keys, holds_queries, widest = tiling.keys, tiling.holds_queries, max(key_bytes, value_bytes)
    if layouts["k"].dtype.is_quantized:  # the widening warps take registers, and scales would cost a stage
        keys, holds_queries = 64 if widest > 256 else 112 if token_scales and widest > 192 else 128, False
    fixed = round_up(max(TILE_ROWS * key_bytes, _EXCHANGE_BYTES_A_KEY * keys), 1024) + _SMALL_BYTES
    stage = keys * (key_bytes + value_bytes + token_scales)
    stages = min((args.cuda.gpu.shared_bytes - fixed) // stage, _MOST_STAGES)
    return StepGeometry(keys, stages, holds_queries or widest <= 128, slab, round_up(fixed + stages * stage, 1024))


def cost_fields(args: Args[FusedAttnParam], geometry: StepGeometry) -> dict[str, object]:
    itemsize = args.layouts["k"].dtype.itemsize
    token_bytes = args.problem.kv_heads * (args.problem.head_size + args.problem.value_size) * itemsize
    return {**COSTS, **COSTS_BY_ITEMSIZE[itemsize], "keys_in_l2": l2_room(args.cuda.gpu) // token_bytes}
