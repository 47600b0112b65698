"""WindowStarts: where reading may start in each sequence, for the algorithms that copy pages."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...handle.dtype import DType, int32
from ...handle.layout import TensorLayout
from ..core.algorithm import Tensors
from ..core.operator import Deduced, Operator, register_operator
from ..core.param import Param
from ..core.rules import Layouts, layouts_of, require
from .sequences import MAX_TOKENS, Sequences, Storage, find_lengths


@dataclass(frozen=True, kw_only=True)
class WindowStartsParam(Param):
    lengths = ("queries",)

    window_left: int = -1
    queries: int = MAX_TOKENS
    """Of each sequence, or the most if their lengths are given."""

    def check(self) -> None:
        self.require_range("window_left", -1)
        self.require_range("queries", 0, MAX_TOKENS)


@register_operator
class WindowStarts(Operator[WindowStartsParam]):
    """Finds the first key that a sliding window shows to any query of each sequence.

    The last query lines up with the last key. The result suits the `starts` of `SequenceGather` and `PageScatter`.

    Inputs:

    - `seqlens_k`: int32 `[batch]`, the numbers of keys.
    - `seqlens_q` or `cu_seqlens_q` (optional): int32 `[batch]` or `[batch + 1]`, the numbers of queries, plain or
      cumulative.

    Outputs:

    - `starts`: int32 `[batch]`. A sequence with no query gets its number of keys.

    Parameters of `create_operator`:

    - `window_left=-1`: the keys that a query sees before the diagonal; -1 is unbounded.
    - `queries=MAX_TOKENS`: the queries of each sequence, or the most if an input gives their numbers.

    Raises:
        ArgumentError: Shapes disagree, or a length is out of range.
        ArgumentTypeError: An argument is missing or unknown, or has the wrong dtype.
    """

    Param = WindowStartsParam
    inputs = ("seqlens_k", "seqlens_q", "cu_seqlens_q")
    outputs = ("starts",)
    optional = inputs[1:]

    @staticmethod
    def sequences(param: WindowStartsParam, layouts: Layouts) -> tuple[Sequences, Sequences]:
        """The sequences of the queries and of the keys."""
        batch = layouts["seqlens_k"].size
        return (
            Sequences(Storage.DENSE, batch, param.queries, param.queries, *find_lengths(layouts, "_q", batch)),
            Sequences(Storage.DENSE, batch, MAX_TOKENS, MAX_TOKENS, *find_lengths(layouts, "_k", batch)),
        )

    @classmethod
    def deduce(cls, param: WindowStartsParam, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduced:
        require(layouts["seqlens_k"].ndim == 1, layouts, "seqlens_k", "it must be [batch]")
        return {"starts": TensorLayout((cls.sequences(param, layouts)[1].batch,), int32)}

    @classmethod
    def check_values(cls, param: WindowStartsParam, tensors: Tensors) -> None:
        for side in cls.sequences(param, layouts_of(tensors)):
            side.read(tensors)
