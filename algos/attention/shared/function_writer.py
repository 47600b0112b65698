"""Writes a typed program as CUDA, over function_steps.cuh. Only integers and fixed words reach the text."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from ....handle.cuda.nvrtc import GeneratedSource
from ....opr.attention.functions import Kind, Program
from . import function_numbers as forms

if TYPE_CHECKING:
    from ....opr.attention.functions import Step

_TYPES = {Kind.BOOL: "bool", Kind.INT32: "int", Kind.INT64: "long long", Kind.FLOAT32: "float"}
_PLAIN_FORMS = {Kind.INT32: forms.INT, Kind.INT64: forms.LONG, Kind.FLOAT32: forms.FLOAT}
_POSITIONS = ("batch", "head", "query", "key")
_PARAMETERS = ", ".join(f"int {name}" for name in _POSITIONS)
_HAVE_PRECISE_FORMS = ("divide", "sqrt", "exp", "log", "log2", "power")
_INSTRUCTIONS = {
    **dict.fromkeys(("load", "tanh", "sin", "cos", "sigmoid", "sqrt", "log", "log2", "divide"), 6),
    **dict.fromkeys(("floor_divide", "remainder"), 15),
    **dict.fromkeys(("erf", "arctan", "expm1", "log1p"), 30),
    "power": 50,
}
"""Roughly, for the steps that take more than one or two."""
_MOST_INLINED_INSTRUCTIONS = 128
"""A kernel has a copy for each of a thread's scores. Beyond this they take over ten seconds to compile, and spill."""


class Written(NamedTuple):
    source: GeneratedSource
    numbers: tuple[tuple[str, int, forms.Form], ...]
    """The fields of its struct that hold a number: the name, the number's slot and its form."""
    tables: tuple[int, ...]
    """Those that have a field."""
    narrow_axes: tuple[tuple[int, int], ...]
    """Each table and axis whose stride it takes for an int."""


@lru_cache(maxsize=1024)
def write(program: Program, has_wide_strides: bool) -> Written:
    writer = _Writer(program, has_wide_strides)
    is_mask = program.steps[program.result].kind is Kind.BOOL
    functions = writer.mask_functions() if is_mask else writer.score_functions()
    numbers = tuple((name, slot, form) for name, (slot, form) in sorted(writer.numbers.items()))
    tables = tuple(sorted(writer.tables))
    fields = [f"Table table{table};" for table in tables] + [f"{form.cuda_type} {name};" for name, _, form in numbers]
    struct = _block(f"struct {'Mask' if is_mask else 'Score'}Inputs", fields or ["bool unused;"])
    source = GeneratedSource("\n".join([f"{struct};", *functions]))
    return Written(source, numbers, tables, tuple(sorted(writer.narrow_axes)))


def _block(head: str, statements: list[str]) -> str:
    return "\n".join([f"{head} {{", *(f"  {each}" for each in statements), "}"])


