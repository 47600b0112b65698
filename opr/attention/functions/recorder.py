"""The stand-ins that a function is called with, and the graph that they leave."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from ....handle.errors import ArgumentError, ArgumentTypeError
from .composites import ALIASES, COMPOSITES, SMALL_POWERS
from .function import MAX_NUMBERS, MAX_OPERATIONS, MAX_TABLES, Function, Number, kind_of_number, plain_float
from .operations import ARGUMENTS, BITWISE, NUMBERS, OPERAND_COUNTS, SHIFTS, Node, operands_of

_NAME_THE_ARRAY = "name the array after the function's other arguments, and pass it in `tables`"
_ONE_ELEMENT = "a function reads one element of a table at a time, with an integer for each axis"
_CAST_BY_KIND = {"b": "to_bool", "i": "to_int32", "u": "to_int32", "f": "to_float32"}
_LIBRARIES = frozenset(("oprkit", "numpy", "torch"))
_MAY_BE_MISTYPED = frozenset(("load", "length", *BITWISE, *SHIFTS))


def users_line() -> str:
    """The file and line of the innermost call that is not a library's."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}" if frame else ""


def origin_of(function: Callable[..., Any]) -> str:
    """The file and line of its definition."""
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}, line {code.co_firstlineno}" if code else ""


def untraceable(operation: str, advice: str, line: str = "") -> ArgumentError:
    """The error for something that the function being traced does, with the user's line that does it."""
    line = line or users_line()
    return ArgumentError(f"cannot trace {operation}{line and f' at {line}'}: {advice}")


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *others: self.recorder.apply(name, self, *others)


def _reflected(name: str) -> Callable[..., Any]:
    return lambda self, other: self.recorder.apply(name, other, self)


