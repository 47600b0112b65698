"""The `backward` cases: FusedAttnBackward against cuDNN and FlashAttention-2 and -3, through torch's autograd."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from ours import algorithms
from prefill import Case, fa3_attention, torch_attention
from timing import Algorithms, Call, Workload, input_sets, random, worst_gradient_error
from torch.nn.attention import SDPBackend

import oprkit as ok

_GRADIENTS = ("dq", "dk", "dv")


def _reference(case: Case, tensors: dict[str, torch.Tensor], corner: int) -> list[tuple[Any, torch.Tensor]]:
    """The place and the float32 value of each gradient, for the first or the last KV head of the batch."""
    group, kv_head = case.heads // case.kv_heads, corner % case.kv_heads
    at_queries = (corner, slice(None), slice(kv_head * group, (kv_head + 1) * group))
    at_keys = (corner, slice(None), slice(kv_head, kv_head + 1))
    places = (at_queries, at_keys, at_keys)
    q, k, v = (tensors[name][at].float().requires_grad_() for name, at in zip("qkv", places, strict=True))
    diff = tensors["diff"][at_queries].float()
    for head in range(group):  # the scores of a whole group may not fit in memory
        out = torch_attention(SDPBackend.MATH, q[None, :, head, None], k[None], v[None], case.causal)
        out[0, :, 0].backward(diff[:, head])
    return list(zip(places, (q.grad, k.grad, v.grad), strict=True))


def workload(**sizes: Any) -> Workload:
    case = Case(**sizes)
    heads = {"diff": case.heads, "q": case.heads, "k": case.kv_heads, "v": case.kv_heads}
    sets = [
        {name: random(case.batch, case.len, count, case.head_size) for name, count in heads.items()}
        for _ in input_sets(4 * case.batch * case.len * sum(heads.values()) * case.head_size)
    ]
    results = [{name: torch.empty_like(each[name[1]]) for name in _GRADIENTS} for each in sets]

    def ours(handle: ok.Handle) -> Algorithms:
        forward, arguments = handle.create_operator("FusedAttnForward", causal=case.causal), []
        for each, gradients in zip(sets, results, strict=True):
            kept = forward(each["q"], each["k"], each["v"])
            arguments.append({**each, "out": kept.out, "lse": kept.lse, **gradients})
        return algorithms(handle.create_operator("FusedAttnBackward", causal=case.causal), arguments, _GRADIENTS)

    def calls(attention: Callable[..., torch.Tensor]) -> list[Call]:
        def call(each: dict[str, torch.Tensor]) -> Call:
            leaves = [each[name].detach().requires_grad_() for name in "qkv"]
            out = attention(*leaves, case.causal)
            return partial(torch.autograd.grad, out, leaves, each["diff"], retain_graph=True)

        return [call(each) for each in sets]

    reference = cache(partial(_reference, case, sets[0]))

    def error(gradients: tuple[torch.Tensor, ...]) -> float:
        pairs = (pair for corner in (0, -1) for pair in zip(gradients, reference(corner), strict=True))
        return max(worst_gradient_error(actual[at], expected, expected.shape[1]) for actual, (at, expected) in pairs)

    peers = {
        "cudnn": partial(torch_attention, SDPBackend.CUDNN_ATTENTION),
        "fa2": partial(torch_attention, SDPBackend.FLASH_ATTENTION),
        "fa3": fa3_attention,
    }
    if case.head_size < 256:  # it has no deterministic kernel for that
        peers["fa3-deterministic"] = partial(fa3_attention, deterministic=True)
    return Workload(
        work=10 * case.batch * case.heads * case.head_size * case.len**2 / (2 if case.causal else 1),
        error=error,
        ours=ours,
        peers={name: partial(calls, attention) for name, attention in peers.items()},
    )
