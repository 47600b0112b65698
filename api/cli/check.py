"""`oprkit check`: spec files without pytest."""

import multiprocessing
import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache, partial
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from ..handle.base import Handle
from ..handle.create import create_handle
from ..handle.errors import ArgumentError, OprkitError
from ..opr.core.algorithm import Unavailable
from ..testing.case import Case
from ..testing.posing import PosingHandle
from ..testing.run_case import Declined, checks_of, ever_runs, never_runs, run_check
from ..testing.specs import BUILTIN_SPECS, load_specs
from .common import DeviceOption, JsonOption, MatchOption, print_json, with_progress
from .problems import matching, require_algorithms

_CHECKS_A_PROCESS = 20  # fewer would not repay its start


class Outcome(NamedTuple):
    case: str
    algorithm: str | None
    status: str
    reason: str | None = None


def _handle_on(device: str | None, pose_as: str | None) -> Handle:
    return create_handle(device) if pose_as is None else PosingHandle(pose_as, device or "cuda")


@cache
def _opened(path: Path, device: str, match: str, pose_as: str | None) -> tuple[list[Case], Handle]:
    handle = _handle_on(device, pose_as)
    return [case for case in matching(load_specs(path), match, path) if handle.device.kind in case.devices], handle


def _run(path: Path, device: str, match: str, pose_as: str | None, job: tuple[int, str | None]) -> Outcome:
    (cases, handle), (index, name) = _opened(path, device, match, pose_as), job
    case = cases[index]
    outcome = partial(Outcome, str(case), name)
    try:
        result = run_check(handle, case, name)
    except Exception as error:  # a plugin may raise anything
        return outcome("failed", f"{type(error).__name__}: {error}")
    if isinstance(result, Unavailable):
        return outcome("declined" if isinstance(result, Declined) else "skipped", result.reason)
    return outcome("passed")


def _never_run(handle: Handle, declines: list[tuple[Case, Outcome]], cases: list[Case], named: bool) -> list[Outcome]:
    """A failure for each algorithm that declines all `cases`, and the built-in ones too unless it was named."""
    reasons = {(case.operator, str(each.algorithm)): each.reason for case, each in reversed(declines)}
    return [
        Outcome(operator.name, name, "failed", str(never_runs(operator, reason)))
        for (operator, name), reason in reasons.items()
        if not ever_runs(handle, operator, name, cases, named)
    ]


def _run_all(run: "partial[Outcome]", jobs: list[tuple[int, str | None]], processes: int) -> Iterator[Outcome]:
    if processes == 1:
        yield from map(run, jobs)
        return
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the processes already use every core
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))
    try:
        yield from pool.map(run, jobs, chunksize=4)
    except BrokenProcessPool as error:
        raise OprkitError("a check crashed its process, or ran out of memory; find it with --match") from error
    finally:
        pool.shutdown(cancel_futures=True)


def check(
    file: Annotated[Path | None, typer.Argument(help="A spec file. By default the built-in one.")] = None,
    device: DeviceOption = None,
    match: MatchOption = "",
    algorithm: Annotated[list[str] | None, typer.Option(help="Only this one.")] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="Processes. By default one a core, up to 8.")] = None,
    as_json: JsonOption = False,
    pose_as: Annotated[str | None, typer.Option(help="Make the GPU pose as an older one, such as sm_80.")] = None,
) -> None:
    """Run a spec file's cases on every algorithm of this machine. Exits with 1 if one fails, or takes no case."""
    _opened.cache_clear()
    place = (file or BUILTIN_SPECS, str(_handle_on(device, pose_as).device), match, pose_as)
    cases, handle = _opened(*place)
    require_algorithms(algorithm, cases, handle)
    work = [
        (index, name)
        for index, case in enumerate(cases)
        for name in checks_of(case, handle.device.kind)
        if not algorithm or name in algorithm
    ]
    if not work:
        raise ArgumentError(f"those cases have nothing to check on {handle.device}")
    processes = min(jobs or 0, len(work)) or max(
        min(len(os.sched_getaffinity(0)), 8, len(work) // _CHECKS_A_PROCESS), 1
    )
    outcomes = list(with_progress(_run_all(partial(_run, *place), work, processes), len(work), "checks"))
    declines = [(cases[job[0]], each) for job, each in zip(work, outcomes, strict=True) if each.status == "declined"]
    if declines:
        outcomes += _never_run(handle, declines, cases if algorithm else load_specs(place[0]), bool(algorithm))
    counts = Counter(outcome.status for outcome in outcomes)
    totals = {status: counts[status] for status in ("passed", "failed", "declined", "skipped")}
    if as_json:
        checks = [each._asdict() for each in outcomes]
        print_json({"file": place[0], "device": place[1], "pose_as": pose_as, **totals, "checks": checks})
    else:
        for each in (each for each in outcomes if each.status == "failed"):
            typer.echo(f"FAILED {place[0].name}: {each.case} on {each.algorithm or 'no algorithm'}: {each.reason}")
        for name, reason in dict.fromkeys((x.algorithm, x.reason) for x in outcomes if x.status == "skipped"):
            typer.echo(f"skipped {name}: {reason}")
        where = f"{handle.device}, posing as {pose_as}" if pose_as else handle.device
        typer.echo(f"{', '.join(f'{count} {status}' for status, count in totals.items())} on {where}")
    raise typer.Exit(bool(counts["failed"]))
