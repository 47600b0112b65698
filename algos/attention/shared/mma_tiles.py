"""The host side of mma_tiles.cuh."""

from ....handle.layout import ceil_div, round_up
from ....handle.symbols import maximum
from ....opr.attention.sequences import Sequences, Storage

BLOCK_ROWS, BLOCK_THREADS = 64, 128


def tile_bytes(rows: int, *widths: int) -> int:
    """Of one padded tile for each width."""
    return sum(2 * rows * (round_up(width, 16) + 8) for width in widths)


def count_tiles(sequences: Sequences, heads: int) -> int:
    if sequences.storage is Storage.PACKED:
        return heads * (sequences.rows // BLOCK_ROWS + maximum(sequences.batch, 1))
    return heads * sequences.batch * ceil_div(sequences.rows, BLOCK_ROWS)
