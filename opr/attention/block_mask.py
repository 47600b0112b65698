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
"""The side of a block of a block mask, in queries and in keys."""
WORDS_A_SLOT = SIDE * SIDE // 32
"""The 32-bit words of one slot, which has a bit for each score of a partly hidden block."""
FULL_BLOCK = -1
"""The slot number of a block that the mask shows whole."""
BLOCK_WITHOUT_BITS = -2
"""The slot number of a partly hidden block that got no slot, and so is masked score by score."""
MOST_SLOTS = 1 << 14
"""The blocks that get bits, unless there is room for all. They take 32 MiB for each kind of list."""
MOST_ENTRIES = 1 << 27
_COUNTER_WORDS = 4


class Lists(NamedTuple):
    """Where a block mask keeps the lists of visible blocks for the tiles of queries, or for those of keys.

    A tile is `SIDE` consecutive queries or keys. Offsets are in 32-bit words from the start of the buffer.

    Attributes:
        bits: The offset of the slots, each of which has the bits of one partly hidden block.
        entries: The offset of the lists. An entry is two words: a block's index and its slot number.
        counts: The offset of the lists' lengths, one for each tile.
        order: The offset of each sequence's tiles, sorted by the lengths of their lists.
        capacity: The entries that one list has room for.
        tiles_a_head: The tiles of one head, over all sequences.
        tiles_a_sequence: The tiles of one sequence, or 0 if the sequences share their lists or are packed.
    """

    bits: int
    entries: int
    counts: int
    order: int
    capacity: int
    tiles_a_head: int
    tiles_a_sequence: int


@dataclass(frozen=True)
class MaskGeometry:
    """The sizes of a block mask, and the layout of its int32 buffer: `args.problem` of `CreateBlockMask`.

    The buffer has a counter, then the `Lists` of the query tiles, then those of the key tiles.

    Attributes:
        queries: The query sequences.
        keys: The key sequences.
        heads: The heads that have lists of their own; 1 if all share them.
        sequences: The sequences that have lists of their own; 1 if all share them.
        most_slots: The limit on the number of partly hidden blocks whose bits are stored.
        has_key_lists: Whether the key tiles have lists too, as the backward pass needs.
    """

    queries: Sequences
    keys: Sequences
    heads: int
    sequences: int
    most_slots: int
    has_key_lists: bool = True

    @classmethod
    def of(cls, mask_mod: Function | None, queries: Sequences, keys: Sequences, heads: int) -> "MaskGeometry":
        """The geometry for a mask function. Heads and sequences that it does not tell apart share their lists."""
        by_batch = queries.is_ragged or keys.is_ragged or (mask_mod is not None and mask_mod.reads("batch"))
        by_head = mask_mod is not None and mask_mod.reads("head")
        return cls(queries, keys, heads if by_head else 1, queries.batch if by_batch else 1, MOST_SLOTS)

    @classmethod
    def of_sizes(cls, mask_mod: Function, batch: int, heads: int, queries: int, keys: int) -> "MaskGeometry":
        """Like `of`, for dense sequences of fixed lengths."""
        rows, columns = (Sequences(Storage.DENSE, batch, count, count) for count in (queries, keys))
        return cls.of(mask_mod, rows, columns, heads)

    def tiles(self, rows: Sequences) -> int:
        """The number of tiles that `rows` makes in one head."""
        if rows.storage is Storage.PACKED:
            return rows.rows // SIDE + rows.batch
        return self.sequences * ceil_div(rows.rows, SIDE)

    @property
    def sides(self) -> list[tuple[Sequences, Sequences]]:
        """The rows and columns of each set of lists: queries by keys, then with `has_key_lists` keys by queries."""
        return [(self.queries, self.keys), (self.keys, self.queries)][: 1 + self.has_key_lists]

    def entries(self, rows: Sequences, columns: Sequences) -> int:
        """The number of entries that the lists of one of the `sides` have room for."""
        return self.heads * self.tiles(rows) * _capacity(columns)

    @property
    def blocks(self) -> int:
        """The number of blocks, hidden ones included."""
        return self.entries(self.queries, self.keys)

    @property
    def slots(self) -> int:
        """The number of blocks whose bits there is room for."""
        return minimum(self.blocks, self.most_slots)

    @property
    def may_lack_bits(self) -> bool:
        """Whether there are more blocks than slots, so that some may be `BLOCK_WITHOUT_BITS`."""
        return bool(self.blocks > self.most_slots)

    @property
    def fits(self) -> bool:
        """Whether each set of lists is within the limit of 2^27 entries."""
        return all(self.entries(*side) <= MOST_ENTRIES for side in self.sides)

    def _parts(self, rows: Sequences, columns: Sequences) -> list[int]:
        """The words of one kind of list's bits, entries, counts and order."""
        parts = self.slots * WORDS_A_SLOT, 2 * self.entries(rows, columns), *[self.heads * self.tiles(rows)] * 2
        return [round_up(words, 4) for words in parts]

    @property
    def words(self) -> int:
        """The length of the buffer, in 32-bit words. Unlike `lay_out`, it works on torch's symbolic sizes."""
        return _COUNTER_WORDS + sum(words for side in self.sides for words in self._parts(*side))

    def lay_out(self) -> tuple[list[Lists], TensorLayout]:
        """The `Lists` of each of the `sides`, and the layout of the whole buffer."""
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
    """Evaluates a mask function once, for several attention calls to share.

    It records which blocks of 128 queries and 128 keys the function hides, shows whole or shows in part. Attention does
    that by itself in every call, unless it gets this operator's output as `block_mask`. It then still needs the same
    `mask_mod` and `tables`.

    Inputs:

    - `tables` (by keyword only): a mapping from names to the arrays that `mask_mod` reads, if it reads any.

    Outputs:

    - `block_mask`: an opaque int32 vector, contiguous and aligned to 16 bytes.

    Parameters of `create_operator`:

    - `mask_mod` (required): a function `(b, h, i, j, ...)`, as for `FusedAttnForward`.
    - `batch=1`, `heads=1`, `queries=0`, `keys=0`: the sizes of the calls that it will serve, which must have dense
      sequences without lengths.

    Raises:
        ArgumentError: `mask_mod` is None or cannot be traced, or the mask has over 2^27 blocks.
        ArgumentTypeError: `tables` does not have exactly the names that `mask_mod` takes.
    """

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
