"""`oprkit explain`, `oprkit tune` and `oprkit bench`."""

from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Annotated, Any

import typer

from ..handle.attribute import Attribute
from ..handle.base import Handle
from ..handle.create import create_handle
from ..handle.errors import ArgumentError, UnknownNameError, unknown_name
from ..opr.core.explain import AlgorithmInfo, Explanation
from ..opr.core.operator import Operator
from ..opr.core.tuning.results import Tuning, trial_to_json
from ..opr.core.tuning.store import TuningCache
from ..testing.case import Case
from ..testing.offline import OfflineHandle
from .common import DeviceOption, JsonOption, MatchOption, print_json, with_progress
from .problems import naming, read_problems, require_algorithms, require_sane_size, trial_arguments

Problem = Annotated[
    list[str],
    typer.Argument(
        metavar="FILE | OPERATOR KEY=VALUE...",
        help="A spec file, or an operator with its tensors and params: Softmax 'src=float16[64,512]' axis=1",
    ),
]
Limit = Annotated[int | None, typer.Option(min=0, help="The most workspace, in bytes.")]
Require = Annotated[list[str] | None, typer.Option(help="An attribute that the algorithm must have.")]
Exclude = Annotated[list[str] | None, typer.Option(help="An attribute that it must not have.")]


def _attributes(names: list[str] | None) -> Attribute:
    known = Attribute.__members__
    for name in (name for name in names or () if name.upper() not in known):
        raise UnknownNameError(unknown_name("attribute", name, known))
    return reduce(or_, (known[name.upper()] for name in names or ()), Attribute.DEFAULT)


def _constrained(handle: Handle, limit: int | None, require: list[str] | None, exclude: list[str] | None) -> Handle:
    handle.workspace_limit_in_bytes = limit
    handle.positive_attr, handle.negative_attr = _attributes(require), _attributes(exclude)
    return handle


def _info_json(info: AlgorithmInfo) -> dict[str, Any]:
    return {
        "name": info.name,
        "attributes": [member.name for member in info.attribute],
        "workspace_in_bytes": info.workspace_in_bytes,
        "config": None if info.config is None else str(info.config),
        "parts": {role: _info_json(part) for role, part in info.parts.items()},
    }


def _json(result: Explanation | Tuning) -> dict[str, Any]:
    if isinstance(result, Tuning):
        trials = list(map(trial_to_json, result.trials))
        return {
            "problem": result.problem,
            "best": result.best.label,
            "heuristic": result.heuristic.label,
            "trials": trials,
        }
    findings = [
        {"name": each.name, "status": each.status, "reason": each.reason, "microseconds": each.microseconds}
        | (_info_json(each.info) if each.info else {})
        for each in result
    ]
    return {"problem": result.problem, "chosen": result.chosen, "tuned": result.tuned, "algorithms": findings}


def _report(
    handle: Handle, words: list[str], cases: list[Case], as_json: bool, work: Callable[[Operator[Any], Case], Any]
) -> None:
    """What was finished is printed even if a later case fails."""
    results = []
    try:
        for case in with_progress(cases, len(cases), "cases"):
            with naming(words, case):
                require_sane_size(case)
                if result := work(handle.create_operator(case.operator, **case.param), case):
                    results.append((case, result))
        if not results:
            raise ArgumentError("there is nothing to time")
    finally:
        if results and as_json:
            print_json([{"case": str(case), **_json(result)} for case, result in results])
        elif results:
            typer.echo("\n\n".join(f"{case.name}: {result}" if case.name else str(result) for case, result in results))


def explain(
    problem: Problem,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or cuda:N; or a GPU that is not here, such as sm_90.")
    ] = None,
    match: MatchOption = "",
    workspace_limit: Limit = None,
    require: Require = None,
    exclude: Exclude = None,
    as_json: JsonOption = False,
) -> None:
    """Show every algorithm for a problem: chosen, available, or why not."""
    handle = OfflineHandle(device) if device and device.startswith("sm_") else create_handle(device)
    _constrained(handle, workspace_limit, require, exclude)
    _report(
        handle,
        problem,
        read_problems(problem, match),
        as_json,
        lambda operator, case: operator.explain(**case.layouts()),
    )


def _measuring(remember: bool, description: str) -> Callable[..., None]:
    def command(
        problem: Problem,
        device: DeviceOption = None,
        match: MatchOption = "",
        algorithm: Annotated[list[str] | None, typer.Option(help="Only this one, beside the heuristic's.")] = None,
        workspace_limit: Limit = None,
        require: Require = None,
        exclude: Exclude = None,
        as_json: JsonOption = False,
    ) -> None:
        handle = _constrained(create_handle(device), workspace_limit, require, exclude)
        cases = read_problems(problem, match)
        require_algorithms(algorithm, cases, handle)
        if remember:
            TuningCache()._put([])  # storing is the point here, so a cache that cannot be written is an error

        def work(operator: Operator[Any], case: Case) -> Tuning | None:
            layouts = case.layouts()
            names = algorithm and [
                each.name for each in operator.get_all_algorithms_info(**layouts) if each.name in algorithm
            ]
            if (algorithm and not names) or case.operator.make_args(handle, operator.param, layouts).writes_nothing:
                typer.echo(f"oprkit: skipped {case}: it has no output, or no such algorithm takes it", err=True)
                return None
            arguments: dict[str, Any] = trial_arguments(handle, case)
            return operator.tune(**arguments, algorithms=names or None, remember=remember)

        _report(handle, problem, cases, as_json, work)

    command.__doc__ = description
    return command


tune = _measuring(True, "Time the candidates for a problem, and store the result for later calls.")
bench = _measuring(False, "Time the candidates for a problem, and store nothing.")
