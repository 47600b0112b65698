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
    """The gradients of `FusedAttnForward`.

    Create it with the forward operator's Param, as in `create_operator("FusedAttnBackward", forward.param)`.
    `FusedAttnForward` describes the params and the forward arguments. Any backward algorithm may follow any forward
    one.

    Inputs, in positional order:

    - `diff`: the gradient of `out`, with its shape and dtype.
    - `q`, `k`, `v`, and the optional `bias`, `seqlens_q`, `seqlens_k`, `cu_seqlens_q`, `cu_seqlens_k`, `page_table`,
      `alibi_slopes`, `sinks`, `rng_state`: as in the forward call. `q` must be float, and `rng_state` is not read.
    - `out`, `lse`, `reservespace`: the forward call's outputs. `reservespace` may be left out without dropout.

    Optional inputs, by keyword only:

    - `key_windows`, `tables`, `block_mask`: as in the forward call.
    - `dlse`: the gradient of `lse`, with its shape, in float32.

    Outputs, each overwritten, and skipped if it is given as None:

    - `dq`, `dk`, `dv`: the shapes of `q`, `k` and `v`, in the dtype of `q`. A page that sequences share gets their sum,
      and a quantised one the gradient of its real values.
    - `dbias`: like a float `bias`. It is produced only with the param `need_dbias`.
    - `dsinks`: like `sinks`, if those are given.
    - `dtables` (only if named by keyword): a mapping from the names of float tables that `score_mod` reads to their
      gradients, each like its table.

    Raises:
        ArgumentError: As for `FusedAttnForward`; or `lse` is absent, `reservespace` does not match the Param, or
            `need_dbias` is set without a float `bias`.
        ArgumentTypeError: An argument is missing or has the wrong dtype, or is one of `k_scale`, `v_scale`,
            `draft_mask`, `shared_prefix` and `key_slots`, which are for inference.
    """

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
