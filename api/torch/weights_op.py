"""`oprkit::attention_weights`."""

from typing import Any

import torch
from torch import Tensor

from ..handle.errors import ArgumentError
from ..opr.attention.scores import Alignment
from ..opr.attention.weights import AttnWeights
from .common import autocast, refuse_forward_mode, require_one_device, run_operator
from .declaration import Declaration

_OP = Declaration(
    AttnWeights,
    ("q", "k", "bias", "sinks", "seqlens_k", "rng_state"),
    2,
    ("scale", "causal", "alignment", "window_left", "window_right", "softcap", "dropout_prob"),
    scale="float",
    window_left="SymInt",
    window_right="SymInt",
)


@torch.library.custom_op("oprkit::attention_weights", mutates_args=(), schema=f"({_OP.arguments}) -> Tensor")
def _weights(*arguments: Any) -> Tensor:
    return run_operator(AttnWeights, *_OP.split(arguments))["weights"]


@_weights.register_fake
def _(q: Tensor, k: Tensor, *rest: Any) -> Tensor:
    require_one_device(q, k, *rest)
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], k.shape[1])


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output, *inputs[:5])
    ctx.fields = inputs[6:]


def _differentiate(ctx: Any, diff: Tensor) -> tuple[Tensor | None, ...]:
    """The weights are in memory already, so this is plain matrix products."""
    weights, q, k, bias, sinks, seqlens_k = ctx.saved_tensors
    scale, *_, softcap, dropout_prob = ctx.fields
    undropped = _weights(q, k, bias, sinks, seqlens_k, None, *ctx.fields[:-1], 0.0) if dropout_prob else weights
    weighted = weights.float() * diff
    delta = weighted.sum(-1, keepdim=True)
    dlogits = weighted - undropped * delta
    if seqlens_k is not None:  # padding may hold NaN
        k = k.masked_fill((torch.arange(k.shape[1], device=k.device) >= seqlens_k[:, None])[..., None, None], 0)
    group = q.shape[2] // k.shape[2]
    queries, keys, dproducts = q.transpose(1, 2), k.transpose(1, 2).repeat_interleave(group, 1), dlogits * scale
    if softcap:
        dproducts = dproducts * (1 - ((queries @ keys.mT).float() * (scale / softcap)).tanh().square())
    dproducts = dproducts.to(q.dtype)
    dq, dk = dproducts @ keys, (dproducts.mT @ queries).unflatten(1, (k.shape[2], group)).sum(2)
    dbias = dlogits.sum_to_size(bias.shape).to(bias.dtype) if ctx.needs_input_grad[2] else None
    dsinks = None
    if ctx.needs_input_grad[3]:
        dsinks = ((undropped.float().sum(-1, keepdim=True) - 1) * delta).sum((0, 2, 3))
    return dq.transpose(1, 2), dk.transpose(1, 2), dbias, dsinks, *[None] * 9


_weights.register_autograd(_differentiate, setup_context=_keep)


def attention_weights(
    q: Tensor,
    k: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    alignment: Alignment | str = "BOTTOM_RIGHT",
    window_left: int = -1,
    window_right: int = -1,
    softcap: float = 0.0,
    dropout_prob: float = 0.0,
    rng_state: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """The weights that `attention` applies with the same arguments, and does not store.

    Gradients flow to `q`, `k`, `bias` and `sinks`.

    Args:
        q: `[batch, queries, heads, head_size]`; float32, float16 or bfloat16.
        k: `[batch, keys, kv_heads, head_size]`, in the dtype of `q`. `kv_heads` must divide `heads`.
        bias: Broadcasts to `[batch, heads, queries, keys]`. A float one is added to the scores; a boolean one keeps the
            keys where it is true.
        scale: Multiplies the scores. None is `1 / sqrt(head_size)`.
        causal: Hide the keys after the diagonal.
        alignment: Where the diagonal lies: `"BOTTOM_RIGHT"` or `"TOP_LEFT"`.
        window_left: The keys that a query sees before the diagonal; -1 is unbounded.
        window_right: Likewise after it.
        softcap: If positive, a scaled score x becomes `softcap * tanh(x / softcap)`.
        dropout_prob: The probability of dropping a weight, below 1.
        rng_state: int64 `[2]`, the seed and offset that dropout needs. Give `attention` the same one.
        seqlens_k: int32 `[batch]`, the lengths of padded keys.
        sinks: float32 `[heads]`, one more logit in each softmax, whose weight is not returned.

    Returns:
        The weights after dropout, `[batch, heads, queries, keys]`, in the dtype of `q`.

    Raises:
        ArgumentError: Shapes disagree, dropout has no `rng_state`, or a value is out of range.
        ArgumentTypeError: A dtype is wrong.
    """
    refuse_forward_mode()
    _OP.check_tensors(q, k, bias, sinks, seqlens_k, rng_state)
    if q.ndim != 4 or k.ndim != 4:
        raise ArgumentError(f"q is {list(q.shape)} and k {list(k.shape)}; each must be [batch, tokens, heads, size]")
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
    fields = _OP.check_settings(scale, causal, alignment, window_left, window_right, softcap, dropout_prob)
    return _weights(*autocast(q, k), bias, sinks, seqlens_k, rng_state, *fields)
