"""FlashAttention-3's functions, those of its `flash_attn_interface`. Their arguments have its meanings.

`pack_gqa`, `sm_margin` and `scheduler_metadata` are hints that are not needed. So is `num_splits`, except that 1 in
`flash_attn_with_kvcache`, where it is not the default, gives a token the same bits in any batch.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ..functional.calls import Arrays
from ..handle.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from . import flash_attn
from .attention_op import attend
from .common import autocast, refuse_forward_mode
from .descales import PageScales, infer_with_descales, is_quantised, page_scales, stored_values, wide_dtype, widened
from .flash_arguments import (
    cache_in_use,
    check_append,
    is_batch_invariant,
    length_hint,
    no_schedule,
    options_of,
    page_table_of,
    refuse,
    require_axes,
    score_fields,
)
from .kvcache_op import attention_with_kvcache
from .merge_op import merge_attention
from .no_gradient import call_without_gradient, refuse_gradient_now
from .plain_values import as_number, as_optional_int, present_tensors, require_tensors
from .scales import tensor_of
from .written_views import fix_pool_shapes

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

_DENSE = ("batch", "tokens", "heads", "head_size")
_PACKED = _DENSE[1:]


def _refuse_unsupported(qv: Tensor | None, attention_chunk: int) -> None:
    refuse(qv=qv, attention_chunk=as_number("attention_chunk", attention_chunk, int) or None)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`out`, or `out, lse` with `return_attn_probs`."""
    _refuse_unsupported(qv, attention_chunk)
    tensors = widened(present_tensors(3, ("q", "k", "v"), (q, k, v)), (q_descale, k_descale, v_descale))
    scores = score_fields(softmax_scale, causal, window_size, softcap)
    return attend(tensors, options_of(scores, 0.0, None, None, bool(deterministic)), (), bool(return_attn_probs))


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is [batch, tokens, 3, heads, head_size], or has `num_heads_q` heads of q and then those of k and of v."""
    require_tensors(1, qkv=qkv)
    heads = as_optional_int("num_heads_q", num_heads_q)
    if qkv.ndim == 5 and qkv.shape[2] == 3:
        q, k, v = qkv.unbind(2)
    elif qkv.ndim == 4 and heads is not None and 0 < heads < qkv.shape[2] and (qkv.shape[2] - heads) % 2 == 0:
        q, k, v = qkv.split([heads, *[(qkv.shape[2] - heads) // 2] * 2], 2)
    else:
        raise ArgumentError(
            f"qkv is {list(qkv.shape)} and num_heads_q {heads}; it must be [batch, tokens, 3, heads, head_size], "
            "or [batch, tokens, num_heads_q + 2 * KV heads, head_size]"
        )
    options = q_descale, k_descale, v_descale, window_size, attention_chunk, softcap
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, *options, deterministic=deterministic, return_attn_probs=return_attn_probs
    )


def _with_gaps(tensors: Arrays) -> Arrays:
    """Packed sequences that use only their first tokens, each as three: the tokens in use, the other queries with no
    keys, and the other keys with no queries. So what is unused gets zeros, also as its gradient."""
    tensors = {**tensors}
    for side in "qk":
        offsets, used = tensors.get(f"cu_seqlens_{side}"), tensors.pop(f"seqlens_{side}", None)
        if offsets is None or tensors[side].ndim != 3:
            raise UnsupportedError("seqused_q or seqused_k beside its cu_seqlens needs both q and k to be packed")
        require_axes(f"cu_seqlens_{side}", offsets, "batch + 1")
        starts, stops = offsets[:-1], offsets[1:]
        if used is not None and (used.shape != starts.shape or used.dtype != torch.int32):
            raise ArgumentError(f"seqused_{side} is {used.dtype} {list(used.shape)}; it must be int32 [{len(starts)}]")
        ends = stops if used is None else starts + used
        bounds = torch.stack([ends, stops if side == "q" else ends, stops], 1)
        tensors[f"cu_seqlens_{side}"] = torch.cat([offsets[:1], bounds.flatten()])
    return tensors


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`out`, or `out, lse` with `return_attn_probs`. A side without its `cu_seqlens` is dense."""
    _refuse_unsupported(qv, attention_chunk)
    names, given = ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k"), (q, k, v, cu_seqlens_q, cu_seqlens_k)
    tensors = present_tensors(
        3, (*names, "seqlens_q", "seqlens_k"), (*given, seqused_q, seqused_k), (*names, "seqused_q", "seqused_k")
    )
    tensors = widened(tensors, (q_descale, k_descale, v_descale))
    longest_q = None if max_seqlen_q is None else length_hint("max_seqlen_q", max_seqlen_q)
    longest_k = None if max_seqlen_k is None else length_hint("max_seqlen_k", max_seqlen_k)
    if any(f"cu_seqlens_{side}" in tensors and f"seqlens_{side}" in tensors for side in "qk"):
        tensors, longest_q, longest_k = _with_gaps(tensors), None, None  # a gap may be longer than any sequence
    scores = score_fields(softmax_scale, causal, window_size, softcap)
    options = options_of(scores, 0.0, longest_q, longest_k, bool(deterministic))
    return attend(tensors, options, (), bool(return_attn_probs))


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """`out, lse` over all the splits. Here each `lse` has its tokens before its heads."""
    require_axes("out_partial", out_partial, "splits", *_DENSE)
    require_tensors(1, lse_partial=lse_partial, out=out)
    if lse_partial.shape != out_partial.shape[:-1] or not out_partial.shape[0]:
        shapes = f"out_partial is {list(out_partial.shape)} and lse_partial {list(lse_partial.shape)}"
        raise ArgumentError(f"{shapes}; they must agree but for the head size, and have at least one split")
    dtype = out_partial.dtype if out_dtype is None else out_dtype
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ArgumentTypeError(f"out_dtype is {dtype}; it must be torch.float32, float16 or bfloat16")
    if out is not None:
        if (out.shape, out.dtype) != (out_partial.shape[1:], dtype):
            raise ArgumentError(
                f"out is {out.dtype} {list(out.shape)}; it must be {dtype} {list(out_partial.shape[1:])}"
            )
        refuse_gradient_now("out=", {"out_partial": out_partial, "lse_partial": lse_partial, "out": out})
    parts = list(zip(out_partial.unbind(), lse_partial.transpose(2, 3).unbind(), strict=True))
    if len(parts) == 1:  # merging still clears its empty rows
        parts.append((parts[0][0], torch.full_like(parts[0][1], -torch.inf)))
    merged, lse = reduce(lambda a, b: merge_attention(*a, *b), parts)
    return merged.to(dtype) if out is None else out.copy_(merged), lse.transpose(1, 2)