class _Writer:
    def __init__(self, program: Program, has_wide_strides: bool) -> None:
        self.program, self.steps, self.has_wide_strides = program, program.steps, has_wide_strides
        self.numbers: dict[str, tuple[int, forms.Form]] = {}
        self.tables: set[int] = set()
        self.narrow_axes: set[tuple[int, int]] = set()
        self._statements: dict[int, str] = {}

    def mask_functions(self) -> list[str]:
        head = f"__forceinline__ bool mask_mod(const MaskInputs& in, {_PARAMETERS})"
        return [self._function(head, [f"return {self._value(self.program.result)};"])]

    def score_functions(self) -> list[str]:
        program, parameters = self.program, f"const ScoreInputs& in, float score, {_PARAMETERS}"
        inlining = "__noinline__" if self._instructions() > _MOST_INLINED_INSTRUCTIONS else "__forceinline__"
        head = f"{inlining} float score_mod({parameters}"
        return [
            f"[[maybe_unused]] constexpr bool SCORE_MOD_ONLY_ADDS = {str(program.only_adds).lower()};",
            f"[[maybe_unused]] constexpr int TABLE_READS = {len(program.load_slopes)};",
            self._function(f"{head})", [f"return {self._value(program.result)};"]),
            self._function(
                f"{head}, float& slope)",
                [f"slope = {self._value(program.slope)};", f"return {self._value(program.result)};"],
            ),
            self._function(
                f"template <class Visit> __forceinline__ void for_each_table_slope({parameters}, Visit visit)",
                [self._visit(read, load) for read, load in enumerate(program.load_slopes)],
            ),
        ]

    def _instructions(self) -> int:
        """That a score takes, beside those that its row shares."""
        varying = [each for each in self.program.needed_for(self.program.result) if self._variation(each) > 1]
        return sum(_INSTRUCTIONS.get(self.steps[each].operation, 1) for each in varying)

    def _function(self, head: str, ending: list[str]) -> str:
        """With the statements that `ending` was found to need."""
        statements, self._statements = self._statements, {}
        return _block(head, [*statements.values(), *ending])

    def _value(self, position: int) -> str:
        step = self.steps[position]
        if step.operation in ("score", *_POSITIONS):
            return step.operation
        if step.operation == "literal":
            return f"{step.detail!r}f" if step.kind is Kind.FLOAT32 else str(step.detail).lower()
        if self._slot(position) is not None:
            return self._number(position, _PLAIN_FORMS[step.kind])
        if position not in self._statements:
            expression = self._expression(step, position in self.program.exact)
            self._statements[position] = f"const {_TYPES[step.kind]} v{position} = {expression};"
        return f"v{position}"

    def _slot(self, position: int) -> int | None:
        """That of the number that the step is, or is widened from."""
        step = self.steps[position]
        if step.operation == "cast" and self.steps[step.operands[0]].kind < step.kind:
            step = self.steps[step.operands[0]]
        return step.detail if step.operation == "number" else None

    def _number(self, position: int, form: forms.Form) -> str:
        slot = self._slot(position)
        assert slot is not None
        self.numbers[name := f"{form.name}{slot}"] = slot, form
        return f"in.{name}"

    def _table(self, table: int) -> str:
        self.tables.add(table)
        return f"in.table{table}"

    def _expression(self, step: Step, is_exact: bool) -> str:
        operation, operands, is_float = step.operation, step.operands, step.kind is Kind.FLOAT32
        if operation == "load":
            return self._load(step)
        if operation == "length":
            return f"{self._table(step.detail[0])}.length[{step.detail[1]}]"
        if operation == "cast":
            return f"steps::cast<{_TYPES[step.kind]}>({self._value(operands[0])})"
        if operation in ("floor_divide", "remainder") and not is_float and self._slot(operands[1]) is not None:
            return self._division_by_number(step)
        if is_float and not is_exact:
            if operation == "divide" and self._slot(operands[1]) is not None:
                return f"steps::multiply({self._value(operands[0])}, {self._number(operands[1], forms.RECIPROCAL)})"
            if operation in ("add", "subtract") and (fused := self._fused(step)):
                return fused
        precision = "precise_" if is_exact and operation in _HAVE_PRECISE_FORMS else ""
        return f"steps::{precision}{operation}({', '.join([self._value(each) for each in operands])})"

    def _division_by_number(self, step: Step) -> str:
        dividend, divisor = step.operands
        form = forms.INT_DIVISOR if step.kind is Kind.INT32 else forms.LONG_DIVISOR
        by = self._number(divisor, forms.POSITION_DIVISOR if self._is_position(dividend) else form)
        if step.operation == "remainder":
            return f"steps::remainder({self._value(dividend)}, {self._value(divisor)}, {by})"
        return f"steps::floor_divide({self._value(dividend)}, {by})"

    def _fused(self, step: Step) -> str | None:
        """A sum or a difference with a product in it, as one instruction."""
        signs = ("", "-" if step.operation == "subtract" else "")
        for side in (1, 0):
            if (product := self.steps[step.operands[side]]).operation == "multiply":
                a, b, other = (self._value(each) for each in (*product.operands, step.operands[1 - side]))
                return f"fmaf({signs[side]}({a}), {b}, {signs[1 - side]}({other}))"
        return None

    def _is_position(self, position: int) -> bool:
        return self.steps[position].operation in _POSITIONS

    def _index(self, load: Step, axis: int) -> str:
        index = load.operands[axis]
        function = "position_within" if self._is_position(index) else "index_within"
        return f"steps::{function}({self._table(load.detail)}, {axis}, {self._value(index)})"

    def _variation(self, position: int) -> int:
        """Larger for a step that fewer of a thread's scores share, and 0 if they all do."""
        operations = {self.steps[each].operation for each in self.program.needed_for(position)}
        return ("query" in operations) + 2 * ("key" in operations) + 4 * ("score" in operations)

    def _load(self, load: Step) -> str:
        """The indices that vary least come first, so that the compiler shares their part of the address."""
        table = self._table(load.detail)
        address = f"{table}.address"
        for variation, axis in sorted((self._variation(index), axis) for axis, index in enumerate(load.operands)):
            if is_narrow := variation and not self.has_wide_strides:
                self.narrow_axes.add((load.detail, axis))
            stride = "int" if is_narrow else "long long"
            address = f"steps::advance<{stride}>({address}, {table}, {axis}, {self._index(load, axis)})"
        return f"steps::load<{self.program.tables[load.detail].dtype.name}_t>({address})"

    def _visit(self, read: int, position: int) -> str:
        load, element = self.steps[position], "0ll"
        for axis in range(len(load.operands)):
            element = f"({element} * {self._table(load.detail)}.length[{axis}] + {self._index(load, axis)})"
        return f"visit({read}, {load.detail}, {element}, {self._value(self.program.load_slopes[position])});"
