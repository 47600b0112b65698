"""FlashAttention-2's functions. Their arguments have its meanings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..handle.errors import ArgumentError
from .attention_op import attention
from .common import autocast, draw_rng_state, refuse_forward_mode
from .decode_op import decode_attention
from .flash_arguments import cache_in_use, check_append, length_hint, page_table_of, require_axes, score_fields
from .kvcache_op import attention_with_kvcache, has_decode_mask
from .no_gradient import call_without_gradient
from .plain_values import as_number, require_tensors
from .signed_weights_op import padded_for_weights, signed_weights
from .written_views import fix_pool_shapes

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def _unpack(name: str, packed: Tensor) -> tuple[Tensor, ...]:
    require_tensors(1, **{name: packed})
    if packed.ndim < 4 or packed.shape[-3] != len(name):
        raise ArgumentError(f"{name} is {list(packed.shape)}; it must be [..., tokens, {len(name)}, heads, head_size]")
    return tuple(packed.unbind(-3))


def _attend(tensors: Sequence[Tensor], options: tuple[Any, ...], **lengths: Any) -> Any:
    dropout_p, *scores, alibi_slopes, deterministic, return_attn_probs = options
    (q, k, v), (scale, left, right, softcap) = tensors, score_fields(*scores)
    require_tensors(3, q=q, k=k, v=v, alibi_slopes=alibi_slopes)
    dropout_p = as_number("dropout_p", dropout_p, float)
    rng_state = draw_rng_state(q) if return_attn_probs and dropout_p else None
    result = attention(
        *tensors,
        scale=scale,
        causal=right == 0,
        window_left=left,
        window_right=right or -1,
        softcap=softcap,
        dropout_prob=dropout_p,
        rng_state=rng_state,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
        return_lse=return_attn_probs,
        **lengths,
    )
    if rng_state is None:
        return (*result, None) if return_attn_probs else result
    with torch.no_grad():
        padded = padded_for_weights(*autocast(q, k), **lengths)
        return *result, signed_weights(*padded, alibi_slopes, rng_state, scale, left, right, softcap, dropout_p)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    return _attend(
        (q, k, v),
        (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs),
    )


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return _attend(_unpack("qkv", qkv), options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return _attend((q, *_unpack("kv", kv)), options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    require_tensors(2, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, block_table=block_table)
    if cu_seqlens_k.ndim != 1:
        raise ArgumentError(f"cu_seqlens_k is {list(cu_seqlens_k.shape)}; it must be [batch + 1]")
    keys = (
        {"cu_seqlens_k": cu_seqlens_k}
        if block_table is None
        else {"seqlens_k": cu_seqlens_k.diff(), "page_table": block_table}
    )
    return _attend(
        (q, k, v),
        options,
        cu_seqlens_q=cu_seqlens_q,
        **keys,
        max_seqlen_q=length_hint("max_seqlen_q", max_seqlen_q),
        max_seqlen_k=length_hint("max_seqlen_k", max_seqlen_k),
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    q, k, v = _unpack("qkv", qkv)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    k, v = _unpack("kv", kv)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """`num_splits` is a hint that is not needed: the kernel splits the keys by their lengths, on the device."""
    # Decoding is bound by the host, so only what is looked at here is checked here.
    for name, tensor in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache), ("k", q if k is None else k)):
        if not isinstance(tensor, Tensor) or tensor.ndim != 4:
            require_axes(name, tensor, "batch", "tokens", "heads", "head_size")
    scale, left, right, softcap = score_fields(softmax_scale, causal, window_size, softcap)
    as_number("num_splits", num_splits, int)
    check_append(k, rotary_cos, cache_seqlens)

    batch, queries, _, _ = q.shape
    table = page_table_of(batch, cache_batch_idx, block_table, "block_table")
    k_cache, v_cache, cache_seqlens = cache_in_use(batch, k_cache, v_cache, table, cache_seqlens)

    # Without a mask, FlashAttention rotates every query as the first.
    rotates_alike = rotary_cos is not None and queries > 1 and max(left, right) < 0
    is_one_step = (k is None or k.shape[1] == queries) and has_decode_mask(queries, right) and not rotates_alike
    if is_one_step and cache_leftpad is None:
        return decode_attention(
            q,
            k_cache,
            v_cache,
            cache_seqlens,
            k,
            v,
            page_table=table,
            rotary_cos=rotary_cos,
            rotary_sin=rotary_sin,
            rotary_interleaved=rotary_interleaved,
            alibi_slopes=alibi_slopes,
            scale=scale,
            causal=right == 0,
            window_left=left,
            softcap=softcap,
            return_lse=return_softmax_lse,
        )
    refuse_forward_mode()
    require_tensors(0, v=v, rotary_cos=rotary_cos, rotary_sin=rotary_sin, alibi_slopes=alibi_slopes)
    require_tensors(0, cache_leftpad=cache_leftpad)
    if k_cache.dtype != torch.float32:  # as in decode_attention
        q, k, v = autocast(q, k, v)
    if table is not None:
        fix_pool_shapes(k_cache, v_cache)
    tensors = (q, k_cache, v_cache, cache_seqlens, k, v, table, rotary_cos, rotary_sin, alibi_slopes, cache_leftpad)
    fields = (scale, left, right, softcap, bool(rotary_interleaved))
    out, lse = call_without_gradient(attention_with_kvcache, *tensors, *fields)
    return (out, lse) if return_softmax_lse else out
