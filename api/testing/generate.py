"""Spec files as pytest tests."""

from collections.abc import Callable, Collection
from functools import cache
from os import PathLike
from typing import Any

from ..opr.core.algorithm import Unavailable
from ..opr.core.operator import Operator
from ..opr.core.tuning.lookup import algorithm_names
from .case import Case
from .run_case import Declined, checks_of, ever_runs, never_runs, run_check
from .specs import BUILTIN_SPECS, SpecError, load_specs


def generate_tests(
    path: str | PathLike[str] = BUILTIN_SPECS, algorithms: Collection[str] | None = None
) -> Callable[..., None]:
    """Turn a spec file into a pytest test, parametrised by device, case and algorithm.

    In a test module, write `test_specs = generate_tests(path)`.

    A case that an algorithm declines is skipped. But the tests fail if a plugin's algorithm, or one named in
    `algorithms`, declines every case, as nothing then checks it. For one that is not named, accepting a built-in case
    is enough.

    Args:
        path: The spec file; by default oprkit's own.
        algorithms: Test only the algorithms with these names, such as a plugin's own on the built-in cases.

    Raises:
        SpecError: The file is unreadable or invalid, or has no case for these algorithms.
    """
    import pytest

    from .pytest_plugin import DeclinedCase, handle_for, skip_unsupported

    names, cases = algorithm_names(algorithms), load_specs(path)
    rows = [
        pytest.param(device, case, name, id=f"{device}-{case}-{name or 'refused'}")
        for case in cases
        for device in case.devices
        for name in checks_of(case, device)
        if names is None or name in names
    ]
    if not rows:
        raise SpecError(f"{path} has no case for {'any algorithm' if algorithms is None else algorithms}")

    # It asks, and does not count what has run: other cases may be deselected, or in another process.
    @cache
    def takes_a_case(device: str, operator: type[Operator[Any]], algorithm: str) -> bool:
        return ever_runs(handle_for(device), operator, algorithm, cases, asked_for=algorithms is not None)

    def test(device: str, case: Case, algorithm: str | None) -> None:
        result = run_check(handle_for(device), case, algorithm)
        if isinstance(result, Declined):
            if not takes_a_case(device, case.operator, algorithm):
                raise never_runs(case.operator, result.reason)
            raise DeclinedCase(f"declined by {result.reason}")
        if isinstance(result, Unavailable):
            skip_unsupported(handle_for(device), f"{algorithm}: {result.reason}")

    return pytest.mark.parametrize(("device", "case", "algorithm"), rows)(test)
