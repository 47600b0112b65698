"""FusedAttnBackward: the gradients of FusedAttnForward."""

from collections.abc import Mapping
from typing import Any, cast

from ...handle.dtype import DType
from ...handle.layout import TensorLayout
from ..core.operator import Deduction, register_operator
from ..core.rules import Layouts, require, require_like, require_reserve
from .forward import FusedAttnForward, FusedAttnParam
from .operator import AttentionOperator
from .scores import has_float_bias


@register_operator
class FusedAttnBackward(AttentionOperator[FusedAttnParam]):
    """Takes the gradient of `out` as `diff`, and optionally that of `lse` as `dlse`, with the Param and the arguments
    of the forward pass. Quantised pages get the gradient of their real values, in q's dtype."""

    Param = FusedAttnParam
    forward = FusedAttnForward
    inputs = ("diff", *FusedAttnForward.inputs, *FusedAttnForward.outputs)
    keyword_inputs = (*FusedAttnForward.keyword_inputs, "dlse")
    outputs = ("dq", "dk", "dv", "dbias", "dsinks")
    optional = (*FusedAttnForward.optional, "reservespace", *outputs)
    reserves = ("reservespace",)
    fixed_axes = FusedAttnForward.fixed_axes

    @classmethod
    def deduce(cls, param: FusedAttnParam, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduction:
        forward = FusedAttnForward.deduce(param, layouts, {})
        produced = cast(Layouts, forward)
        require("lse" in layouts, layouts, "lse", "the forward pass must keep it for training")
        for name, like in (("out", "out"), ("diff", "out"), ("lse", "lse"), ("dlse", "lse")):
            require_like(layouts, name, produced[like], f"that of the forward pass's {like}")
        require_reserve(layouts, "reservespace", produced["reservespace"], "dropout_prob")
        require(has_float_bias(layouts) or not param.need_dbias, layouts, "bias", "need_dbias needs a float one")

        def gradient(name: str, is_produced: bool) -> TensorLayout | None:
            return TensorLayout(layouts[name].shape, layouts[name].dtype) if is_produced else None

        return Deduction(
            forward.problem,
            **{f"d{name}": TensorLayout(layouts[name].shape, layouts["q"].dtype) for name in "qkv"},
            dbias=gradient("bias", param.need_dbias),
            dsinks=gradient("sinks", "sinks" in layouts),
        )

    @classmethod
    def sample_values(cls, param: FusedAttnParam, layouts: Layouts) -> Mapping[str, Any]:
        return FusedAttnForward.sample_values(param, layouts)
