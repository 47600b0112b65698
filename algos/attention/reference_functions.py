"""A score or mask function in NumPy, on the tables of a call."""

from collections.abc import Mapping

from ...handle.tensor import Array
from ...opr.attention.functions import Function
from ...opr.attention.scores import ScoreParam, tables_of
from ...opr.attention.tables import DTABLES
from ...opr.core.algorithm import Tensors
from ...opr.core.rules import layouts_of


class FunctionAt:
    """At the `positions` b, h, i and j, which broadcast to [heads, queries, keys]."""

    def __init__(self, param: ScoreParam, function: Function, tensors: Tensors, positions: tuple[Array, ...]) -> None:
        tables = tables_of(param, function, tensors)
        self._program, self._names = function.typed(layouts_of(tables)), param.table_names
        b, h, i, j = positions
        self._arguments = function.numbers, {name: table.numpy() for name, table in tables.items()}, b, h, i, j

    def shows(self) -> Array:
        shown: Array = self._program.evaluate(*self._arguments)
        return shown

    def logits_and_slopes(self, scores: Array) -> tuple[Array, Array]:
        return self._program.differentiate(*self._arguments, scores)

    def add_table_gradients(self, scores: Array, dlogits: Array, sums: Mapping[str, Array]) -> None:
        """To those of an operator's `dtables` that are in `sums`."""
        pairs = zip(self._names, DTABLES, strict=False)
        if by_name := {name: sums[output] for name, output in pairs if output in sums}:
            self._program.add_table_gradients(*self._arguments, scores, dlogits, by_name)
