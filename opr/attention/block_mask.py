"""CreateBlockMask, and where the parts of a block mask lie in its buffer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ...handle.dtype import DType, int32
from ...handle.errors import ArgumentError
from ...handle.layout import TensorLayout, ceil_div, round_up
from ...handle.symbols import maximum, minimum
from ..core.operator import Deduction, register_operator
from ..core.param import Param
from ..core.rules import Layouts, require, require_dtype
from .functions import Function, trace_mask
from .scores import TABLES
from .sequences import MAX_TOKENS, Sequences, Storage
from .tables import TableOperator, check_tables

if TYPE_CHECKING:
    from .forward import AttnShape, FusedAttnParam

SIDE = 128
"""A block's queries, and its keys."""
WORDS_A_SLOT = SIDE * SIDE // 32
FULL_BLOCK, BLOCK_WITHOUT_BITS = -1, -2
MOST_SLOTS = 1 << 14
"""The blocks that get bits, unless there is room for all. They take 32 MiB for each kind of list."""
MOST_ENTRIES = 1 << 27
_COUNTER_WORDS = 4


class Lists(NamedTuple):
    """Those of the queries' tiles, or of the keys'. The first four are offsets in words."""

    bits: int
    entries: int
    counts: int
    order: int
    capacity: int
    tiles_a_head: int
    tiles_a_sequence: int
    """0 if the sequences share their lists, or are packed."""


@dataclass(frozen=True)
class MaskGeometry:
    """The buffer has a counter, and then for each kind of list its bits, entries, counts and order."""

    queries: Sequences
    keys: Sequences
    heads: int
    """That have lists of their own, as the next are sequences."""
    sequences: int
    most_slots: int
    has_key_lists: bool = True

    @classmethod
    def of(cls, mask_mod: Function | None, queries: Sequences, keys: Sequences, heads: int) -> "MaskGeometry":
        """What the function does not tell apart is shared."""
        by_batch = queries.is_ragged or keys.is_ragged or (mask_mod is not None and mask_mod.reads("batch"))
        by_head = mask_mod is not None and mask_mod.reads("head")
        return cls(queries, keys, heads if by_head else 1, queries.batch if by_batch else 1, MOST_SLOTS)

    @classmethod
    def of_sizes(cls, mask_mod: Function, batch: int, heads: int, queries: int, keys: int) -> "MaskGeometry":
        """For dense sequences."""
        rows, columns = (Sequences(Storage.DENSE, batch, count, count) for count in (queries, keys))
        return cls.of(mask_mod, rows, columns, heads)

    def tiles(self, rows: Sequences) -> int:
        """Of one head."""
        if rows.storage is Storage.PACKED:
            return rows.rows // SIDE + rows.batch
        return self.sequences * ceil_div(rows.rows, SIDE)

    @property
    def sides(self) -> list[tuple[Sequences, Sequences]]:
        """The rows and the columns of each kind of list."""
        return [(self.queries, self.keys), (self.keys, self.queries)][: 1 + self.has_key_lists]

    def entries(self, rows: Sequences, columns: Sequences) -> int:
        return self.heads * self.tiles(rows) * _capacity(columns)

    @property
    def blocks(self) -> int:
        return self.entries(self.queries, self.keys)

    @property
    def slots(self) -> int:
        return minimum(self.blocks, self.most_slots)

    @property
    def may_lack_bits(self) -> bool:
        return bool(self.blocks > self.most_slots)

    @property
    def fits(self) -> bool:
        return all(self.entries(*side) <= MOST_ENTRIES for side in self.sides)

    def _parts(self, rows: Sequences, columns: Sequences) -> list[int]:
        """The words of one kind of list's bits, entries, counts and order."""
        parts = self.slots * WORDS_A_SLOT, 2 * self.entries(rows, columns), *[self.heads * self.tiles(rows)] * 2
        return [round_up(words, 4) for words in parts]

    @property
    def words(self) -> int:
        """Unlike `lay_out`, it takes sizes that are torch's symbols."""
        return _COUNTER_WORDS + sum(words for side in self.sides for words in self._parts(*side))

    def lay_out(self) -> tuple[list[Lists], TensorLayout]:
        found, end = [], _COUNTER_WORDS
        for rows, columns in self.sides:
            tiles, offsets = self.tiles(rows), []
            for words in self._parts(rows, columns):
                offsets.append(end)
                end = end + words
            is_apart = rows.storage is not Storage.PACKED and self.sequences > 1
            found.append(Lists._make((*offsets, _capacity(columns), tiles, ceil_div(rows.rows, SIDE) * is_apart)))
        return found, TensorLayout((end,), int32)


