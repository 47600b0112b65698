"""Drop-ins for the functions of `vllm_flash_attn`, vLLM's fork of FlashAttention.

Their signatures and meanings are the original's. They have no gradients, and the sparse functions are absent.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..handle.errors import ArgumentError, UnsupportedError
from .descales import infer_with_descales
from .flash_arguments import is_batch_invariant, length_hint, no_schedule, options_of, refuse, score_fields
from .plain_values import as_number, present_tensors

__all__ = [
    "FA2_AVAILABLE",
    "FA3_AVAILABLE",
    "fa_version_unsupported_reason",
    "flash_attn_varlen_func",
    "get_scheduler_metadata",
    "is_fa_version_supported",
]

FA2_AVAILABLE = True
"""Always True: `fa_version=2` runs on every device."""
FA3_AVAILABLE = True
"""Always True: `fa_version=3` runs the same kernels as 2."""
_TENSORS = ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "seqlens_k", "page_table", "alibi_slopes", "sinks", "out")
_THEIR_NAMES = (*_TENSORS[:5], "seqused_k", "block_table", "alibi_slopes", "s_aux", "out")


def fa_version_unsupported_reason(fa_version: int, device: object = None) -> str | None:
    """Why `flash_attn_varlen_func` would refuse this `fa_version`.

    Args:
        fa_version: 2, 3 or 4.
        device: Ignored, as the answer is the same on every device.

    Returns:
        None for 2 and 3, which run the same kernels here, and a sentence for 4.

    Raises:
        ArgumentError: `fa_version` is another number.
    """
    if fa_version not in (2, 3, 4):
        raise ArgumentError(f"fa_version is {fa_version!r}; it must be 2, 3 or 4")
    return "oprkit has the arguments of FlashAttention 2 and 3, and not those of 4" if fa_version == 4 else None


def is_fa_version_supported(fa_version: int, device: object = None) -> bool:
    """Whether `flash_attn_varlen_func` takes this `fa_version`.

    Args:
        fa_version: 2, 3 or 4.
        device: Ignored, as the answer is the same on every device.

    Returns:
        True for 2 and 3, and False for 4.

    Raises:
        ArgumentError: `fa_version` is another number.
    """
    return fa_version_unsupported_reason(fa_version, device) is None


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
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """vLLM's `get_scheduler_metadata`, which has nothing to do here, as the kernels plan on the device.

    Returns:
        An empty int32 tensor on the device of `cache_seqlens`. The other arguments are ignored.

    Raises:
        ArgumentTypeError: `cache_seqlens` is not a tensor.
    """
    return no_schedule(cache_seqlens)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_v: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    fa_version: int = 2,
    s_aux: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
    *,
    output_scale: Tensor | None = None,
    mask_mod: object = None,
    block_sparse_tensors: object = None,
    aux_tensors: object = None,
    aux_tensor_leading_dims: object = None,
    dynamic_causal: Tensor | None = None,
) -> Any:
    """vLLM's `flash_attn_varlen_func`: packed queries attend to packed keys or a paged KV cache, with no gradient.

    `scheduler_metadata` and `return_attn_probs` are ignored. `q_v`, context parallelism (the `cp_` arguments) and the
    keyword-only arguments, which are FlashAttention-4's, are refused.

    Args:
        q: `[tokens, heads, head_size]`; float16, bfloat16, float32 or `float8_e4m3fn`.
        k: `[key tokens, kv_heads, head_size]`, or with `block_table` `[pages, page_size, kv_heads, head_size]`, in the
            dtype of `q` or fp8.
        v: Like `k`, but its last axis, `value_size`, may differ.
        max_seqlen_q: The longest query sequence. A longer one is an error, so capture a CUDA graph with the largest
            that it will meet.
        cu_seqlens_q: int32 `[batch + 1]`, the cumulative lengths of the queries.
        max_seqlen_k: The longest key sequence. A length past it, once rounded up to a multiple of 128, is an error.
        cu_seqlens_k: int32 `[batch + 1]`, the cumulative lengths of packed keys.
        seqused_k: int32 `[batch]`, the lengths of paged keys. Give exactly one of this and `cu_seqlens_k`.
        dropout_p: The probability of dropping a weight, below 1.
        softmax_scale: Multiplies the scores. None is `1 / sqrt(head_size)`.
        causal: Apply a causal mask, aligned at the bottom right.
        window_size: The keys that a query sees before and after the diagonal; -1 or None is unbounded.
        softcap: If positive, a scaled score x becomes `softcap * tanh(x / softcap)`.
        alibi_slopes: float32 `[heads]` or `[batch, heads]`.
        deterministic: Require an algorithm whose bits repeat, as the default ones do.
        block_table: int32 `[batch, max_pages]`, with any page size. It needs `seqused_k`.
        return_softmax_lse: Also return the log-sum-exp of each row's logits.
        out: Where to write the result. By default it is allocated.
        q_descale: float32 `[batch, kv_heads]`, which multiplies an fp8 `q`. It is ignored for other dtypes.
        k_descale: The same for `k`.
        v_descale: The same for `v`.
        num_splits: 1 gives a token the same bits in any batch. Other numbers are ignored.
        fa_version: 2 or 3, which run the same kernels and take the same arguments.
        s_aux: Float `[heads]`, the attention sinks.

    Returns:
        `out`, `[tokens, heads, value_size]`, by default in bfloat16 if all three inputs are fp8. With
            `return_softmax_lse`, the pair `(out, lse)`, where `lse` is float32 `[heads, tokens]`.

    Raises:
        ArgumentError: Shapes disagree, the keys' lengths are given twice or not at all, or a value is out of range. On
            a GPU, a bad length or page number gives NaN, and a later call raises.
        ArgumentTypeError: A dtype is wrong.
        UnsupportedError: A refused argument is given, `fa_version` is 4, or a gradient is needed.
    """
    if reason := fa_version_unsupported_reason(fa_version):
        raise UnsupportedError(f"fa_version is {fa_version}; {reason}")
    if cp_world_size != 1 or cp_rank != 0:
        raise UnsupportedError(f"cp_world_size is {cp_world_size} and cp_rank {cp_rank}; only 1 and 0 are supported")
    refuse(
        q_v=q_v,
        cp_tot_seqused_k=cp_tot_seqused_k,
        output_scale=output_scale,
        mask_mod=mask_mod,
        block_sparse_tensors=block_sparse_tensors,
        aux_tensors=aux_tensors,
        aux_tensor_leading_dims=aux_tensor_leading_dims,
        dynamic_causal=dynamic_causal,
    )
    if (cu_seqlens_k is None) == (seqused_k is None):
        raise ArgumentError("give exactly one of cu_seqlens_k and seqused_k")
    if block_table is not None and seqused_k is None:
        raise ArgumentError("block_table needs seqused_k")
    given = q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_k, block_table, alibi_slopes, s_aux, out
    tensors = present_tensors(4, _TENSORS, given, _THEIR_NAMES)
    if s_aux is not None:
        tensors["sinks"] = s_aux.float()
    options = options_of(
        score_fields(softmax_scale, causal, (-1, -1) if window_size is None else window_size, softcap),
        as_number("dropout_p", dropout_p, float),
        as_number("max_seqlen_q", max_seqlen_q, int),  # not rounded, as few queries have kernels of their own
        length_hint("max_seqlen_k", max_seqlen_k),
        bool(deterministic),
    )
    descales = q_descale, k_descale, v_descale
    return infer_with_descales(tensors, options, descales, bool(return_softmax_lse), is_batch_invariant(num_splits))
