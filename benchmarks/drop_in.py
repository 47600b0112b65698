"""The `sdpa` cases: the drop-in for scaled_dot_product_attention against torch's default, on contiguous
[batch, heads, length, head_size]. `sdpa-training` times forward plus backward."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from rules import this_checkout
from timing import MAX_ROW_ERRORS, Call, Workload, input_sets, random, worst_gradient_error, worst_row_error
from torch import Tensor

_REFERENCE_ROWS = 1024


def _reference(causal: bool, q: Tensor, k: Tensor, v: Tensor, diff: Tensor | None = None) -> list[Tensor]:
    """One head's output in float64, and with `diff` its dq, dk and dv too."""
    q, k, v = (each.double().requires_grad_(diff is not None) for each in (q, k, v))
    keys, parts = torch.arange(len(k), device=k.device), []
    for rows in keys.split(_REFERENCE_ROWS):
        scores = q[rows] @ k.T * q.shape[-1] ** -0.5
        part = (scores.masked_fill(keys > rows[:, None], -torch.inf) if causal else scores).softmax(-1) @ v
        if diff is not None:
            part.backward(diff[rows].double())
        parts.append(part.detach())
    return [torch.cat(parts), *(each.grad for each in (q, k, v) if diff is not None)]


def checker(causal: bool, tensors: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], float]:
    """Of the output and any gradients, over the first and the last head of the batch."""
    batch, heads = tensors[0].shape[:2]
    reference = cache(lambda head: _reference(causal, *(each[head] for each in tensors)))

    def error_at(found: Sequence[Tensor], head: tuple[int, int]) -> float:
        out, *gradients = zip((each[head] for each in found), reference(head), strict=True)
        return max([worst_row_error(*out), *(worst_gradient_error(*pair) for pair in gradients)])

    return lambda found: max(error_at(found, head) for head in ((0, 0), (batch - 1, heads - 1)))


def workload(is_training: bool, *, dtype: str, causal: bool, **sizes: Any) -> Workload:
    from oprkit.torch import scaled_dot_product_attention

    shape = torch.Size(sizes[name] for name in ("batch", "heads", "len", "head_size"))
    element = getattr(torch, dtype)
    sets = [
        [random(*shape, dtype=element) for _ in range(4 if is_training else 3)]
        for _ in input_sets(4 * shape.numel() * element.itemsize)
    ]

    def step(attention: Callable[..., Tensor], *tensors: Tensor) -> tuple[Tensor, ...]:
        if not is_training:
            return (attention(*tensors, is_causal=causal),)
        leaves = [each.detach().requires_grad_() for each in tensors[:3]]
        out = attention(*leaves, is_causal=causal)
        return out.detach(), *torch.autograd.grad(out, leaves, tensors[3])

    def calls(attention: Callable[..., Tensor]) -> list[Call]:
        return [partial(step, attention, *tensors) for tensors in sets]

    return Workload(
        work=(14 if is_training else 4) * shape.numel() * sizes["len"] / (2 if causal else 1),
        error=checker(causal, sets[0]),
        ours=partial(this_checkout, {"heuristic": partial(calls, scaled_dot_product_attention)}, ["heuristic"]),
        peers={"sdpa": partial(calls, torch.nn.functional.scaled_dot_product_attention)},
        max_error=MAX_ROW_ERRORS[element],
    )
