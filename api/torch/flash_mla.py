"""Drop-ins for FlashMLA's functions: decoding and sparse attention over a latent (MLA) cache.

Their signatures and meanings are the original's. They also take float16, any page size and number of heads, CPU tensors
and GPUs from sm_80 on. They record no gradients.
"""

from typing import Any

import torch
from torch import Tensor

from ..handle.errors import ArgumentError, UnsupportedError
from .attention_op import attention
from .flash_arguments import refuse
from .inference_op import infer
from .options import Options
from .plain_values import as_number, as_optional_float, require_tensors

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]


class FlashMLASchedMeta:
    """Stands in for FlashMLA's scheduling metadata. It holds nothing, so one serves every shape and length."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """FlashMLA's `get_mla_metadata`, which has nothing to do here, as the kernels plan on the device.

    Returns:
        The pair `(FlashMLASchedMeta(), None)`, whatever the arguments.
    """
    return FlashMLASchedMeta(), None


def _values_of(keys: Tensor, name: str, size: Any) -> Tensor:
    if not 0 < (size := as_number(name, size, int)) <= keys.shape[-1]:
        raise ArgumentError(f"{name} is {size}; it must be from 1 to the cache's {keys.shape[-1]} channels")
    return keys[..., :size]


def _require_one_each(name: str, vector: Tensor | None, shape: torch.Size, of_what: str) -> None:
    if vector is not None and vector.shape != shape:
        raise ArgumentError(f"{name} is {list(vector.shape)}; it must be {list(shape)}, a value for each {of_what}")


def _chosen_slots(indices: Tensor, slots: int, lengths: Tensor | None) -> Tensor:
    """With -1 for those outside the cache, or past a length. `lengths` goes with the first axis."""
    if indices.dtype not in (torch.int32, torch.int64):
        raise ArgumentError(f"indices is {indices.dtype}; it must be int32 or int64")
    _require_one_each("topk_length", lengths, indices.shape[:1], "row of indices")
    is_chosen = (indices >= 0) & (indices < slots)
    if lengths is not None:
        places = torch.arange(indices.shape[-1], device=indices.device)
        is_chosen = is_chosen & (places < lengths.reshape(-1, *[1] * (indices.ndim - 1)))
    return torch.where(is_chosen, indices, -1).int()


def _with_sink(out: Tensor, lse: Tensor, sink: Tensor | None) -> Tensor:
    """FlashMLA's sink takes its share of the output, but is not in `lse`, which here has the output's leading axes."""
    _require_one_each("attn_sink", sink, lse.shape[-1:], "head")
    if sink is None:
        return out
    return out.mul_(torch.sigmoid(lse - sink).masked_fill(lse == -torch.inf, 0)[..., None])


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any = None,
    num_splits: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """FlashMLA's `flash_mla_with_kvcache`: attention over a paged latent cache. It records no gradient.

    Args:
        q: `[batch, queries, heads, head_size]`; bfloat16, float16 or float32.
        k_cache: `[pages, page_size, kv_heads, head_size]`, in the dtype of `q`.
        block_table: int32 `[batch, max_pages]`. It is not used with `indices`.
        cache_seqlens: int32 `[batch]`, the lengths. It is not used with `indices`.
        head_dim_v: The values are so many first channels of `k_cache`.
        tile_scheduler_metadata: Ignored.
        num_splits: Ignored.
        softmax_scale: Multiplies the scores. None is `1 / sqrt(head_size)`.
        causal: Apply a causal mask, aligned at the bottom right. It is not used with `indices`.
        is_fp8_kvcache: Must be False. For an 8-bit cache, use `oprkit.torch.attention` with its scales.
        indices: int32 or int64 `[batch, queries, topk]`, the only keys that each query sees, as
            `page * page_size + offset`. One outside the cache stands for no key.
        attn_sink: Float `[heads]`, a logit that takes its share of each softmax, but is not part of `lse`.
        extra_k_cache: Must be None.
        extra_indices_in_kvcache: Must be None.
        topk_length: Integer `[batch]`, the leading `indices` of each query that count.
        extra_topk_length: Must be None.

    Returns:
        The pair `(out, lse)`, of `[batch, queries, heads, head_dim_v]` and float32 `[batch, heads, queries]`. A query
            with no key gets zeros and an `lse` of -inf, where FlashMLA gives +inf.

    Raises:
        ArgumentError: Shapes disagree; or without `indices`, `block_table` or `cache_seqlens` is missing or
            `topk_length` is given.
        ArgumentTypeError: A dtype is wrong.
        UnsupportedError: `is_fp8_kvcache` is set, or an `extra_` argument is given.
    """
    require_tensors(2, q=q, k_cache=k_cache, indices=indices, attn_sink=attn_sink, topk_length=topk_length)
    if is_fp8_kvcache:
        raise UnsupportedError(
            "is_fp8_kvcache, with its 656 bytes a token, is not supported; give oprkit.torch.attention a float8 cache "
            "and its k_scale and v_scale"
        )
    refuse(extra_k_cache=extra_k_cache, extra_indices_in_kvcache=extra_indices_in_kvcache)
    refuse(extra_topk_length=extra_topk_length)
    keys: dict[str, Any]
    if indices is not None:
        keys = {"key_slots": _chosen_slots(indices, k_cache.shape[:2].numel(), topk_length)}
    elif block_table is None or cache_seqlens is None or topk_length is not None:
        raise ArgumentError("without indices, it needs block_table and cache_seqlens, and takes no topk_length")
    else:
        keys = {"page_table": block_table, "seqlens_k": cache_seqlens, "causal": causal}
    values = _values_of(k_cache, "head_dim_v", head_dim_v)
    with torch.no_grad():
        out, lse = attention(q, k_cache, values, scale=softmax_scale, return_lse=True, **keys)
        return _with_sink(out, lse.mT, attn_sink), lse


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """FlashMLA's `flash_mla_sparse_fwd`: prefill in which each query sees its top-k keys. It records no gradient.

    Args:
        q: `[tokens, heads, head_size]`; bfloat16, float16 or float32.
        kv: `[keys, kv_heads, head_size]`, in the dtype of `q`.
        indices: int32 or int64 `[tokens, 1, topk]`, the rows of `kv` that each query sees. One outside `kv` stands for
            no key.
        sm_scale: Multiplies the scores.
        d_v: The values are so many first channels of `kv`.
        attn_sink: Float `[heads]`, a logit that takes its share of each softmax, but is not part of `lse`.
        topk_length: Integer `[tokens]`, the leading `indices` of each query that count.

    Returns:
        The triple `(out, max_logits, lse)`. `out` is `[tokens, heads, d_v]`. The others, each row's largest logit and
            its natural log-sum-exp, are float32 `[tokens, heads]`. A query with no key gets zeros and an `lse` of +inf.

    Raises:
        ArgumentError: Shapes disagree, or a value is out of range.
        ArgumentTypeError: A dtype is wrong.
    """
    require_tensors(3, q=q, kv=kv, indices=indices, attn_sink=attn_sink, topk_length=topk_length)
    if not (q.ndim == kv.ndim == indices.ndim == 3 and indices.shape[1] == 1):
        shapes = [list(each.shape) for each in (q, kv, indices)]
        raise ArgumentError(
            f"q, kv and indices are {shapes}; each needs 3 axes, and the heads must share their indices"
        )
    largest = q.new_empty((1, q.shape[1], q.shape[0]), dtype=torch.float32)
    tensors = {"q": q[None], "k": kv, "v": _values_of(kv, "d_v", d_v), "max_logits": largest}
    tensors["key_slots"] = _chosen_slots(indices[:, 0], kv.shape[0], topk_length)[None]
    with torch.no_grad():
        out, lse = infer(tensors, Options(as_optional_float("sm_scale", sm_scale)), wants_lse=True)
        out, lse = out[0], lse[0].T.contiguous()
        return _with_sink(out, lse, attn_sink), largest[0].T.contiguous(), lse.masked_fill(lse == -torch.inf, torch.inf)
