"""KVCacheAppend: bias, rotation and append, without attention."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...handle.dtype import FLOATS, DType, int32, int64
from ...handle.errors import ArgumentError, ArgumentTypeError
from ...handle.layout import TensorLayout
from ...handle.tensor import Array
from ..core.algorithm import Tensors
from ..core.operator import Deduction, register_operator
from ..core.param import INT32_MAX
from ..core.rules import Layouts, require, require_dtype, require_shape
from .cache_scales import SCALE_OF, SCALES, check_scale_values, is_by_token, sample_scales
from .kv_cache import (
    CACHE_OF,
    AppendingOperator,
    KVCache,
    KVCacheParam,
    check_caches,
    check_new_tokens,
    check_positions,
    check_rotary,
    find_cache,
    locate_slots,
)
from .sequences import MAX_TOKENS, Sequences, Storage, find_sequences


def _check_given_scales(tensors: Tensors, cache: str, places: tuple[Any, ...]) -> None:
    if not is_by_token(tensors, SCALE_OF[cache]):
        check_scale_values(tensors, cache, places)


class Append(NamedTuple):
    """The sizes of a valid problem."""

    cache: KVCache
    tokens: Sequences

    def check_values(self, tensors: Tensors) -> None:
        cache, spans = self.cache, self.tokens.read(tensors)
        appended = np.array([len(span) * ("k" in tensors) for span in spans], np.int64)
        for sequence, length in enumerate(cache.lengths(tensors, appended)):
            if length is not None:
                check_positions(tensors, self.rows_of(sequence, spans[sequence]))
                slots = cache.slots(cache.kept(length, appended[sequence]))
                for name in CACHE_OF.values():
                    _check_given_scales(tensors, name, locate_slots(tensors, name, sequence, slots))

    def rows_of(self, sequence: int, span: range) -> tuple[Any, ...]:
        """An index of a sequence's new tokens."""
        rows = slice(span.start, span.stop)
        return (rows,) if self.tokens.storage is Storage.PACKED else (sequence, rows)


class SlotAppend(NamedTuple):
    """The sizes of a valid problem with `slots`. The cache is described as a linear one, with a row for each page."""

    cache: KVCache
    tokens: int

    def locate(self, tensors: Tensors) -> tuple[Array, tuple[Array, Array]]:
        """On the CPU, which of k's tokens are stored, and their index in the caches. Raises for a bad slot."""
        slots = tensors["slots"].numpy().astype(np.int64).reshape(tensors["k"].shape[:-2])
        count = self.cache.batch * self.cache.capacity
        for token in np.flatnonzero((slots < -1) | (slots >= count)):
            raise ArgumentError(f"slots gives token {token} the slot {slots.flat[token]}; the cache has {count}")
        return slots >= 0, np.divmod(slots[slots >= 0], self.cache.capacity)

    def check_values(self, tensors: Tensors) -> None:
        is_stored, places = self.locate(tensors)
        check_positions(tensors, ... if "out" in tensors else is_stored)
        for name in CACHE_OF.values():
            _check_given_scales(tensors, name, places)


def _find_slots(param: KVCacheParam, layouts: Layouts, lead: str) -> SlotAppend:
    for name in ("cache_seqlens", "page_table", "v_page_table", "seqlens", "cu_seqlens"):
        require(name not in layouts, layouts, name, "slots replaces it; give only one of them")
    require(not param.cyclic, layouts, "slots", "it names the slots itself, so it takes no cyclic cache")
    require("k" in layouts, layouts, "k", "slots needs it")
    require(
        "positions" in layouts or "rotary_cos" not in layouts, layouts, "positions", "with slots, rotation needs it"
    )
    require(layouts[lead].ndim in (3, 4), layouts, lead, f"it must be {Storage.DENSE.value} or {Storage.PACKED.value}")
    axes = layouts[lead].shape[:-2]
    tokens = math.prod(axes)
    require(tokens <= MAX_TOKENS, layouts, lead, f"its {tokens} tokens are over the limit of {MAX_TOKENS}")
    require_dtype(layouts, "slots", int32, int64)
    if layouts["slots"].shape != axes:
        require_shape(layouts, "slots", f"one for each token of {lead}", (tokens,), axes)
    check_caches(layouts, layouts[lead].dtype, Storage.PAGED)
    pages, page_size, kv_heads, head_size = layouts["k_cache"].shape
    require(page_size, layouts, "k_cache", "a page must hold at least one token")
    require(
        pages <= INT32_MAX and page_size <= INT32_MAX, layouts, "k_cache", f"no axis may be longer than {INT32_MAX}"
    )
    check_rotary(layouts, head_size)
    sizes = (kv_heads, head_size, layouts["v_cache"].shape[3])
    return SlotAppend(
        KVCache(pages, page_size, page_size, *sizes, sink_tokens=0, cyclic=False, allow_idle=False), tokens
    )


@register_operator
class KVCacheAppend(AppendingOperator[KVCacheParam]):
    """Writes k and v, biased and rotated, into the caches, exactly as DecodeAttn would. `out` is the biased and
    rotated q, and `seqlens_k` the lengths after the call, for FusedAttnForward unless the cache is cyclic.

    `slots` names each token's place in the caches, instead of lengths and page tables, and leaves no `seqlens_k`."""

    Param = KVCacheParam
    inputs = (
        *("q", "k_cache", "v_cache", "cache_seqlens", "k", "v", "page_table", "v_page_table"),
        *("q_bias", "k_bias", "v_bias", "rotary_cos", "rotary_sin", "seqlens", "cu_seqlens"),
    )
    keyword_inputs = (*SCALES, "positions", "slots")
    outputs = ("out", "seqlens_k")
    optional = ("q", *inputs[3:], *outputs)

    @classmethod
    def deduce(cls, param: KVCacheParam, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduction:
        lead = "q" if "q" in layouts else "k"
        require(lead in layouts, layouts, "k", "KVCacheAppend needs k and v, or q, or all three")
        require_dtype(layouts, lead, *FLOATS)
        q = layouts.get("q")
        out = q and TensorLayout(q.shape, q.dtype)
        if "slots" in layouts:
            problem = _find_slots(param, layouts, lead)
            check_new_tokens(layouts, problem.cache, lead)
            return Deduction(problem, out=out, seqlens_k=None)
        if "cache_seqlens" not in layouts:
            raise ArgumentTypeError("cache_seqlens is missing; KVCacheAppend needs it, or else slots")
        tokens = find_sequences(layouts, lead, "", None, may_be_paged=False)
        cache = find_cache(param, layouts, layouts[lead].dtype)
        require(tokens.batch == cache.batch, layouts, "cache_seqlens", f"{lead} has {tokens.batch} sequences")
        check_new_tokens(layouts, cache, lead)
        return Deduction(Append(cache, tokens), out=out, seqlens_k=TensorLayout((cache.batch,), int32))

    @classmethod
    def sample_values(cls, param: KVCacheParam, layouts: Layouts) -> Mapping[str, Any]:
        values = sample_scales()
        if slots := layouts.get("slots"):
            tokens = np.arange(slots.size).reshape(slots.shape)
            values["slots"] = np.where(tokens < math.prod(layouts["k_cache"].shape[:2]), tokens, -1)
        return values
