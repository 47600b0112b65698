"""Spec files as pytest tests."""

from collections.abc import Callable, Collection
from os import PathLike

from ..opr.algorithm import Unavailable
from .case import Case
from .run_case import checks_of, run_check
from .specs import BUILTIN_SPECS, SpecError, load_specs


def generate_tests(
    path: str | PathLike[str] = BUILTIN_SPECS, algorithms: Collection[str] | None = None
) -> Callable[..., None]:
    """A test for each case, device and registered algorithm. Use it as `test_specs = generate_tests(path)`.

    `algorithms` keeps only those with these names, such as a plugin's own on the built-in cases.
    """
    import pytest

    from .pytest_plugin import handle_for

    rows = [
        pytest.param(device, case, name, id=f"{device}-{case}-{name or 'refused'}")
        for case in load_specs(path)
        for device in case.devices
        for name in checks_of(case, device)
        if algorithms is None or name in ([algorithms] if isinstance(algorithms, str) else algorithms)
    ]
    if not rows:
        raise SpecError(f"{path} has no case for {'any algorithm' if algorithms is None else algorithms}")

    def test(device: str, case: Case, algorithm: str | None) -> None:
        if isinstance(result := run_check(handle_for(device), case, algorithm), Unavailable):
            pytest.skip(f"{algorithm}: {result.reason}")

    return pytest.mark.parametrize(("device", "case", "algorithm"), rows)(test)
