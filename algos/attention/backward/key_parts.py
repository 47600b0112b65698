"""The host side of key_parts.cuh: into how many parts a tile of keys is cut, and where they leave their sums."""

from functools import lru_cache
from typing import Any

from ....handle.dtype import float32
from ....handle.layout import TensorLayout, ceil_div, round_up
from ....handle.symbols import gcd, lifted, minimum
from ....opr.attention.forward import AttnShape, FusedAttnParam
from ....opr.core.algorithm import Tensors
from ..forward.tiles import is_banded, most_tiles
from .problem import outer_length

_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_AMPLE_TILES_AN_SM = 8
"""With so many, none waits long for the last. It also bounds the parts' workspace."""
# Measured, as the queries that a tile of keys meets in as long a time.
_TO_START_A_TILE, _TO_MERGE_A_PART, _TO_START_MERGING = 160, 200, 130


def count_key_parts(param: FusedAttnParam, shape: AttnShape, tile_keys: int, sm_count: int) -> int:
    tiles, queries = most_tiles(shape.keys, shape.kv_heads, tile_keys), shape.queries
    if tiles >= _AMPLE_TILES_AN_SM * sm_count:
        return 1
    # Without max_seqlen_q, a packed batch's bound is that of all its tokens.
    longest, typical = minimum(queries.padded_length, 3 * queries.even_length), queries.even_length
    if param.window_left >= 0 and param.keys_after >= 0:
        longest, typical = (minimum(n, param.window_left + param.keys_after + tile_keys) for n in (longest, typical))
    elif is_banded(param):
        typical -= minimum(typical, shape.keys.even_length) // 2
    return _quickest_count(tiles, longest * shape.group_size, typical * shape.group_size, sm_count)


@lifted
@lru_cache(maxsize=256)
def _quickest_count(tiles: int, longest: int, typical: int, sm_count: int) -> int:
    def time(count: int) -> float:
        fixed = _TO_START_A_TILE + _TO_MERGE_A_PART * (count > 1)
        # Equal parts run in waves. Unequal ones run longest first, and the short ones fill the gaps.
        turns = ceil_div(tiles * count, sm_count) if longest == typical else tiles * count / sm_count + 0.25
        return max(turns * (typical / count + fixed), longest / count + fixed) + _TO_START_MERGING * (count > 1)

    return min((count for count in _COUNTS if tiles * count <= 2 * _AMPLE_TILES_AN_SM * sm_count), key=time)


def key_parts_layout(k: TensorLayout, shape: AttnShape, count: int) -> TensorLayout:
    width = round_up(shape.head_size, 16) + round_up(shape.value_size, 16)
    return TensorLayout((count, outer_length(k), shape.keys.rows, shape.kv_heads, width), float32)


def dealing_fields(shape: AttnShape, parts: int) -> dict[str, Any]:
    """Parts take different query heads as far as they can, and then different runs of queries."""
    head_parts = gcd(parts, shape.group_size)
    return {"heads_a_part": shape.group_size // head_parts, "runs": parts // head_parts}


def key_parts_fields(tensors: Tensors) -> dict[str, object]:
    sums = tensors.get("key_parts")
    return {"sums": sums, "count": sums.shape[0] if sums else 1}
