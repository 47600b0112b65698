"""Score and mask functions, as FlexAttention's users write them. Every query sees at least itself."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch


class Rule(NamedTuple):
    score_mod: Callable[..., Any] | None = None
    mask_mod: Callable[..., Any] | None = None
    by_batch: bool = False
    """Whether the mask differs between sequences, as the next is between heads."""
    by_head: bool = False
    built_in: dict[str, Any] | None = None
    """The same rule, as arguments of `oprkit.torch.attention`."""
    fa3: dict[str, Any] | None = None
    """And of FlashAttention-3."""
    flex_options: dict[str, Any] | None = None
    learned: tuple[torch.Tensor, ...] = ()


# With its default, a gather by key needs more shared memory than there is.
_TWO_STAGES = {"num_stages": 2}
RULES = (
    *("documents", "prefix-lm", "window-1k", "neighbourhood", "blocks-25", "softcap", "alibi", "relative-table"),
    *("causal", "dilated", "chunks", "global-local", "block-diffusion", "head-windows", "t5-buckets", "learned-table"),
    *("causal-listed", "low-softcap"),
)


def causal(b: Any, h: Any, i: Any, j: Any) -> Any:
    return j <= i


def make_rule(name: str, batch: int, length: int, heads: int) -> Rule:
    rng = np.random.default_rng(0)

    def on_gpu(array: Any) -> torch.Tensor:
        return torch.tensor(array, device="cuda")

    match name:
        case "documents":  # causal within each of about twelve packed documents a row
            ids = on_gpu((rng.random((batch, length)) < 12 / length).cumsum(1)).int()
            return Rule(None, lambda b, h, i, j: (j <= i) & (ids[b, i] == ids[b, j]), by_batch=True)
        case "prefix-lm":
            prefix = on_gpu(rng.integers(1, length // 2, batch)).int()
            return Rule(None, lambda b, h, i, j: (j <= i) | (j < prefix[b]), by_batch=True)
        case "window-1k":
            ours, theirs = {"causal": True, "window_left": 1023}, {"causal": True, "window_size": (1023, 0)}
            return Rule(None, lambda b, h, i, j: (j <= i) & (i - j < 1024), built_in=ours, fa3=theirs)
        case "neighbourhood":  # 13 x 13 in a square image
            n = round(length**0.5)
            return Rule(None, lambda b, h, i, j: ((i // n - j // n).abs() <= 6) & ((i % n - j % n).abs() <= 6))
        case "blocks-25":  # each head keeps the diagonal and a random quarter of the 128 x 128 blocks
            count = math.ceil(length / 128)
            kept = on_gpu((rng.random((heads, count, count)) < 0.25) | np.eye(count, dtype=bool))
            return Rule(None, lambda b, h, i, j: kept[h, i // 128, j // 128], by_head=True)
        case "softcap" | "low-softcap":  # the scores stay far under the first, and reach the second
            cap = 50.0 if name == "softcap" else 3.0
            capped = {"causal": True, "softcap": cap}
            return Rule(lambda s, b, h, i, j: cap * torch.tanh(s / cap), causal, built_in=capped, fa3=capped)
        case "alibi":
            slopes = 2 ** (-8 * on_gpu(range(1, heads + 1)) / heads)
            built_in = {"causal": True, "alibi_slopes": slopes}
            return Rule(lambda s, b, h, i, j: s - slopes[h] * (i - j), causal, built_in=built_in)
        case "relative-table" | "learned-table":
            table = on_gpu(rng.normal(size=(heads, 257))).float().requires_grad_(name == "learned-table")
            rule = Rule(lambda s, b, h, i, j: s + table[h, (i - j).clamp(-128, 128) + 128], flex_options=_TWO_STAGES)
            return rule._replace(learned=(table,) * table.requires_grad)
        case "causal":
            return Rule(None, causal, built_in={"causal": True}, fa3={"causal": True})
        case "causal-listed":  # in a spelling that is not recognised, so that it runs as any other mask does
            return Rule(None, lambda b, h, i, j: 2 * j <= 2 * i, built_in={"causal": True})
        case "dilated":  # every other key of a window: no block is full
            return Rule(None, lambda b, h, i, j: ((i - j).abs() <= 768) & ((i - j) % 2 == 0))
        case "chunks":
            return Rule(None, lambda b, h, i, j: (j <= i) & (i // 1000 == j // 1000))
        case "global-local":  # Longformer's, with a few leading tokens that see all and that all see
            is_global = on_gpu(np.arange(length) < rng.integers(1, 64, (batch, 1)))
            return Rule(None, lambda b, h, i, j: ((i - j).abs() <= 256) | is_global[b, i] | is_global[b, j], True)
        case "block-diffusion":  # a noisy half sees its own block of 16, and the earlier ones of the clean half
            half = length // 2

            def block_diffusion(b: Any, h: Any, i: Any, j: Any) -> Any:
                of_query, of_key = torch.where(i >= half, i - half, i) // 16, torch.where(j >= half, j - half, j) // 16
                return ((of_query == of_key) & ((i >= half) == (j >= half))) | ((of_query > of_key) & (j >= half))

            return Rule(None, block_diffusion)
        case "head-windows":
            widths = on_gpu(rng.integers(64, 2048, heads)).int()
            return Rule(None, lambda b, h, i, j: (j <= i) & (i - j < widths[h]), by_head=True)
        case "t5-buckets":  # 16 exact distances, and 16 that grow geometrically
            biases = on_gpu(rng.normal(size=(32, heads))).float()

            def t5(s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
                distance = (i - j).clamp(min=0)
                far = 16 + (torch.log(distance.clamp(min=16) / 16) * 7.7).int()
                return s + biases[torch.where(distance < 16, distance, far.clamp(max=31)), h]

            return Rule(t5, causal, flex_options=_TWO_STAGES)
    raise KeyError(name)
