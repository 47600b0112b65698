"""The host side of wgmma_head_start.cuh."""

from ....handle.layout import ceil_div
from ....handle.symbols import maximum
from ....opr.attention.forward import AttnShape, FusedAttnParam
from ...toolkit.divisor import divisor_fields
from ..shared.key_splits import KeySplits
from ..shared.packing import Packing

_HEAD_START_BYTES = 32 << 10
"""For each SM. More would hold up the reads of the warp that picks."""


def head_start_fields(
    param: FusedAttnParam, shape: AttnShape, packing: Packing, tiles: int, splits: KeySplits | None
) -> dict[str, object]:
    """The guess is for one tile a KV head, which meets all its keys and is bound by memory."""
    can_guess = packing.rows_are_heads and param.window_left < 0 and tiles == shape.batch * shape.kv_heads
    return {
        "keys": can_guess * _HEAD_START_BYTES // (2 * (shape.head_size + shape.value_size)),
        "parts": divisor_fields(ceil_div(splits.shares, maximum(tiles, 1)) if splits else 1),
        "kv_heads": divisor_fields(shape.kv_heads),
    }
