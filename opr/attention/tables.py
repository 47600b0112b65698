"""The arrays that score and mask functions read, as arguments of an operator."""

from collections.abc import Mapping
from typing import Any, ClassVar

from ...handle.dtype import FLOATS, DType
from ...handle.errors import ArgumentError, ArgumentTypeError
from ...handle.layout import TensorLayout
from ..core.algorithm import P
from ..core.operator import Operator
from ..core.rules import Layouts
from .scores import FUNCTION_PARAMS, TABLES, ScoreParam, tables_of

DTABLES = tuple(f"d{name}" for name in TABLES)
"""The names of the outputs that carry `dtables`: the gradients of the `TABLES`, in their order."""
FUNCTION_INPUTS = (*TABLES, "block_mask")
"""The names of the inputs that go with `score_mod` and `mask_mod`: the `TABLES` and `block_mask`."""


class TableOperator(Operator[P]):
    """Callers give `tables` by the `table_names` of its Param."""

    groups: ClassVar[Mapping[str, tuple[str, ...]]] = {"tables": TABLES}

    @classmethod
    def member_names(cls, param: Any) -> tuple[str, ...]:
        return tuple(param.table_names)


def check_tables(param: Any, layouts: Layouts) -> None:
    """They are those that the Param's functions name, and suit what the functions do with them."""
    names = param.table_names
    if not layouts.keys().isdisjoint(TABLES[len(names) :]):
        extra = next(argument for argument in TABLES[len(names) :] if argument in layouts)
        raise ArgumentTypeError(f"{extra} is {layouts[extra]}, but the tables are only: {', '.join(names) or 'none'}")
    for field in FUNCTION_PARAMS:
        if function := getattr(param, field, None):
            for name in function.tables:
                if TABLES[names.index(name)] not in layouts:
                    raise ArgumentTypeError(f"tables lacks {name!r}, which {field} names")
            function.typed(tables_of(param, function, layouts))


def table_gradients(param: ScoreParam, layouts: Layouts, asked: Mapping[str, DType]) -> dict[str, TensorLayout]:
    """Those among the outputs that are `asked` for. Each has its table's shape and dtype."""
    found = {}
    for index, argument in enumerate(DTABLES):
        if argument not in asked:
            continue
        if index >= len(param.table_names):
            raise ArgumentTypeError(f"{argument} is asked for, but there is no {TABLES[index]}")
        name, table = param.table_names[index], layouts[TABLES[index]]
        if not (param.score_mod and name in param.score_mod.tables):
            raise ArgumentError(f"dtables has {name!r}, which only mask_mod reads, so it has no gradient")
        if table.dtype not in FLOATS:
            raise ArgumentTypeError(f"dtables has {name!r}, which is {table}; only a float table has a gradient")
        found[argument] = TensorLayout(table.shape, table.dtype)
    return found
