"""The passes of the mma kernel, and their tile sizes. They depend on no length."""

from functools import partial

from ....handle.dtype import HALF_FLOATS
from ....opr.attention.forward import FusedAttnParam
from ....opr.core.algorithm import Args
from ..shared.mma_tiles import Tiling, best_for, count_places, count_slices
from .mma_operands import operands_bytes, tiling_for
from .problem import Pass, applies_rules, main_passes


def _has_narrow_halves(args: Args[FusedAttnParam]) -> bool:
    return args.layouts["q"].dtype in HALF_FLOATS and count_slices(args) == 1


def _is_plain(args: Args[FusedAttnParam]) -> bool:
    """Other problems leave no registers for two strips."""
    return not (args.param.has_dropout or applies_rules(args, args.problem))


def passes_of(args: Args[FusedAttnParam]) -> list[Pass]:
    has_roles = _has_narrow_halves(args) and _is_plain(args)
    return main_passes(args, args.problem, 2 if has_roles else count_slices(args))


def _measured_tilings(args: Args[FusedAttnParam], sweep: Pass) -> list[Tiling]:
    """For 16-bit heads that are not sliced, the best first."""
    shape, tall = args.problem, partial(Tiling, 2, rows=128, stages=2)
    summed = sweep.summed_width(shape)
    if not _is_plain(args):
        return [tall(64 if summed <= 128 else 32)]
    if summed <= 128:
        most = 64 if summed <= 64 and not sweep.has_key_rows else 32
        return [tall(most, warp_strips=2), tall(32, warp_strips=2), tall(64)]
    if sweep is not Pass.KEYS_AND_VALUES:
        return [Tiling(2, 32), tall(32, stages=1)]
    if max(shape.head_size, shape.value_size) <= 128:
        return [tall(64, warp_strips=2, roles=2), Tiling(2, 32, stages=2, warp_strips=2, roles=2)]
    return [Tiling(2, 32, stages=2, roles=2), Tiling(2, 32, rows=32, roles=2)]


def tiling_of(args: Args[FusedAttnParam], sweep: Pass) -> Tiling:
    size = partial(operands_bytes, args.problem, sweep)
    if _has_narrow_halves(args) and (measured := best_for(args.cuda.gpu, _measured_tilings(args, sweep), size)):
        return measured
    # A second block on the SM hides a load as well as a second stage does, and sliced tiles leave no room for one.
    return tiling_for(args, sweep, [(32, 2), *[(32, 1)] * (count_slices(args) == 1), (16, 2), (16, 1)])


def places_of(args: Args[FusedAttnParam], sweep: Pass, tiling: Tiling) -> int:
    return count_places(tiling, partial(operands_bytes, args.problem, sweep), args.cuda.gpu)
