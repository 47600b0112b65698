"""Holding one algorithm to one case."""

from ..handle.base import Handle
from ..handle.errors import NoAlgorithmError, OprkitError
from ..handle.registry import registry
from ..handle.tensor import Tensor
from ..opr.algorithm import Unavailable
from .case import Case
from .checker import Checker, CheckError


def checks_of(case: Case, device_kind: str) -> list[str | None]:
    """The algorithms to hold to the case. One that must be refused has a single check, on no algorithm."""
    return [None] if case.refused else [each.name for each in registry.algorithms(case.operator, device_kind)]


def run_check(handle: Handle, case: Case, algorithm: str | None) -> bool | Unavailable:
    """True if it passed, False if the algorithm rightly declines the case, or why this machine cannot run it."""
    if algorithm is None:
        check_refusal(handle, case)
        return True
    registered = next(each for each in registry.algorithms(case.operator, handle.device.kind) if each.name == algorithm)
    if (supported := registered.is_supported(handle)) is not True:
        return supported if isinstance(supported, Unavailable) else Unavailable("it gives no reason")
    if takes_it := check_availability(handle, case, algorithm):
        check_results(handle, case, algorithm)
    return takes_it


def check_availability(handle: Handle, case: Case, algorithm: str) -> bool:
    """Whether the algorithm takes the case. Raises if the case says otherwise."""
    operator = handle.create_operator(case.operator, **case.param)
    operator.execution_policy = algorithm
    try:
        operator.get_workspace_in_bytes(**case.layouts())
    except NoAlgorithmError as error:
        reason = str(error).splitlines()[-1]
        if algorithm in case.available or algorithm == "naive" or case.unavailable.get(algorithm, "") not in reason:
            raise CheckError(f"{case} is declined by {reason.strip()}") from error
        return False
    if algorithm in case.unavailable:
        raise CheckError(f"{algorithm} takes {case}, and should decline it: {case.unavailable[algorithm]}")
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
