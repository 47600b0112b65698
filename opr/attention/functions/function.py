"""Function: a traced score or mask function."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from ....handle.errors import ArgumentError
from ....handle.layout import TensorLayout
from .bands import band_of
from .operations import ARGUMENTS, LITERALS, NUMBERS, OPERAND_COUNTS, Graph, Node, operands_of
from .program import MistypedNode, Program, program_for

MAX_TABLES = 8
"""Of a score function and a mask function together."""
MAX_OPERATIONS = 256
MAX_NUMBERS = 128

Number = int | float


def kind_of_number(number: Number) -> str:
    """The name of its node."""
    if isinstance(number, float):
        return "float"
    return "int" if -(2**31) <= number < 2**31 else "long"


def plain_float(number: Number) -> float:
    """So that functions are equal just when they act alike: one NaN, which equals itself in a tuple, and one zero."""
    return math.nan if number != number else float(number) + 0.0


@dataclass(frozen=True, repr=False)
class Function:
    """A traced `score_mod` or `mask_mod`, as a Param stores it.

    Only the graph is compiled into a kernel. The numbers and the tables are arguments at run time.

    Attributes:
        graph: The operations in order, each a tuple of a name and integers such as its operands' positions. The last
            gives the result.
        numbers: The numbers that it uses, one for each use, so that the graph is the same whether or not two are equal.
        tables: The names of the arrays that it reads.
        is_mask: Whether it is a mask function.
        origin: The file and line where it was defined, for messages.
        lines: The same for each operation, or an empty string. A decoded function has none.
    """

    graph: Graph
    numbers: tuple[Number, ...] = ()
    tables: tuple[str, ...] = ()
    is_mask: bool = False
    origin: str = field(default="", compare=False)
    lines: tuple[str, ...] = field(default=(), compare=False)

    def reads(self, argument: str) -> bool:
        """Whether it uses `argument`, which is `"score"`, `"batch"`, `"head"`, `"query"` or `"key"`."""
        return (argument,) in self.graph

    @property
    def band(self) -> tuple[int, int] | None:
        """For a mask that is a sliding window aligned at the top left, `(window_left, window_right)`; else None."""
        return band_of(self.graph, self.numbers) if self.is_mask and not self.tables else None

    def typed(self, layouts: Mapping[str, TensorLayout]) -> Program:
        """The `Program` for tables with these layouts, by name.

        It raises `ArgumentError` if the function makes no sense for their dtypes and numbers of axes.
        """
        try:
            return program_for(self.graph, self.is_mask, self.tables, layouts)
        except ArgumentError as error:
            role = "mask_mod" if self.is_mask else "score_mod"
            line = (isinstance(error, MistypedNode) and self.lines and self.lines[error.position]) or self.origin
            raise ArgumentError(f"{role}{line and f' ({line})'}: {error}") from None

    def encode(self) -> str:
        """The graph as text, without the numbers and the tables' names."""
        nodes = [",".join([str(part) for part in node]) for node in self.graph]
        return " ".join(["mask" if self.is_mask else "score", *nodes])

    @staticmethod
    def decode(text: str, numbers: Iterable[Number] = (), tables: Iterable[str] = ()) -> "Function":
        """Rebuild a function from the text of `encode`, its numbers and its tables' names.

        Integers may come as floats that hold them exactly. It raises `ArgumentError` if the three do not match.
        """
        graph, is_mask, kinds, table_count = _parse(text)
        numbers, tables = tuple(numbers), tuple(tables)
        if len(numbers) != len(kinds) or len(tables) < table_count:
            raise ArgumentError(
                f"the function takes {len(kinds)} numbers and {table_count} tables, "
                f"but got {len(numbers)} and {len(tables)}"
            )
        return Function(graph, tuple(map(_as_kind, numbers, kinds)), tables, is_mask)

    def __str__(self) -> str:
        return _digest(self.graph, self.is_mask)

    def __repr__(self) -> str:
        return f"Function({self}, numbers={self.numbers}, tables={self.tables})"


@lru_cache(maxsize=1024)
def _digest(graph: Graph, is_mask: bool) -> str:
    return "fn-" + hashlib.sha256(Function(graph, is_mask=is_mask).encode().encode()).hexdigest()[:12]


def _as_kind(number: Number, kind: str) -> Number:
    if kind == "float":
        return plain_float(number)
    limit = 2**31 if kind == "int" else 2**63
    if not (-limit <= number < limit and number == math.floor(number)):
        raise ArgumentError(f"the function got the number {number} where it takes an int{limit.bit_length()}")
    return int(number)


@lru_cache(maxsize=1024)
def _parse(text: str) -> tuple[Graph, bool, tuple[str, ...], int]:
    """The graph, whether it is a mask's, the kinds of its numbers, and how many tables it needs."""
    problem = ArgumentError(f"{text[:60]!r} is not what Function.encode gives")
    role, *words = text.split(" ")
    try:
        graph: Graph = tuple((name, *map(int, rest)) for name, *rest in (word.split(",") for word in words))
    except ValueError:
        raise problem from None
    numbers = [node for node in graph if node[0] in NUMBERS]
    if not (
        role in ("score", "mask")
        and all(map(_is_well_formed, graph, range(len(graph))))
        and [node[1] for node in numbers] == list(range(len(numbers)))
        and len(numbers) <= MAX_NUMBERS
        and 0 < len(graph) <= len(numbers) + len(ARGUMENTS) + MAX_OPERATIONS
        and not (role == "mask" and ("score",) in graph)
    ):
        raise problem
    tables = max((node[1] + 1 for node in graph if node[0] in ("load", "length")), default=0)
    return graph, role == "mask", tuple(node[0] for node in numbers), tables


def _is_well_formed(node: Node, position: int) -> bool:
    name, count = node[0], len(node) - 1
    if name in ("load", "length"):
        fits = (count >= 1 if name == "load" else count == 2) and 0 <= node[1] < MAX_TABLES
    else:
        fits = count == (0 if name in (*ARGUMENTS, *LITERALS) else 1 if name in NUMBERS else OPERAND_COUNTS.get(name))
    return fits and all(0 <= operand < position for operand in operands_of(node))
