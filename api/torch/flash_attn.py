"""FlashAttention-2's functions. Its arguments have its meanings, and one that is not supported raises."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..handle.errors import ArgumentError, UnsupportedError
from .attention_op import attention
from .decode_op import decode_attention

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
    if packed.ndim < 4 or packed.shape[-3] != len(name):
        raise ArgumentError(f"{name} is {list(packed.shape)}; it must be [..., tokens, {len(name)}, heads, head_size]")
    return tuple(packed.unbind(-3))


def _attend(tensors: Sequence[Tensor], options: tuple[Any, ...], **lengths: Any) -> Any:
    dropout_p, scale, causal, (left, right), softcap, alibi_slopes, deterministic, return_attn_probs = options
    if return_attn_probs and dropout_p:
        raise UnsupportedError("return_attn_probs with dropout is not supported; use oprkit.torch.attention_weights")
    result = attention(
        *tensors,
        scale=scale,
        causal=causal,
        window_left=max(left, -1),
        window_right=-1 if causal else max(right, -1),
        softcap=softcap,
        dropout_prob=dropout_p,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
        return_lse=return_attn_probs,
        **lengths,
    )
    return (*result, None) if return_attn_probs else result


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
        max_seqlen_q=_hint(max_seqlen_q),
        max_seqlen_k=_hint(max_seqlen_k),
    )


def _hint(longest: int | Tensor) -> int:
    """Rounded up, so that batches which differ only in their longest sequence are one problem."""
    return ((int(longest) if isinstance(longest, Tensor) else longest) + 127) // 128 * 128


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
    (left, right), queries = window_size, q.shape[1]
    causal = causal or right == 0
    unsupported = {
        "cache_leftpad": cache_leftpad is not None,
        "num_splits other than 0": num_splits != 0,
        "a right window that hides some new tokens and not all": not causal and 0 < right < queries - 1,
        "rotary_cos on several queries without a mask": rotary_cos is not None
        and queries > 1
        and not causal
        and max(left, right) < 0,
    }
    for what in (what for what, is_asked in unsupported.items() if is_asked):
        raise UnsupportedError(f"{what} is not supported")
    if k is None and rotary_cos is not None:
        raise ArgumentError("rotary_cos needs new k and v")
    if k is not None and cache_seqlens is None:
        raise ArgumentError("new k and v need cache_seqlens")
    if cache_batch_idx is not None:
        if block_table is not None:
            raise ArgumentError("give either cache_batch_idx or block_table, not both")
        block_table = cache_batch_idx[:, None]  # a row of the cache is one page
    if cache_seqlens is None:
        cache_seqlens = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
    if not isinstance(cache_seqlens, Tensor):
        cache_seqlens = q.new_full(q.shape[:1], cache_seqlens, dtype=torch.int32)
    return decode_attention(
        q,
        k_cache,
        v_cache,
        cache_seqlens,
        k,
        v,
        page_table=block_table,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        rotary_interleaved=rotary_interleaved,
        alibi_slopes=alibi_slopes,
        scale=softmax_scale,
        causal=causal,
        window_left=max(left, -1),
        softcap=softcap,
        return_lse=return_softmax_lse,
    )
