"""Handle fixtures, `--require-gpu` and `--pose-as`. Load it with `-p oprkit.testing.pytest_plugin`."""

from collections.abc import Generator
from contextlib import ExitStack
from functools import cache
from typing import NoReturn, TypeVar

import pytest

from ..handle.base import Handle
from ..handle.create import create_handle
from ..handle.errors import ArgumentError, DeviceError
from .gpus import GPUS
from .posing import posing_as

Report = TypeVar("Report", pytest.TestReport, pytest.CollectReport)


class DeclinedCase(pytest.skip.Exception):  # type: ignore[name-defined, misc]
    """The one skip that `--require-gpu` allows, as no device or library would prevent it."""


@cache
def _open(device: str) -> Handle | str:
    try:
        return create_handle(device)
    except DeviceError as error:
        return str(error)


def handle_for(device: str) -> Handle:
    """A handle shared by all tests. Without that device, the test is skipped with the reason."""
    opened = _open(device)
    if isinstance(opened, str):
        pytest.skip(opened)
    return opened


@pytest.fixture(params=["cpu", "cuda"])
def handle(request: pytest.FixtureRequest) -> Handle:
    """A fresh handle on each kind of device."""
    return create_handle(handle_for(request.param).device)


@pytest.fixture
def cpu_handle() -> Handle:
    return create_handle("cpu")


@pytest.fixture
def cuda_handle() -> Handle:
    return create_handle(handle_for("cuda").device)


def skip_unsupported(handle: Handle, reason: str) -> NoReturn:
    """`--require-gpu` allows it on a posing handle, which lacks instructions and libraries on purpose."""
    if handle.is_posing:
        raise DeclinedCase(reason)
    pytest.skip(reason)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--require-gpu", action="store_true", help="fail every skip but that of a declined case")
    parser.addoption("--pose-as", choices=GPUS, help="make the GPU pose as this older one")


def pytest_configure(config: pytest.Config) -> None:
    if (target := config.getoption("--pose-as")) is None:
        return
    config.add_cleanup((posing := ExitStack()).close)
    posing.enter_context(posing_as(target))
    posing.callback(_open.cache_clear)
    _open.cache_clear()
    try:
        _open("cuda")
    except ArgumentError as error:
        raise pytest.UsageError(f"--pose-as: {error}") from None


def pytest_report_header(config: pytest.Config) -> list[str]:
    return [f"oprkit: the GPU poses as {target}"] if (target := config.getoption("--pose-as")) else []


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    return report if call.excinfo and call.excinfo.errisinstance(DeclinedCase) else _forbid_skip(item.config, report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    return _forbid_skip(collector.config, report)


def _forbid_skip(config: pytest.Config, report: Report) -> Report:
    if report.skipped and isinstance(report.longrepr, tuple) and config.getoption("--require-gpu"):
        report.outcome, report.longrepr = "failed", f"--require-gpu allows no skip. {report.longrepr[2]}"
    return report
