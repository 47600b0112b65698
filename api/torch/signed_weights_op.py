"""`oprkit::signed_weights`: FlashAttention-2's `S_dmask`, the attention weights with the dropout mask as their sign."""

from typing import Any

import torch
from torch import Tensor

from ..handle.layout import round_up
from ..opr.attention.weights import AttnWeights
from .common import run_operator

LENGTH_STEP = 128
"""FlashAttention rounds both lengths up to a multiple of it."""


def _padded(x: Tensor, offsets: Tensor | None, longest: int | None) -> tuple[Tensor, Tensor]:
    """A dense or packed tensor as [batch, rounded length, heads, head_size], and its lengths."""
    if offsets is None or x.ndim == 4:
        spare = round_up(x.shape[1] if longest is None else longest, LENGTH_STEP) - x.shape[1]
        lengths = x.new_full(x.shape[:1], x.shape[1], dtype=torch.int32) if offsets is None else offsets.diff()
        return torch.nn.functional.pad(x, (0, 0, 0, 0, 0, spare)), lengths
    rows = offsets[:-1, None] + torch.arange(longest, device=x.device)
    return torch.nn.functional.pad(x, (0, 0, 0, 0, 0, 1))[rows.clamp(0, x.shape[0])], offsets.diff()


def padded_for_weights(q: Tensor, k: Tensor, **lengths: Any) -> tuple[Tensor, ...]:
    """q, its lengths, k and its lengths, from the keywords of `attention`."""
    if "page_table" in lengths:
        k = k[lengths["page_table"].clamp(0, k.shape[0] - 1)].flatten(1, 2)
    queries = _padded(q, lengths.get("cu_seqlens_q"), lengths.get("max_seqlen_q"))
    keys, seqlens_k = _padded(k, lengths.get("cu_seqlens_k"), lengths.get("max_seqlen_k"))
    return *queries, keys, lengths.get("seqlens_k", seqlens_k)


@torch.library.custom_op("oprkit::signed_weights", mutates_args=())
def signed_weights(
    q: Tensor,
    seqlens_q: Tensor,
    k: Tensor,
    seqlens_k: Tensor,
    alibi_slopes: Tensor | None,
    rng_state: Tensor,
    scale: float | None,
    window_left: int,
    window_right: int,
    softcap: float,
    dropout_prob: float,
) -> Tensor:
    """[batch, heads, queries, keys] before dropout, negated where it drops them."""
    inputs = {"q": q, "k": k, "seqlens_q": seqlens_q, "seqlens_k": seqlens_k, "alibi_slopes": alibi_slopes}
    fields = {"scale": scale, "window_left": window_left, "window_right": window_right, "softcap": softcap}
    weights = run_operator(AttnWeights, inputs, fields)["weights"]
    dropped = run_operator(AttnWeights, inputs | {"rng_state": rng_state}, fields | {"dropout_prob": dropout_prob})
    return torch.where(dropped["weights"] == 0, -weights, weights)


@signed_weights.register_fake
def _(q: Tensor, seqlens_q: Tensor, k: Tensor, *rest: Any) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], k.shape[1])
