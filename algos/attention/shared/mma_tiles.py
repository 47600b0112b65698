"""The host side of mma_tiles.cuh."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ....handle.attribute import Attribute
from ....handle.cuda.handle import Gpu
from ....handle.cuda.nvrtc import Constant
from ....handle.layout import ceil_div, round_up
from ....handle.symbols import maximum
from ....opr.attention.sequences import Sequences, Storage
from ....opr.core.algorithm import Args, Unavailable
from .listing import listing_attribute

_AMPLE_SHARED_BYTES = 160 << 10
_SLICE_BYTES, _THREADS_AN_SM = 512, 256
_RESERVED_BYTES = 1024
"""Of shared memory, for each block."""


class Tiling(NamedTuple):
    """A block keeps `rows` of one head, and streams `columns` at a time past them."""

    itemsize: int
    columns: int
    rows: int = 64
    slices: int = 1
    stages: int = 1
    warp_strips: int = 1
    roles: int = 1

    @property
    def threads(self) -> int:
        return 2 * self.rows * self.slices * self.roles // self.warp_strips

    @property
    def resident(self) -> int:
        """The blocks that an SM has registers for."""
        return _THREADS_AN_SM // self.threads

    @property
    def constants(self) -> dict[str, Constant]:
        sizes = {"BLOCK_ROWS": self.rows, "BLOCK_COLUMNS": self.columns, "STAGES": self.stages}
        return {**sizes, "WARP_STRIPS": self.warp_strips, "SLICES": self.slices, "ROLES": self.roles}

    @property
    def sliced_product_bytes(self) -> int:
        return 4 * self.rows * self.slices * self.columns if self.slices > 1 else 0

    def tile_bytes(self, rows: int, *widths: int) -> int:
        """Of one tile for each width."""
        return sum(rows * self.itemsize * round_up(width, 32 * self.slices) for width in widths)

    def count_tiles(self, sequences: Sequences, heads: int) -> int:
        """As `find_tile` numbers them."""
        if sequences.storage is Storage.PACKED:
            return heads * (sequences.rows // self.rows + maximum(sequences.batch, 1))
        return heads * sequences.batch * ceil_div(sequences.rows, self.rows)


class Variant(NamedTuple):
    """A configuration of `mma`."""

    is_listed: bool
    is_split: bool
    is_short: bool = False
    """Whether its tiles have half the rows, for a problem with few."""

    def __str__(self) -> str:
        return "-".join(["listed"] * self.is_listed + ["short"] * self.is_short + ["split"] * self.is_split) or "whole"

    def attribute(self, args: Args[Any]) -> Attribute:
        """What it adds to the algorithm's."""
        return Attribute.ACCURACY_DEPEND_ON_BATCH if self.is_split else listing_attribute(args, self.is_listed)


Size = Callable[[Tiling], int]
"""The shared memory that a kernel needs."""


def _count_resident(tiling: Tiling, size: Size, room: int) -> int:
    return min(tiling.resident, (room + _RESERVED_BYTES) // (size(tiling) + _RESERVED_BYTES))


def count_places(tiling: Tiling, size: Size, gpu: Gpu) -> int:
    """The tiles that run at once."""
    return gpu.sm_count * _count_resident(tiling, size, gpu.shared_bytes + gpu.unoffered_shared_bytes)


def first_to_fill(tilings: Iterable[Tiling], size: Size, gpu: Gpu) -> Tiling | None:
    """The first with shared memory for all the blocks that an SM has registers for."""
    return next((each for each in tilings if _count_resident(each, size, gpu.shared_bytes) == each.resident), None)


def _first_to_fit(tilings: Iterable[Tiling], size: Size, gpu: Gpu) -> Tiling | None:
    return next((each for each in tilings if size(each) <= gpu.shared_bytes), None)


def best_for(gpu: Gpu, tilings: Iterable[Tiling], size: Size) -> Tiling | None:
    """GPUs with little shared memory also have tensor cores so slow that four warps should keep them busy."""
    return (first_to_fill if gpu.shared_bytes >= _AMPLE_SHARED_BYTES else _first_to_fit)(tilings, size, gpu)


def count_slices(args: Args[Any]) -> int:
    """They decide how scores are rounded, on which all kernels of both passes must agree."""
    head_bytes = args.layouts["q"].dtype.itemsize * max(args.problem.head_size, args.problem.value_size)
    if head_bytes <= _SLICE_BYTES:
        return 1
    return 2 if head_bytes <= 2 * _SLICE_BYTES and args.cuda.gpu.shared_bytes >= _AMPLE_SHARED_BYTES else 4


def fit_tiling(args: Args[Any], steps: Sequence[tuple[int, int]], size: Size) -> Tiling | None:
    """For any dtype and heads. `steps` are columns and stages, the best first."""
    itemsize, slices, gpu = args.layouts["q"].dtype.itemsize, count_slices(args), args.cuda.gpu
    for rows in (each for each in (64, 32, 16) if each * slices <= 128):
        tilings = [Tiling(itemsize, columns, rows, slices, stages) for columns, stages in steps]
        if found := first_to_fill(tilings, size, gpu) or _first_to_fit(tilings, size, gpu):
            return found
    return None


def lacks_room(args: Args[Any]) -> Unavailable:
    return Unavailable(f"heads this wide need more than the GPU's {args.cuda.gpu.shared_bytes} bytes of shared memory")
