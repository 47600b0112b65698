"""DecodeAttn: one generation step's attention over a KV cache."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...handle.dtype import DType, float32
from ...handle.layout import TensorLayout
from ..core.operator import Deduction, register_operator
from ..core.rules import Layouts
from .cache_scales import SCALES, sample_scales
from .cache_window import CacheWindowParam, find_window
from .key_slots import check_key_slots, sample_key_slots
from .kv_cache import AppendingOperator, table_of
from .scores import check_softcap


@dataclass(frozen=True, kw_only=True)
class DecodeAttnParam(CacheWindowParam):
    scale: float | None = None
    """None is 1/sqrt(head_size)."""
    softcap: float = 0.0

    def check(self) -> None:
        super().check()
        check_softcap(self.softcap)

    def scale_for(self, head_size: int) -> float:
        return head_size**-0.5 if self.scale is None else self.scale


@register_operator
class DecodeAttn(AppendingOperator[DecodeAttnParam]):
    """One generation step's attention over a KV cache.

    It adds biases to the new `q`, `k` and `v`, applies rotary embedding to `q` and `k`, appends `k` and `v` to the
    caches in place, and attends to the caches. It reads `cache_seqlens` on the device and never advances it, so one
    CUDA graph serves every step. `capacity` is the slots of one sequence: a linear cache's second axis, or
    `max_pages * page_size`. `kv_heads` must divide `heads`.

    Inputs, in positional order; all after `cache_seqlens` are optional:

    - `q`: `[batch, queries, heads, head_size]`; float32, float16 or bfloat16. `queries` is 1, or a few draft tokens.
    - `k_cache`, `v_cache`: linear, `[batch, capacity, kv_heads, head_size]`, or paged,
      `[pages, page_size, kv_heads, head_size]`. Each has the dtype of `q`, `QuantizedS8` or `QuantizedF8`. The last
      axis of `v_cache`, `value_size`, may differ.
    - `cache_seqlens`: int32 `[batch]`, the lengths before this call. A negative one marks an idle row, which gets zeros
      and an `lse` of -inf.
    - `k`, `v`: the new tokens, `[batch, queries, kv_heads, head_size]` (`value_size` for `v`), in the dtype of `q`.
      Without them nothing is written, and the queries are the cache's last tokens. For latent attention (MLA), where
      `v_cache` is a view of the first channels of `k_cache`, give `k` alone.
    - `page_table`: int32 `[batch, max_pages]`. Slot `j` of sequence `b` is in page `page_table[b, j // page_size]`.
    - `v_page_table`: like `page_table`, if the values have their own. Both caches may then be one pool.
    - `q_bias`, `k_bias`, `v_bias`: one token of `q`, `k` or `v`, with two axes or flat, in the dtype of `q`.
    - `rotary_cos`, `rotary_sin`: float `[max_positions, R / 2]`, which rotate the first R channels.
    - `alibi_slopes`: float32 `[heads]` or `[batch, heads]`. Adds `-slope * abs(distance between positions)`.
    - `bias`: broadcasts to `[batch, heads, queries, capacity]`, by slot. A float one is added after the scale and the
      softcap; a boolean one keeps the keys where it is true.
    - `sinks`: float32 `[heads]`. Attention sinks: one more logit in each softmax, which has no value.
    - `cache_indirection`: int32 `[batch / beams, beams, capacity]`, for beam search: the beam of the same group whose
      cache holds each slot.

    Optional inputs, by keyword only:

    - `k_scale`, `v_scale`: float32, which multiply the scale of a quantised cache's dtype. With the shape `[]` or
      `[kv_heads]` they are only read. With the cache's first three axes, an append also writes the scale of each new
      token and head.
    - `positions`: int32 or int64 `[batch, queries]`, the rows of the rotary tables for the new tokens. By default these
      are their positions in the sequence.
    - `draft_mask`: bool `[batch, T, T]`, T at most 64. If `queries <= T`, it says which of the last `queries` tokens
      each query sees, in place of `causal`.
    - `key_slots`: int32 `[batch, queries, n]`, the only slots that each query sees, as for `FusedAttnForward`.

    Outputs:

    - `out`: `[batch, queries, heads, value_size]`, in the dtype of `q`.
    - `lse` (optional): float32 `[batch, heads, queries]`, the natural log-sum-exp of each row's logits, sinks included.

    Parameters of `create_operator`:

    - `scale=None`: multiplies the scores. None is `1 / sqrt(head_size)`.
    - `softcap=0.0`: if positive, a scaled score x becomes `softcap * tanh(x / softcap)`.
    - `causal=True`: a query sees no later token. False, without `k` and `v`, is cross attention.
    - `window_left=-1`: a sliding window of so many tokens before a query's own; -1 is unbounded.
    - `sink_tokens=0`: the first tokens of a sequence, which no window hides and a cyclic cache never overwrites.
    - `cyclic=False`: tokens past the capacity overwrite the oldest ones. It needs a `window_left`, and a capacity of at
      least `sink_tokens + window_left + queries`.
    - `rotary_interleaved=False`: rotate the channel pairs `(2p, 2p + 1)`, as GPT-J does, and not `(p, p + R / 2)`, as
      Llama does.
    - `allow_idle=True`: with False, a negative length is an error.

    Values in arrays, such as lengths and page numbers, are checked before the call on the CPU. On a GPU a bad one makes
    the results that depend on it NaN, and the handle's next `poll()` or `synchronize()` raises.

    Raises:
        ArgumentError: Shapes disagree, inputs do not combine, a sequence outgrows the cache or the rotary tables, or a
            param, page number, beam, position or scale is out of range.
        ArgumentTypeError: An argument is missing or unknown, or has the wrong dtype.
    """

    Param = DecodeAttnParam
    inputs = (
        *("q", "k_cache", "v_cache", "cache_seqlens", "k", "v", "page_table", "v_page_table"),
        *("q_bias", "k_bias", "v_bias", "rotary_cos", "rotary_sin"),
        *("alibi_slopes", "bias", "sinks", "cache_indirection"),
    )
    keyword_inputs = (*SCALES, "positions", "draft_mask", "key_slots")
    outputs = ("out", "lse")
    optional = (*inputs[4:], "lse")

    @classmethod
    def deduce(cls, param: DecodeAttnParam, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduction:
        window, q = find_window(param, layouts, appends="k" in layouts), layouts["q"]
        check_key_slots(param, layouts, "k_cache")
        out = TensorLayout((*q.shape[:3], window.cache.value_size), q.dtype)
        return Deduction(window, out=out, lse=TensorLayout(window.scores[:3], float32))

    @classmethod
    def sample_values(cls, param: DecodeAttnParam, layouts: Layouts) -> Mapping[str, Any]:
        cache, queries = cls.deduce(param, layouts, {}).problem.cache, layouts["q"].shape[1]
        rows, held = np.arange(cache.batch), np.full(cache.batch, min(cache.capacity, cache.longest))
        values: dict[str, Any] = {"alibi_slopes": np.array(2**-8), **sample_scales()}
        values |= sample_key_slots(layouts, "k_cache")
        for name in (name for name in ("k_cache", "v_cache") if "page_table" in layouts):
            # No two sequences may append to one page, so they share out the pool.
            (pages, page_size), table = layouts[name].shape[:2], table_of(layouts, name)
            share = min(max(pages // max(cache.batch, 1), 1), layouts[table].shape[1])
            values[table] = rows[:, None] * share + np.minimum(np.arange(layouts[table].shape[1]), share - 1)
            held = np.where(rows < pages, np.minimum(held, share * page_size), -1)
        if beams := layouts.get("cache_indirection"):
            values["cache_indirection"] = np.arange(beams.shape[1])[:, None]
        # A negative length leaves a row idle.
        return values | {"cache_seqlens": held - queries * ("k" in layouts)}
