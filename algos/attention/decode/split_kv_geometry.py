"""The shape of split_kv's blocks and grid. The batch only chooses between two shapes of block."""

import math
from dataclasses import dataclass, replace

from ....handle.cuda.handle import Gpu
from ....handle.cuda.stream_state import COUNTERS
from ....handle.dtype import float32
from ....handle.layout import TensorLayout, ceil_div, round_up
from ....opr.attention.cache_scales import SCALES, is_by_token
from ....opr.attention.cache_window import CacheWindow
from ....opr.core.rules import Layouts

TILE_TOKENS = 16
_LINE_BYTES = 128
# Shorter runs of a token, read by different blocks at different times, cost DRAM bandwidth.
_SHORTEST_RUN_BYTES = 256
# This keeps DRAM busy from one SM. More only delays the first tiles.
_BYTES_IN_FLIGHT = 96 << 10
_BUSY_ENOUGH = 0.8
_MIN_PIECE_HEAD_TILES = 16
_RESERVED_SHARED_BYTES = 1024  # by the driver, for each block
_MOST_BYTES_OF_A_SHORT_STEP = 256 << 10  # for each SM


@dataclass(frozen=True)
class Geometry:
    warps: int
    stages: int
    row_tiles: int
    """Tiles of 8 rows, where a row is one query of one head."""
    block_heads: int
    """The KV heads that one block reads, which are adjacent in memory."""
    blocks_an_sm: int = 1
    """The most that fit."""

    @property
    def min_piece_tiles(self) -> int:
        return max(_MIN_PIECE_HEAD_TILES // self.block_heads, 4)

    @property
    def pieces_at_once(self) -> int:
        """As many as a merging thread has registers for."""
        return 16 if self.row_tiles == 1 and self.warps * self.blocks_an_sm <= 8 else 8

    def shared_bytes(self, layouts: Layouts) -> int:
        q, keys, values = layouts["q"], layouts["k_cache"], layouts["v_cache"]
        scales = self.block_heads * 2 * TILE_TOKENS * 4 * any(is_by_token(layouts, name) for name in SCALES)
        ring = self.stages * (self._tile_bytes(keys) + self._tile_bytes(values) + scales)
        rows = self.block_heads * 8 * self.row_tiles
        for_crews = self.warps // self.block_heads * max(ring, rows * record_bytes(values.shape[3]))
        return for_crews + round_up(rows * (q.shape[3] + 8) * q.dtype.itemsize + 8, 128)

    def _tile_bytes(self, cache: TensorLayout) -> int:
        columns = self.block_heads * ceil_div(head_bytes(cache), 16)
        return TILE_TOKENS * 16 * (columns if columns % 8 == 0 else columns | 1)

    def team(self, window: CacheWindow) -> tuple[int, int]:
        """The blocks that cover every row of a token: runs of KV heads by runs of rows."""
        return window.cache.kv_heads // self.block_heads, ceil_div(window.rows_a_head, 8 * self.row_tiles)

    def teams(self, window: CacheWindow, gpu: Gpu) -> int:
        """A second block on an SM hides the first one's start and merge, but slows down a lone piece."""
        few = self._teams(window, gpu, 1)
        added = max(self._teams(window, gpu, self.blocks_an_sm) - few, 0)
        return few + added * (window.cache.batch > few)  # a branch would cost a trace

    def _teams(self, window: CacheWindow, gpu: Gpu, blocks_an_sm: int) -> int:
        """As many as run at once; more, in several waves, if those would leave much of the GPU idle."""
        size, resident = math.prod(self.team(window)), gpu.sm_count * blocks_an_sm
        for waves in range(1, COUNTERS // resident + 1):
            teams = waves * resident // size
            if teams * size >= _BUSY_ENOUGH * waves * resident:
                return teams
        return 1


def record_bytes(value_size: int) -> int:
    return 4 * value_size + 16


def head_bytes(cache: TensorLayout) -> int:
    return cache.shape[3] * cache.dtype.itemsize


def _heads_read_together(layouts: Layouts) -> int:
    """The fewest heads that make a long enough run of whole cache lines, or as near to that as the layout allows."""
    caches = [layouts["k_cache"], layouts["v_cache"]]
    if any(cache.strides[2] != cache.shape[3] or head_bytes(cache) % 16 for cache in caches):
        return 1
    sizes = [head_bytes(cache) for cache in caches]
    heads = _LINE_BYTES // math.gcd(_LINE_BYTES, *sizes)
    return math.gcd(heads if heads * min(sizes) >= _SHORTEST_RUN_BYTES else 2 * heads, caches[0].shape[2], 8)


def usual_geometry(window: CacheWindow, layouts: Layouts, gpu: Gpu) -> Geometry:
    """For steps that DRAM bounds. A block reads long runs of a token, and uses them for many rows."""
    options = (1,) if layouts["q"].dtype == float32 else (1, 2, 4)
    rows, registers = window.rows_a_head, _registers_a_row_tile(window)
    row_tiles = max(n for n in options if n == 1 or (4 * n < rows and n * registers <= 160))
    return _fit(window, layouts, gpu, row_tiles, _heads_read_together(layouts))


def fine_geometry(window: CacheWindow, layouts: Layouts, gpu: Gpu) -> Geometry:
    """For short steps, which are quicker on more blocks that each have less to merge."""
    return _fit(window, layouts, gpu, 1, 1)


def is_short(window: CacheWindow, layouts: Layouts, gpu: Gpu) -> bool:
    cache = window.cache
    blocks = cache.batch * cache.kv_heads * ceil_div(window.rows_a_head, 8)
    token_bytes = head_bytes(layouts["k_cache"]) + head_bytes(layouts["v_cache"])
    read = blocks * cache.capacity * token_bytes
    return (blocks <= gpu.sm_count) & (read <= _MOST_BYTES_OF_A_SHORT_STEP * gpu.sm_count)


def _registers_a_row_tile(window: CacheWindow) -> int:
    return window.cache.value_size // 4 + window.cache.head_size // 8 + 12


def _fit(window: CacheWindow, layouts: Layouts, gpu: Gpu, row_tiles: int, heads: int) -> Geometry:
    tile_bytes = TILE_TOKENS * (head_bytes(layouts["k_cache"]) + head_bytes(layouts["v_cache"]))
    # 16 warps on an SM leave each thread 128 registers. Small tiles need them in one block, to hide their arithmetic.
    fits_16_warps = row_tiles * _registers_a_row_tile(window) <= 60
    most_warps = 16 if tile_bytes < 4096 and fits_16_warps else 8
    geometries = (
        Geometry(warps, stages, row_tiles, min(heads, warps))
        for warps in (16, 8, 4, 2, 1)
        for stages in (4, 3, 2)
        if warps <= most_warps and (stages == 2 or (stages - 1) * warps * tile_bytes < _BYTES_IN_FLIGHT)
    )
    geometry = next(each for each in geometries if each.shared_bytes(layouts) <= gpu.shared_bytes)
    fits_twice = 2 * geometry.shared_bytes(layouts) + _RESERVED_SHARED_BYTES <= gpu.shared_bytes
    return replace(geometry, blocks_an_sm=2) if geometry.warps == 8 and fits_16_warps and fits_twice else geometry
