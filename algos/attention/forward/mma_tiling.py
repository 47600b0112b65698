"""Tile sizes for the mma kernel. They depend on the dtype, the head sizes and the GPU, and on no length."""

from functools import partial

from ....handle.dtype import HALF_FLOATS
from ....opr.attention.forward import AttnShape, FusedAttnParam
from ....opr.core.algorithm import Args
from ..shared.mma_tiles import Tiling, best_for, count_slices, first_to_fill, fit_tiling

_OTHER_BYTES = 512  # the tile and its strips
# For 16-bit heads, the best first.
_NARROW = Tiling(2, 64, rows=128, stages=2, warp_strips=2)
_USUAL = Tiling(2, 32, rows=128, stages=2, warp_strips=2)
_THRIFTY = _USUAL._replace(stages=1)
_WIDE = [Tiling(2, columns, rows) for columns in (64, 32) for rows in (64, 128)]


def shared_bytes(shape: AttnShape, tiling: Tiling) -> int:
    a_stage = tiling.tile_bytes(tiling.columns, shape.head_size, shape.value_size) + 4 * tiling.columns
    others = tiling.sliced_product_bytes + _OTHER_BYTES
    return tiling.tile_bytes(tiling.rows, shape.head_size) + tiling.stages * a_stage + others


def find_tiling(args: Args[FusedAttnParam]) -> Tiling | None:
    shape, gpu, size = args.problem, args.cuda.gpu, partial(shared_bytes, args.problem)
    if args.layouts["q"].dtype not in HALF_FLOATS or count_slices(args) > 1:
        return fit_tiling(args, [(32, 1), (16, 1)], size)
    widest = 96 if gpu.sm == 90 else 128  # compiled for Hopper, two strips of wider heads spill
    of_two_strips = [_NARROW] * (shape.value_size <= 64) + [_USUAL] * (shape.value_size <= widest)
    of_two_strips += [_THRIFTY] * (max(shape.head_size, shape.value_size) <= widest)
    return first_to_fill(of_two_strips, size, gpu) or best_for(gpu, _WIDE, size)


def shortened(tiling: Tiling) -> Tiling:
    """With half the rows, which leave room for a second stage. Its blocks of keys, and so its bits, are the same."""
    return tiling._replace(rows=tiling.rows // 2, warp_strips=1, stages=2)
