"""The host side of dense_order.cuh."""

from ....handle.layout import ceil_div
from ....handle.symbols import maximum
from ...toolkit.divisor import divisor_fields
from .schedule import Schedule


def dense_order(batch: int, heads: int, tiles: int, schedule: Schedule) -> tuple[int, dict[str, object]]:
    """The grid and the fields, for so many `tiles` a head, in sections no smaller than the schedule's."""
    all_heads = maximum(batch * heads, 1)
    sections = maximum(all_heads // maximum(schedule.heads_a_section, schedule.last_heads, 1), 1)
    section_heads = ceil_div(all_heads, sections)
    sizes = {"section_tiles": section_heads * tiles, "section_heads": section_heads, "heads": heads}
    fields = {name: divisor_fields(maximum(size, 1)) for name, size in sizes.items()}
    return ceil_div(batch * heads, section_heads) * section_heads * tiles, {**fields, "tiles": tiles}