def _widened_for_append(tensors: Arrays, k: Tensor | None, v: Tensor | None) -> list[Tensor | None]:
    """New fp8 tokens are stored as they are, which is what an append with no scale makes of their widened values."""
    dtype = wide_dtype(tensors)
    for name, x in (("k", k), ("v", v)):
        cache = tensors[name]
        if x is not None and x.dtype != cache.dtype and 1 in (x.itemsize, cache.itemsize):
            raise ArgumentTypeError(
                f"{name} is {x.dtype}; it must be {cache.dtype}, as its cache is. append_kv quantises"
            )
    return [stored_values(x).to(dtype) if x is not None and x.itemsize == 1 else x for x in (tensors["q"], k, v)]


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """`out`, or with `return_softmax_lse` four tensors: `out`, `lse`, and two empty ones where the original has its
    partial results. It has no gradient."""
    _refuse_unsupported(qv, attention_chunk)
    require_axes("q", q, *(_DENSE if cu_seqlens_q is None else _PACKED))
    require_axes("k_cache", k_cache, *_DENSE)
    require_axes("v_cache", v_cache, *_DENSE)
    tensors = present_tensors(3, ("q", "k", "v", "cu_seqlens_q"), (q, k_cache, v_cache, cu_seqlens_q))
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.numel() - 1
    table = page_table_of(batch, cache_batch_idx, page_table, "page_table")
    batch_invariant, wants_lse = is_batch_invariant(num_splits), bool(return_softmax_lse)
    needs_pages = cu_seqlens_q is not None or is_quantised(tensors)
    if not (needs_pages or batch_invariant) and cu_seqlens_k_new is None and rotary_seqlens is None:
        results = flash_attn.flash_attn_with_kvcache(
            *(q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, None, cache_leftpad, table),
            *(softmax_scale, causal, window_size, softcap, rotary_interleaved, None, num_splits, wants_lse),
        )
        return _with_partials(*results) if wants_lse else results

    check_append(k, rotary_cos, cache_seqlens)
    tensors["k"], tensors["v"], lengths = cache_in_use(batch, k_cache, v_cache, table, cache_seqlens)
    if table is None and needs_pages:  # a row is a page
        table = torch.arange(batch, dtype=torch.int32, device=q.device)[:, None]
    scores, descales = score_fields(softmax_scale, causal, window_size, softcap), (q_descale, k_descale, v_descale)
    longest = None if cu_seqlens_q is None else as_optional_int("max_seqlen_q", max_seqlen_q)
    if k is None and v is None and cache_leftpad is None:
        tensors |= {"seqlens_k": lengths} if table is None else {"seqlens_k": lengths, "page_table": table}
        results = infer_with_descales(tensors, options_of(scores, 0.0, longest), descales, wants_lse, batch_invariant)
        return _with_partials(*results) if wants_lse else results

    refuse_forward_mode()
    require_tensors(0, k=k, v=v, rotary_cos=rotary_cos, rotary_sin=rotary_sin, rotary_seqlens=rotary_seqlens)
    require_tensors(0, cache_leftpad=cache_leftpad, cu_seqlens_k_new=cu_seqlens_k_new)
    if k is not None:
        require_axes("k", k, *(_DENSE if cu_seqlens_k_new is None else _PACKED))
    scales = page_scales(tensors, descales) if is_quantised(tensors) else PageScales(q, None, None, None)
    q, k, v = _widened_for_append(tensors | {"q": scales.q}, k, v)
    if k_cache.dtype != torch.float32:  # as in decode_attention
        q, k, v = autocast(q, k, v)
    if page_table is not None or cache_batch_idx is not None:
        fix_pool_shapes(k_cache, v_cache)
    out, lse = call_without_gradient(
        attention_with_kvcache,
        *(q, tensors["k"], tensors["v"], lengths, k, v, table, rotary_cos, rotary_sin, None, cache_leftpad),
        *(*scores, bool(rotary_interleaved), cu_seqlens_q, cu_seqlens_k_new, longest, rotary_seqlens),
        *(tensor_of(scales.k_scale), tensor_of(scales.v_scale), batch_invariant),
    )
    out = scales.finish(out, cu_seqlens_q)
    return _with_partials(out, lse) if wants_lse else out


def _with_partials(out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty int32 tensor, as every call plans for itself."""
    return no_schedule(cache_seqlens)
