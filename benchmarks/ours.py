"""oprkit's algorithms as contenders, and beside them three choices: the heuristic's, the best own kernel by tuning
(`tuned`), and the best of all by tuning (`profile`)."""

from functools import partial
from operator import itemgetter
from typing import Any

import torch
from timing import Algorithms, Call

import oprkit as ok

SELECTED = ("heuristic", "tuned", "profile")
Policy = ok.ExecutionPolicy | str


def selected_policy(operator: ok.Operator[Any], arguments: dict[str, Any], how: str) -> Policy:
    """`how` is one of SELECTED, or an algorithm's name."""
    operator.execution_policy = None
    if how == "heuristic":
        return operator.get_algorithm_info_heuristic(**arguments).policy
    if how == "profile":
        return operator.tune(**arguments, remember=False).trials[0].policy
    if how != "tuned":
        return how
    own = [info.name for info in operator.get_all_algorithms_info(**arguments) if info.name not in ("cudnn", "proxy")]
    trials = operator.tune(**arguments, algorithms=own, remember=False).trials
    return next(trial.policy for trial in trials if "cudnn" not in trial.label)


def contenders(operator: ok.Operator[Any], arguments: dict[str, Any]) -> list[str]:
    return [*(info.name for info in operator.get_all_algorithms_info(**arguments)), *SELECTED]


def algorithms(
    operator: ok.Operator[Any], sets: list[dict[str, Any]], outputs: tuple[str, ...] = ("out",)
) -> Algorithms:
    """`sets` holds the arguments of each call, with the `outputs` that it returns."""

    def calls(name: str) -> list[Call]:
        operator.execution_policy = selected_policy(operator, sets[0], name)
        plan = operator.plan(**sets[0])
        workspace = operator.handle.alloc_workspace(plan.workspace_in_bytes)
        for output in outputs:
            sets[0][output].fill_(torch.nan)
        return [partial(run_step, plan.bind(**each, workspace=workspace), itemgetter(*outputs)(each)) for each in sets]

    return Algorithms(partial(contenders, operator, sets[0]), calls)


def preprocessed(operator: ok.Operator[Any], sets: list[dict[str, Any]], constants: tuple[str, ...]) -> Algorithms:
    """Like `algorithms`, for Tensors over torch's memory, with the output "dst" and the `constants` preprocessed."""

    def calls(name: str) -> list[Call]:
        operator.execution_policy = None if name in SELECTED else name
        unpacked = operator.plan(**sets[0])
        ready_sets = [
            {key: tensor for key, tensor in each.items() if key not in constants}
            | {"preprocessed_filter": unpacked.preprocess(**{key: each[key] for key in constants})}
            for each in sets
        ]
        operator.execution_policy = selected_policy(operator, ready_sets[0], name)
        plan = operator.plan(**ready_sets[0])
        workspace = operator.handle.alloc_workspace(plan.workspace_in_bytes)
        return [
            partial(run_step, plan.bind(**each, workspace=workspace), torch.from_dlpack(each["dst"]).zero_())
            for each in ready_sets
        ]

    return Algorithms(partial(contenders, operator, sets[0]), calls)


def run_step(step: ok.Step, out: Any) -> Any:
    step()
    return out
