"""Tile sizes for the wgmma kernel. Pure functions of the problem and the GPU."""

from dataclasses import dataclass, replace
from enum import Enum

from ....handle.cuda.handle import Gpu
from ....handle.layout import ceil_div, round_up
from ....handle.symbols import maximum
from ....opr.attention.block_mask import SIDE
from ....opr.attention.forward import AttnShape, FusedAttnParam
from ..shared.key_splits import is_worth_splitting
from ..shared.packing import Packing
from .tiles import work_of

SEGMENT_BLOCKS = 64
"""Past so many blocks, the bits that a query has in any batch are those of step_problem.cuh's segments."""
_BARRIER_BYTES = 2048
# Measured, by warpgroups: a key's time beside that of two, and a tile's fixed cost in keys. More of them hide more of
# one another's latency.
_NARROW_COSTS = {2: (1.0, 240), 3: (1.34, 130), 4: (1.84, 130)}
_WIDE_COSTS = {2: (1.0, 170), 3: (1.55, 120)}
_WIDER_COSTS = {2: (1.0, 170), 3: (1.44, 120)}
_SHARE_OF_LAST_TILE = 0.15
"""The time for which the first SMs to finish stay idle, under a causal mask."""


class Extras(Enum):
    """The registers that a thread needs beyond those of plain attention."""

    NONE = "plain scores"
    FEW = "score rules, or a draft mask"
    MANY = "dropout, or a float32 bias"


@dataclass(frozen=True)
class Tiling:
    consumers: int
    """Warpgroups of 64 queries each."""
    keys: int
    stages: int = 2
    query_stages: int = 2
    holds_queries: bool = False
    splits_keys: bool = False
    is_listed: bool = False
    """Whether it runs on a block mask."""
    stages_bias: bool = False
    aligns_bias: bool = False
    """Whether it first copies the bias into rows that can be staged."""

    @property
    def queries(self) -> int:
        return 64 * self.consumers

    def __str__(self) -> str:
        ways = "-listed" * self.is_listed + "-split" * self.splits_keys + "-aligned" * self.aligns_bias
        return f"{self.queries}x{self.keys}{ways}"

    def narrow(self, packing: Packing) -> Packing:
        """Only the smallest tiles have strips of heads."""
        return packing if self.consumers == 2 else Packing(packing.heads)

    def most_tiles(self, shape: AttnShape, packing: Packing) -> int:
        return self.narrow(packing).most_tiles(shape, self.queries)

    def shared_bytes(self, shape: AttnShape) -> int:
        key_bytes, value_bytes = (round_up(2 * size, slab_bytes(shape)) for size in (shape.head_size, shape.value_size))
        for_queries = self.query_stages * self.queries * max(key_bytes, value_bytes)
        for_bias = 2 * self.queries * self.stages_bias
        return for_queries + self.stages * self.keys * (key_bytes + value_bytes + for_bias) + _BARRIER_BYTES

    def with_staged_bias(self, shape: AttnShape, gpu: Gpu) -> "Tiling":
        """If there is room for that, even at the cost of stages."""
        staged = [replace(self, stages=stages, stages_bias=True) for stages in range(self.stages, 1, -1)]
        staged.append(replace(staged[-1], query_stages=1))
        return next((each for each in staged if each.shared_bytes(shape) <= gpu.shared_bytes), self)


def slab_bytes(shape: AttnShape) -> int:
    """The width of a TMA box: 128 bytes unless that would pad a head more than 64 does."""
    return 128 if all(round_up(size, 32) % 64 == 0 for size in (shape.head_size, shape.value_size)) else 64


def whole_tilings(shape: AttnShape, extras: Extras) -> list[Tiling]:
    """The last has two warpgroups. Each has the most keys that spill no register."""
    widest = max(shape.head_size, shape.value_size)
    if widest > 192:
        return [Tiling(2, 80 if extras is Extras.NONE else 64, query_stages=1)]
    if widest > 128:
        has_room_for_three = shape.value_size <= 128 and extras is Extras.NONE
        return [*[Tiling(3, 80, stages=3, query_stages=1)] * has_room_for_three, Tiling(2, 96, query_stages=1)]
    if extras is Extras.MANY:
        return [Tiling(2, 96, stages=3 if widest <= 64 else 2)]
    if widest > 64:
        three = Tiling(3, 64, stages=4) if extras is Extras.FEW else Tiling(3, 80 if widest > 96 else 112, stages=3)
        return [three, Tiling(2, 128, holds_queries=extras is Extras.NONE)]
    if extras is Extras.FEW:
        return [Tiling(3, 96, stages=4), Tiling(2, 128, stages=3)]
    return [Tiling(4, 64, stages=4), Tiling(3, 128 if widest > 32 else 96, stages=3), Tiling(2, 128, stages=3)]


def usual_tiling(shape: AttnShape, extras: Extras) -> Tiling:
    """Kernels that meet its blocks of keys in turn give a query the same bits."""
    return whole_tilings(shape, extras)[-1]


def listed_tiling(shape: AttnShape, extras: Extras) -> Tiling:
    """Its blocks of keys are those of a block mask, or their halves."""
    usual = usual_tiling(shape, extras)
    return replace(usual, keys=SIDE if usual.keys == SIDE else SIDE // 2, is_listed=True)


def tilings(
    param: FusedAttnParam, shape: AttnShape, packing: Packing, extras: Extras, is_listed: bool, gpu: Gpu
) -> list[Tiling]:
    """The best guess first. Lengths change their order, and never which there are."""
    whole = whole_tilings(shape, extras)
    if is_listed or param.has_functions:  # each new function would wait for all of them to compile
        whole = [listed_tiling(shape, extras) if is_listed else whole[-1]]
    split = replace(whole[-1], splits_keys=True)
    work = work_of(param, shape, packing, split.queries)
    if work.tiles <= gpu.sm_count:  # larger tiles would only leave more SMs idle
        whole.reverse()
    else:
        whole.sort(key=lambda each: _time(param, shape, packing, each, gpu))
    unsplit = _time(param, shape, packing, whole[0], gpu)
    ragged_queries = shape.queries.bound if shape.keys.is_ragged else None
    splits_first = is_worth_splitting(*work, ragged_queries, shape.value_size, gpu.sm_count, unsplit)
    return [split, *whole] if splits_first else [*whole, split]


def _time(param: FusedAttnParam, shape: AttnShape, packing: Packing, tiling: Tiling, gpu: Gpu) -> float:
    """As the keys that a tile of two warpgroups meets in it."""
    widest = max(shape.head_size, shape.value_size)
    a_key, fixed = (_NARROW_COSTS if widest <= 64 else _WIDE_COSTS if widest <= 128 else _WIDER_COSTS)[tiling.consumers]
    tiles, keys, seen, _ = work_of(param, shape, tiling.narrow(packing), tiling.queries)
    if not param.causal or param.window_left >= 0:
        return a_key * ceil_div(tiles, gpu.sm_count) * (keys + fixed)
    # Each tile sees fewer keys than the next, and the short ones fill the gaps. The diagonal wastes about a block.
    longest, typical = (each + fixed + tiling.keys for each in (keys, keys * seen))
    return a_key * maximum(tiles * typical / gpu.sm_count + _SHARE_OF_LAST_TILE * longest, longest)