def _refusal(operation: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise untraceable(operation, advice)

    return refuse


class Value:
    """A scalar of the function being traced, or a table with the indices that it has got so far."""

    def __init__(self, recorder: "Recorder", position: int, load: Node = ()) -> None:
        self.recorder, self.position = recorder, position
        self.load = load
        """For a table, the node to record once it is used, since more indices may follow."""

    __add__, __radd__ = _method("add"), _reflected("add")
    __sub__, __rsub__ = _method("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _method("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _method("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _method("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _method("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _method("power"), _reflected("power")
    __and__, __rand__ = _method("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _method("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _method("bitwise_xor"), _reflected("bitwise_xor")
    __lshift__, __rlshift__ = _method("left_shift"), _reflected("left_shift")
    __rshift__, __rrshift__ = _method("right_shift"), _reflected("right_shift")
    __lt__, __le__ = _method("less"), _method("less_equal")
    __gt__, __ge__ = _method("greater"), _method("greater_equal")
    __eq__, __ne__ = _method("equal"), _method("not_equal")
    __neg__, __pos__, __abs__, __invert__ = map(_method, ("negative", "positive", "absolute", "invert"))
    __floor__, __ceil__, __trunc__, __round__, round = map(_method, ("floor", "ceil", "trunc", "rint", "rint"))
    __hash__ = object.__hash__

    __bool__ = _refusal(
        "a branch on a value (if, and, or, not, min, max or a chained comparison)",
        "use where, &, |, ~, minimum or maximum",
    )
    __int__ = _refusal("int() of a value", "use a cast, such as astype(int)")
    __float__ = _refusal("float() of a value, or a function of `math`", "use the array library's function")
    __index__ = _refusal("a value as the index of a list or a range", f"for a look-up, {_NAME_THE_ARRAY}")
    __array__ = _refusal("indexing of a captured array, or an array made of values", _NAME_THE_ARRAY)
    __iter__ = _refusal("a loop over a table", _ONE_ELEMENT)
    __matmul__ = __rmatmul__ = _refusal("matmul (@)", _ONE_ELEMENT)
    __setitem__ = _refusal("an assignment to an element", "tables are only read")

    def __len__(self) -> NoReturn:
        if self.load:
            raise untraceable("len() of a table", "use shape[0]")
        raise untraceable("a value as a sequence, or as the index of a captured tensor", _NAME_THE_ARRAY)

    def __divmod__(self, other: object) -> tuple["Value", "Value"]:
        return self // other, self % other

    def __getitem__(self, index: object) -> "Value":
        if not self.load:
            raise untraceable("indexing of a value", "only a table has elements")
        load = self.load
        for each in index if isinstance(index, tuple) else (index,):
            if each is None or each is Ellipsis or isinstance(each, slice | list):
                raise untraceable("a slice of a table", _ONE_ELEMENT)
            load = (*load, self.recorder.position_of(each))
        self.recorder.note_line(load)
        return type(self)(self.recorder, -1, load)

    @property
    def shape(self) -> Any:
        """A table's lengths are values too, so that a new shape is not a new graph."""
        return _Lengths(self.recorder, self.load) if self.load else ()

    def clip(self, min: object = None, max: object = None) -> "Value":
        return self.recorder.apply("clip", self, min, max)

    def astype(self, dtype: Any) -> "Value":
        dtype = np.dtype(dtype)
        if dtype.kind not in _CAST_BY_KIND or (dtype.kind in "iu" and dtype not in (np.int32, np.int64)):
            raise untraceable(f"a cast to {dtype}", "values are bool, int32, int64 or float32")
        return self.recorder.apply("to_int64" if dtype == np.int64 else _CAST_BY_KIND[dtype.kind], self)

    def __getattr__(self, name: str) -> Any:
        """Operations are methods too, since NumPy has no function for some, such as `sigmoid` and `erf`."""
        if name.startswith("_"):
            raise AttributeError(name)
        if name != "where" and (name in OPERAND_COUNTS or name in COMPOSITES or name in ALIASES):
            return lambda *others, **options: self._call(name, (self, *others), options)
        raise untraceable(f".{name}", _ONE_ELEMENT if self.load else "it is not among the scalar operations")

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: object, **options: object) -> "Value":
        return self._call(ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}", operands, options)

    def __array_function__(self, function: Any, types: object, operands: Any, options: dict[str, Any]) -> "Value":
        if function.__name__ == "astype":
            return self.astype(operands[1])
        return self._call(function.__name__, operands, options)

    def _call(self, name: str, operands: tuple[object, ...], options: dict[str, Any]) -> "Value":
        if name in ("clip", "clamp") and options.keys() <= {"a_min", "a_max", "min", "max"}:
            x, low, high = (*operands, None, None)[:3]
            low, high = options.get("a_min", options.get("min", low)), options.get("a_max", options.get("max", high))
            return self.recorder.apply("clip", x, low, high)
        if options:
            raise untraceable(f"{name} with {', '.join(options)}", "only plain calls on scalars are recorded")
        return self.recorder.apply(name, *operands)


class _Lengths:
    def __init__(self, recorder: "Recorder", load: Node) -> None:
        self._recorder, self._table, self._indexed = recorder, load[1], len(load) - 2

    def __getitem__(self, axis: int) -> Value:
        if type(axis) is not int:
            raise untraceable("a slice of a table's shape", "take one length at a time, as in shape[0]")
        return self._recorder.record(("length", self._table, axis if axis < 0 else axis + self._indexed))

    __iter__ = _refusal("unpacking of a table's shape", "take one length at a time, as in shape[0]")


class Recorder:
    """Records one function. A front end subclasses it and Value, to add its spellings and to capture its arrays."""

    value_class = Value

    def __init__(self) -> None:
        self.nodes: list[Node] = [(name,) for name in ARGUMENTS]
        self.numbers: list[Number] = []
        self.tables: list[str] = []
        self._positions: dict[Node, int] = {}
        self._lines: dict[Node, str] = {}

    def arguments(self, is_mask: bool) -> list[Value]:
        """The score, unless for a mask, then b, h, i and j."""
        return [self.value_class(self, position) for position in range(1 if is_mask else 0, len(ARGUMENTS))]

    def table(self, name: str) -> Value:
        if name not in self.tables:
            if len(self.tables) == MAX_TABLES:
                raise untraceable(f"the table {name}", f"functions may have at most {MAX_TABLES} tables")
            self.tables.append(name)
        return self.value_class(self, -1, ("load", self.tables.index(name)))

    def constant(self, number: object) -> Value:
        """A number or a bool as a value. A value stays what it is."""
        return number if isinstance(number, Value) else self.value_class(self, self.position_of(number))

    def capture(self, thing: object) -> Any:
        """The value or the Python number for an operand that is neither."""
        if isinstance(thing, np.generic | np.ndarray) and thing.ndim == 0:
            number = thing.item()
            if isinstance(number, int | float):
                return number
        advice = _NAME_THE_ARRAY if hasattr(thing, "shape") else "an operand must be a value or a number"
        raise untraceable(f"a captured {type(thing).__name__}", advice)

    def apply(self, name: str, *operands: Any) -> Value:
        """Record an operation of operations.py or composites.py."""
        if OPERAND_COUNTS.get(name) == len(operands):
            if name == "power" and isinstance(operands[1], int | float) and operands[1] in SMALL_POWERS:
                base, exponent = self.constant(operands[0]), operands[1]
                is_real = isinstance(exponent, float) or exponent < 0
                return self.constant(
                    SMALL_POWERS[exponent](self.apply, self.apply("to_float32", base) if is_real else base)
                )
            return self.record((name, *[self.position_of(each) for each in operands]), name)
        if name in ALIASES:
            return self.apply(ALIASES[name], *operands)
        count = COMPOSITES[name].__code__.co_argcount - 1 if name in COMPOSITES else OPERAND_COUNTS.get(name)
        if count == len(operands) or name == "clip":
            values = [each if each is None else self.constant(each) for each in operands]
            return self.constant(COMPOSITES[name](self.apply, *values))
        if count is not None:
            raise untraceable(f"{name} with {len(operands)} arguments", f"it takes {count}")
        raise untraceable(name, "it is not among the scalar operations")

    def record(self, node: Node, operation: str = "a table's element") -> Value:
        position = self._positions.get(node)
        if position is None:
            if len(self._positions) == MAX_OPERATIONS:
                raise untraceable(operation, f"a function may have at most {MAX_OPERATIONS} operations")
            position = self._positions[node] = len(self.nodes)
            self.nodes.append(node)
            if node[0] in _MAY_BE_MISTYPED:
                self.note_line(node)
        return self.value_class(self, position)

    def note_line(self, node: Node) -> None:
        """Types are checked once the tables are known, when the function has long returned."""
        if node not in self._lines:
            self._lines[node] = users_line()

    def position_of(self, operand: Any) -> int:
        if isinstance(operand, Value):
            if operand.recorder is not self:
                raise untraceable("a value that was kept from another call", "a function must keep no state")
            return self.record(operand.load).position if operand.load else operand.position
        if isinstance(operand, bool):
            return self.record(("true",) if operand else ("false",), "a bool").position
        if not isinstance(operand, int | float):
            return self.position_of(self.capture(operand))
        if len(self.numbers) == MAX_NUMBERS:
            raise untraceable(f"the number {operand}", f"a function may use at most {MAX_NUMBERS}; put them in a table")
        if isinstance(operand, int) and not -(2**63) <= operand < 2**63:
            raise untraceable(f"the number {operand}", "an integer must fit an int64")
        number = plain_float(operand) if isinstance(operand, float) else operand + 0
        self.nodes.append((kind_of_number(number), len(self.numbers)))
        self.numbers.append(number)
        return len(self.nodes) - 1

    def finish(self, result: object, is_mask: bool, origin: str = "") -> Function:
        """The function that gives `result`, without what that does not need."""
        if result is None or isinstance(result, tuple | list):
            role = "mask_mod" if is_mask else "score_mod"
            raise ArgumentTypeError(f"{role} returned a {type(result).__name__}; it must return one value")
        if isinstance(result, Value) and result.load:  # by now the user's line is the caller's
            self._lines.setdefault(result.load, origin)
        last = self.position_of(result)
        is_needed = [False] * last + [True]
        for position in range(last, -1, -1):
            if is_needed[position]:
                for operand in operands_of(self.nodes[position]):
                    is_needed[operand] = True
        graph: list[Node] = []
        numbers: list[Number] = []
        lines, moved_to = [], []
        for position in range(last + 1):
            moved_to.append(len(graph))
            if is_needed[position]:
                node = self.nodes[position]
                lines.append(self._lines.get(node, ""))
                if node[0] in NUMBERS:
                    graph.append((node[0], len(numbers)))
                    numbers.append(self.numbers[node[1]])
                else:
                    operands = operands_of(node)
                    graph.append((*node[: len(node) - len(operands)], *[moved_to[each] for each in operands]))
        return Function(tuple(graph), tuple(numbers), tuple(self.tables), is_mask, origin, tuple(lines))
