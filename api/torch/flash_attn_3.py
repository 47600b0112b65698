"""Drop-ins for the functions of FlashAttention-3, the module `flash_attn_interface`.

Their signatures and meanings are the original's. They also take float32, CPU tensors and GPUs from sm_80 on. `qv` and
`attention_chunk` raise `UnsupportedError`. `pack_gqa`, `sm_margin` and `scheduler_metadata` are ignored. So is
`num_splits`, except that 1 in `flash_attn_with_kvcache` gives a token the same bits in any batch.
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
    """FlashAttention-3's `flash_attn_func`: attention over a dense batch, with gradients for `q`, `k` and `v`.

    `num_splits`, `pack_gqa` and `sm_margin` are ignored. fp8 inputs are widened first, so they are slower than bfloat16
    ones.

    Args:
        q: `[batch, queries, heads, head_size]`; float16, bfloat16, float32 or `float8_e4m3fn`.
        k: `[batch, keys, kv_heads, head_size]`, in the same dtype or fp8. `kv_heads` must divide `heads` (GQA).
        v: `[batch, keys, kv_heads, value_size]`, likewise.
        softmax_scale: Multiplies the scores. None is `1 / sqrt(head_size)`.
        causal: Apply a causal mask, aligned at the bottom right.
        q_descale: float32 `[batch, kv_heads]`, which multiplies an fp8 `q`. It is ignored for other dtypes.
        k_descale: The same for `k`.
        v_descale: The same for `v`.
        window_size: The keys that a query sees before and after the diagonal; -1 is unbounded.
        softcap: If positive, a scaled score x becomes `softcap * tanh(x / softcap)`.
        deterministic: Require an algorithm whose bits repeat, as the default ones do.
        return_attn_probs: Also return the log-sum-exp of each row's logits.

    Returns:
        `out`, `[batch, queries, heads, value_size]`, which is bfloat16 if all three inputs are fp8. With
            `return_attn_probs`, the pair `(out, lse)`, where `lse` is float32 `[batch, heads, queries]`, and -inf for a
            query that sees no key.

    Raises:
        ArgumentError: Shapes disagree, or a value is out of range.
        ArgumentTypeError: A dtype is wrong.
        UnsupportedError: `qv` or `attention_chunk` is given.
    """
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
    """FlashAttention-3's `flash_attn_qkvpacked_func`: `flash_attn_func` on one tensor.

    `qkv` is `[batch, tokens, 3, heads, head_size]`, or for GQA
    `[batch, tokens, num_heads_q + 2 * kv_heads, head_size]`, with the heads of q, then of k, then of v. The other
    arguments, the results, the gradients and the errors are those of `flash_attn_func`.
    """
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
    """FlashAttention-3's `flash_attn_varlen_func`: attention over packed or padded sequences, with gradients.

    The arguments that are not listed are those of `flash_attn_func`.

    Args:
        q: `[query tokens, heads, head_size]`, or without `cu_seqlens_q` `[batch, queries, heads, head_size]`.
        k: `[key tokens, kv_heads, head_size]`, or without `cu_seqlens_k` `[batch, keys, kv_heads, head_size]`.
        v: Like `k`, but its last axis, `value_size`, may differ.
        cu_seqlens_q: int32 `[batch + 1]`, the cumulative lengths of packed queries.
        cu_seqlens_k: The same for the keys.
        max_seqlen_q: The longest query sequence. A length past it, once rounded up to a multiple of 128, is an error.
        max_seqlen_k: The same for the keys.
        seqused_q: int32 `[batch]`, the leading queries of each sequence that are used. The others get zeros, also as
            gradients.
        seqused_k: The same for the keys.

    Returns:
        `out`, with the shape of `q` but `value_size` channels. With `return_attn_probs`, the pair `(out, lse)`, where
            `lse` is float32 `[heads, query tokens]` or `[batch, heads, queries]`.

    Raises:
        ArgumentError: Shapes disagree, or a value is out of range.
        ArgumentTypeError: A dtype is wrong.
        UnsupportedError: `qv` or `attention_chunk` is given; or a `seqused` comes with its `cu_seqlens`, and `q` and
            `k` are not both packed.
    """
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
    """FlashAttention-3's `flash_attn_combine`: merge attention over disjoint splits of the keys.

    It takes one launch for each split after the first, and has gradients unless `out` is given.

    Args:
        out_partial: `[splits, batch, queries, heads, value_size]`; float32, float16 or bfloat16.
        lse_partial: float32 `[splits, batch, queries, heads]`, the log-sum-exp of each split, or -inf for an empty one.
        out: Where to write the result. By default it is allocated.
        out_dtype: The result's dtype. None is that of `out_partial`.

    Returns:
        The pair `(out, lse)`, with the shapes of the two inputs less their first axis.

    Raises:
        ArgumentError: The shapes disagree, there is no split, or `out` does not match the result.
        ArgumentTypeError: A dtype is wrong.
        UnsupportedError: `out` is given while an argument needs a gradient.
    """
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
    """FlashAttention-3's `flash_attn_with_kvcache`: append to a KV cache in place, and attend to it.

    It has no gradient. `scheduler_metadata`, `pack_gqa` and `sm_margin` are ignored. The other arguments that are not
    listed are those of `flash_attn_func`.

    Args:
        q: `[batch, queries, heads, head_size]`, or with `cu_seqlens_q` `[tokens, heads, head_size]`.
        k_cache: `[rows, capacity, kv_heads, head_size]` with at least `batch` rows, or with `page_table`
            `[pages, page_size, kv_heads, head_size]`, in the dtype of `q` or fp8.
        v_cache: Like `k_cache`, but its last axis, `value_size`, may differ.
        k: New keys, `[batch, new tokens, kv_heads, head_size]`, or packed with `cu_seqlens_k_new`. They have the
            cache's dtype, and fp8 ones are stored as they are.
        v: New values, likewise.
        rotary_cos: `[max_positions, R / 2]`, for rotary embedding of the first R channels of `q` and `k`. It needs `k`.
        rotary_sin: Like `rotary_cos`.
        cache_seqlens: The lengths before the call: a number, or int32 `[batch]`. None is the whole cache, and takes no
            `k`.
        cache_batch_idx: int32 `[batch]`, each sequence's row of the cache. It excludes `page_table`.
        cache_leftpad: int32 `[batch]`, the slots at the start of each sequence that are never read. The lengths count
            them.
        page_table: int32 `[batch, max_pages]`, for a paged KV cache with any page size.
        cu_seqlens_q: int32 `[batch + 1]`, the cumulative lengths of packed queries.
        cu_seqlens_k_new: The same for the new keys and values.
        max_seqlen_q: A promise that no packed query sequence is longer.
        rotary_seqlens: int32 `[batch]`, the first position for rotation, in place of `cache_seqlens`.
        rotary_interleaved: Rotate adjacent channels as pairs, and not the two halves.
        num_splits: 1 gives a token the same bits in any batch. Other numbers are ignored.
        return_softmax_lse: Also return the log-sum-exp of each row's logits.

    Returns:
        `out`, with the shape of `q` but `value_size` channels. With `return_softmax_lse`, four tensors: `out`, a
            float32 `lse` of `[batch, heads, queries]` or `[heads, tokens]`, and two empty ones where the original has
            its partial results.

    Raises:
        ArgumentError: Shapes disagree, arguments do not combine, or a sequence outgrows the cache or the rotary tables.
            On a GPU, a bad length or page number gives NaN, and a later call raises.
        ArgumentTypeError: A dtype is wrong.
        UnsupportedError: `qv` or `attention_chunk` is given, or a backward pass reaches it.
    """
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
    """FlashAttention-3's `get_scheduler_metadata`, which has nothing to do here, as the kernels plan on the device.

    Returns:
        An empty int32 tensor on the device of `cache_seqlens`. The other arguments are ignored.

    Raises:
        ArgumentTypeError: `cache_seqlens` is not a tensor.
    """
    return no_schedule(cache_seqlens)
