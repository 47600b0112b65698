"""The selection that a call gets: the pinned policy, else the tuned result, else the heuristic."""

import logging
import operator
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from numbers import Integral
from typing import Any, NamedTuple, cast

import numpy as np

from ....handle.changes import changes
from ....handle.errors import (
    ArgumentError,
    ArgumentTypeError,
    DeviceError,
    TuningCacheError,
    UnknownNameError,
    unknown_name,
)
from ....handle.registry import registry
from ....handle.strategy import Strategy
from ....handle.symbols import UntraceableError, is_tracing_sizes, lifted, pinned
from ...preprocess import PREPROCESSED
from ..algorithm import Args, Tensors
from ..memos import memos_of
from ..policy import Constraints, ExecutionPolicy
from ..selection import Choice, choose, usable
from .host_memory import OutOfMemoryError
from .key import problem_key, scope_key, versions_key
from .results import OUT_OF_MEMORY, Trial, Tuning, TuningRecord
from .rig import rig_of
from .search import has_rivals, search
from .store import LockedError, TuningCache

logger = logging.getLogger("oprkit.selection")

_reported_caches: set[object] = set()
_locked_caches: set[object] = set()
"""Those that were waited for in vain. They are still tried, but without a wait, until a write gets through."""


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
        if not is_tracing_sizes():
            logger.info("chose %s (%s) for %s", selection.choice.algorithm.name, how, args)
        return selection

    key = (args.key, policy, constraints, args.handle.strategy, registry.generation)
    return memos_of(args.handle).selections.get(key, decide)


def algorithm_names(names: object) -> tuple[str, ...] | None:
    """An `algorithms` argument: None for all, one name, or several."""
    if names is None:
        return None
    listed = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    if not all(isinstance(name, str) for name in listed):
        raise ArgumentTypeError(f"algorithms is {names!r}; it must be a name or a list of names")
    return cast(tuple[str, ...], listed)


def tune(
    args: Args[Any], constraints: Constraints, given: Tensors, names: Collection[str] | None, remember: bool
) -> Tuning:
    """Measure now, whatever is stored."""
    handle = args.handle
    known = [algorithm.name for algorithm in registry.algorithms(args.operator, handle.device.kind)]
    names = algorithm_names(names)
    for name in (name for name in names or () if name not in known):
        raise UnknownNameError(unknown_name(f"{handle.device.kind} algorithm of {args.operator.name}", name, known))
    if names == ():
        raise ArgumentError("algorithms is empty; name at least one, or pass None for all")
    if not isinstance(remember, Integral | np.bool_ | None):
        raise ArgumentTypeError(f"remember is {remember!r}; it must be True or False")
    if not handle.can_launch or rig_of(handle).is_capturing(None):
        raise DeviceError("tuning needs a real device, and no graph capture under way")
    if args.writes_nothing:
        raise ArgumentError(f"there is nothing to time: {args} has no output elements")
    try:
        tuning = search(args, constraints, given, names)
    except MemoryError as error:
        raise OutOfMemoryError(f"{args} cannot be tuned: {error}") from error
    if remember:
        _remember(args, constraints, tuning)
        memos_of(handle).forget_selections()
    return tuning


def _tuned(args: Args[Any], constraints: Constraints, given: Callable[[], Tensors], stream: object) -> Selection | None:
    handle = args.handle
    if (found := _first_usable(args, constraints)) or handle.strategy is not Strategy.PROFILE:
        return found
    measured = _measured(args)
    if scope_key(constraints) in measured or rig_of(handle).is_capturing(stream):
        return None
    # Another process may have tuned it since the handle last looked.
    memos_of(handle).rankings.forget(_ranking_key(args))
    if (found := _first_usable(args, constraints)) or not has_rivals(choose(args, ExecutionPolicy(), constraints)):
        return found
    if is_tracing_sizes():
        raise UntraceableError("it has yet to be tuned")
    try:
        _remember(args, constraints, search(args, constraints, given()))
    except (DeviceError, MemoryError) as error:
        measured[scope_key(constraints)] = ()
        warnings.warn(f"{args} is left to the heuristic, as its trials cannot run: {error}", RuntimeWarning, 1)
    return _first_usable(args, constraints)


