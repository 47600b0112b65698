"""Drop-ins for the functions of FlashAttention-2, the package `flash_attn`.

Their signatures and meanings are the original's. They also take float32, CPU tensors and pages of any size. A query
that sees no key gets zeros and a log-sum-exp of -inf. A tensor in place of a number is read, which waits for a GPU.
"""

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
    """FlashAttention-2's `flash_attn_func`: attention over a dense batch, with gradients for `q`, `k` and `v`.

    Args:
        q: `[batch, queries, heads, head_size]`; float16, bfloat16 or float32.
        k: `[batch, keys, kv_heads, head_size]`, in the same dtype. `kv_heads` must divide `heads` (GQA).
        v: `[batch, keys, kv_heads, value_size]`, likewise.
        dropout_p: The probability of dropping a weight, below 1. The masks are not the original's.
        softmax_scale: Multiplies the scores. None is `1 / sqrt(head_size)`.
        causal: Apply a causal mask, aligned at the bottom right.
        window_size: The keys that a query sees before and after the diagonal; -1 is unbounded.
        softcap: If positive, a scaled score x becomes `softcap * tanh(x / softcap)`.
        alibi_slopes: float32 `[heads]` or `[batch, heads]`.
        deterministic: Require an algorithm whose bits repeat, as the default ones do.
        return_attn_probs: Also return the log-sum-exp and, with dropout, the weights.

    Returns:
        `out`, `[batch, queries, heads, value_size]`, or with `return_attn_probs` the triple `(out, lse, S)`. `lse` is
            float32 `[batch, heads, queries]`. `S` is None without dropout. With it, `S` holds the normalised weights,
            negated where they were dropped, as `[batch, heads, queries, keys]` with both lengths rounded up to a
            multiple of 128.

    Raises:
        ArgumentError: Shapes disagree, or a value is out of range.
        ArgumentTypeError: A dtype is wrong.
    """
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
    """FlashAttention-2's `flash_attn_qkvpacked_func`: `flash_attn_func` on one tensor.

    `qkv` is `[batch, tokens, 3, heads, head_size]`. The other arguments, the results, the gradients and the errors are
    those of `flash_attn_func`.
    """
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
    """FlashAttention-2's `flash_attn_kvpacked_func`: `flash_attn_func` with keys and values in one tensor.

    `q` is `[batch, queries, heads, head_size]`, and `kv` is `[batch, keys, 2, kv_heads, head_size]`. The other
    arguments, the results, the gradients and the errors are those of `flash_attn_func`.
    """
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
    """FlashAttention-2's `flash_attn_varlen_func`: attention over packed sequences, with gradients.

    The arguments that are not listed are those of `flash_attn_func`.

    Args:
        q: `[query tokens, heads, head_size]`; float16, bfloat16 or float32.
        k: `[key tokens, kv_heads, head_size]`, or with `block_table` `[pages, page_size, kv_heads, head_size]`.
        v: Like `k`, but its last axis, `value_size`, may differ.
        cu_seqlens_q: int32 `[batch + 1]`, the cumulative lengths of the queries.
        cu_seqlens_k: The same for the keys.
        max_seqlen_q: The longest query sequence. A length past it, once rounded up to a multiple of 128, is an error.
        max_seqlen_k: The same for the keys.
        block_table: int32 `[batch, max_pages]`, for a paged KV cache with any page size.

    Returns:
        `out`, `[query tokens, heads, value_size]`, or with `return_attn_probs` the triple `(out, lse, S)`. `lse` is
            float32 `[heads, query tokens]`, and `S` is as in `flash_attn_func`, for the longest lengths.

    Raises:
        ArgumentError: Shapes disagree, or a value is out of range.
        ArgumentTypeError: A dtype is wrong.
    """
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
    """FlashAttention-2's `flash_attn_varlen_qkvpacked_func`: `flash_attn_varlen_func` on one tensor.

    `qkv` is `[tokens, 3, heads, head_size]`. `cu_seqlens`, int32 `[batch + 1]`, and `max_seqlen` serve both queries and
    keys. The other arguments, the results, the gradients and the errors are those of `flash_attn_varlen_func`.
    """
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
    """FlashAttention-2's `flash_attn_varlen_kvpacked_func`: `flash_attn_varlen_func` with k and v in one tensor.

    `q` is `[query tokens, heads, head_size]`, and `kv` is `[key tokens, 2, kv_heads, head_size]`. The other arguments,
    the results, the gradients and the errors are those of `flash_attn_varlen_func`.
    """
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
    """FlashAttention-2's `flash_attn_with_kvcache`: append to a KV cache in place, and attend to it.

    It has no gradient, never waits for the device, and can be captured in a CUDA graph. The arguments that are not
    listed are those of `flash_attn_func`.

    Args:
        q: `[batch, queries, heads, head_size]`; float16, bfloat16 or float32.
        k_cache: `[rows, capacity, kv_heads, head_size]` with at least `batch` rows, or with `block_table`
            `[pages, page_size, kv_heads, head_size]`, in the dtype of `q`.
        v_cache: Like `k_cache`, but its last axis, `value_size`, may differ.
        k: New keys, `[batch, new tokens, kv_heads, head_size]`, which are stored from `cache_seqlens` on.
        v: New values, likewise.
        rotary_cos: `[max_positions, R / 2]`, for rotary embedding of the first R channels of `q` and `k`. Without
            `causal` or a window, every query is rotated as the first is. It needs `k`.
        rotary_sin: Like `rotary_cos`.
        cache_seqlens: The lengths before the call: a number, or int32 `[batch]`. A negative one marks an idle row,
            which gets zeros. None is the whole cache, and takes no `k`.
        cache_batch_idx: int32 `[batch]`, each sequence's row of the cache. It excludes `block_table`.
        cache_leftpad: int32 `[batch]`, the slots at the start of each sequence that are never read. The lengths count
            them.
        block_table: int32 `[batch, max_pages]`, for a paged KV cache with any page size.
        rotary_interleaved: Rotate adjacent channels as pairs, and not the two halves.
        num_splits: Ignored, as the kernels split the keys by their lengths.
        return_softmax_lse: Also return the log-sum-exp of each row's logits.

    Returns:
        `out`, `[batch, queries, heads, value_size]`, or with `return_softmax_lse` the pair `(out, lse)`, where `lse` is
            float32 `[batch, heads, queries]`.

    Raises:
        ArgumentError: Shapes disagree, arguments do not combine, or a sequence outgrows the cache or the rotary tables.
            On a GPU, a bad length or page number gives NaN, and a later call raises.
        ArgumentTypeError: A dtype is wrong.
        UnsupportedError: A backward pass reaches it.
    """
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
