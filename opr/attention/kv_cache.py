"""A KV cache, linear or paged, and the tokens that enter it: the rules that its operators share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...handle.base import Launch
from ...handle.dtype import FLOATS, DType, int32, int64
from ...handle.errors import ArgumentError
from ...handle.symbols import minimum
from ...handle.tensor import Array, Tensor
from ..core.algorithm import Args, P, Tensors
from ..core.param import Param
from ..core.rules import Layouts, require, require_dtype, require_shape
from ..core.selection import BindAll
from .cache_scales import QUANTIZED_CACHES, SCALE_OF, SCALES, check_scales, is_by_token
from .latent import K_ALONE, appends_k_alone, check_k_alone, check_views, latent_views
from .operator import AttentionOperator
from .sequences import MAX_TOKENS, Storage

CACHE_OF = {"k": "k_cache", "v": "v_cache"}
"""Maps the name of the new keys or values to that of their cache."""


@dataclass(frozen=True, kw_only=True)
class KVCacheParam(Param):
    sink_tokens: int = 0
    """The first tokens of a sequence, which no window hides and a cyclic cache never overwrites."""
    cyclic: bool = False
    """Tokens past the capacity overwrite the oldest ones after the sink tokens."""
    rotary_interleaved: bool = False
    """Rotate the channel pairs (2p, 2p + 1), as GPT-J does, instead of (p, p + R/2), as Llama does."""
    allow_idle: bool = True
    """A negative length marks a row of the batch as idle. Without this, it is a bad length."""

    def check(self) -> None:
        self.require_range("sink_tokens", 0, MAX_TOKENS)


@dataclass(frozen=True)
class KVCache:
    """The sizes and rules of a checked KV cache, linear or paged.

    Attributes:
        batch: The number of sequences.
        capacity: The slots of one sequence.
        longest: The greatest length, new tokens included, that the cache and the rotary tables allow.
        kv_heads: The number of key and value heads.
        head_size: The channels of a key head.
        value_size: The channels of a value head.
        sink_tokens: The first tokens of a sequence, which a cyclic cache never overwrites.
        cyclic: Whether tokens past the capacity overwrite the oldest ones after the sink tokens.
        allow_idle: Whether a negative length marks an idle row, and is no error.
    """

    batch: int
    capacity: int
    longest: int
    kv_heads: int
    head_size: int
    value_size: int
    sink_tokens: int
    cyclic: bool
    allow_idle: bool

    def lengths(self, tensors: Tensors, appended: Array | int) -> list[int | None]:
        """From CPU tensors, each sequence's length once `appended` tokens are added, or None if it is idle.

        A bad length raises `ArgumentError`.
        """
        before = tensors["cache_seqlens"].numpy().astype(np.int64)
        after = before + appended
        for index in np.flatnonzero((before < 0) & (not self.allow_idle)):
            raise ArgumentError(
                f"cache_seqlens[{index}] is {before[index]}; without allow_idle it must not be negative"
            )
        for index in np.flatnonzero((before >= 0) & (after > self.longest)):
            raise ArgumentError(
                f"cache_seqlens[{index}] is {before[index]}, and {after[index] - before[index]} tokens are appended; "
                f"the cache and any rotary tables allow a length of {self.longest}"
            )
        return [None if old < 0 else int(new) for old, new in zip(before, after, strict=True)]

    def slots(self, positions: Array) -> Array:
        """The slots of the tokens at these positions. The two differ only in a cyclic cache."""
        if not self.cyclic:
            return positions
        ring = self.sink_tokens + (positions - self.sink_tokens) % (self.capacity - self.sink_tokens)
        return np.where(positions < self.sink_tokens, positions, ring)

    def kept(self, length: int, appended: int) -> Array:
        """The positions of the last `appended` of `length` tokens, without those that later ones overwrite."""
        positions = np.arange(length - appended, length)
        return positions[(positions < self.sink_tokens) | (positions >= length - self.capacity + self.sink_tokens)]


def table_of(layouts: Layouts | Tensors, cache: str) -> str:
    """The name of the page table that serves `cache`, which is `"k_cache"` or `"v_cache"`, if it is paged."""
    return "v_page_table" if cache == "v_cache" and "v_page_table" in layouts else "page_table"


def locate_slots(tensors: Tensors, cache: str, rows: Array | int, slots: Array) -> tuple[Array | int, Array]:
    """From CPU tensors, a NumPy index into the first two axes of `cache` for these `slots` of the batch's `rows`.

    It follows the page table, if there is one. A page outside the pool raises `ArgumentError`.
    """
    if "page_table" not in tensors:
        return rows, slots
    table, (count, page_size) = table_of(tensors, cache), tensors[cache].shape[:2]
    entries, within = np.divmod(slots, page_size)
    pages = tensors[table].numpy()[rows, entries]
    for bad in np.flatnonzero((pages < 0) | (pages >= count)):
        row = np.broadcast_to(rows, slots.shape)[bad]
        raise ArgumentError(f"{table}[{row}, {entries[bad]}] is {pages[bad]}; {cache} has {count} pages")
    return pages, within


def check_caches(layouts: Layouts, dtype: DType, storage: Storage) -> None:
    """Check the caches and their scales. `dtype` is that of the tokens."""
    keys, values = layouts["k_cache"], layouts["v_cache"]
    require(keys.ndim == 4, layouts, "k_cache", f"it must be {storage.value}")
    require(values.shape[:-1] == keys.shape[:-1], layouts, "v_cache", f"all but its head size must match {keys}")
    for name in CACHE_OF.values():
        require(all(layouts[name].shape[2:]), layouts, name, "it needs at least one head and one channel")
        if layouts[name].dtype.name not in QUANTIZED_CACHES:
            require_dtype(layouts, name, dtype)
    check_scales(layouts, *CACHE_OF.values())


def find_cache(param: KVCacheParam, layouts: Layouts, dtype: DType) -> KVCache:
    """Check and measure the caches, their lengths and their page tables. `dtype` is that of the tokens."""
    keys, values, lengths = layouts["k_cache"], layouts["v_cache"], layouts["cache_seqlens"]
    require_dtype(layouts, "cache_seqlens page_table v_page_table", int32)
    require(lengths.ndim == 1, layouts, "cache_seqlens", "it must be [batch]")
    storage = Storage.PAGED if "page_table" in layouts else Storage.DENSE
    check_caches(layouts, dtype, storage)

    batch, capacity = lengths.size, keys.shape[1]
    if storage is Storage.PAGED:
        table = layouts["page_table"]
        require(table.ndim == 2 and table.shape[0] == batch, layouts, "page_table", f"it must be [{batch}, max_pages]")
        require_shape(layouts, "v_page_table", "that of page_table", table.shape)
        require(keys.shape[1], layouts, "k_cache", "a page must hold at least one token")
        capacity *= table.shape[1]
    else:
        require("v_page_table" not in layouts, layouts, "v_page_table", "it needs page_table")
        rule = f"without page_table it needs a row for each of the {batch} lengths in cache_seqlens"
        if "key_slots" in layouts and "k" not in layouts:  # it is a pool, in which no length says where to look
            capacity = MAX_TOKENS
        else:
            require(keys.shape[0] == batch, layouts, "k_cache", rule)
    require(capacity <= MAX_TOKENS, layouts, "k_cache", f"{capacity} tokens are over the limit of {MAX_TOKENS}")
    if param.cyclic and capacity <= param.sink_tokens:
        raise ArgumentError(f"sink_tokens is {param.sink_tokens}; a cyclic cache of {capacity} tokens needs fewer")

    kv_heads, head_size = keys.shape[2:]
    longest = minimum(MAX_TOKENS if param.cyclic else capacity, check_rotary(layouts, head_size))
    rules = (param.sink_tokens, param.cyclic, param.allow_idle)
    return KVCache(batch, capacity, longest, kv_heads, head_size, values.shape[3], *rules)


def check_rotary(layouts: Layouts, head_size: int) -> int:
    """Returns the longest length that the tables allow."""
    if not _both_or_neither(layouts, "rotary_cos", "rotary_sin"):
        return MAX_TOKENS
    cos = layouts["rotary_cos"]
    rule = f"it must be [positions, R/2], for R rotated channels of at most {head_size}"
    require(cos.ndim == 2 and 2 * cos.shape[1] <= head_size, layouts, "rotary_cos", rule)
    require_shape(layouts, "rotary_sin", "that of rotary_cos", cos.shape)
    require_dtype(layouts, "rotary_cos", *FLOATS)
    require_dtype(layouts, "rotary_sin", cos.dtype)
    return MAX_TOKENS if "positions" in layouts else min(cos.shape[0], MAX_TOKENS)


def check_positions(tensors: Tensors, used: Any) -> None:
    """On the CPU, raise if one of the `positions` that `used` indexes is outside the rotary tables."""
    if "positions" not in tensors:
        return
    positions, count = tensors["positions"].numpy(), tensors["rotary_cos"].shape[0]
    is_bad = np.zeros(positions.shape, bool)
    is_bad[used] = (positions[used] < 0) | (positions[used] >= count)
    for index in np.argwhere(is_bad).tolist():
        raise ArgumentError(f"positions{index} is {positions[tuple(index)]}; the rotary tables have {count} rows")


def _both_or_neither(layouts: Layouts, first: str, second: str) -> bool:
    for name, other in ((first, second), (second, first)):
        require(name in layouts or other not in layouts, layouts, name, f"{other} needs it")
    return first in layouts


def check_new_tokens(layouts: Layouts, cache: KVCache, lead: str) -> None:
    """Check q, k, v and their biases against the cache. `lead`, q or k, gives the dtype and the token axes."""
    tokens = layouts[lead].shape[:-2]
    require_dtype(layouts, "q k v q_bias k_bias v_bias", layouts[lead].dtype)
    if "q" in layouts:
        heads, size = layouts["q"].shape[-2:]
        require(size == cache.head_size, layouts, "q", f"its head size must be k_cache's, {cache.head_size}")
        rule = f"its heads must be a multiple of k_cache's {cache.kv_heads}"
        require(heads and heads % cache.kv_heads == 0, layouts, "q", rule)
    require("k" in layouts or "v" not in layouts, layouts, "k", "v needs it")
    check_k_alone(layouts)
    require_dtype(layouts, "positions", int32, int64)
    require_shape(layouts, "positions", f"the tokens of {lead}", tokens)
    require("rotary_cos" in layouts or "positions" not in layouts, layouts, "rotary_cos", "positions needs it")
    for name, size in (("k", cache.head_size), ("v", cache.value_size)):
        require_shape(layouts, name, f"the tokens of {lead}, the heads of the cache", (*tokens, cache.kv_heads, size))
    for name in "qkv":
        if f"{name}_bias" in layouts:
            require(name in layouts, layouts, name, f"{name}_bias needs it")
            heads, size = layouts[name].shape[-2:]
            require_shape(layouts, f"{name}_bias", f"one token of {name}", (heads, size), (heads * size,))


class AppendingOperator(AttentionOperator[P]):
    """An operator that writes its new `k` and `v` into the caches."""

    fixed_axes = dict.fromkeys(("q", "k_cache", "v_cache"), (-2, -1))

    @classmethod
    def updated_inputs(cls, layouts: Layouts) -> tuple[str, ...]:
        caches = [cache for name, cache in CACHE_OF.items() if name in layouts]
        scales = (SCALE_OF[name] for name in caches if is_by_token(layouts, SCALE_OF[name]))
        return (*caches, *scales) if "k" in layouts and layouts["k"].size else ()

    @classmethod
    def views(cls, layouts: Layouts) -> Mapping[str, str]:
        return {} if "v" in layouts else latent_views(layouts, *CACHE_OF.values())

    @classmethod
    def later_forms(cls, args: Args[P]) -> tuple[str, ...]:
        return (K_ALONE,) * appends_k_alone(args.layouts)

    @classmethod
    def with_prologue(cls, args: Args[P], bind: BindAll) -> BindAll:
        def check_and_bind(tensors: Tensors, workspace: Tensor | None) -> Launch:
            check_views(cls.views(args.layouts), tensors)
            return bind(tensors, workspace)

        return check_and_bind if appends_k_alone(args.layouts) else bind

    @classmethod
    def may_share_memory(cls, layouts: Layouts) -> tuple[str, ...]:
        """With a table each, K and V may take their pages from the same pool. Latent ones are one."""
        return (*CACHE_OF.values(), *SCALES) if "v_page_table" in layouts or appends_k_alone(layouts) else ()