def _may_have_results(args: Args[Any]) -> bool:
    """Under a trace. Its one guard holds for all sizes that have none, where a look-up would fix each power of two."""
    known = memos_of(args.handle).tuned_problems[args.operator]
    with _best_effort() as cache:
        known |= cache._problems(rig_of(args.handle).device_name(), args.operator.name)
    return bool(known and lifted(operator.contains)(frozenset(known), problem_key(args)))


def _first_usable(args: Args[Any], constraints: Constraints) -> Selection | None:
    """A result for other lengths may not suit these. One found without constraints serves under any."""
    problems = [args]
    if args.pin:  # what was found before preprocessing still ranks the pinned algorithm's configurations
        problems.append(replace(args, pin=None, layouts={n: x for n, x in args.layouts.items() if n != PREPROCESSED}))
    if is_tracing_sizes() and args.handle.strategy is not Strategy.PROFILE:
        problems = [each for each in problems if _may_have_results(each)]
    for rankings, scope in product(map(_rankings, problems), (scope_key(constraints), "")):
        for index, trial in enumerate(rankings.get(scope, ())):
            if choice := usable(args, trial.policy, constraints):
                return Selection(choice, rankings[scope][index:])
    return None


def _ranking_key(args: Args[Any]) -> tuple[object, str, int]:
    problem = memos_of(args.handle).problems.get((problem_key, args.key), lambda: pinned(problem_key(args)))
    return args.operator, problem, len(registry.algorithms(args.operator, args.handle.device.kind))


def _rankings(args: Args[Any]) -> dict[str, tuple[Trial, ...]]:
    """By scope. The handle's copy also holds what the cache could not take."""

    key = _ranking_key(args)

    def read() -> dict[str, tuple[Trial, ...]]:
        records = []
        with _best_effort() as cache:
            records = cache._find(rig_of(args.handle).device_name(), args.operator.name, key[1])
        # Only now, because asking for versions loads every vendor library.
        versions = records and versions_key(args)
        found = {each.scope: each.trials for each in records if each.versions == versions}
        if found:
            _note_tuned(args)
        return found

    return memos_of(args.handle).rankings.get(key, read) | _measured(args)


def _measured(args: Args[Any]) -> dict[str, tuple[Trial, ...]]:
    """The handle's own searches, by scope. One that could not run has no trials."""
    return memos_of(args.handle).measured.get(_ranking_key(args), dict)


def _note_tuned(args: Args[Any]) -> None:
    """A result that no trace has known of outdates them."""
    memos, (_, problem, _) = memos_of(args.handle), _ranking_key(args)
    if problem not in memos.tuned_problems[args.operator]:
        memos.retunings += 1
        changes.note()
        memos.tuned_problems[args.operator].add(problem)


def _remember(args: Args[Any], constraints: Constraints, tuning: Tuning) -> None:
    trials, scope = tuple(trial for trial in tuning.trials if not trial.rejection), scope_key(constraints)
    _measured(args)[scope] = trials
    _note_tuned(args)
    if any(trial.rejection == OUT_OF_MEMORY for trial in tuning.trials):
        return  # a busy moment must not decide for later processes
    device = rig_of(args.handle).device_name()
    with _best_effort() as cache:
        cache._put([TuningRecord(device, args.operator.name, problem_key(args), scope, versions_key(args), trials)])
        _locked_caches.discard(cache.path)


@contextmanager
def _best_effort() -> Iterator[TuningCache]:
    cache = TuningCache()
    if cache.path in _locked_caches:
        cache._lock_seconds = 0
    try:
        yield cache
    except TuningCacheError as error:
        advice = "set OPRKIT_CACHE_DIR, or if it is damaged run `oprkit cache clear`"
        if isinstance(error, LockedError):
            _locked_caches.add(cache.path)
            advice = "end that transaction, or set OPRKIT_CACHE_DIR"
        if cache.path not in _reported_caches:
            _reported_caches.add(cache.path)
            warnings.warn(f"tuned results are not being kept in {error}; {advice}", RuntimeWarning, 1)
