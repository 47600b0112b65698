"""A drop-in for torch.nn.functional.scaled_dot_product_attention."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..handle.errors import ArgumentError, ArgumentTypeError
from .attention_op import attend
from .options import HEADS_FIRST, Options
from .plain_values import as_flag, as_number, as_optional_float, require_tensors

_TURNED = (*HEADS_FIRST, "out", "diff")


def _as_4d(tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    """[batch, heads, rows, columns], with all the leading axes in one."""
    heads, rows, columns = (1, 1, 1, *tensor.shape)[-3:]
    return tensor.expand(*batch, heads, rows, columns).reshape(math.prod(batch), heads, rows, columns)


def _common_batch(*shapes: Sequence[int]) -> tuple[int, ...]:
    """The leading axes that query, key and value broadcast to. A mask, which comes last, may not add to them."""
    try:
        batch = tuple(torch.broadcast_shapes(*(each[:-3] for each in shapes[:3])))
        if batch == tuple(torch.broadcast_shapes(batch, shapes[-1][:-3])):
            return batch
    except (RuntimeError, ValueError):
        pass
    raise ArgumentError(f"the shapes are {[list(each) for each in shapes]}; their leading axes must broadcast")


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    return (
        tensor.expand(-1, heads, -1, -1)
        if tensor.shape[1] == 1
        else tensor.repeat_interleave(heads // tensor.shape[1], 1)
    )


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A drop-in for `torch.nn.functional.scaled_dot_product_attention`, with autograd.

    Unlike torch's, it takes `is_causal` together with `attn_mask`, and its result lies token by token in memory, so
    `reshape` it where you would `view` it. Dropout draws from torch's generator, but its masks are not torch's.

    Args:
        query: `[..., heads, queries, head_size]`; float32, float16 or bfloat16.
        key: `[..., kv_heads, keys, head_size]`, in the same dtype. The leading axes broadcast.
        value: `[..., kv_heads, keys, value_size]`, likewise.
        attn_mask: Broadcasts to `[..., heads, queries, keys]`. A float one is added to the scores, and gets a gradient;
            a boolean one keeps the keys where it is true. It may also be torch's `CausalBias`.
        dropout_p: The probability of dropping a weight.
        is_causal: Apply a causal mask, aligned at the top left.
        scale: Multiplies the scores. None is `1 / sqrt(head_size)`.
        enable_gqa: Allow any `kv_heads` that divides `heads`.

    Returns:
        The result, `[..., heads, queries, value_size]`. A query that sees no key gets zeros.

    Raises:
        ArgumentError: The shapes do not broadcast.
        ArgumentTypeError: A tensor is nested, or has another dtype, such as float64.
        UnsupportedError: `scale` requires grad.
    """
    if not (_is_usual(query, key, value, enable_gqa) and (attn_mask is None or type(attn_mask) is Tensor)):
        return _attend_broadcasting(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    return _attend(query, key, value, attn_mask, dropout_p, is_causal, scale, "TOP_LEFT")


def _is_usual(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    """Whether they are as the operator takes them. Small calls are bound by the host, so this is all that they pay."""
    if not (type(query) is type(key) is type(value) is Tensor) or query.is_nested or key.is_nested or value.is_nested:
        return False
    q, k, v = query.shape, key.shape, value.shape
    if not (len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1]):
        return False
    return bool(q[1] == k[1] or (enable_gqa and 0 < k[1] < q[1] and q[1] % k[1] == 0))


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout: Any, causal: Any, scale: Any, alignment: str
) -> Tensor:
    tensors = {"q": q, "k": k, "v": v} if mask is None else {"q": q, "k": k, "v": v, "bias": mask}
    if not (type(dropout) is float and type(causal) is bool and (scale is None or type(scale) is float)):
        scale, causal = as_optional_float("scale", scale), as_flag("is_causal", causal)
        dropout = as_number("dropout_p", dropout, float)
    if dropout == 1:
        return attend(tensors, Options(scale, causal, alignment), _TURNED) * 0
    return attend(tensors, Options(scale, causal, alignment, -1, -1, 0.0, dropout), _TURNED)


def _attend_broadcasting(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any,
    dropout_p: Any,
    is_causal: Any,
    scale: Any,
    enable_gqa: Any,
) -> Tensor:
    require_tensors(3, query=query, key=key, value=value, attn_mask=attn_mask)
    if query.is_nested or key.is_nested or value.is_nested:
        raise ArgumentTypeError("nested tensors are not taken; pass packed ones to oprkit.torch.attention")
    alignment = "TOP_LEFT"
    if type(attn_mask).__name__ == "CausalBias":
        alignment = "BOTTOM_RIGHT" if attn_mask.variant.name == "LOWER_RIGHT" else alignment
        attn_mask, is_causal = None, True
    shapes = query.shape, key.shape, value.shape
    rank, batch = max(map(len, shapes)), shapes[0][:-3]
    if not (rank == 4 and len(batch) == 1 and batch == shapes[1][:-3] == shapes[2][:-3]):
        if min(map(len, shapes)) < 2:
            raise ArgumentError(f"query, key and value are {[list(each) for each in shapes]}; each needs 2 axes")
        batch = _common_batch(*shapes, *([] if attn_mask is None else [attn_mask.shape]))
        query, key, value = (_as_4d(each, batch) for each in (query, key, value))
        if attn_mask is not None and attn_mask.ndim > 3:
            attn_mask = _as_4d(attn_mask, batch)
    counts = (query.shape[1], key.shape[1], value.shape[1])
    if not counts[0] == counts[1] == counts[2]:
        heads = max(counts)
        if not all(n in (1, heads) or (enable_gqa and n and counts[0] % n == 0) for n in counts):
            raise ArgumentError(
                f"query, key and value have {counts} heads; they must broadcast, or with enable_gqa divide query's"
            )
        query = query if counts[0] == heads else query.expand(-1, heads, -1, -1)
        if counts[1] != counts[2]:
            key, value = _with_heads(key, heads), _with_heads(value, heads)
    out = _attend(query, key, value, attn_mask, dropout_p, is_causal, scale, alignment)
    return out if rank == 4 else out.reshape((*batch, *out.shape[1:])[-rank:])
