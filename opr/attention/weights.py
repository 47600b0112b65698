"""AttnWeights: the weights that FusedAttnForward applies and does not store."""

from collections.abc import Mapping
from typing import Any, TypeVar

from ...handle.dtype import DType
from ...handle.layout import TensorLayout
from ..core.algorithm import Tensors
from ..core.operator import Deduction, register_operator
from ..core.rules import Layouts, require
from .forward import FusedAttnForward, FusedAttnParam, ScoringOperator
from .scores import TABLES

T = TypeVar("T")


def as_attention(arguments: Mapping[str, T]) -> dict[str, T]:
    """Named as FusedAttnForward's, with `k` standing in for the values, which nothing reads."""
    state = {"reservespace": arguments["rng_state"]} if "rng_state" in arguments else {}
    return {**arguments, "v": arguments["k"], **state}


@register_operator
class AttnWeights(ScoringOperator):
    """[batch, heads, queries, keys], after dropout, for dense or padded q and k."""

    inputs = ("q", "k", "bias", "seqlens_q", "seqlens_k", "alibi_slopes", "sinks", "rng_state")
    keyword_inputs = ("key_windows", *TABLES)
    outputs = ("weights",)
    optional = inputs[2:]

    @classmethod
    def deduce(cls, param: FusedAttnParam, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduction:
        for name in "qk":
            require(layouts[name].ndim == 4, layouts, name, "it must be [batch, tokens, heads, head_size]")
        shape = FusedAttnForward.deduce(param, as_attention(layouts), {}).problem
        state = layouts.get("rng_state")
        require(
            state.is_contiguous() if state else not param.has_dropout, layouts, "rng_state", "dropout needs a dense one"
        )
        return Deduction(shape, weights=TensorLayout(shape.scores, layouts["q"].dtype))

    @classmethod
    def check_values(cls, param: FusedAttnParam, tensors: Tensors) -> None:
        FusedAttnForward.check_values(param, as_attention(tensors))

    @classmethod
    def sample_values(cls, param: FusedAttnParam, layouts: Layouts) -> Mapping[str, Any]:
        return FusedAttnForward.sample_values(param, as_attention(layouts))
