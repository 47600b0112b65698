"""The `layer` cases, forward and backward, for the gradients of the input and of every weight."""

from functools import partial
from typing import Any

import torch
from layer import Forward, Layer, pack
from ours import contenders, selected_policy
from timing import Algorithms, Call, Workload, random, worst_gradient_error, worst_row_error

import oprkit as ok


def _torch_step(forward: Forward, module: torch.nn.Module, x: torch.Tensor, diff: torch.Tensor) -> Any:
    leaf = x.detach().requires_grad_()
    return torch.autograd.grad(forward(leaf), [leaf, *module.parameters()], diff)


def _own_step(steps: list[ok.Step], gradients: tuple[torch.Tensor, torch.Tensor]) -> Any:
    for step in steps:
        step()
    return gradients


def _ours(layer: Layer, diff: torch.Tensor, handle: ok.Handle) -> Algorithms:
    weights = layer.shared_arguments["qkvo_weight_bias"]
    forward, backward = (handle.create_operator(f"MultiHeadAttn{x}", **layer.param) for x in ("Forward", "Backward"))
    kept = forward(layer.inputs[0], **layer.shared_arguments)._asdict() | {"qkvo_weight_bias": weights}
    out, gradients = (
        kept.pop("out"),
        {"dqueries": torch.empty_like(diff), "dqkvo_weight_bias": torch.empty_like(weights)},
    )
    passes = {forward: kept | {"out": out}, backward: kept | gradients | {"diff": diff}}

    def names() -> list[str]:
        first, second = (contenders(each, {"queries": layer.inputs[0], **rest}) for each, rest in passes.items())
        return [name for name in first if name in second]

    def calls(name: str) -> list[Call]:
        for operator, rest in passes.items():
            operator.execution_policy = selected_policy(operator, {"queries": layer.inputs[0], **rest}, name)
        plans = {operator: operator.plan(queries=layer.inputs[0], **rest) for operator, rest in passes.items()}
        workspace = handle.alloc_workspace(max(plan.workspace_in_bytes for plan in plans.values()))
        results = tuple(gradient.fill_(torch.nan) for gradient in gradients.values())
        return [
            partial(_own_step, [plans[o].bind(queries=x, **passes[o], workspace=workspace) for o in passes], results)
            for x in layer.inputs
        ]

    return Algorithms(names, calls)


def workload(**sizes: Any) -> Workload:
    layer = Layer(**sizes)
    diff = random(*layer.inputs[0].shape)

    def peer_calls(run: Forward) -> list[Call]:
        return [partial(_torch_step, run, layer.module, x, diff) for x in layer.inputs]

    exact = layer.in_float32()
    dinput, *dparameters = _torch_step(partial(layer.through, exact), exact, layer.inputs[0].float(), diff.float())
    matrices = [diff.shape[-1] ** 2] * 4

    def error(found: tuple[torch.Tensor, ...]) -> float:
        packed = found[1] if len(found) == 2 else pack(found[1:])
        pieces = (each.split([*matrices, 4 * diff.shape[-1]]) for each in (packed, pack(dparameters)))
        return max(worst_gradient_error(found[0], dinput), *map(worst_row_error, *pieces))

    return Workload(
        work=3 * layer.projection_work + 3.5 * layer.attention_work,
        error=error,
        ours=partial(_ours, layer, diff),
        peers={name: partial(peer_calls, run) for name, run in layer.peers().items()},
    )
