"""The host side of packing.cuh."""

from dataclasses import dataclass

from ....handle.layout import ceil_div, round_up
from ....handle.symbols import minimum
from ....opr.attention.forward import AttnShape
from ....opr.attention.sequences import Storage
from ...toolkit.divisor import divisor_fields

STRIP_ROWS = 16


@dataclass(frozen=True)
class Packing:
    heads: int
    """The query heads that share a tile."""
    rows_are_heads: bool = False

    @property
    def tokens_a_strip(self) -> int:
        return 1 if self.rows_are_heads else STRIP_ROWS

    @property
    def abreast(self) -> int:
        """The strips that have the same tokens."""
        return ceil_div(self.heads, STRIP_ROWS) if self.rows_are_heads else self.heads

    def count_strips(self, queries: int) -> int:
        return ceil_div(queries, self.tokens_a_strip) * self.abreast

    def most_tiles(self, shape: AttnShape, rows: int) -> int:
        queries, strips_a_tile = shape.queries, rows // STRIP_ROWS
        per_pack = queries.batch * ceil_div(self.count_strips(queries.padded_length), strips_a_tile)
        if queries.storage is Storage.PACKED:
            strips = (queries.rows // self.tokens_a_strip + queries.batch) * self.abreast
            per_pack = minimum(per_pack, strips // strips_a_tile + queries.batch)
        return per_pack * (shape.heads // self.heads)

    def fields(self) -> dict[str, object]:
        divisors = {"heads": divisor_fields(self.heads), "abreast": divisor_fields(self.abreast)}
        return {**divisors, "rows_are_heads": self.rows_are_heads}


def choose_packing(shape: AttnShape, allows_rows_of_heads: bool) -> Packing:
    """The one with the fewest strips. A pack's rows must count in an int."""
    if round_up(shape.queries.rows, STRIP_ROWS) * shape.group_size >= 2**30:
        return Packing(1)
    by_heads, queries = Packing(shape.group_size, rows_are_heads=True), shape.queries.padded_length
    most_queries = min((shape.group_size - 1) // max(by_heads.abreast, 1), STRIP_ROWS - 1)
    return by_heads if allows_rows_of_heads and 0 < most_queries >= queries else Packing(shape.group_size)
