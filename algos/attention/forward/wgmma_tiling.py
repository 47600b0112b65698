"""Tile sizes and work order for the wgmma kernel. Pure functions of the problem and the GPU."""

from dataclasses import dataclass
from enum import Enum

from ....handle.cuda.handle import Gpu
from ....handle.layout import ceil_div, round_up
from ....handle.symbols import maximum, minimum
from ....opr.attention.forward import AttnShape, FusedAttnParam
from ....opr.attention.sequences import Sequences, Storage

STRIP_ROWS = 16
_BARRIER_BYTES = 2048
# Measured, by warpgroups: more of them hide more of one another's latency.
_NARROW_TILE_TIME = {2: 1.0, 3: 1.21, 4: 1.65}
_WIDE_TILE_TIME = {2: 1.0, 3: 1.38}
_KEYS_TO_START_A_TILE = 150
"""A tile's fixed cost, as the keys that take as long."""


class Extras(Enum):
    """The registers that a thread needs beyond those of plain attention."""

    NONE = "plain scores"
    FEW = "score rules"
    MANY = "dropout, or a float32 bias"


@dataclass(frozen=True)
class Tiling:
    consumers: int
    """Warpgroups of 64 queries each."""
    keys: int
    stages: int = 2
    query_stages: int = 2
    holds_queries: bool = False

    @property
    def queries(self) -> int:
        return 64 * self.consumers

    def __str__(self) -> str:
        return f"{self.queries}x{self.keys}"

    def shared_bytes(self, shape: AttnShape) -> int:
        key_bytes, value_bytes = (round_up(2 * size, slab_bytes(shape)) for size in (shape.head_size, shape.value_size))
        for_queries = self.query_stages * self.queries * max(key_bytes, value_bytes)
        return for_queries + self.stages * self.keys * (key_bytes + value_bytes) + _BARRIER_BYTES


def slab_bytes(shape: AttnShape) -> int:
    """The width of a TMA box: 128 bytes unless that would pad a head more than 64 does."""
    return 128 if all(round_up(size, 32) % 64 == 0 for size in (shape.head_size, shape.value_size)) else 64


def is_banded(param: FusedAttnParam) -> bool:
    return param.window_left >= 0 or param.keys_after >= 0


def tilings(param: FusedAttnParam, shape: AttnShape, extras: Extras, gpu: Gpu) -> list[Tiling]:
    """The best guess first. Lengths change their order, and never which there are."""
    widest = max(shape.head_size, shape.value_size)
    if widest > 192:
        return [Tiling(2, 80 if extras is Extras.NONE else 64, query_stages=1)]
    if widest > 128:
        return [Tiling(2, 96, query_stages=1)]
    if extras is Extras.MANY:
        return [Tiling(2, 96, stages=3 if widest <= 64 else 2)]
    if widest > 64:
        # The most keys that spill no register, here and below.
        three = Tiling(3, 64, stages=4) if extras is Extras.FEW else Tiling(3, 80 if widest > 96 else 112, stages=3)
        options, tile_time = [three, Tiling(2, 128, holds_queries=extras is Extras.NONE)], _WIDE_TILE_TIME
    elif extras is Extras.FEW:
        options, tile_time = [Tiling(3, 96, stages=4), Tiling(2, 128, stages=3)], _NARROW_TILE_TIME
    else:
        three = Tiling(3, 128 if widest > 32 else 96, stages=3)
        options = [Tiling(4, 64, stages=4), three, Tiling(2, 128, stages=3)]
        tile_time = _NARROW_TILE_TIME

    return sorted(options, key=lambda each: _waves(param, shape, each, gpu) * tile_time[each.consumers])


def _waves(param: FusedAttnParam, shape: AttnShape, tiling: Tiling, gpu: Gpu) -> float:
    """An SM's work, in tiles that see every key."""
    tiles = most_query_tiles(shape, tiling)
    if not param.causal or param.window_left >= 0:
        return ceil_div(tiles, gpu.sm_count)
    # Each tile sees fewer keys than the next, and the short ones fill the gaps.
    tokens_a_tile = max(tiling.queries // packed_heads(shape), STRIP_ROWS)
    before_last = (ceil_div(shape.queries.padded_length, tokens_a_tile) - 1) * tokens_a_tile
    every_key = maximum(shape.keys.padded_length, shape.queries.padded_length) + _KEYS_TO_START_A_TILE
    longest = every_key + tiling.keys  # the diagonal wastes about a block
    return maximum(tiles * (longest - before_last / 2) / gpu.sm_count, longest) / every_key


def packed_heads(shape: AttnShape) -> int:
    """The query heads that share a tile, as packing.cuh lays them out. Their rows must count in an int."""
    return shape.group_size if round_up(shape.queries.rows, STRIP_ROWS) * shape.group_size < 2**30 else 1


def most_query_tiles(shape: AttnShape, tiling: Tiling) -> int:
    queries, packed, strips_a_tile = shape.queries, packed_heads(shape), tiling.queries // STRIP_ROWS
    per_pack = queries.batch * ceil_div(ceil_div(queries.padded_length, STRIP_ROWS) * packed, strips_a_tile)
    if queries.storage is Storage.PACKED:
        strips = (queries.rows // STRIP_ROWS + queries.batch) * packed
        per_pack = minimum(per_pack, strips // strips_a_tile + queries.batch)
    return per_pack * (shape.heads // packed)


def most_tiles(sequences: Sequences, heads: int, rows: int) -> int:
    per_head = sequences.batch * ceil_div(sequences.padded_length, rows)
    if sequences.storage is Storage.PACKED:
        per_head = minimum(per_head, sequences.rows // rows + sequences.batch)
    return per_head * heads


def heads_in_l2(shape: AttnShape, streamed: Sequences, gpu: Gpu) -> int:
    """How many heads of K and V, or of Q and the output's gradient, stay in L2. It is a power of two."""
    typical_length = streamed.bound
    if streamed.storage is Storage.PACKED:
        typical_length = minimum(typical_length, 2 * streamed.rows // maximum(shape.batch, 1))
    head_bytes = 2 * maximum(typical_length, 1) * (shape.head_size + shape.value_size)
    return 1 << maximum(gpu.l2_bytes // 2 // head_bytes, 1).bit_length() - 1


def schedule_fields(param: FusedAttnParam, shape: AttnShape, tiling: Tiling, gpu: Gpu) -> dict[str, object]:
    """Under a causal mask, tiles run longest first within sections of heads whose K and V stay in L2."""
    has_later_tiles, packed = most_query_tiles(shape, tiling) > gpu.sm_count, packed_heads(shape)
    if not is_banded(param):
        # In a fixed stride, the tiles that are not full could all fall to the same SMs.
        rows = round_up(shape.queries.padded_length, STRIP_ROWS) * packed
        full_tiles, leftover = divmod(round_up(rows, 64), tiling.queries)
        is_uneven = shape.queries.is_ragged or shape.keys.is_ragged or bool(full_tiles and leftover)
        return {"heads_a_section": 1, "dynamic": is_uneven and has_later_tiles}
    packs = heads_in_l2(shape, shape.keys, gpu) * (shape.group_size // packed)
    return {"heads_a_section": packs, "dynamic": has_later_tiles}
