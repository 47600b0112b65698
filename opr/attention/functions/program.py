"""Program: a function's graph with types and derivatives, for tables of given dtypes and numbers of axes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ....handle.dtype import FLOATS, DType, bool_, int32, int64, uint8
from ....handle.errors import ArgumentError, ArgumentTypeError
from ....handle.layout import TensorLayout
from .derivatives import differentiate
from .numpy_steps import STORAGE, as_float32, compute, element_index
from .operations import ARGUMENTS, COMPARISONS, LITERALS, ROUNDINGS, Graph, Node, operands_of
from .steps import Kind, Step, StepList, needed_for

MAX_TABLE_AXES = 5

Arrays = Mapping[str, Any]
Numbers = Sequence[int | float]

_KIND_OF_DTYPE = {bool_: Kind.BOOL, uint8: Kind.INT32, int32: Kind.INT32, int64: Kind.INT64}
_KIND_OF_DTYPE |= dict.fromkeys(FLOATS, Kind.FLOAT32)
_KIND_OF_NUMBER = {"int": Kind.INT32, "long": Kind.INT64, "float": Kind.FLOAT32}
_JUMPS = (*COMPARISONS, *ROUNDINGS, "sign", "cast", "floor_divide", "remainder")


class MistypedNode(ArgumentError):
    def __init__(self, message: str, position: int) -> None:
        super().__init__(message)
        self.position = position


class TableType(NamedTuple):
    name: str
    dtype: DType
    ndim: int


@dataclass(frozen=True, eq=False)
class Program:
    """A `Function` with types and derivatives, from which kernels are generated. It can also run in NumPy.

    The methods that run it take the function's `numbers`, its `tables` as NumPy arrays by name, and the sequence `b`,
    head `h`, query `i`, key `j` and `score` as arrays that broadcast together.

    Attributes:
        steps: The typed operations in order. Each names its operands by their positions here.
        tables: The name, dtype and number of axes of each table.
        result: The position of the step that gives the result.
        slope: The position of the step that gives its derivative with respect to the score.
        load_slopes: For each step that reads a table and has a derivative, the position of that derivative.
        exact: The float steps that do not depend on the score and lead to a discontinuity, as in `floor(i / 3)`. The
            last bit matters there, so both NumPy and the kernels round each of them to float32.
    """

    steps: tuple[Step, ...]
    tables: tuple[TableType, ...]
    result: int
    slope: int
    load_slopes: Mapping[int, int]
    exact: frozenset[int]

    @property
    def only_adds(self) -> bool:
        """Whether the derivative with respect to the score is always 1, as for an additive bias."""
        return self.steps[self.slope] == Step("literal", Kind.FLOAT32, detail=1.0)

    def needed_for(self, *results: int) -> list[int]:
        """The positions of these steps and of all that they are computed from, in order."""
        return needed_for(self.steps, results)

    def evaluate(self, numbers: Numbers, tables: Arrays, b: Any, h: Any, i: Any, j: Any, score: Any = None) -> Any:
        """The function's value, as a read-only array of the arguments' common shape. A mask needs no `score`."""
        return self._run([self.result], numbers, tables, (score, b, h, i, j))[0]

    def differentiate(
        self, numbers: Numbers, tables: Arrays, b: Any, h: Any, i: Any, j: Any, score: Any
    ) -> tuple[Any, Any]:
        """The function's value, and its derivative with respect to the score."""
        value, slope = self._run([self.result, self.slope], numbers, tables, (score, b, h, i, j))
        return value, slope

    def add_table_gradients(
        self, numbers: Numbers, tables: Arrays, b: Any, h: Any, i: Any, j: Any, score: Any, dlogits: Any, sums: Arrays
    ) -> None:
        """Add the tables' gradients to `sums`, which has float64 arrays for those that are wanted, by name.

        `dlogits` is the gradient of the function's value. Where it is 0, a score adds nothing.
        """
        for load, load_slope in self.load_slopes.items():
            step = self.steps[load]
            if (total := sums.get(self.tables[step.detail].name)) is not None:
                wanted = self._run([load_slope, *step.operands], numbers, tables, (score, b, h, i, j))
                weights, slope, *indices = np.broadcast_arrays(dlogits, *wanted)
                counts = weights != 0
                index = element_index(total.shape, [each[counts] for each in indices])
                with np.errstate(all="ignore"):
                    terms = weights[counts] * slope[counts]
                    flat = np.ravel_multi_index(index, total.shape) if index else np.zeros(terms.size, np.int64)
                    total += np.bincount(flat, terms, total.size).reshape(total.shape)

    def _run(self, results: list[int], numbers: Numbers, tables: Arrays, arguments: tuple[Any, ...]) -> list[Any]:
        order = self.needed_for(*results)
        last_use = {operand: position for position in order for operand in self.steps[position].operands}
        values: dict[int, Any] = {}
        with np.errstate(all="ignore"):
            for position in order:
                step = self.steps[position]
                value = self._value(step, [values[each] for each in step.operands], numbers, tables, arguments)
                values[position] = np.asarray(
                    as_float32(value) if position in self.exact else value, STORAGE[step.kind]
                )
                for operand in {each for each in step.operands if last_use[each] == position}.difference(results):
                    del values[operand]  # each may be as large as the score matrix
        shape = np.broadcast_shapes(*map(np.shape, arguments))
        return [np.broadcast_to(values[each], shape) for each in results]

    def _value(
        self, step: Step, operands: list[Any], numbers: Numbers, tables: Arrays, arguments: Sequence[Any]
    ) -> Any:
        match step.operation:
            case "literal":
                return step.detail
            case "number":
                rounded = as_float32(numbers[step.detail])
                return rounded if np.isinf(rounded) else numbers[step.detail]
            case "length":
                return tables[self.tables[step.detail[0]].name].shape[step.detail[1]]
            case "load":
                table = tables[self.tables[step.detail].name]
                return table[element_index(table.shape, operands)]
        return arguments[ARGUMENTS.index(step.operation)] if step.operation in ARGUMENTS else compute(step, operands)