def _capacity(columns: Sequences) -> int:
    return maximum(ceil_div(columns.padded_length, SIDE), 1)


def check_block_mask(param: "FusedAttnParam", shape: "AttnShape", layouts: Layouts) -> None:
    if "block_mask" not in layouts:
        return
    require(param.mask_mod is not None, layouts, "block_mask", "it needs the mask_mod that it was made from")
    is_dense = not (shape.queries.is_ragged or shape.keys.is_ragged)
    require(is_dense, layouts, "block_mask", "it is for dense sequences without lengths; leave it out")
    require_dtype(layouts, "block_mask", int32)
    expected = MaskGeometry.of(param.mask_mod, shape.queries, shape.keys, shape.heads).lay_out()[1]
    if layouts["block_mask"].shape != expected.shape:
        sizes = f"batch={shape.batch}, heads={shape.heads}, queries={shape.queries.rows}, keys={shape.keys.rows}"
        require(False, layouts, "block_mask", f"it must be {expected}, from CreateBlockMask with {sizes}")
    _require_whole_words(layouts)


def _require_whole_words(layouts: Layouts) -> None:
    if "block_mask" in layouts:
        rule = "it must be contiguous and aligned to 16 bytes"
        require(layouts["block_mask"].has_aligned_rows(16), layouts, "block_mask", rule)


@dataclass(frozen=True, kw_only=True)
class CreateBlockMaskParam(Param):
    lengths = ("batch", "queries", "keys")
    holders = ("mask_mod",)

    mask_mod: Function | None = None
    batch: int = 1
    heads: int = 1
    queries: int = 0
    keys: int = 0

    def __post_init__(self) -> None:
        if self.mask_mod is not None:
            object.__setattr__(self, "mask_mod", trace_mask(self.mask_mod))
        super().__post_init__()

    @property
    def table_names(self) -> tuple[str, ...]:
        return self.mask_mod.tables if self.mask_mod else ()

    def check(self) -> None:
        self.require_range("batch heads", 0)
        self.require_range("queries keys", 0, MAX_TOKENS)


@register_operator
class CreateBlockMask(TableOperator[CreateBlockMaskParam]):
    """Which blocks of 128 queries and keys a `mask_mod` hides, shows, or shows in part, and how. Attention builds this
    itself unless it is given one, so it is for a mask that several calls share."""

    Param = CreateBlockMaskParam
    inputs = ()
    keyword_inputs = TABLES
    outputs = ("block_mask",)

    @classmethod
    def deduce(cls, param: CreateBlockMaskParam, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduction:
        if param.mask_mod is None:
            raise ArgumentError("mask_mod is None; CreateBlockMask needs one")
        check_tables(param, layouts)
        _require_whole_words(layouts)
        geometry = MaskGeometry.of_sizes(param.mask_mod, param.batch, param.heads, param.queries, param.keys)
        if not geometry.fits:
            raise ArgumentError(
                f"the mask has {geometry.blocks} blocks of {SIDE} x {SIDE}; the limit is {MOST_ENTRIES}"
            )
        return Deduction(geometry, block_mask=geometry.lay_out()[1])
