"""A drop-in for torch.nn.functional.scaled_dot_product_attention."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..handle.errors import ArgumentError, ArgumentTypeError
from .attention_op import attend
from .eager_attention import Options
from .plain_values import as_flag, as_number, as_optional_float, require_tensors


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
    """On [..., heads, tokens, channels]. The causal mask is anchored top-left, and may be combined with `attn_mask`."""
    require_tensors(3, query=query, key=key, value=value, attn_mask=attn_mask)
    scale, dropout_p = as_optional_float("scale", scale), as_number("dropout_p", dropout_p, float)
    if query.is_nested or key.is_nested or value.is_nested:
        raise ArgumentTypeError("nested tensors are not taken; pass packed ones to oprkit.torch.attention")
    alignment = "TOP_LEFT"
    if type(attn_mask).__name__ == "CausalBias":
        alignment = "BOTTOM_RIGHT" if attn_mask.variant.name == "LOWER_RIGHT" else alignment  # type: ignore[union-attr]
        attn_mask, is_causal = None, True
    shapes = query.shape, key.shape, value.shape
    rank, batch = max(map(len, shapes)), shapes[0][:-3]
    if not (rank == 4 and len(batch) == 1 and batch == shapes[1][:-3] == shapes[2][:-3]):
        if min(map(len, shapes)) < 2:
            raise ArgumentError(f"query, key and value are {[list(each) for each in shapes]}; each needs 2 axes")
        batch = _common_batch(*shapes, *([] if attn_mask is None else [attn_mask.shape]))
        query, key, value = (_as_4d(each, batch) for each in (query, key, value))
        shapes = query.shape, key.shape, value.shape
        if attn_mask is not None and attn_mask.ndim > 3:
            attn_mask = _as_4d(attn_mask, batch)
    counts = (shapes[0][1], shapes[1][1], shapes[2][1])
    if not counts[0] == counts[1] == counts[2]:
        heads = max(counts)
        if not all(n in (1, heads) or (enable_gqa and n and counts[0] % n == 0) for n in counts):
            raise ArgumentError(
                f"query, key and value have {counts} heads; they must broadcast, or with enable_gqa divide query's"
            )
        query = query if counts[0] == heads else query.expand(-1, heads, -1, -1)
        if counts[1] != counts[2]:
            key, value = _with_heads(key, heads), _with_heads(value, heads)
    tensors = {"q": query, "k": key, "v": value}
    if attn_mask is not None:
        tensors["bias"] = attn_mask
    options = Options(
        scale, as_flag("is_causal", is_causal), alignment, dropout_prob=0.0 if dropout_p == 1 else dropout_p
    )
    out = attend(tensors, options, heads_first=True)[0].transpose(1, 2)
    if dropout_p == 1:
        out = out * 0
    return out if rank == 4 else out.reshape((*batch, *out.shape[1:])[-rank:])
