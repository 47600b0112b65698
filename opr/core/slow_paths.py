"""Telling the caller, once, that a large problem runs on an algorithm of last resort."""

from ...handle.device import CPU
from ...handle.symbols import is_tracing_sizes
from .explain import explain
from .memos import memos_of
from .policy import Constraints, ExecutionPolicy
from .selection import UNPINNED, Choice

LARGE_BYTES = 8 << 20
"""Of all its arguments."""


def _last_resort_in(choice: Choice) -> Choice | None:
    if choice.algorithm.is_last_resort:
        return choice if sum(layout.nbytes for layout in choice.args.layouts.values()) >= LARGE_BYTES else None
    return next((found for part in choice.parts_by_role.values() if (found := _last_resort_in(part))), None)


def warn_if_slow(choice: Choice, policy: ExecutionPolicy, constraints: Constraints) -> None:
    """Unless the caller pinned it, or tuning preferred it. A trace keeps the size's guard, and says nothing."""
    if policy.algo or choice.args.handle.device == CPU or not (slow := _last_resort_in(choice)) or is_tracing_sizes():
        return
    args, name = slow.args.configured(None), slow.algorithm.name
    findings = list(explain(args, UNPINNED, constraints))
    better = findings[: [each.name for each in findings].index(name)]
    if better and all(each.reason for each in better):
        reasons = "".join(f"\n  {each.name}: {each.reason}" for each in better)
        key = args.operator, name, *((each, layout.dtype.name) for each, layout in args.layouts.items())
        memos_of(args.handle).warn_once(key, f"{args} runs on {name}, which is slow. The others decline it:{reasons}")
