"""The `backward` cases: FusedAttnBackward against cuDNN and FlashAttention-2, through torch's autograd."""

from functools import partial
from typing import Any

import torch
from ours import algorithms
from prefill import Case, torch_attention
from timing import Call, Workload, input_sets, random, worst_gradient_error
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
    out = torch_attention(SDPBackend.MATH, q[None], k[None], v[None], case.causal)[0]
    return list(zip(places, torch.autograd.grad(out, (q, k, v), tensors["diff"][at_queries].float()), strict=True))


def workload(handle: ok.Handle, **sizes: Any) -> Workload:
    case = Case(**sizes)
    heads = {"diff": case.heads, "q": case.heads, "k": case.kv_heads, "v": case.kv_heads}
    sets = [
        {name: random(case.batch, case.len, count, case.head_size) for name, count in heads.items()}
        for _ in input_sets(4 * case.batch * case.len * sum(heads.values()) * case.head_size)
    ]
    forward, arguments = handle.create_operator("FusedAttnForward", causal=case.causal), []
    for each in sets:
        kept = forward(each["q"], each["k"], each["v"])
        gradients = {name: torch.empty_like(each[name[1]]) for name in _GRADIENTS}
        arguments.append({**each, "out": kept.out, "lse": kept.lse, **gradients})

    def calls(backend: SDPBackend) -> list[Call]:
        def call(each: dict[str, torch.Tensor]) -> Call:
            leaves = [each[name].detach().requires_grad_() for name in "qkv"]
            out = torch_attention(backend, *leaves, case.causal)
            return partial(torch.autograd.grad, out, leaves, each["diff"], retain_graph=True)

        return [call(each) for each in sets]

    references = [_reference(case, sets[0], corner) for corner in (0, -1)]

    def error(gradients: tuple[torch.Tensor, ...]) -> float:
        pairs = (pair for reference in references for pair in zip(gradients, reference, strict=True))
        return max(worst_gradient_error(actual[at], expected) for actual, (at, expected) in pairs)

    peers = {"cudnn": SDPBackend.CUDNN_ATTENTION, "fa2": SDPBackend.FLASH_ATTENTION}
    return Workload(
        work=10 * case.batch * case.heads * case.head_size * case.len**2 / (2 if case.causal else 1),
        error=error,
        ours=algorithms(handle.create_operator("FusedAttnBackward", causal=case.causal), arguments, _GRADIENTS),
        peers={name: partial(calls, backend) for name, backend in peers.items()},
    )
