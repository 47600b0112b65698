"""oprkit's algorithms as contenders."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from timing import Call

import oprkit as ok


def algorithms(
    operator: ok.Operator[Any], sets: list[dict[str, Any]], outputs: tuple[str, ...] = ("out",)
) -> dict[str, Callable[[], list[Call]]]:
    """`sets` holds the arguments of each call, with the `outputs` that it returns."""

    def calls(policy: ok.ExecutionPolicy | str) -> list[Call]:
        operator.execution_policy = policy
        plan = operator.plan(**sets[0])
        workspace = operator.handle.alloc_workspace(plan.workspace_in_bytes)
        for name in outputs:
            sets[0][name].fill_(torch.nan)
        return [partial(run_step, plan.bind(**each, workspace=workspace), itemgetter(*outputs)(each)) for each in sets]

    return {finding.name: partial(calls, finding.name) for finding in operator.explain(**sets[0]) if finding.info}


def preprocessed(
    operator: ok.Operator[Any], sets: list[dict[str, Any]], constants: tuple[str, ...]
) -> dict[str, Callable[[], list[Call]]]:
    """Like `algorithms`, for Tensors over torch's memory, with the output "dst" and the `constants` preprocessed."""

    def calls(policy: ok.ExecutionPolicy | str) -> list[Call]:
        operator.execution_policy = policy
        plan, steps = operator.plan(**sets[0]), []
        workspace = operator.handle.alloc_workspace(plan.workspace_in_bytes)
        for each in sets:
            ready = plan.preprocess(**{name: each[name] for name in constants})
            rest = {name: tensor for name, tensor in each.items() if name not in constants}
            steps.append(
                partial(
                    run_step,
                    plan.bind(**rest, preprocessed_filter=ready, workspace=workspace),
                    torch.from_dlpack(each["dst"]).zero_(),
                )
            )
        return steps

    return {finding.name: partial(calls, finding.name) for finding in operator.explain(**sets[0]) if finding.info}


def run_step(step: ok.Step, out: Any) -> Any:
    step()
    return out
