"""The selection that a call gets: the pinned policy, else the tuned result, else the heuristic."""

import logging
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from ...handle.errors import ArgumentError, DeviceError, TuningCacheError, UnknownNameError, unknown_name
from ...handle.registry import registry
from ...handle.strategy import Strategy
from ..algorithm import Args, Tensors
from ..policy import Constraints, ExecutionPolicy
from ..preprocess import PREPROCESSED
from ..selection import Choice, algorithms_for, choose, usable
from .key import problem_key, scope_key, versions_key
from .results import OUT_OF_MEMORY, Trial, Tuning, TuningRecord
from .search import has_rivals, search
from .store import TuningCache

logger = logging.getLogger("oprkit.selection")

_reported_caches: set[object] = set()


class Selection(NamedTuple):
    choice: Choice
    trials: tuple[Trial, ...] = ()
    """The ranking that it was taken from, if it is tuned."""


def select(
    args: Args[Any], policy: ExecutionPolicy, constraints: Constraints, given: Callable[[], Tensors], stream: object
) -> Selection:
    """The handle keeps it, so that a size query and the call agree. `given` is called only to tune."""

    def decide() -> Selection:
        is_free = policy.algo is None and args.handle.can_launch and not args.writes_nothing
        tuned = _tuned(args, constraints, given, stream) if is_free else None
        selection = tuned or Selection(choose(args, policy, constraints))
        how = "pinned" if policy.algo else "tuned" if tuned else "heuristic"
        logger.info("chose %s (%s) for %s", selection.choice.algorithm.name, how, args)
        return selection

    key = (args.key, policy, constraints, args.handle.strategy, registry.generation)
    return args.handle._memos.selections.get(key, decide)


def tune(
    args: Args[Any], constraints: Constraints, given: Tensors, names: Collection[str] | None, remember: bool
) -> Tuning:
    """Measure now, whatever is stored."""
    handle, known = args.handle, [algorithm.name for algorithm in algorithms_for(args)]
    for name in (name for name in names or () if name not in known):
        raise UnknownNameError(unknown_name(f"{handle.device.kind} algorithm of {args.operator.name}", name, known))
    if not handle.can_launch or handle._rig.is_capturing(None):
        raise DeviceError("tuning needs a real device, and no graph capture under way")
    if args.writes_nothing:
        raise ArgumentError(f"there is nothing to time: {args} has no output elements")
    tuning = search(args, constraints, given, names)
    if remember:
        _remember(args, constraints, tuning)
        handle._memos.forget_selections()
    return tuning


def _tuned(args: Args[Any], constraints: Constraints, given: Callable[[], Tensors], stream: object) -> Selection | None:
    handle = args.handle
    if (found := _first_usable(args, constraints)) or handle.strategy is not Strategy.PROFILE:
        return found
    measured = _measured(args)
    if scope_key(constraints) in measured or handle._rig.is_capturing(stream):
        return None
    # Another process may have tuned it since the handle last looked.
    handle._memos.rankings.forget(_ranking_key(args))
    if (found := _first_usable(args, constraints)) or not has_rivals(choose(args, ExecutionPolicy(), constraints)):
        return found
    try:
        _remember(args, constraints, search(args, constraints, given()))
    except (DeviceError, MemoryError) as error:
        measured[scope_key(constraints)] = ()
        warnings.warn(f"{args} is left to the heuristic, as its trials cannot run: {error}", RuntimeWarning, 1)
    return _first_usable(args, constraints)


def _first_usable(args: Args[Any], constraints: Constraints) -> Selection | None:
    """A result for other lengths may not suit these. One found without constraints serves under any."""
    problems = [args]
    if args.pin:  # what was found before preprocessing still ranks the pinned algorithm's configurations
        problems.append(replace(args, pin=None, layouts={n: x for n, x in args.layouts.items() if n != PREPROCESSED}))
    for rankings, scope in product(map(_rankings, problems), (scope_key(constraints), "")):
        for index, trial in enumerate(rankings.get(scope, ())):
            if choice := usable(args, trial.policy, constraints):
                return Selection(choice, rankings[scope][index:])
    return None


def _ranking_key(args: Args[Any]) -> tuple[object, str, int]:
    problem = args.handle._memos.problems.get((problem_key, args.key), lambda: problem_key(args))
    return args.operator, problem, len(algorithms_for(args))


def _rankings(args: Args[Any]) -> dict[str, tuple[Trial, ...]]:
    """By scope. The handle's copy also holds what the cache could not take."""

    key = _ranking_key(args)

    def read() -> dict[str, tuple[Trial, ...]]:
        records = []
        with _best_effort() as cache:
            records = cache._find(args.handle._rig.device_name(), args.operator.name, key[1])
        # Only now, because asking for versions loads every vendor library.
        versions = records and versions_key(args)
        return {each.scope: each.trials for each in records if each.versions == versions}

    return args.handle._memos.rankings.get(key, read) | _measured(args)


def _measured(args: Args[Any]) -> dict[str, tuple[Trial, ...]]:
    """The handle's own searches, by scope. One that could not run has no trials."""
    return args.handle._memos.measured.get(_ranking_key(args), dict)


def _remember(args: Args[Any], constraints: Constraints, tuning: Tuning) -> None:
    trials, scope = tuple(trial for trial in tuning.trials if not trial.rejection), scope_key(constraints)
    _measured(args)[scope] = trials
    if any(trial.rejection == OUT_OF_MEMORY for trial in tuning.trials):
        return  # a busy moment must not decide for later processes
    device = args.handle._rig.device_name()
    with _best_effort() as cache:
        cache._put([TuningRecord(device, args.operator.name, problem_key(args), scope, versions_key(args), trials)])


@contextmanager
def _best_effort() -> Iterator[TuningCache]:
    cache = TuningCache()
    try:
        yield cache
    except TuningCacheError as error:
        if cache.path not in _reported_caches:
            _reported_caches.add(cache.path)
            advice = "set OPRKIT_CACHE_DIR, or if it is damaged run `oprkit cache clear`"
            warnings.warn(f"tuned results are not being kept in {error}; {advice}", RuntimeWarning, 1)
