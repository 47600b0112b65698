"""`shared_prefix`: the promise that all sequences start with the same pages, which every query sees."""

import numpy as np

from ...handle.dtype import int32
from ...handle.errors import ArgumentError
from ..core.algorithm import Tensors
from ..core.rules import Layouts, require, require_dtype, require_shape
from .scores import ScoreParam


def check_shared_prefix(layouts: Layouts) -> None:
    if "shared_prefix" in layouts:
        require("page_table" in layouts, layouts, "shared_prefix", "it needs page_table")
        require_dtype(layouts, "shared_prefix", int32)
        require_shape(layouts, "shared_prefix", "a number of tokens", (1,))


def _seen_by_all(param: ScoreParam, tensors: Tensors, queries: int, keys: int) -> int:
    """The leading keys that a prefix may cover. Windows are not judged, and a draft's own keys never count."""
    if "draft_mask" in tensors:
        return max(keys - queries + (queries > tensors["draft_mask"].shape[1]), 0)
    return min(max(param.level_key(queries, keys) + 1, 0), keys) if param.causal else keys


def check_prefix_holds(param: ScoreParam, tensors: Tensors, lengths: list[tuple[int, int]]) -> None:
    """On the CPU, raise if the promise is broken. `lengths` has each sequence's queries and keys."""
    if "shared_prefix" not in tensors:
        return
    prefix, table = int(tensors["shared_prefix"].numpy()[0]), tensors["page_table"].numpy()
    if prefix < 0:
        raise ArgumentError(f"shared_prefix is {prefix}; it must not be negative")
    page_size = tensors["k"].shape[1]
    for sequence, (queries, keys) in enumerate(lengths):
        if not queries:
            continue
        if prefix > (most := _seen_by_all(param, tensors, queries, keys)):
            raise ArgumentError(f"shared_prefix is {prefix}; the queries of sequence {sequence} share only {most} keys")
        # Pages behind a window may have been freed.
        first = max(param.window_start(queries, keys), param.window_start(*lengths[0])) // page_size
        entries = np.arange(first, prefix // page_size)
        for entry in entries[table[sequence, entries] != table[0, entries]]:
            raise ArgumentError(
                f"shared_prefix is {prefix}, but page_table[{sequence}, {entry}] is {table[sequence, entry]} and "
                f"page_table[0, {entry}] is {table[0, entry]}"
            )
