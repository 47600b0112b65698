"""FusedAttnBackward: the gradients of FusedAttnForward."""

from collections.abc import Mapping
from typing import Any, ClassVar, cast

from ...handle.dtype import FLOATS, DType
from ...handle.errors import ArgumentTypeError
from ...handle.layout import TensorLayout
from ..core.algorithm import Tensors
from ..core.operator import Deduction, register_operator
from ..core.rules import Layouts, require, require_dtype, require_like, require_reserve
from .forward import SERVING_INPUTS, FusedAttnForward, FusedAttnParam, ScoringOperator
from .scores import TABLES, has_float_bias
from .tables import DTABLES, FUNCTION_INPUTS, table_gradients


def _refuse_serving_inputs(arguments: Mapping[str, object]) -> None:
    for name in (*SERVING_INPUTS, "key_slots"):
        if name in arguments:
            raise ArgumentTypeError(f"{name} is for inference; FusedAttnBackward does not take it")


@register_operator
class FusedAttnBackward(ScoringOperator):
    """Takes the gradient of `out` as `diff`, and optionally that of `lse` as `dlse`, with the Param and the arguments
    of the forward pass. Quantised pages get the gradient of their real values, in q's dtype."""

    forward = FusedAttnForward
    inputs = ("diff", *FusedAttnForward.inputs, *FusedAttnForward.outputs)
    keyword_inputs = ("key_windows", "dlse", *FUNCTION_INPUTS)
    outputs = ("dq", "dk", "dv", "dbias", "dsinks")
    keyword_outputs = DTABLES
    groups: ClassVar[Mapping[str, tuple[str, ...]]] = {"tables": TABLES, "dtables": DTABLES}
    optional = (*FusedAttnForward.optional, "reservespace", *outputs)
    reserves = ("reservespace",)

    @classmethod
    def name_arguments(
        cls, positional: tuple[object, ...], keywords: Mapping[str, object], with_workspace: bool = False
    ) -> dict[str, object]:
        _refuse_serving_inputs(keywords)
        return super().name_arguments(positional, keywords, with_workspace)

    @classmethod
    def deduce(cls, param: FusedAttnParam, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduction:
        _refuse_serving_inputs(layouts)
        require_dtype(layouts, "q", *FLOATS)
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
            **table_gradients(param, layouts, output_dtypes),
        )

    @classmethod
    def check_values(cls, param: FusedAttnParam, tensors: Tensors) -> None:
        FusedAttnForward.check_values(param, tensors)

    @classmethod
    def sample_values(cls, param: FusedAttnParam, layouts: Layouts) -> Mapping[str, Any]:
        return FusedAttnForward.sample_values(param, layouts)
