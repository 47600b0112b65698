"""Which of a cache's tokens the newest queries see, and where those tokens are."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from ...handle.dtype import FLOATS, int32
from ...handle.errors import ArgumentError
from ...handle.layout import Shape
from ...handle.tensor import Array
from ..core.algorithm import Tensors
from ..core.rules import Layouts, require, require_dtype
from .cache_scales import SCALE_OF, check_scale_values, is_by_token
from .key_slots import check_slot_values
from .kv_cache import CACHE_OF, KVCache, KVCacheParam, check_new_tokens, check_positions, find_cache, locate_slots
from .scores import check_score_inputs
from .sequences import MAX_TOKENS


@dataclass(frozen=True, kw_only=True)
class CacheWindowParam(KVCacheParam):
    """The params that say which cached tokens a query sees. `DecodeAttn` and `KVCacheRead` share them.

    Attributes:
        causal: Whether a new token is hidden from the new tokens before it.
        window_left: A query sees so many tokens before its own, and the sink tokens; -1 is unbounded.
        sink_tokens: The first tokens of a sequence, which no window hides and a cyclic cache never overwrites.
        cyclic: Whether tokens past the capacity overwrite the oldest ones after the sink tokens. It needs
            `window_left`.
        rotary_interleaved: Whether rotary embedding pairs adjacent channels, and not the two halves.
        allow_idle: Whether a negative length marks an idle row of the batch, and is no error.
    """

    causal: bool = True
    window_left: int = -1

    def check(self) -> None:
        super().check()
        self.require_range("window_left", -1)
        if self.cyclic and self.window_left < 0:
            raise ArgumentError("cyclic is set; it needs a window_left, as older tokens are overwritten")


@dataclass(frozen=True)
class SeenTokens:
    """The cached tokens of one sequence that at least one of its queries sees, from `CacheWindow.read`.

    Attributes:
        sequence: The sequence's index in the batch.
        length: Its length, new tokens included.
        positions: The positions of the tokens that are seen.
        slots: Their slots, which differ from their positions only in a cyclic cache.
        places: For `"k_cache"` and `"v_cache"`, a NumPy index of those tokens in the cache's first two axes.
    """

    sequence: int
    length: int
    positions: Array
    slots: Array
    places: dict[str, tuple[Array | int, Array]]


@dataclass(frozen=True)
class CacheWindow:
    """The sizes of a checked decoding step: `args.problem` of `DecodeAttn` and `KVCacheRead`.

    Attributes:
        param: The rules for which tokens a query sees.
        cache: The sizes of the KV cache.
        queries: The number of queries in each sequence.
        heads: The number of query heads.
        appended: The new tokens of each sequence, which `cache_seqlens` does not count yet.
    """

    param: CacheWindowParam
    cache: KVCache
    queries: int
    heads: int
    appended: int

    @property
    def group_size(self) -> int:
        """The number of query heads that share a KV head."""
        return self.heads // self.cache.kv_heads

    @property
    def rows_a_head(self) -> int:
        """The rows of scores that one sequence has for each KV head: `queries * group_size`."""
        return self.queries * self.group_size

    @property
    def scores(self) -> Shape:
        """The shape of the scores by slot, `[batch, heads, queries, capacity]`."""
        return self.cache.batch, self.heads, self.queries, self.cache.capacity

    def read(self, tensors: Tensors) -> Iterator[SeenTokens]:
        """From CPU tensors, the `SeenTokens` of each sequence that is not idle.

        With `key_slots` they are only the new tokens. A bad length, beam or page number raises `ArgumentError`.
        """
        for sequence, length in enumerate(self.cache.lengths(tensors, self.appended)):
            if length is not None:
                begin = max(length - self.queries - self.param.window_left, 0) if self.param.window_left >= 0 else 0
                begin = length - self.appended if "key_slots" in tensors else begin
                positions = np.r_[0 : min(self.param.sink_tokens, begin), begin:length]
                slots = self.cache.slots(positions)
                rows = _source_rows(tensors, sequence, slots, positions >= length - self.appended)
                places = {name: locate_slots(tensors, name, rows, slots) for name in CACHE_OF.values()}
                yield SeenTokens(sequence, length, positions, slots, places)

    def check_values(self, tensors: Tensors) -> None:
        """Raise `ArgumentError` if these CPU tensors hold a bad length, beam, page, position, slot or scale."""
        for seen in self.read(tensors):
            check_positions(tensors, seen.sequence)
            for name, places in seen.places.items():
                is_written = "k" in tensors and is_by_token(tensors, SCALE_OF[name])
                is_read = seen.positions < seen.length - self.appended * is_written
                check_scale_values(tensors, name, tuple(axis[is_read] for axis in np.broadcast_arrays(*places)))
        if "key_slots" in tensors:  # an append may be about to write the scales of those slots
            pools = [name for name in CACHE_OF.values() if not (self.appended and is_by_token(tensors, SCALE_OF[name]))]
            tokens = product((seen.sequence for seen in self.read(tensors)), range(self.queries))
            check_slot_values(tensors, "k_cache", pools, tokens)


def _source_rows(tensors: Tensors, sequence: int, slots: Array, is_new: Array) -> Array | int:
    if "cache_indirection" not in tensors:
        return sequence
    width = tensors["cache_indirection"].shape[1]
    group, beam = divmod(sequence, width)
    beams = np.where(is_new, beam, tensors["cache_indirection"].numpy()[group, beam, slots])
    for bad in np.flatnonzero((beams < 0) | (beams >= width)):
        entry = f"cache_indirection[{group}, {beam}, {slots[bad]}]"
        raise ArgumentError(f"{entry} is {beams[bad]}; there are {width} beams")
    return group * width + beams


def find_window(param: CacheWindowParam, layouts: Layouts, appends: bool) -> CacheWindow:
    """Check and measure a problem with DecodeAttn's arguments."""
    q = layouts["q"]
    require_dtype(layouts, "q", *FLOATS)
    require(q.ndim == 4, layouts, "q", "it must be [batch, queries, heads, head_size]")
    batch, queries, heads, _ = q.shape
    require(queries <= MAX_TOKENS, layouts, "q", f"its {queries} tokens are over the limit of {MAX_TOKENS}")
    cache = find_cache(param, layouts, q.dtype)
    require(batch == cache.batch, layouts, "cache_seqlens", f"q has {batch} sequences")
    check_new_tokens(layouts, cache, "q")
    if param.cyclic:
        needed = param.sink_tokens + param.window_left + queries
        rule = f"a cyclic cache must hold sink_tokens + window_left + queries, {needed} tokens, not {cache.capacity}"
        require(cache.capacity >= needed, layouts, "k_cache", rule)
    if beams := layouts.get("cache_indirection"):
        require_dtype(layouts, "cache_indirection", int32)
        fits = beams.ndim == 3 and (beams.shape[0] * beams.shape[1], beams.shape[2]) == (batch, cache.capacity)
        rule = f"it must be [{batch} / beams, beams, {cache.capacity}]"
        require(fits and beams.shape[1], layouts, "cache_indirection", rule)
    window = CacheWindow(param, cache, queries, heads, queries if appends else 0)
    check_score_inputs(layouts, window.scores)
    return window
