"""Holding one algorithm to one case."""

from collections.abc import Iterable
from typing import Any, Literal

from ..handle.base import Handle
from ..handle.cuda.handle import CudaHandle
from ..handle.errors import NoAlgorithmError, OprkitError
from ..handle.registry import is_built_in, registry
from ..handle.tensor import Tensor
from ..opr.core.algorithm import Algorithm, Unavailable
from ..opr.core.operator import Operator
from .case import Case
from .checker import Checker, CheckError
from .specs import load_specs


class Declined(Unavailable):
    """The machine can run the algorithm, but it does not take this case. The reason starts with its name."""


def checks_of(case: Case, device_kind: str) -> list[str | None]:
    """The algorithms to hold to the case. One that must be refused has a single check, on no algorithm."""
    return [None] if case.refused else [each.name for each in registry.algorithms(case.operator, device_kind)]


def run_check(handle: Handle, case: Case, algorithm: str | None) -> Literal[True] | Unavailable:
    """True if it passed, `Declined` if the algorithm rightly declines the case, or why this machine cannot run it."""
    if algorithm is None:
        check_refusal(handle, case)
        return True
    if (supported := _registered(handle, case.operator, algorithm).is_supported(handle)) is not True:
        return supported if isinstance(supported, Unavailable) else Unavailable("it gives no reason")
    if takes_it := check_availability(handle, case, algorithm):
        check_results(handle, case, algorithm)
    return takes_it


def check_availability(handle: Handle, case: Case, algorithm: str) -> Literal[True] | Declined:
    """Whether the algorithm takes the case. Raises if the case says otherwise."""
    answer = _offer(handle, case, algorithm)
    if isinstance(answer, Declined):
        words = case.unavailable.get(algorithm, "")
        has_room = not isinstance(handle, CudaHandle) or handle.gpu.shared_bytes >= case.needs_shared_bytes
        if (has_room and algorithm in case.available) or algorithm == "naive" or words not in answer.reason:
            raise CheckError(f"{case} is declined by {answer.reason}")
    elif algorithm in case.unavailable:
        raise CheckError(f"{algorithm} takes {case}, and should decline it: {case.unavailable[algorithm]}")
    return answer


def ever_runs(
    handle: Handle, operator: type[Operator[Any]], algorithm: str, cases: Iterable[Case], asked_for: bool
) -> bool:
    """Whether it takes one of the cases that have an output; every algorithm takes the others.

    A file need not suit the algorithms that nobody asked for. Such a plugin may take a built-in case instead, and
    the built-in cases say which of them oprkit's own algorithms must take.
    """

    def takes(case: Case) -> bool:
        if case.operator is not operator or case.refused or handle.device.kind not in case.devices:
            return False
        try:
            args = operator.make_args(handle, operator.Param(**case.param), case.layouts())
        except OprkitError:  # that case's own check reports it
            return False
        return not args.writes_nothing and bool(_offer(handle, case, algorithm))

    if asked_for:
        return any(map(takes, cases))
    return (
        is_built_in(_registered(handle, operator, algorithm)) or any(map(takes, cases)) or any(map(takes, load_specs()))
    )


def never_runs(operator: type[Operator[Any]], reason: str | None) -> CheckError:
    return CheckError(f"it declines every case of {operator.name} that has an output, so nothing checks it. {reason}")


def _registered(handle: Handle, operator: type[Operator[Any]], name: str) -> Algorithm[Any]:
    return next(each for each in registry.algorithms(operator, handle.device.kind) if each.name == name)


def _offer(handle: Handle, case: Case, algorithm: str) -> Literal[True] | Declined:
    operator = handle.create_operator(case.operator, **case.param)
    operator.execution_policy = algorithm
    try:
        operator.get_workspace_in_bytes(**case.layouts())
    except NoAlgorithmError as error:
        # The lines before it restate the problem.
        return Declined(str(error).split("\n", 2)[-1].strip())
    return True


def check_results(handle: Handle, case: Case, algorithm: str) -> None:
    Checker(handle, case.operator, tolerance=case.tolerance, **case.param).check(algorithm, **case.arguments())


def check_refusal(handle: Handle, case: Case) -> None:
    """The case must raise with its words in the message: at the call, or on a GPU at the next synchronize."""
    try:
        arguments = case.arguments()
        on_device = {name: handle.tensor(x) for name, x in arguments.items() if isinstance(x, Tensor)}
        handle.create_operator(case.operator, **case.param)(**arguments | on_device)
        handle.synchronize()
    except OprkitError as error:
        if str(case.refused) not in str(error):
            raise CheckError(f"{case} should be refused for {case.refused!r}, but the error is: {error}") from error
    else:
        raise CheckError(f"{case} should be refused for {case.refused!r}, but it ran")
