"""Where a batch of sequences lies in a tensor: dense, packed or paged."""

from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from ...handle.dtype import int32
from ...handle.errors import ArgumentError
from ...handle.symbols import maximum, minimum
from ...handle.tensor import Array
from ..core.algorithm import Tensors
from ..core.rules import Layouts, require, require_dtype, require_shape

MAX_TOKENS = 1 << 29
"""The most tokens in a sequence or a packed tensor. It keeps sums of positions and windows within 32 bits."""


class Storage(Enum):
    """How a tensor holds a batch of sequences. A member's value spells its shape.

    Attributes:
        DENSE: `[batch, length, heads, head_size]`, with or without padding.
        PACKED: `[tokens, heads, head_size]`, one sequence after another.
        PAGED: `[pages, page_size, heads, head_size]`, reached through a page table.
    """

    DENSE = "[batch, length, heads, head_size]"
    PACKED = "[tokens, heads, head_size]"
    PAGED = "[pages, page_size, heads, head_size]"


@dataclass(frozen=True)
class Sequences:
    """Where a batch of sequences lies in a tensor, as far as layouts tell. The lengths stay on the device.

    Attributes:
        storage: Whether the tensor is dense, packed or paged.
        batch: The number of sequences.
        rows: A dense tensor's length, all the tokens of a packed one, or those that a row of the page table holds.
        bound: The greatest length that a sequence may have.
        seqlens: The name of the argument that has the lengths, if there is one.
        cu_seqlens: The name of the argument that has the cumulative lengths, if there is one.
        of_cache: Whether the lengths are `DecodeAttn`'s `cache_seqlens`, which an error then names.
        allows_idle: Whether a kernel takes a negative length as 0.
    """

    storage: Storage
    batch: int
    rows: int
    bound: int
    seqlens: str | None = None
    cu_seqlens: str | None = None
    of_cache: bool = False
    allows_idle: bool = False

    @property
    def is_ragged(self) -> bool:
        """Whether an argument gives the lengths, so that they may differ."""
        return bool(self.seqlens or self.cu_seqlens)

    @property
    def padded_length(self) -> int:
        """The length of a dense, padded tensor that holds these sequences."""
        return self.rows if self.storage is Storage.DENSE else self.bound

    @property
    def even_length(self) -> int:
        """The length of each sequence if all are equal and as long as they can be."""
        return (
            minimum(self.bound, self.rows // maximum(self.batch, 1)) if self.storage is Storage.PACKED else self.bound
        )

    def bounded_by(self, bound: int | None) -> "Sequences":
        """The same sequences, with their `bound` lowered to this one if it is given and smaller."""
        return self if bound is None else replace(self, bound=minimum(self.bound, bound))

    def full_lengths(self) -> dict[str, Array]:
        """Values for the argument that has the lengths, by its name, that put every sequence at `even_length`."""
        length = self.even_length
        if self.cu_seqlens:
            return {self.cu_seqlens: length * np.arange(self.batch + 1)}
        return {self.seqlens: np.array(length)} if self.seqlens else {}

    def tokens(self, tensors: Tensors) -> list[tuple[int, ...]]:
        """From CPU tensors, the index of every token: `(row,)` if they are packed, else `(sequence, row)`."""
        pairs = ((index, row) for index, rows in enumerate(self.read(tensors)) for row in rows)
        return [pair[self.storage is Storage.PACKED :] for pair in pairs]

    def read(self, tensors: Tensors) -> list[range]:
        """From CPU tensors, each sequence's rows along the token axis. A bad length raises `ArgumentError`."""
        name = self.seqlens or self.cu_seqlens
        if name is None:
            return [range(self.rows)] * self.batch
        values = tensors[name].numpy().astype(np.int64)
        lengths = values if self.seqlens else np.diff(values)
        for index in np.flatnonzero((lengths < 0) | (lengths > self.bound)):
            raise ArgumentError(
                f"{name} gives sequence {index} the length {lengths[index]}; it must be from 0 to {self.bound}, "
                "the least of what the tensor holds, the max_seqlen hint and the bias covers"
            )
        if self.storage is not Storage.PACKED:
            return [range(length) for length in lengths]
        if values[0] < 0 or values[-1] > self.rows:
            raise ArgumentError(f"{name} runs from {values[0]} to {values[-1]}; the tensor has {self.rows} tokens")
        return list(map(range, values[:-1], values[1:]))


def find_lengths(layouts: Layouts, suffix: str, batch: int) -> tuple[str | None, str | None]:
    """The names of `seqlens` and `cu_seqlens` with this suffix, each None if absent."""
    seqlens, cu_seqlens = (name if name in layouts else None for name in (f"seqlens{suffix}", f"cu_seqlens{suffix}"))
    require(not (seqlens and cu_seqlens), layouts, f"seqlens{suffix}", f"give either it or {cu_seqlens}, not both")
    require_dtype(layouts, f"seqlens{suffix} cu_seqlens{suffix}", int32)
    require_shape(layouts, f"seqlens{suffix}", "a length a sequence", (batch,))
    require_shape(layouts, f"cu_seqlens{suffix}", "one more than the batch", (batch + 1,))
    return seqlens, cu_seqlens


def find_sequences(layouts: Layouts, name: str, suffix: str, hint: int | None, may_be_paged: bool) -> Sequences:
    """Check and describe the tensor `name`, whose lengths and hint have names that end in `suffix`."""
    data = layouts[name]
    if may_be_paged and "page_table" in layouts:
        table = layouts["page_table"]
        require_dtype(layouts, "page_table", int32)
        require(table.ndim == 2, layouts, "page_table", "it must be [batch, max_pages]")
        require(data.ndim == 4 and data.shape[1], layouts, name, f"with page_table it must be {Storage.PAGED.value}")
        require(f"seqlens{suffix}" in layouts, layouts, f"seqlens{suffix}", "page_table needs it")
        storage, batch, rows = Storage.PAGED, table.shape[0], table.shape[1] * data.shape[1]
    elif data.ndim == 3:
        offsets = layouts.get(f"cu_seqlens{suffix}")
        rule = f"a packed {name}, {Storage.PACKED.value}, needs it as [batch + 1]"
        require(offsets and offsets.ndim == 1 and offsets.size, layouts, f"cu_seqlens{suffix}", rule)
        storage, batch, rows = Storage.PACKED, layouts[f"cu_seqlens{suffix}"].size - 1, data.shape[0]
    else:
        require(data.ndim == 4, layouts, name, f"it must be {Storage.DENSE.value} or {Storage.PACKED.value}")
        storage, batch, rows = Storage.DENSE, data.shape[0], data.shape[1]
    require(rows <= MAX_TOKENS, layouts, name, f"its {rows} tokens are over the limit of {MAX_TOKENS}")
    sequences = Sequences(storage, batch, rows, rows, *find_lengths(layouts, suffix, batch))
    if hint is not None and hint < rows and not sequences.is_ragged:
        raise ArgumentError(f"max_seqlen{suffix} is {hint}; every sequence of {name} has {rows} tokens")
    return sequences.bounded_by(hint)


def locate_tokens(tensors: Tensors, pool: str, sequence: int, tokens: range) -> tuple[Array, Array]:
    """From CPU tensors, a NumPy index of a paged sequence's `tokens` into the first two axes of the argument `pool`.

    It raises `ArgumentError` if one of their pages is outside the pool. The table's other entries may hold anything.
    """
    count, page_size = tensors[pool].shape[:2]
    entries, within = np.divmod(np.arange(tokens.start, tokens.stop), page_size)
    pages = tensors["page_table"].numpy()[sequence, entries]
    for bad in np.flatnonzero((pages < 0) | (pages >= count)):
        raise ArgumentError(f"page_table[{sequence}, {entries[bad]}] is {pages[bad]}; {pool} has {count} pages")
    return pages, within
