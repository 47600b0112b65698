"""`oprkit::attention_with_kvcache`: those of FlashAttention's cache steps that are more than one DecodeAttn."""

import math
from typing import Any

import torch
from torch import Tensor

from ..functional.scales import with_scale
from ..handle.errors import ArgumentError, ArgumentTypeError
from ..opr.attention.decode import DecodeAttn
from ..opr.attention.kv_cache_append import KVCacheAppend
from ..opr.core.param import INT32_MAX
from .common import lse_like, out_like, require_one_device, run_operator, sequence_of_tokens
from .flash_arguments import options_of
from .inference_op import run_forward

# With few queries, splitting the keys is what fills the GPU.
_MOST_DECODED_QUERIES = 16


def has_decode_mask(queries: int, window_right: int) -> bool:
    """Whether the window shows a query either none of the later keys or all of them, as DecodeAttn does."""
    return not 0 < window_right < queries - 1


def _rotate(q: Tensor, start: Tensor, advances: bool, interleaved: bool, cache: dict[str, Any]) -> Tensor:
    """By the positions from `start` on, or else all by `start`, as the heads of one token are."""
    tokens = q if advances else q.flatten(1, 2)[:, None]
    # Queries may lie past the cache's end. Only the rotary tables bound the length of a cyclic one.
    inputs = {**cache, "q": tokens, "cache_seqlens": start + tokens.shape[1]}
    fields = {"cyclic": True, "rotary_interleaved": interleaved}
    return run_operator(KVCacheAppend, inputs, fields, {"seqlens_k": None})["out"].view(q.shape)


def _positions(x: Tensor, start: Tensor, cu_seqlens: Tensor | None, advances: bool = True) -> Tensor:
    """Of the tokens of a dense or packed `x`: from each sequence's `start` on, or else all at it."""
    steps = torch.arange(x.shape[-3], dtype=torch.int32, device=x.device)
    if cu_seqlens is None:
        return start[:, None] + steps * advances
    if cu_seqlens.shape != (len(start) + 1,):
        raise ArgumentError(f"a cu_seqlens is {list(cu_seqlens.shape)}; it must be [{len(start) + 1}], [batch + 1]")
    sequence = sequence_of_tokens(cu_seqlens, len(steps))
    return start[sequence] + (steps - cu_seqlens[sequence]) * advances


def _page_and_slot_strides(cache: Tensor) -> tuple[int, int, int]:
    """A step that reaches every token, and those two strides in such steps."""
    strides = [stride if size > 1 else 0 for size, stride in zip(cache.shape[:2], cache.stride()[:2], strict=True)]
    step = math.gcd(*strides) or math.prod(cache.shape[2:])
    return step, strides[0] // step, strides[1] // step


