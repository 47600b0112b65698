"""The host side of mma_operands.cuh."""

from collections.abc import Sequence
from functools import partial

from ....opr.attention.forward import AttnShape, FusedAttnParam
from ....opr.core.algorithm import Args
from ..shared.mma_tiles import Tiling, fit_tiling
from .problem import Pass, terms_bytes

_ONE_STAGE = ((32, 1), (16, 1))
_ALIGNMENT_BYTES = 128
"""At most so many follow each side's operands, and the room for the products."""


def operands_bytes(shape: AttnShape, sweep: Pass, tiling: Tiling) -> int:
    """At least the size of the rows' and the columns' Operands, and of the room for their products."""

    def side(tokens: int, has_queries: bool) -> int:
        widths = (shape.head_size, shape.value_size) if has_queries or sweep is not Pass.VALUES else (shape.head_size,)
        terms = terms_bytes(tokens, has_extras=sweep is not Pass.QUERIES) if has_queries else 0
        return tiling.tile_bytes(tokens, *widths) + terms + _ALIGNMENT_BYTES

    sides = side(tiling.rows, not sweep.has_key_rows) + tiling.stages * side(tiling.columns, sweep.has_key_rows)
    handed_over = 4 * tiling.rows * tiling.columns * (tiling.roles - 1)
    return sides + handed_over + 2 * tiling.sliced_product_bytes + _ALIGNMENT_BYTES


def fit_operands(
    args: Args[FusedAttnParam], sweep: Pass, steps: Sequence[tuple[int, int]] = _ONE_STAGE
) -> Tiling | None:
    return fit_tiling(args, steps, partial(operands_bytes, args.problem, sweep))


def tiling_for(args: Args[FusedAttnParam], sweep: Pass, steps: Sequence[tuple[int, int]] = _ONE_STAGE) -> Tiling:
    """For a problem that fits."""
    tiling = fit_operands(args, sweep, steps)
    assert tiling
    return tiling
