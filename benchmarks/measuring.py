"""The work on the GPU. It runs in child processes, as a contender can abort its process or ruin its CUDA context."""

import gc
import multiprocessing
import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
from lineup import COMPILED_PEERS, Contender, line_up
from report import Report
from timing import Call, Replay, alternate

import oprkit as ok

WHOLE_CASE = "all"
# The parent has imported torch and has not touched CUDA, so a fork starts at once.
_PROCESSES = multiprocessing.get_context("fork")

Send = Callable[[tuple[Any, ...]], None]


def measure(options: Namespace, report: Report) -> None:
    """When a child dies, another goes on from the same case, without the contender that was running."""
    waiting, is_first = list(options.cases), True
    while waiting:
        running = WHOLE_CASE
        for kind, *details in _messages(partial(_measure_cases, list(waiting), options)):
            if kind == "running":
                (running,) = details
            elif kind == "finished":
                waiting, running = waiting[1:], WHOLE_CASE
            elif kind == "timed":
                report.timed(waiting[0], *details)
            elif kind == "machine" and is_first:
                report.machine(*details)
                is_first = False
            elif kind == "refused":
                raise SystemExit(*details)
            elif kind == "failed" or (kind == "died" and waiting):
                report.failed(waiting[0], running, *details)
                options.skip.append(f"{running}:{waiting[0]}")
                waiting = waiting[1:] if running == WHOLE_CASE else waiting


def _messages(work: Callable[[Send], None]) -> Iterator[tuple[Any, ...]]:
    receiver, sender = _PROCESSES.Pipe(duplex=False)
    child = _PROCESSES.Process(target=work, args=(sender.send,))
    child.start()
    sender.close()
    try:
        while True:
            yield receiver.recv()
    except EOFError:
        child.join()
    yield "died", f"its process ended with status {child.exitcode}"


def _measure_cases(cases: list[str], options: Namespace, send: Send) -> None:
    if options.pose_as:
        try:
            ok.create_handle("cuda")
        except ok.OprkitError as error:
            return send(("refused", f"--pose-as: {error}"))
    versions = f"torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    send(("machine", f"{torch.cuda.get_device_name()}, {versions}"))
    with torch.cuda.stream(torch.cuda.Stream()):
        for case in cases:
            _measure_case(line_up(case, options), options, send)
            send(("finished",))
            _release_memory()


def _measure_case(contenders: dict[str, Contender], options: Namespace, send: Send) -> None:
    replays = {}
    for name, contender in contenders.items():
        send(("running", name))
        try:
            calls = _checked_calls(contender)
        except Exception as error:  # a peer may raise anything
            torch.cuda.synchronize()  # this raises too if the context is lost
            send(("failed", f"{type(error).__name__}: {error}"))
        else:
            replays[name] = Replay(calls, options.apart)
    send(("running", WHOLE_CASE))
    times = alternate(replays, options.rounds)
    for name, time in times.items():
        ratios = {rival: times[rival] / time for rival in contenders[name].rivals if rival in times}
        send(("timed", name, time, contenders[name].workload.work / time / 1e6, ratios))


def _checked_calls(contender: Contender) -> list[Call]:
    calls = contender.make_calls()
    if not (error := contender.workload.error(calls[0]())) <= contender.workload.max_error:
        raise ValueError(f"its result is wrong: a row is off by {error:.3g}")
    return calls


def _release_memory() -> None:
    torch.cuda.synchronize()
    gc.collect()
    torch.cuda.empty_cache()


def compile_ahead(options: Namespace, report: Report) -> None:
    """Calls each contender that compiles once, which fills its cache on disk."""
    # The peers' take longest, so they start first. None stands for oprkit's.
    jobs = [(case, peer) for case in options.cases for peer in options.peers if peer in COMPILED_PEERS]
    jobs += [(case, None) for case in options.cases]
    with ProcessPoolExecutor(options.compile, _PROCESSES) as pool:
        futures = [pool.submit(_call_once, options, *job) for job in jobs]
        for (case, peer), future in zip(jobs, futures, strict=True):
            if error := future.exception():
                report.failed(case, peer or "oprkit", f"{type(error).__name__}: {error}")


def _call_once(options: Namespace, case: str, peer: str | None) -> None:
    _release_memory()
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each process would start a pool of its own
    with torch.cuda.stream(torch.cuda.Stream()):
        for name, contender in line_up(case, options).items():
            if name == peer or (peer is None and name not in options.peers):
                contender.make_calls()[0]()
                torch.cuda.synchronize()