def _without_left_padding(
    k_cache: Tensor, v_cache: Tensor, table: Tensor | None, leftpad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Views of the caches as pages of one token, and a table that starts each sequence after its padding. Unlike a
    mask, this never reads the padding, which may hold NaN."""
    (pages, page_size), (_, per_page, per_slot) = k_cache.shape[:2], _page_and_slot_strides(k_cache)
    count = (pages - 1) * per_page + (page_size - 1) * per_slot + 1
    if _page_and_slot_strides(v_cache)[1:] != (per_page, per_slot) or count > INT32_MAX:  # one table must serve both
        k_cache, v_cache = k_cache.contiguous(), v_cache.contiguous()
        per_page, per_slot, count = page_size, 1, pages * page_size

    capacity = page_size * (1 if table is None else table.shape[1])
    slots = leftpad[:, None] + torch.arange(capacity, dtype=torch.int32, device=leftpad.device)
    held = slots.clamp(0, capacity - 1)
    is_valid = held == slots
    if table is None:
        page = torch.arange(pages, dtype=torch.int32, device=leftpad.device)[:, None]
    else:
        page, held = table.gather(1, held.long() // page_size), held % page_size
        is_valid &= (page >= 0) & (page < pages)
    # What lies outside the sequence's own pages gets -1, which is an error only if a length reaches it.
    tokens = (page * per_page + held * per_slot).masked_fill_(~is_valid, -1)
    keys, values = (
        cache.as_strided((count, 1, *cache.shape[2:]), (*[_page_and_slot_strides(cache)[0]] * 2, *cache.stride()[2:]))
        for cache in (k_cache, v_cache)
    )
    return keys, values, tokens


def _check_like_lengths(name: str, given: Tensor | None, lengths: Tensor) -> None:
    if given is None:
        return
    if given.dtype != torch.int32:
        raise ArgumentTypeError(f"{name} is {given.dtype}; it must be torch.int32")
    if (given.shape, given.device) != (lengths.shape, lengths.device):
        raise ArgumentError(
            f"{name} is {list(given.shape)} on {given.device}; "
            f"it must be {list(lengths.shape)} on {lengths.device}, as cache_seqlens is"
        )


@torch.library.custom_op("oprkit::attention_with_kvcache", mutates_args=("k_cache", "v_cache"))
def attention_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    page_table: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    alibi_slopes: Tensor | None,
    leftpad: Tensor | None,
    scale: float | None,
    window_left: int,
    window_right: int,
    softcap: float,
    rotary_interleaved: bool,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Rotates, appends and attends. A `window_right` of 0 is causal. Returns `out` and `lse`.

    A quantised cache must be paged. New tokens are in its stored units, so only attention applies the scales."""
    _check_like_lengths("cache_leftpad", leftpad, cache_seqlens)
    _check_like_lengths("rotary_seqlens", rotary_seqlens, cache_seqlens)
    k_unit, v_unit = (1.0 if each.itemsize == 1 else None for each in (k_cache, v_cache))
    cache = {"k_cache": with_scale(k_cache, k_unit), "v_cache": with_scale(v_cache, v_unit), "page_table": page_table}
    cache |= {"cache_seqlens": cache_seqlens, "rotary_cos": rotary_cos, "rotary_sin": rotary_sin}
    fresh, rotation = {"k": k, "v": v, "cu_seqlens": cu_seqlens_k_new}, {"rotary_interleaved": rotary_interleaved}
    if rotary_cos is not None:
        start, advances = (
            cache_seqlens if rotary_seqlens is None else rotary_seqlens,
            max(window_left, window_right) >= 0,
        )
        if cu_seqlens_q is None:
            q = _rotate(q, start, advances, rotary_interleaved, cache)
        else:
            queries = {"q": q, "cu_seqlens": cu_seqlens_q, "positions": _positions(q, start, cu_seqlens_q, advances)}
            q = run_operator(KVCacheAppend, queries | cache, rotation, {"seqlens_k": None})["out"]
        if rotary_seqlens is not None and k is not None:
            fresh["positions"] = _positions(k, rotary_seqlens, cu_seqlens_k_new)
    if k is None:  # this only checks the cache, before torch's operators meet it
        fresh["q"] = q.new_empty((len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1, 0, *q.shape[-2:]))
    run_operator(KVCacheAppend, fresh | cache, rotation, {"out": None})

    lengths = cache_seqlens + (0 if k is None else k.shape[1] if cu_seqlens_k_new is None else cu_seqlens_k_new.diff())
    if leftpad is not None and k_cache.numel() and (page_table is None or page_table.numel()):
        k_cache, v_cache, page_table = _without_left_padding(k_cache, v_cache, page_table, leftpad)
        lengths = (lengths - leftpad).clamp_min(0)
    lengths = lengths.masked_fill(cache_seqlens < 0, 0)  # idle rows

    inputs = {"q": q, "page_table": page_table, "alibi_slopes": alibi_slopes}
    is_plain = cu_seqlens_q is None and not (k_unit or v_unit or batch_invariant)
    if is_plain and q.shape[1] <= _MOST_DECODED_QUERIES and has_decode_mask(q.shape[1], window_right):
        inputs |= {"k_cache": k_cache, "v_cache": v_cache, "cache_seqlens": lengths}
        fields = {"scale": scale, "window_left": window_left, "softcap": softcap, "causal": window_right == 0}
        results = run_operator(DecodeAttn, inputs, fields)
    else:
        inputs |= {"k": k_cache, "v": v_cache, "seqlens_k": lengths, "cu_seqlens_q": cu_seqlens_q}
        options = options_of((scale, window_left, window_right, softcap), 0.0, max_seqlen_q)
        scales = k_unit if k_scale is None else k_scale, v_unit if v_scale is None else v_scale
        results = run_forward(inputs, options, scales[0], scales[1], batch_invariant)
    return results["out"], results["lse"]


@attention_with_kvcache.register_fake
def _(q: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    require_one_device(q, k_cache, v_cache, *rest)
    return out_like(q, v_cache), lse_like(q)