def program_for(graph: Graph, is_mask: bool, names: Sequence[str], layouts: Mapping[str, TensorLayout]) -> Program:
    return _lower(graph, is_mask, tuple(_table_type(name, layouts) for name in names))


def _table_type(name: str, layouts: Mapping[str, TensorLayout]) -> TableType:
    if name not in layouts:
        raise ArgumentError(f"it names the table {name!r}, which is not in `tables`")
    layout = layouts[name]
    if layout.dtype.is_quantized:
        known = ", ".join(map(str, _KIND_OF_DTYPE))
        raise ArgumentTypeError(f"the table {name!r} is {layout.dtype}; it must be one of {known}")
    if len(layout.shape) > MAX_TABLE_AXES or not all(0 < length < 2**31 for length in layout.shape):
        raise ArgumentError(
            f"the table {name!r} has the shape {list(layout.shape)}; "
            f"it must have at most {MAX_TABLE_AXES} axes, each of a length from 1 to 2^31 - 1"
        )
    return TableType(name, layout.dtype, len(layout.shape))


@lru_cache(maxsize=1024)
def _lower(graph: Graph, is_mask: bool, tables: tuple[TableType, ...]) -> Program:
    steps = StepList()
    step_of: list[int] = []
    for node in graph:
        try:
            step_of.append(_lower_node(steps, node, [step_of[each] for each in operands_of(node)], tables))
        except ArgumentError as error:
            raise MistypedNode(str(error), len(step_of)) from None
    if is_mask and (kind := steps.steps[step_of[-1]].kind) is not Kind.BOOL:
        raise ArgumentError(f"it returns {kind.name.lower()}, but must return a bool, such as a comparison")
    result = step_of[-1] if is_mask else steps.cast(step_of[-1], Kind.FLOAT32)
    exact = _exact_steps(steps.steps)
    slopes = differentiate(steps, result)
    slope = slopes.pop(steps.add(Step("score", Kind.FLOAT32)), steps.real(0))
    return Program(tuple(steps.steps), tables, result, slope, slopes, exact)


def _lower_node(steps: StepList, node: Node, operands: list[int], tables: Sequence[TableType]) -> int:
    name = node[0]
    if name in ARGUMENTS:
        return steps.add(Step(name, Kind.FLOAT32 if name == "score" else Kind.INT32))
    if name in LITERALS:
        return steps.add(Step("literal", Kind.BOOL, detail=LITERALS[name]))
    if name in _KIND_OF_NUMBER:
        return steps.add(Step("number", _KIND_OF_NUMBER[name], detail=node[1]))
    if name not in ("load", "length"):
        return steps.apply(name, *operands)
    table = tables[node[1]]
    about = f"the table {table.name!r} has {table.ndim} axes"
    if name == "length":
        if not -table.ndim <= node[2] < table.ndim:
            raise ArgumentError(f"{about}, so it has no shape[{node[2]}]")
        return steps.add(Step(name, Kind.INT32, detail=(node[1], node[2] % table.ndim)))
    if len(operands) != table.ndim:
        raise ArgumentError(f"{about}, but gets {len(operands)} indices; a function reads one element, never a row")
    for kind in {steps.steps[each].kind for each in operands} - {Kind.INT32, Kind.INT64}:
        raise ArgumentError(f"the table {table.name!r} gets an index of {kind.name.lower()}; cast that to an integer")
    return steps.add(Step(name, _KIND_OF_DTYPE[table.dtype], tuple(operands), node[1]))


def _exact_steps(steps: Sequence[Step]) -> frozenset[int]:
    from_score: set[int] = set()
    for position, step in enumerate(steps):
        if step.operation == "score" or (step.kind is Kind.FLOAT32 and from_score.intersection(step.operands)):
            from_score.add(position)
    jumps = [step for step in steps if step.operation in _JUMPS and not from_score.intersection(step.operands)]
    exact = {operand for step in jumps for operand in step.operands if steps[operand].kind is Kind.FLOAT32}
    for position in reversed(range(len(steps))):
        if position in exact:
            exact.update(each for each in steps[position].operands if steps[each].kind is Kind.FLOAT32)
    return frozenset(exact)
