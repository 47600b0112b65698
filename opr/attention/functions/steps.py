"""The steps of a typed program, and the rules of promotion that make them from a graph's operations."""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from ....handle.errors import ArgumentError
from .operations import BITWISE, CASTS, COMPARISONS, REAL_FUNCTIONS, ROUNDINGS, SHIFTS

_ON_BOOLS = {"add": "bitwise_or", "multiply": "bitwise_and", "maximum": "bitwise_or", "minimum": "bitwise_and"}


class Kind(IntEnum):
    """The type of a value in a `Program`. Mixed operands are promoted to the greater member.

    Attributes:
        BOOL: A truth value.
        INT32: A 32-bit integer, such as a position.
        INT64: A 64-bit integer.
        FLOAT32: Any float.
    """

    BOOL = 0
    INT32 = 1
    INT64 = 2
    FLOAT32 = 3


class Step(NamedTuple):
    """An operation on earlier steps of one kind, but for a `cast`, the condition of `where` and a `load`'s indices."""

    operation: str
    kind: Kind
    operands: tuple[int, ...] = ()
    detail: Any = None
    """A `number`'s slot, a `literal`'s value, a `load`'s table, or a `length`'s table and axis."""


def needed_for(steps: Sequence[Step], results: Iterable[int]) -> list[int]:
    """The results and all that they are computed from, in order."""
    needed = set(results)
    for position in reversed(range(len(steps))):
        if position in needed:
            needed.update(steps[position].operands)
    return sorted(needed)


class StepList:
    """Builds steps, each once. A step is named by its position."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._positions: dict[Step, int] = {}

    def add(self, step: Step) -> int:
        if step not in self._positions:
            self._positions[step] = len(self.steps)
            self.steps.append(step)
        return self._positions[step]

    def real(self, value: float) -> int:
        return self.add(Step("literal", Kind.FLOAT32, detail=float(value)))

    def cast(self, operand: int, kind: Kind) -> int:
        return operand if self.steps[operand].kind is kind else self.add(Step("cast", kind, (operand,)))

    def apply(self, operation: str, *operands: int) -> int:
        """An operation of a graph, with the casts that it implies."""
        if operation in CASTS:
            return self.cast(operands[0], Kind(CASTS.index(operation)))
        condition = (self.cast(operands[0], Kind.BOOL),) if operation == "where" else ()
        operands = operands[len(condition) :]
        kind = max(self.steps[each].kind for each in operands)
        if kind is Kind.FLOAT32 and operation in (*BITWISE, *SHIFTS):
            hint = "; & and | bind more tightly than a comparison" if operation in BITWISE else ""
            raise ArgumentError(f"{operation} got a float, but takes integers or bools{hint}")
        if operation in ROUNDINGS and kind is not Kind.FLOAT32:
            return operands[0]
        if operation in (*REAL_FUNCTIONS, "divide"):
            kind = Kind.FLOAT32
        elif kind is Kind.BOOL:
            operation = _ON_BOOLS.get(operation, operation)
            kind = kind if operation in (*BITWISE, *COMPARISONS, "where") else Kind.INT32
        operands = (*condition, *(self.cast(each, kind) for each in operands))
        return self.add(Step(operation, Kind.BOOL if operation in COMPARISONS else kind, operands))
