"""What a trace's guards have shown of an integer. A comparison that this settles needs no guard of its own."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

Operation = Callable[[Any, Any], Any]

_ORDERS = (operator.lt, operator.le, operator.gt, operator.ge)
_MONOTONIC = (operator.add, operator.sub, operator.mul, min, max)


class Bounds(NamedTuple):
    """Both ends are included."""

    low: float = -math.inf
    high: float = math.inf

    def meet(self, other: "Bounds") -> "Bounds":
        return Bounds(max(self.low, other.low), min(self.high, other.high))


def bounds_of_result(operation: Operation, left: Bounds, right: Bounds) -> Bounds:
    is_monotonic = operation in _MONOTONIC or (operation is operator.floordiv and right.low > 0)
    if not is_monotonic or (operation not in (min, max) and math.inf in map(abs, (*left, *right))):
        return Bounds()
    corners = [operation(a, b) for a in left for b in right]
    return Bounds(min(corners), max(corners))


def is_settled(comparison: Operation, left: Bounds, right: Bounds) -> bool:
    if comparison in _ORDERS:
        return bool(comparison(left.low, right.high) == comparison(left.high, right.low))
    return comparison in (operator.eq, operator.ne) and (left.high < right.low or right.high < left.low)


def bounds_shown_by(comparison: Operation, number: int, truth: bool) -> Bounds:
    """Of an integer for which `comparison(integer, number)` is `truth`."""
    if comparison not in _ORDERS:
        return Bounds()
    gap = comparison(number, number) != truth
    return Bounds(high=number - gap) if comparison(number - 1, number) == truth else Bounds(low=number + gap)
