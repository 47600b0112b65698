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
    """The arguments of `AttnWeights` as those of `FusedAttnForward`, with `k` standing in for the unread values."""
    state = {"reservespace": arguments["rng_state"]} if "rng_state" in arguments else {}
    return {**arguments, "v": arguments["k"], **state}


@register_operator
class AttnWeights(ScoringOperator):
    """The attention weights that `FusedAttnForward` applies and does not store.

    It shares the Param of `FusedAttnForward`, which describes the params and the optional inputs.

    Inputs, in positional order; all after `k` are optional:

    - `q`: `[batch, queries, heads, head_size]`; float32, float16 or bfloat16.
    - `k`: `[batch, keys, kv_heads, head_size]`, in the dtype of `q`. Neither may be packed or paged.
    - `bias`, `seqlens_q`, `seqlens_k`, `alibi_slopes`, `sinks`, `rng_state`, and by keyword `key_windows`, `tables`: as
      for `FusedAttnForward`. Dropout needs a contiguous `rng_state`.

    Outputs:

    - `weights`: `[batch, heads, queries, keys]`, after dropout, in the dtype of `q`.

    Raises:
        ArgumentError: Shapes disagree, dropout has no `rng_state`, or a param or length is out of range.
        ArgumentTypeError: An argument is missing or unknown, or has the wrong dtype.
    """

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
