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
    """The first key that any query of each sequence sees, if its last query is level with its last key. For a sequence
    with no query, that is its length."""

    Param = WindowStartsParam
    inputs = ("seqlens_k", "seqlens_q", "cu_seqlens_q")
    outputs = ("starts",)
    optional = inputs[1:]

    @staticmethod
    def sequences(param: WindowStartsParam, layouts: Layouts) -> tuple[Sequences, Sequences]:
        """The queries and the keys."""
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
