"""The order of a pass's tiles."""

from ....handle.layout import ceil_div
from ....handle.symbols import maximum
from ..forward.tiles import heads_in_l2, is_banded
from ..shared.listing import Masking
from ..shared.schedule import Schedule
from .problem import Pass


def schedule_for(masking: Masking, sweep: Pass, rows: int, parts: int, places: int) -> Schedule:
    """Under a mask, tiles run longest first within sections of heads whose columns stay in L2."""
    shape, gpu = masking.args.problem, masking.args.cuda.gpu
    if not (is_banded(masking.args.param) or masking.is_listed):
        return Schedule(1, dynamic=shape.queries.is_ragged or shape.keys.is_ragged)
    if not sweep.has_key_rows:
        return Schedule(heads_in_l2(shape, shape.keys, rows, gpu) * shape.group_size)
    # A last section of too few tiles would end on a long one, and a tile is as long as its group is large.
    enough = ceil_div(3 * places * shape.group_size, ceil_div(maximum(shape.keys.bound, 1), rows))
    heads, in_l2 = maximum(shape.batch * shape.kv_heads, 1), heads_in_l2(shape, shape.queries, rows, gpu)
    sections = maximum(heads // maximum(in_l2 // shape.group_size, enough), 1)
    return Schedule(parts * ceil_div(heads, sections))
