"""What a trace knows of an integer: the bounds that its guards have shown, and its value as a polynomial.

A comparison that the bounds settle needs no guard, and arithmetic whose terms cancel needs no replay.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

Operation = Callable[[Any, Any], Any]
Terms = dict[tuple[str, ...], int]
"""A polynomial's coefficients, by the sorted names of their factors. No coefficient is 0."""

_ORDERS = (operator.lt, operator.le, operator.gt, operator.ge)
COMPARISONS, POLYNOMIAL = (*_ORDERS, operator.eq, operator.ne), (operator.add, operator.sub, operator.mul)
_MONOTONIC = (*POLYNOMIAL, min, max)
_MOST_FACTORS = 12  # in all the terms of a polynomial


class Bounds(NamedTuple):
    """Both ends are included."""

    low: float = -math.inf
    high: float = math.inf

    def meet(self, other: "Bounds") -> "Bounds":
        return Bounds(max(self.low, other.low), min(self.high, other.high))


def bounds_of_result(operation: Operation, left: Bounds, right: Bounds) -> Bounds:
    is_monotonic = operation in _MONOTONIC or (operation is operator.floordiv and right.low > 0)
    is_monotonic |= operation is operator.lshift and 0 <= right.low <= right.high <= 64
    if not is_monotonic or (operation not in (min, max) and math.inf in map(abs, (*left, *right))):
        return Bounds()
    corners = [operation(a, b) for a in left for b in right]
    return Bounds(min(corners), max(corners))


def is_settled(comparison: Operation, left: Bounds, right: Bounds) -> bool:
    if comparison in _ORDERS:
        return bool(comparison(left.low, right.high) == comparison(left.high, right.low))
    return comparison in (operator.eq, operator.ne) and (left.high < right.low or right.high < left.low)


def bounds_shown_by(comparison: Operation, known: Bounds, number: int, truth: bool) -> Bounds:
    """Of an integer for which `comparison(integer, number)` is `truth`."""
    if comparison in _ORDERS:
        gap = comparison(number, number) != truth
        return Bounds(high=number - gap) if comparison(number - 1, number) == truth else Bounds(low=number + gap)
    if comparison(number, number) == truth:
        return Bounds(number, number)
    return Bounds(known.low + (known.low == number), known.high - (known.high == number))


def terms_of_result(operation: Operation, left: Terms, right: Terms) -> Terms | None:
    """Of a sum, a difference or a product. None if it had better count as a new factor, as nothing in it cancels."""
    terms = Counter({} if operation is operator.mul else left)
    if operation is operator.mul:
        for (names, a), (others, b) in product(left.items(), right.items()):
            terms[tuple(sorted(names + others))] += a * b
    elif any(left) and any(right) and not any(left.keys() & right.keys()):
        return None
    else:
        for names, coefficient in right.items():
            terms[names] = operation(terms[names], coefficient)
    return {names: each for names, each in terms.items() if each} if sum(map(len, terms)) <= _MOST_FACTORS else None
