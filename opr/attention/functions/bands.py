"""Mask functions that only bound `j - i`, as causal masks and sliding windows do."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ....handle.symbols import minimum
from .operations import Graph, Node, operands_of

_LARGEST_NUMBER = 1 << 22
"""With no term taken twice, sums of these and of positions do not wrap."""
_OPPOSITE = {"less": "greater_equal", "less_equal": "greater", "greater": "less_equal", "greater_equal": "less"}

Sum = dict[str | int, int]
"""The signs of "query", "key" and the slots of numbers."""


class _Bound(NamedTuple):
    """A query sees no more keys on one side than the sum of these numbers, less one if it is strict."""

    is_after: bool
    signs: tuple[tuple[Any, int], ...]
    is_strict: bool


def band_of(graph: Graph, numbers: Sequence[Any]) -> tuple[int, int] | None:
    """The keys before and after its own that a query sees, with -1 for all. None for any other mask."""
    bounds = _bounds(graph)
    if bounds is None or not all(-_LARGEST_NUMBER <= each <= _LARGEST_NUMBER for each in numbers):
        return None
    sides: dict[bool, int] = {}
    for is_after, signs, is_strict in bounds:
        reach = sum(sign * numbers[slot] for slot, sign in signs) - int(is_strict)
        if reach < 0:
            return None
        sides[is_after] = minimum(sides[is_after], reach) if is_after in sides else reach
    return sides.get(False, -1), sides.get(True, -1)


@lru_cache(maxsize=1024)
def _bounds(graph: Graph) -> tuple[_Bound, ...] | None:
    sums = _sums(graph)
    claims, bounds = {(len(graph) - 1, True)}, []  # nodes, and the value that each must have
    for position in reversed(range(len(graph))):
        name, operands = graph[position][0], operands_of(graph[position])
        for value in (each for each in (True, False) if (position, each) in claims):
            if name in ("to_bool", *(("bitwise_and", "true") if value else ("bitwise_or", "false"))):
                claims.update((each, value) for each in operands)
            elif name == "invert":
                claims.add((operands[0], not value))
            elif name in _OPPOSITE:
                bounds += _compare(graph, sums, name if value else _OPPOSITE[name], *operands)
            else:
                return None
    return None if None in bounds else tuple(each for each in bounds if each)


def _compare(graph: Graph, sums: list[Sum | None], name: str, left: int, right: int) -> list[_Bound | None]:
    smaller, larger = (left, right) if name.startswith("less") else (right, left)
    inner = graph[smaller][1] if graph[smaller][0] == "absolute" else smaller
    slacks = (_combine(sums[larger], sums[inner], sign) for sign in ((-1,) if inner == smaller else (-1, 1)))
    return [_bound(slack, is_strict=name in ("less", "greater")) for slack in slacks]


def _bound(slack: Sum | None, is_strict: bool) -> _Bound | None:
    """That the slack is not negative, or is positive."""
    if slack is None or {slack.get("query"), slack.get("key")} != {1, -1}:
        return None
    return _Bound(slack["query"] == 1, tuple(each for each in slack.items() if isinstance(each[0], int)), is_strict)


def _sums(graph: Graph) -> list[Sum | None]:
    """For each node, the integers that it adds up, if that is all it does."""
    sums: list[Sum | None] = []
    for node in graph:
        sums.append(_sum(node, [sums[each] for each in operands_of(node)]))
    return sums


def _sum(node: Node, operands: list[Sum | None]) -> Sum | None:
    match node[0]:
        case "query" | "key" | "int":
            return {node[-1]: 1}
        case "to_int32" | "to_int64":
            return operands[0]
        case "negative":
            return _combine({}, operands[0], -1)
        case "add" | "subtract":
            return _combine(operands[0], operands[1], 1 if node[0] == "add" else -1)
    return None


def _combine(first: Sum | None, second: Sum | None, sign: int) -> Sum | None:
    if first is None or second is None or not first.keys().isdisjoint(second):
        return None
    return first | {term: sign * own for term, own in second.items()}
