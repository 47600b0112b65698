"""FlexAttention's meaning in float64, and functions of the kinds that attention-gym has."""

import torch
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.nn import functional as F

import oprkit.torch as okt


def modified(scores, score_mod=None, mask_mod=None):
    """Each function sees tensors with no axes, as in torch."""

    def one(score, *place):
        score = score_mod(score, *place).to(score.dtype) if score_mod else score
        return torch.where(mask_mod(*place), score, -torch.inf) if mask_mod else score

    for axis in reversed(range(4)):
        one = torch.vmap(one, (0, *(0 if each == axis else None for each in range(4))))
    with TransformGetItemToIndex():
        return one(scores, *(torch.arange(size) for size in scores.shape))


def plain_flex(q, k, v, score_mod=None, mask_mod=None, scale=None):
    """`out` and `lse`, in which a row with no key has 0, so that it can be compared and differentiated."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = modified(q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale), score_mod, mask_mod)
    is_empty = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    return scores.softmax(-1).masked_fill(is_empty, 0) @ v, scores.logsumexp(-1).masked_fill(is_empty[..., 0], 0)


def our_flex(q, k, v, score_mod=None, mask_mod=None, block_mask=None, **options):
    if mask_mod is not None:
        block_mask = okt.create_block_mask(mask_mod, *q.shape[:3], k.shape[2], q.device)
    out, lse = okt.flex_attention(q, k, v, score_mod, block_mask, enable_gqa=True, return_lse=True, **options)
    return out, lse.masked_fill(lse.isneginf(), 0)


def causal(b, h, i, j):
    return j <= i


def masks(batch, heads, tokens, device):
    draws = torch.Generator().manual_seed(0)

    def integers(high, *shape):
        return torch.randint(high, shape, generator=draws).to(device)

    ids, prefix = (integers(tokens // 4, batch, tokens) == 0).cumsum(1), integers(tokens, batch).int()
    starts = torch.searchsorted(ids[0], torch.arange(tokens, device=device))
    dense, top, offset = integers(2, batch, 1, tokens, tokens).bool(), integers(tokens, batch, tokens, 5), integers(9)

    def neighbourhood(b, h, i, j):
        centre_x, centre_y = (i // 12).clamp(2, tokens // 12 - 3), (i % 12).clamp(min=2, max=9)
        return ((centre_x - j // 12).abs() <= 2) & (torch.abs(centre_y - j % 12) <= 2)

    def morton(b, h, i, j):
        def odd_bits(x):
            x = x & 0x55555555
            x = (x | (x >> 1)) & 0x33333333
            return (x | (x >> 2)) & 0x0F0F0F0F

        return abs(odd_bits(i) - odd_bits(j)) <= 2

    def accumulated(b, h, i, j):
        kept = torch.zeros((), dtype=torch.bool, device=i.device)
        for gap in (0, 3, 70):
            kept = kept | (i - j == gap)
        kept &= j != 5
        return kept

    return {
        "documents": lambda b, h, i, j: (ids[b, i] == ids[b, j]) & (j <= i),
        "prefix-lm": okt.or_masks(causal, lambda b, h, i, j: j < prefix[b]),
        "window": okt.and_masks(causal, lambda b, h, i, j: i - j <= 20 + 30 * h, okt.noop_mask),
        "nested": lambda b, h, i, j: (ids[0][i] == ids[0][j]) & (j - starts[ids[0, j]] < 9),
        "chained": lambda b, h, i, j: dense[b][0][i][j] & ~(i == j),
        "neighbourhood": neighbourhood,
        "morton": morton,
        "negative remainder": lambda b, h, i, j: (j - i) % 7 < 2,
        "top-k": lambda b, h, i, j: (top[b, i] == j.unsqueeze(-1)).any(-1),
        "offset": lambda b, h, i, j: offset + i >= j,
        "empty rows": lambda b, h, i, j: torch.logical_and(i > 30, j < i - 40),
        "accumulated": accumulated,
    }


def _t5(s, b, h, i, j, table):
    distance = (i - j).abs()
    far = 8 + (torch.log(distance.clamp_min(8).float() / 8) * 2.9).to(torch.long)
    return s + table[h, torch.where(distance < 8, distance, torch.min(far, torch.full_like(far, 15)))]


def _in_place(s, b, h, i, j, table):
    changed = s.clone()
    changed += table[h, j % 16]
    changed.mul_(0.5)
    return changed + s


SCORES = {
    "in place": _in_place,
    "embedding": lambda s, b, h, i, j, table: s + F.embedding((i - j) % 4, table).sum(),
    "table": lambda s, b, h, i, j, table: s + table[h, (i - j).clamp(-8, 7)],
    "softcap": lambda s, b, h, i, j, table: 2 * torch.tanh(s / 2),
    "alibi": lambda s, b, h, i, j, table: s + (j - i) * torch.exp2(-((h + 1) * 8.0 / 4)),
    "learned scale": lambda s, b, h, i, j, table: table[0, 0] * s - table[h, 1].sigmoid() * (i > j),
    "read twice": lambda s, b, h, i, j, table: s + table[h, i % 16] * table[h, j % 16],
    "activations": lambda s, b, h, i, j, table: F.gelu(s) + F.silu(s) - F.softplus(s, beta=2) + F.leaky_relu(s).pow(2),
    "hiding": lambda s, b, h, i, j, table: torch.where(j <= i, s, -float("inf")),
    "smallest": lambda s, b, h, i, j, table: s.masked_fill(j > i, torch.finfo(s.dtype).min),
    "t5": _t5,
    "dot": lambda s, b, h, i, j, table: s + torch.dot(table[h, :4], table[:, j % 16]).to(s.dtype),
    "division": lambda s, b, h, i, j, table: s + torch.div(j - i, 9, rounding_mode="trunc") / 4 + i / (j + 99),
}
"""Each may read a table of [4, 16]."""
