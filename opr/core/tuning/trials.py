"""Running candidates on scratch copies, checking them and timing them."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ....handle.attribute import Attribute
from ....handle.base import Launch
from ....handle.cpu import CpuHandle
from ....handle.device import CPU
from ....handle.dtype import FLOATS, uint8
from ....handle.layout import TensorLayout
from ....handle.registry import is_built_in, registry
from ....handle.tensor import Array
from ..algorithm import Args, Tensors
from ..policy import Constraints, ExecutionPolicy
from ..rules import layouts_of
from ..selection import UNPINNED, Choice, algorithms_for, assess, choose
from .agreement import disagreement, tolerance_for
from .host_memory import require_host_memory
from .rig import rig_of
from .samples import complete_inputs, keep_views

_POISON = 0xFF  # NaN in every float dtype
_MOST_RUNS, _MICROSECONDS_A_CANDIDATE = 11, 20_000
_LONG_MICROSECONDS = 1000
_LONG_TURNS, _BRIEF_TURNS = (3, _MOST_RUNS), (11, 3)
"""Rounds, and runs in a turn."""


class Trials:
    """One problem's tensors. Nothing of the caller's is written."""

    def __init__(self, args: Args[Any], given: Tensors) -> None:
        self._args, self._rig = args, rig_of(args.handle)
        require_host_memory(args.layouts.values(), computes=args.handle.device == CPU)
        inputs = complete_inputs(args, given)
        if args.handle.device == CPU:
            args.operator.check_values(args.param, inputs)
        self._originals = {name: inputs[name] for name in (*args.written, "rng_counter") if name in inputs}
        self._scratch = {**{name: args.layouts[name] for name in args.written}, **layouts_of(self._originals)}
        scratch = {name: self._rig.empty(layout) for name, layout in self._scratch.items()}
        self._tensors = inputs | keep_views(args.operator, inputs, scratch)
        self._compared = [name for name in args.written if name not in args.operator.reserves]

    def trust(self, heuristic: Choice, constraints: Constraints) -> None:
        """Take the right answer from `naive` or a built-in algorithm here, else from the CPU, else from `heuristic`."""
        args = self._args
        trusted = (each for each in algorithms_for(args) if is_built_in(each) or Attribute.NAIVE in each.attribute)
        verdicts = (assess(each, args, UNPINNED, Constraints(constraints.limit)) for each in trusted)
        choice = next((verdict for verdict in verdicts if isinstance(verdict, Choice)), None)
        if choice is None and any(each.name == "naive" for each in registry.algorithms(args.operator, "cpu")):
            self._trusted, self._expected = "naive on the CPU", self._results_on_cpu()
            return
        with self.bound(choice or heuristic) as (launch,):
            self._trusted, self._expected = (choice or heuristic).algorithm.name, self._results(launch)

    def expects_nan(self) -> bool:
        """It looks at a sample of the outputs. A cache may hold anything in its unused slots."""
        floats = (
            name for name in self._compared if self._args.layouts[name].dtype in FLOATS and name not in self._originals
        )
        samples = (self._expected[name].flat[:: self._expected[name].size // 10_007 + 1] for name in floats)
        return any(np.isnan(each).any() for each in samples)

    @contextmanager
    def bound(self, *choices: Choice) -> Iterator[list[Launch]]:
        """Their launches, which share one workspace."""
        workspace = self._rig.empty(TensorLayout((max(each.workspace_in_bytes for each in choices),), uint8))
        self._rig.fill(workspace, _POISON)
        binders = [each.bind for each in choices]
        with self._args.handle.activate():
            launches = [bind(self._tensors, workspace) for bind in binders]
        yield launches

    def fault(self, launch: Launch) -> str | None:
        """How its results differ from the trusted ones."""
        layouts = self._args.layouts
        limits = tolerance_for(layouts), self._args.operator.steps_allowed(self._args.param, layouts)
        for name, values in self._results(launch).items():
            if found := disagreement(values, self._expected[name], layouts[name], *limits):
                return f"its {name} disagrees with that of {self._trusted}: {found}"
        return None

    def microseconds(self, launch: Launch, most_runs: int = _MOST_RUNS) -> float:
        times = [self._rig.microseconds(launch)]
        while len(times) < most_runs and sum(times) < _MICROSECONDS_A_CANDIDATE:
            times.append(self._rig.microseconds(launch))
        return statistics.median(times)

    def gaps_in_turns(self, choices: Sequence[Choice], about: float) -> list[float]:
        """How many microseconds each is behind the fastest, of choices that take `about` as many.

        Clocks drift under load. Short kernels take brief turns, so that all meet the same clocks. A long one draws
        enough power to set them, so it first runs until they are those that it sustains.
        """
        is_long = about > _LONG_MICROSECONDS
        rounds, runs = _LONG_TURNS if is_long else _BRIEF_TURNS

        def turn(launch: Launch) -> float:
            for _ in range(int(self._rig.settling_microseconds / about) if is_long else 0):
                self._rig.microseconds(launch)
            return self.microseconds(launch, runs)

        with self.bound(*choices) as launches:
            times = np.array([[turn(launch) for launch in launches] for _ in range(rounds)])
        behind_first = np.median(times - times[:, :1], axis=0)
        return [float(gap) for gap in behind_first - behind_first.min()]

    def _reset(self) -> None:
        for name in self._scratch:
            if name in self._originals:
                self._rig.copy(self._tensors[name], self._originals[name])
            else:
                self._rig.fill(self._tensors[name], _POISON)

    def _results(self, launch: Launch) -> dict[str, Array]:
        self._reset()
        self._rig.run(launch)
        found = {name: self._tensors[name].numpy() for name in self._compared}
        return {name: x.copy() for name, x in found.items()} if self._args.handle.device == CPU else found

    def _results_on_cpu(self) -> dict[str, Array]:
        self._reset()
        cpu, args = CpuHandle(), self._args
        tensors = {name: cpu.tensor(tensor) for name, tensor in self._tensors.items()}
        tensors = keep_views(args.operator, self._tensors, tensors)
        layouts = dict.fromkeys(args.operator.outputs) | dict(args.layouts)
        choice = choose(args.operator.make_args(cpu, args.param, layouts), ExecutionPolicy("naive"), Constraints())
        choice.bind(tensors, cpu.alloc_workspace(choice.workspace_in_bytes))(0)
        return {name: tensors[name].numpy() for name in self._compared}
