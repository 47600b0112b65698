"""The constants and the struct values that functions.cuh takes."""

from collections.abc import Mapping
from typing import Any

from ....handle.cuda.nvrtc import Constant
from ....handle.layout import TensorLayout
from ....handle.tensor import Tensor
from ....opr.attention.functions import Function
from ....opr.attention.scores import tables_of
from ....opr.core.algorithm import Tensors
from ....opr.core.param import INT32_MAX
from ....opr.core.rules import Layouts, layouts_of
from .function_writer import Written, write


def score_mod_constants(param: Any, layouts: Layouts) -> dict[str, Constant]:
    """Empty without a function, for which functions.cuh has defaults."""
    if (function := getattr(param, "score_mod", None)) is None:
        return {}
    return {
        "HAS_SCORE_MOD": True,
        "SCORE_MOD_SOURCE": written_for(function, tables_of(param, function, layouts)).source,
    }


def mask_mod_constants(param: Any, layouts: Layouts) -> dict[str, Constant]:
    if (function := getattr(param, "mask_mod", None)) is None:
        return {}
    return {"HAS_MASK_MOD": True, "MASK_MOD_SOURCE": written_for(function, tables_of(param, function, layouts)).source}


def score_mod_fields(param: Any, tensors: Tensors) -> dict[str, object] | None:
    """A ScoreInputs."""
    function = getattr(param, "score_mod", None)
    return function and function_fields(function, tables_of(param, function, tensors))


def mask_mod_fields(param: Any, tensors: Tensors) -> dict[str, object] | None:
    """A MaskInputs."""
    function = getattr(param, "mask_mod", None)
    return function and function_fields(function, tables_of(param, function, tensors))


def written_for(function: Function, tables: Mapping[str, TensorLayout]) -> Written:
    """One text serves tables of all sizes, but for those in which neighbouring scores read 2 GiB apart."""
    program, layouts = function.typed(tables), [tables[name] for name in function.tables]
    written = write(program, False)
    if all(abs(_byte_strides(layouts[table])[axis]) <= INT32_MAX for table, axis in written.narrow_axes):
        return written
    return write(program, True)


def function_fields(function: Function, tables: Tensors) -> dict[str, object]:
    written = written_for(function, layouts_of(tables))
    fields = {name: form.convert(function.numbers[slot]) for name, slot, form in written.numbers}
    fields |= {f"table{table}": _table_fields(tables[function.tables[table]]) for table in written.tables}
    return fields or {"unused": None}


def _byte_strides(layout: TensorLayout) -> list[int]:
    return [stride * layout.dtype.itemsize for stride in layout.strides]


def _table_fields(table: Tensor) -> dict[str, object]:
    last = [length - 1 for length in table.shape]
    return {"address": table, "stride": _byte_strides(table.layout), "length": table.shape, "last": last}
