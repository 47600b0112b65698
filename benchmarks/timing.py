"""Timing contenders against one another on the GPU."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

import oprkit as ok

ROUNDS = 9
# A typical row of attention is off by about 0.003 in bfloat16 and 1e-6 in float32. TF32 would make it 4e-4.
MAX_ROW_ERRORS = {torch.bfloat16: 0.02, torch.float32: 3e-5}
_ROUND_MICROSECONDS = 10_000
_BYTES_TO_FLUSH_L2 = 200e6

Name = TypeVar("Name")
Call = Callable[[], Any]
"""Runs a contender on one set of inputs, and returns its output or its gradients."""


class Algorithms(NamedTuple):
    """What one checkout of oprkit has for a case."""

    names: Callable[[], list[str]]
    """Asking builds cuDNN's plans, which takes seconds."""
    calls: Callable[[str], list[Call]]
    """Sets up an algorithm's call for each set of inputs."""


@dataclass(frozen=True)
class Workload:
    """One case of the suite."""

    work: float
    """Operations, or for a group that memory bounds, bytes."""
    error: Callable[[Any], float]
    """How far an output for the first set of inputs is from a reference of higher precision."""
    ours: Callable[[ok.Handle], Algorithms]
    """The handle may be another checkout's, which then reads and writes the same memory."""
    peers: dict[str, Callable[[], list[Call]]] = field(default_factory=dict)
    variants: dict[str, Callable[[], "Workload"]] = field(default_factory=dict)
    """Related problems that only oprkit runs, to be compared with its time on this one."""
    max_error: float = MAX_ROW_ERRORS[torch.bfloat16]


@dataclass(frozen=True, kw_only=True)
class AttentionCase:
    batch: int
    len: int
    heads: int
    kv_heads: int
    head_size: int
    min_len: int | None = None

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.random.default_rng(0).integers(self.min_len or self.len, self.len + 1, self.batch)


def input_sets(bytes_a_set: int, bytes_in_all: float = _BYTES_TO_FLUSH_L2) -> range:
    """Enough sets that none is still in L2 when its turn comes again."""
    return range(min(math.ceil(bytes_in_all / bytes_a_set), 64))


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def worst_row_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    errors = (actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    return errors.nan_to_num(math.inf).max().item()


def worst_gradient_error(actual: torch.Tensor, expected: torch.Tensor, rows_a_token: int = 1) -> float:
    """A row of a gradient may cancel to nothing, so each is judged against the typical one of those around it. They
    span more than one token, as all of a causal sequence's first has no dq."""
    reach = max(16, rows_a_token)
    squares = expected.flatten(0, -2).square().sum(-1)
    sizes = torch.nn.functional.avg_pool1d(squares[None], 2 * reach + 1, 1, reach, count_include_pad=False)[0].sqrt()
    return ((actual.float() - expected).flatten(0, -2).norm(dim=-1) / sizes).nan_to_num(math.inf).max().item()


class Replay:
    """A contender's calls in a CUDA graph, so that the host's cost is left out. Calls that run `apart` each follow a
    tiny kernel of torch's, whose time counts, so that none overlaps the one before."""

    def __init__(self, calls: Sequence[Call], apart: bool = False) -> None:
        self._counter = torch.zeros(1, device="cuda").add_(1)
        self._calls = list(calls) * math.ceil(4 / len(calls))
        for call in calls:
            call()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=torch.cuda.current_stream()):
            for call in self._calls:
                if apart:
                    self._counter.add_(1)
                call()
        self._replays = 1
        self._replays = max(int(_ROUND_MICROSECONDS / self.microseconds() / len(self._calls)), 1)

    def microseconds(self) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._graph.replay()
        start.record()
        for _ in range(self._replays):
            self._graph.replay()
        end.record()
        end.synchronize()
        return 1e3 * start.elapsed_time(end) / self._replays / len(self._calls)


def alternate(replays: dict[Name, Replay], rounds: int = ROUNDS) -> dict[Name, float]:
    """Median microseconds a call. Rounds are shuffled, as a contender inherits the clocks of the one before."""
    names, orders = list(replays), np.random.default_rng(0)
    samples: dict[Name, list[float]] = {name: [] for name in names}
    for _ in range(rounds):
        for index in orders.permutation(len(names)):
            samples[names[index]].append(replays[names[index]].microseconds())
    return {name: statistics.median(times) for name, times in samples.items()}
