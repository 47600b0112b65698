"""The `dense-masks` cases: the drop-in for scaled_dot_product_attention against torch's, forward plus backward."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from rule_functions import Rule, make_rule
from rules import Case, Problem, this_checkout
from timing import Call, Workload, random
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


def _dense(case: Case) -> Tensor:
    batch, keys = case.batch, torch.arange(case.len, device="cuda")
    match case.rule:
        case "bias" | "learned-bias":
            return random(1, case.heads, case.len, case.len).requires_grad_(case.rule == "learned-bias")
        case "scattered":
            return (torch.rand(batch, 1, case.len, case.len, device="cuda") < 0.7) | (keys == keys[:, None])
        case "holes" | "float-holes":  # of the keys alone
            kept = (torch.rand(batch, 1, 1, case.len, device="cuda") < 0.8) | (keys % 8 == 0)
            return kept if case.rule == "holes" else kept.bfloat16().log()
    mask_mod = make_rule(case.rule, batch, case.len, case.heads).mask_mod
    kept = mask_mod(torch.arange(batch, device="cuda")[:, None, None, None], 0, keys[:, None], keys)
    return kept.expand(batch, 1, case.len, case.len).contiguous()


def _torch_sdpa(backend: SDPBackend | None, *tensors: Tensor, **options: Any) -> Tensor:
    with sdpa_kernel(backend) if backend else nullcontext():
        return torch.nn.functional.scaled_dot_product_attention(*tensors, **options)


def _our_sdpa(*tensors: Tensor, **options: Any) -> Tensor:
    from oprkit.torch import scaled_dot_product_attention

    return scaled_dot_product_attention(*tensors, **options)


def workload(**sizes: Any) -> Workload:
    case = Case(**sizes)
    mask, sets = _dense(case), case.inputs()
    whole = mask.detach().expand(case.batch, case.heads, case.len, case.len)
    if mask.dtype == torch.bool:
        rule = Rule(mask_mod=lambda b, h, i, j: whole[b, h, i, j], by_batch=True)
    else:
        rule = Rule(score_mod=lambda s, b, h, i, j: s + whole[b, h, i, j])

    def step(attention: Callable[..., Tensor], *tensors: Tensor) -> Any:
        leaves = [each.detach().requires_grad_(each is not mask or mask.requires_grad) for each in (*tensors[:3], mask)]
        out = attention(*leaves, enable_gqa=case.heads != case.kv_heads)
        return torch.autograd.grad(out, [each for each in leaves if each.requires_grad], tensors[3])

    def calls(attention: Callable[..., Tensor]) -> list[Call]:
        return [partial(step, attention, *tensors) for tensors in sets]

    backends = {"sdpa": None, "efficient": SDPBackend.EFFICIENT_ATTENTION}
    backends |= {} if mask.requires_grad else {"cudnn": SDPBackend.CUDNN_ATTENTION}
    problem = Problem(case, rule)
    return Workload(
        work=3.5 * problem.forward_work,
        error=problem.checker(sets[0]),
        ours=partial(this_checkout, {"sdpa": partial(calls, _our_sdpa)}, ["sdpa"]),
        peers={name: partial(calls, partial(_torch_sdpa, backend)) for name, backend in backends.items()},
    )
