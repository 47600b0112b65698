"""The shape of split_kv's blocks and grid. Pure functions of the problem and the GPU, and never of the batch."""

import math
from dataclasses import dataclass

from ...handle.cuda.handle import Gpu
from ...handle.cuda.stream_state import COUNTERS
from ...handle.dtype import float32
from ...handle.layout import TensorLayout, ceil_div, round_up
from ...opr.cache_window import CacheWindow
from ...opr.rules import Layouts

TILE_TOKENS = 16
_DRAM_ACCESS_BYTES = 64
# (warps, stages), the most preferred first.
_RINGS = ((16, 3), (8, 4), (8, 3), (4, 3), (4, 2), (2, 2), (1, 2))
_BUSY_ENOUGH = 0.8


@dataclass(frozen=True)
class Geometry:
    warps: int
    stages: int
    row_tiles: int
    """Tiles of 8 rows, where a row is one query of one head."""
    block_heads: int
    """The KV heads that one block reads."""
    blocks_an_sm: int = 1

    def shared_bytes(self, layouts: Layouts) -> int:
        q, keys, values = layouts["q"], layouts["k_cache"], layouts["v_cache"]
        ring, rows = self.stages * (_tile_bytes(keys) + _tile_bytes(values)), 8 * self.row_tiles
        for_queries = self.block_heads * rows * (q.shape[3] + 8) * q.dtype.itemsize
        return self.warps * max(ring, rows * record_bytes(values.shape[3])) + round_up(for_queries, 128)

    def team(self, window: CacheWindow) -> tuple[int, int]:
        """The blocks that cover every row of a token: runs of KV heads by runs of rows."""
        rows = window.queries * window.group_size
        return window.cache.kv_heads // self.block_heads, ceil_div(rows, 8 * self.row_tiles)

    def teams(self, window: CacheWindow, gpu: Gpu) -> int:
        """As many as are resident at once; more, in several waves, if those would leave much of the GPU idle."""
        size, resident = math.prod(self.team(window)), self.blocks_an_sm * gpu.sm_count
        for waves in range(1, COUNTERS // resident + 1):
            teams = waves * resident // size
            if teams * size >= _BUSY_ENOUGH * waves * resident:
                return teams
        return 1


def record_bytes(value_size: int) -> int:
    return 4 * value_size + 16


def head_bytes(cache: TensorLayout) -> int:
    return cache.shape[3] * cache.dtype.itemsize


def _tile_bytes(cache: TensorLayout) -> int:
    columns = ceil_div(head_bytes(cache), 16)
    return TILE_TOKENS * 16 * (columns if columns % 8 == 0 else columns | 1)


def choose_geometry(window: CacheWindow, layouts: Layouts, gpu: Gpu) -> Geometry:
    cache, rows = window.cache, window.queries * window.group_size
    registers_a_row_tile = cache.value_size // 4 + cache.head_size // 8 + 12
    options = (1,) if layouts["q"].dtype == float32 else (1, 2, 4)
    row_tiles = max(n for n in options if n == 1 or (4 * n < rows and n * registers_a_row_tile <= 160))
    # Heads that share a DRAM access are read by one block at one time, or that access would be made twice.
    common_bytes = math.gcd(_DRAM_ACCESS_BYTES, *(head_bytes(layouts[name]) for name in ("k_cache", "v_cache")))
    neighbours = math.gcd(_DRAM_ACCESS_BYTES // common_bytes, cache.kv_heads, 4)
    # 16 warps leave each thread 128 registers.
    most_warps = 16 if row_tiles * registers_a_row_tile <= 60 else 8
    geometries = (Geometry(warps, stages, row_tiles, min(neighbours, warps)) for warps, stages in _RINGS)
    return next(
        each for each in geometries if each.warps <= most_warps and each.shared_bytes(layouts) <= gpu.shared_bytes
    )
