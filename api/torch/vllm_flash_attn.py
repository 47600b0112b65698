"""The functions of `vllm_flash_attn`, vLLM's fork of FlashAttention. Their arguments have its meanings."""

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

FA2_AVAILABLE = FA3_AVAILABLE = True
_TENSORS = ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "seqlens_k", "page_table", "alibi_slopes", "sinks", "out")
_THEIR_NAMES = (*_TENSORS[:5], "seqused_k", "block_table", "alibi_slopes", "s_aux", "out")


def fa_version_unsupported_reason(fa_version: int, device: object = None) -> str | None:
    """None for 2 and 3, which run the same kernels here, on every device."""
    if fa_version not in (2, 3, 4):
        raise ArgumentError(f"fa_version is {fa_version!r}; it must be 2, 3 or 4")
    return "oprkit has the arguments of FlashAttention 2 and 3, and not those of 4" if fa_version == 4 else None


def is_fa_version_supported(fa_version: int, device: object = None) -> bool:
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
    """An empty int32 tensor, as every call plans for itself."""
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
    """`out`, or `out, lse` with `return_softmax_lse`. It has no gradient. `num_splits=1` gives a token the same bits in
    any batch. As in the original, `return_attn_probs` changes nothing."""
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
