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
    """The sizes of a checked `KVCacheAppend` with `cache_seqlens`: its `args.problem`.

    Attributes:
        cache: The sizes of the KV cache.
        tokens: Where each sequence's new tokens lie in `q`, `k` and `v`.
    """

    cache: KVCache
    tokens: Sequences

    def check_values(self, tensors: Tensors) -> None:
        """Raise `ArgumentError` if these CPU tensors hold a bad length, page number, position or scale."""
        cache, spans = self.cache, self.tokens.read(tensors)
        appended = np.array([len(span) * ("k" in tensors) for span in spans], np.int64)
        for sequence, length in enumerate(cache.lengths(tensors, appended)):
            if length is not None:
                check_positions(tensors, self.rows_of(sequence, spans[sequence]))
                slots = cache.slots(cache.kept(length, appended[sequence]))
                for name in CACHE_OF.values():
                    _check_given_scales(tensors, name, locate_slots(tensors, name, sequence, slots))

    def rows_of(self, sequence: int, span: range) -> tuple[Any, ...]:
        """A NumPy index of a sequence's new tokens, whose rows along the token axis are `span`."""
        rows = slice(span.start, span.stop)
        return (rows,) if self.tokens.storage is Storage.PACKED else (sequence, rows)


class SlotAppend(NamedTuple):
    """The sizes of a checked `KVCacheAppend` with `slots`: its `args.problem`.

    Attributes:
        cache: The cache, described as a linear one with a row for each page.
        tokens: The number of new tokens in all.
    """

    cache: KVCache
    tokens: int

    def locate(self, tensors: Tensors) -> tuple[Array, tuple[Array, Array]]:
        """From CPU tensors, a boolean array of the new tokens that are stored, and their NumPy index in the caches.

        A slot outside the cache raises `ArgumentError`.
        """
        slots = tensors["slots"].numpy().astype(np.int64).reshape(tensors["k"].shape[:-2])
        count = self.cache.batch * self.cache.capacity
        for token in np.flatnonzero((slots < -1) | (slots >= count)):
            raise ArgumentError(f"slots gives token {token} the slot {slots.flat[token]}; the cache has {count}")
        return slots >= 0, np.divmod(slots[slots >= 0], self.cache.capacity)

    def check_values(self, tensors: Tensors) -> None:
        """Raise `ArgumentError` if these CPU tensors hold a bad slot, position or scale."""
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
    """Writes new keys and values into a KV cache, without attending.

    It biases, rotates, quantises and stores them exactly as `DecodeAttn` does, and `DecodeAttn` describes the arguments
    that the two share. Use it for prompts, before `FusedAttnForward`. Tokens go after each sequence's `cache_seqlens`,
    or to the places that `slots` names.

    Inputs, in positional order; the caches are required, with `q` or `k`, and `cache_seqlens` or `slots`:

    - `q`: queries to bias and rotate, dense, `[batch, length, heads, head_size]`, or packed,
      `[tokens, heads, head_size]`; float32, float16 or bfloat16.
    - `k_cache`, `v_cache`, `cache_seqlens`: as for `DecodeAttn`. The caches are written in place.
    - `k`, `v`: the new tokens, dense or packed like `q` and in its dtype, with the caches' heads and channels. A latent
      cache takes `k` alone.
    - `page_table`, `v_page_table`, `q_bias`, `k_bias`, `v_bias`, `rotary_cos`, `rotary_sin`: as for `DecodeAttn`.
    - `seqlens`: int32 `[batch]`, the number of new tokens in each sequence, if dense ones are padded.
    - `cu_seqlens`: int32 `[batch + 1]`, their cumulative numbers, which packed tokens need unless there are `slots`.

    Optional inputs, by keyword only:

    - `k_scale`, `v_scale`: as for `DecodeAttn`.
    - `positions`: int32 or int64, with the new tokens' leading axes: their rows of the rotary tables.
    - `slots`: int32 or int64, `[tokens]` or with the leading axes of `k`. Each is `page * page_size + offset`, or -1 to
      skip the token, and no two may be the same. It replaces all lengths and page tables, takes no cyclic cache, and
      needs `positions` for rotation.

    Outputs, both optional:

    - `out`: the biased and rotated `q`, if that is given.
    - `seqlens_k`: int32 `[batch]`, the lengths after the call, with 0 for an idle row. `FusedAttnForward` takes it,
      unless the cache is cyclic. There is none with `slots`.

    Parameters of `create_operator`:

    - `sink_tokens=0`, `cyclic=False`, `rotary_interleaved=False`, `allow_idle=True`: as for `DecodeAttn`.

    Raises:
        ArgumentError: Shapes disagree, inputs do not combine, or a length, page number, slot, position or scale is out
            of range. On a GPU, the handle's next `poll()` or `synchronize()` reports such a value.
        ArgumentTypeError: An argument is missing or unknown, or has the wrong dtype.
    """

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
