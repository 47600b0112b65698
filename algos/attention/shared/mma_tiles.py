"""The host side of mma_tiles.cuh."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ....handle.cuda.nvrtc import Constant
from ....handle.layout import ceil_div, round_up
from ....handle.symbols import maximum
from ....opr.attention.sequences import Sequences, Storage
from ....opr.core.algorithm import Args, Unavailable

_MOST_SUMMED = 256
"""Of channels, by one warp. They then take half of its registers."""
_NARROWEST_SLICE_BYTES = 256
_BLOCKS = ((64, 1, 2), (64, 2, 1), (64, 1, 1), (32, 4, 1), (32, 2, 1), (16, 4, 1))
"""Rows, slices and blocks to an SM, the best first: eight warps to an SM, and many rows to share each column."""


class Tiling(NamedTuple):
    """A block keeps `rows` of one head, and streams `columns` at a time past them."""

    itemsize: int
    columns: int
    rows: int = 64
    slices: int = 1
    stages: int = 1

    @property
    def threads(self) -> int:
        return 2 * self.rows * self.slices

    @property
    def constants(self) -> dict[str, Constant]:
        return {"BLOCK_ROWS": self.rows, "BLOCK_COLUMNS": self.columns, "SLICES": self.slices}

    @property
    def sliced_product_bytes(self) -> int:
        return 2 * self.threads * self.columns if self.slices > 1 else 16

    def tile_bytes(self, rows: int, *widths: int) -> int:
        """Of one padded tile for each width."""
        return sum(rows * (self.itemsize * round_up(width, 16 * self.slices) + 16) for width in widths)

    def count_tiles(self, sequences: Sequences, heads: int) -> int:
        if sequences.storage is Storage.PACKED:
            return heads * (sequences.rows // self.rows + maximum(sequences.batch, 1))
        return heads * sequences.batch * ceil_div(sequences.rows, self.rows)


def fit_tiling(
    itemsize: int, widest: int, summed: int, steps: Sequence[tuple[int, int]], size: Callable[[Tiling], int], room: int
) -> Tiling | None:
    """The best whose `size` fits in `room`, for heads up to `widest` and sums of `summed` channels a row. `steps` are
    columns and stages, the best first."""
    for rows, slices, blocks in _BLOCKS:
        if summed <= slices * _MOST_SUMMED and (slices == 1 or 2 * itemsize * widest > slices * _NARROWEST_SLICE_BYTES):
            for columns, stages in steps:
                if blocks * size(tiling := Tiling(itemsize, columns, rows, slices, stages)) <= room:
                    return tiling
    return None


def lacks_room(args: Args[Any]) -> Unavailable:
    return Unavailable(f"heads this wide need more than the GPU's {args.cuda.gpu.shared_bytes} bytes of shared memory")
