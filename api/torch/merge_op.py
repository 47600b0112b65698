"""`oprkit::merge_attention` and its gradient."""

from typing import Any

import torch
from torch import Tensor

from ..functional.arrays import allocate_torch
from ..functional.calls import call_at
from ..opr.attention.merge import MergeAttn
from ..opr.core.call import Site
from .common import is_unwatched, refuse_forward_mode, require_one_device
from .plain_values import require_tensors

_SITE = Site(MergeAttn, (), allocate_torch)


def _run(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    results = call_at(_SITE, out_a, out_a.device, (), {"out_a": out_a, "lse_a": lse_a, "out_b": out_b, "lse_b": lse_b})
    return results["out"], results["lse"]


_merge = torch.library.custom_op("oprkit::merge_attention", _run, mutates_args=())


@_merge.register_fake
def _(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    require_one_device(out_a, lse_a, out_b, lse_b)
    return out_a.new_empty(out_a.shape), lse_a.new_empty(lse_a.shape)


def _keep(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs)


def _by_token(rows: Tensor) -> Tensor:
    """[..., heads, tokens] as [..., tokens, heads, 1], to go with an `out`."""
    return rows.transpose(-1, -2)[..., None]


def _differentiate(ctx: Any, diff: Tensor, dlse: Tensor) -> tuple[Tensor, ...]:
    out_a, lse_a, out_b, lse_b = ctx.saved_tensors
    # A part with no keys has no weight, whatever its `out` holds, and two such parts have no difference.
    empty_a, empty_b = lse_a.isneginf(), lse_b.isneginf()
    lead = lse_a.masked_fill(empty_a, 0) - lse_b.masked_fill(empty_b, 0)
    weight_a = lead.sigmoid().masked_fill(empty_b, 1).masked_fill(empty_a, 0)
    weight_b = (-lead).sigmoid().masked_fill(empty_a, 1).masked_fill(empty_b, 0)
    gap = (out_a.float() - out_b.float()).masked_fill(_by_token(empty_a | empty_b), 0)
    shift = weight_a * weight_b * (diff * gap).sum(-1).transpose(-1, -2)
    dout_a, dout_b = ((diff * _by_token(weight)).to(diff.dtype) for weight in (weight_a, weight_b))
    return dout_a, weight_a * dlse + shift, dout_b, weight_b * dlse - shift


_merge.register_autograd(_differentiate, setup_context=_keep)


def merge_attention(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """Merge attention over two disjoint sets of keys into attention over their union, with autograd.

    Gradients flow from both results to all four arguments. Where an `lse` is -inf, that part is empty: it has no
    effect, and its gradients are zeros.

    Args:
        out_a: Attention over the first set, `[batch, queries, heads, value_size]` or `[tokens, heads, value_size]`;
            float32, float16 or bfloat16.
        lse_a: Its log-sum-exp, float32 `[batch, heads, queries]` or `[heads, tokens]`.
        out_b: Attention of the same queries over the second set, like `out_a`.
        lse_b: Its log-sum-exp, like `lse_a`.

    Returns:
        The pair `(out, lse)`, like `out_a` and `lse_a`.

    Raises:
        ArgumentError: The shapes disagree.
        ArgumentTypeError: A dtype is wrong.
    """
    refuse_forward_mode()
    require_tensors(4, out_a=out_a, lse_a=lse_a, out_b=out_b, lse_b=lse_b)
    return (_run if is_unwatched(out_a, lse_a, out_b, lse_b) else _merge)(out_a, lse_a, out_b, lse_b)
