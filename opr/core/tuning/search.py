"""Which candidates are tried: each algorithm's configurations, then its sub-operators, one role at a time."""

import logging
import math
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from ....handle.dtype import FLOATS
from ....handle.errors import NoAlgorithmError
from ..algorithm import Args, Tensors
from ..policy import Constraints, ExecutionPolicy
from ..selection import UNPINNED, Choice, algorithms_for, availability, choose, usable
from .results import OUT_OF_MEMORY, Trial, Tuning
from .rig import rig_of
from .trials import Trials

logger = logging.getLogger("oprkit.tuning")

_HOPELESS = 4
"""An algorithm this many times slower than the best is not tried in other forms."""
_NOISE = 1.01
"""A candidate must be this much faster to replace the heuristic's."""
_FINALISTS, _NEARLY_BEST = 4, 1.15


@dataclass(eq=False)
class _Candidate:
    policy: ExecutionPolicy
    choice: Choice
    microseconds: float = math.inf
    rejection: str | None = None

    def trial(self) -> Trial:
        time = None if self.rejection else self.microseconds
        return Trial(
            _label(self.policy, self.choice), self.policy, self.choice.workspace_in_bytes, time, self.rejection
        )


def _label(policy: ExecutionPolicy, choice: Choice) -> str:
    pinned = zip(choice.parts_by_role.items(), policy.sub_policy, strict=False)
    parts = ", ".join(f"{role}: {_label(sub, part)}" for (role, part), sub in pinned if sub.algo)
    config = "" if choice.args.config is None else f" ({choice.args.config})"
    return f"{choice.algorithm.name}{config}{f' [{parts}]' if parts else ''}"


def _own_policy(choice: Choice) -> ExecutionPolicy:
    return ExecutionPolicy(choice.algorithm.name, config=choice.args.config)


def _forms(args: Args[Any]) -> Iterator[list[ExecutionPolicy]]:
    """For each available algorithm, a policy for each configuration."""
    args = args.configured(None)
    for algorithm in algorithms_for(args):
        if availability(algorithm, args):
            yield [ExecutionPolicy(algorithm.name, config=config) for config in algorithm.configs(args)]


def has_rivals(heuristic: Choice) -> bool:
    return bool(heuristic.parts_by_role) or sum(map(len, _forms(heuristic.args))) > 1


def _part_at(choice: Choice, path: tuple[int, ...]) -> Choice:
    return _part_at(list(choice.parts_by_role.values())[path[0]], path[1:]) if path else choice


def _with_part(policy: ExecutionPolicy, choice: Choice, path: tuple[int, ...], new: ExecutionPolicy) -> ExecutionPolicy:
    if not path:
        return new
    subs = list(policy.sub_policy or [UNPINNED] * len(choice.parts_by_role))
    subs[path[0]] = _with_part(subs[path[0]], _part_at(choice, path[:1]), path[1:], new)
    return ExecutionPolicy(choice.algorithm.name, subs, choice.args.config)


