"""The host side of mma_operands.cuh."""

from collections.abc import Sequence
from functools import partial

from ....opr.attention.forward import AttnShape, FusedAttnParam
from ....opr.core.algorithm import Args
from ..shared.mma_tiles import Tiling, fit_tiling
from .problem import terms_bytes

_ONE_STAGE = ((32, 1), (16, 1))


def operands_bytes(shape: AttnShape, tiling: Tiling) -> int:
    """At least the size of the rows' and the columns' Operands, and of the room for their two products."""
    tokens = tiling.rows + tiling.stages * tiling.columns
    tiles = tiling.tile_bytes(tokens, shape.head_size, shape.value_size)
    return tiles + terms_bytes(tokens, has_extras=True) + 2 * tiling.sliced_product_bytes


def fit_operands(args: Args[FusedAttnParam], steps: Sequence[tuple[int, int]] = _ONE_STAGE) -> Tiling | None:
    """`steps` that end alike give the same slices, so that all of a problem's kernels round its scores alike."""
    shape, itemsize = args.problem, args.layouts["q"].dtype.itemsize
    widest = max(shape.head_size, shape.value_size)
    return fit_tiling(itemsize, widest, widest, steps, partial(operands_bytes, shape), args.cuda.gpu.shared_bytes)


def tiling_for(args: Args[FusedAttnParam], steps: Sequence[tuple[int, int]] = _ONE_STAGE) -> Tiling:
    """For a problem that fits."""
    tiling = fit_operands(args, steps)
    assert tiling
    return tiling