class _Search:
    def __init__(self, args: Args[Any], constraints: Constraints, given: Tensors) -> None:
        self._args, self._constraints, self._trials = args, constraints, Trials(args, given)
        self._given = given
        self._tried: dict[ExecutionPolicy, _Candidate] = {}

    def run(self, heuristic: Choice, names: Collection[str] | None) -> Tuning:
        self._trials.trust(heuristic, self._constraints)
        if self._trials.expects_nan():  # as from memory that the caller has not filled yet
            kept = {name: x for name, x in self._given.items() if x.dtype not in FLOATS or not x.ptr}
            self._trials = Trials(self._args, kept)
            self._trials.trust(heuristic, self._constraints)
        default = self._measure(_own_policy(heuristic), heuristic)
        forms = (each for each in _forms(self._args) if names is None or each[0].algo in names)
        leaders = [leader for each in forms if (leader := self._fastest(each, lambda policy: policy))]
        for leader in sorted(leaders, key=lambda each: each.microseconds):
            if not self._is_hopeless(leader):
                self._tune_parts(leader, ())
        self._time_finalists()

        def rank(each: _Candidate) -> tuple[bool, float]:
            is_wanted = names is None or each.policy.algo in names
            return not is_wanted or bool(each.rejection), each.microseconds / (_NOISE if each is default else 1)

        trials = {each: each.trial() for each in sorted(self._tried.values(), key=rank)}
        tuning = Tuning(str(self._args), tuple(trials.values()), trials[default])
        if rank(next(iter(trials)))[0]:
            raise NoAlgorithmError(f"no candidate fits and gives the right result\n{tuning}")
        return tuning

    def _is_hopeless(self, candidate: _Candidate) -> bool:
        return candidate.microseconds > _HOPELESS * min(each.microseconds for each in self._tried.values())

    def _fastest(
        self, forms: list[ExecutionPolicy], whole: Callable[[ExecutionPolicy], ExecutionPolicy]
    ) -> _Candidate | None:
        """Of one algorithm's forms. `whole` makes the problem's policy from one."""
        timed = []
        for policy in map(whole, forms):
            choice = usable(self._args, policy, self._constraints)
            if choice and not (candidate := self._measure(policy, choice)).rejection:
                timed.append(candidate)
                if len(timed) == 1 and self._is_hopeless(candidate):
                    break
        return min(timed, key=lambda each: each.microseconds, default=None)

    def _tune_parts(self, best: _Candidate, parent: tuple[int, ...]) -> _Candidate:
        """A part is timed inside the whole, on the data that it really gets."""
        for index in range(len(_part_at(best.choice, parent).parts_by_role)):
            path = (*parent, index)
            part, whole = _part_at(best.choice, path), partial(_with_part, best.policy, best.choice, path)
            for forms in _forms(part.args):
                rival = self._fastest([each for each in forms if each != _own_policy(part)], whole)
                if rival and rival.microseconds * _NOISE < best.microseconds:
                    best = rival
            best = self._tune_parts(best, path)
        return best

    def _measure(self, policy: ExecutionPolicy, choice: Choice) -> _Candidate:
        if policy in self._tried:
            return self._tried[policy]
        candidate, label = self._tried.setdefault(policy, _Candidate(policy, choice)), _label(policy, choice)
        try:
            with self._trials.bound(choice) as (launch,):
                candidate.rejection = self._trials.fault(launch)
                if not candidate.rejection:
                    candidate.microseconds = self._trials.microseconds(launch)
        except MemoryError:
            candidate.rejection = OUT_OF_MEMORY
        except Exception as error:  # a plugin may raise anything
            candidate.rejection = f"it raised {type(error).__name__}: {error}"
        if candidate.rejection:
            warnings.warn(f"tuning rejects {label} for {self._args}: {candidate.rejection}", RuntimeWarning, 1)
        else:
            logger.debug("timed %s at %.1f µs", label, candidate.microseconds)
        return candidate

    def _time_finalists(self) -> None:
        """Clocks drift over a search, so the close ones run again, in turns."""
        timed = sorted((each for each in self._tried.values() if not each.rejection), key=lambda x: x.microseconds)
        close = [each for each in timed if each.microseconds <= _NEARLY_BEST * timed[0].microseconds]
        default = next(iter(self._tried.values()))
        leaders = {each.policy.algo: each for each in reversed(close)}.values()
        finalists = [each for each in close if each in (*close[:_FINALISTS], *leaders, default)]
        if len(finalists) > 1:
            # Only the gaps count: the others were timed at earlier clocks, and must not overtake them for that.
            fastest = timed[0].microseconds
            gaps = self._trials.gaps_in_turns([each.choice for each in finalists], fastest)
            for each, gap in zip(finalists, gaps, strict=True):
                each.microseconds = fastest + gap


def _without_hints(args: Args[Any]) -> Args[Any]:
    operator = args.operator
    if args.layouts.keys().isdisjoint(operator.hints):
        return args
    layouts = {name: layout for name, layout in args.layouts.items() if name not in operator.hints}
    return operator.make_args(args.handle, args.param, dict.fromkeys(operator.outputs) | layouts, args.pin)


def search(args: Args[Any], constraints: Constraints, given: Tensors, names: Collection[str] | None = None) -> Tuning:
    """Time the algorithms, or those with these names, that fit the constraints. `given` has the inputs that exist."""
    args = _without_hints(args)
    heuristic = choose(args, UNPINNED, constraints)
    try:
        kept = {name: tensor for name, tensor in given.items() if name not in args.operator.hints}
        tuning = _Search(args, constraints, kept).run(heuristic, names)
    finally:
        rig_of(args.handle).release()
    logger.info("tuned %s: %s, of %d candidates", args, tuning.best.label, len(tuning.trials))
    return tuning
