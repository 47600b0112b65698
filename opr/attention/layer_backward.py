"""MultiHeadAttnBackward: the gradients of the whole attention layer."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from ...handle.dtype import DType
from ...handle.errors import ArgumentError
from ...handle.layout import TensorLayout
from ..core.algorithm import Tensors
from ..core.operator import Deduced, Operator, register_operator
from ..core.rules import Layouts, require, require_like, require_reserve
from .layer import INPUT_OF, MultiHeadAttnForward, deduce_results, ordered_like
from .layer_param import MultiHeadAttnParam


@register_operator
class MultiHeadAttnBackward(Operator[MultiHeadAttnParam]):
    """The gradients of `MultiHeadAttnForward`.

    Create it with the forward operator's Param, which must have `training=True`. `MultiHeadAttnForward` describes the
    params and the forward arguments. No gradient flows from `attn_weight`, or to `attn_mask`.

    Inputs, in positional order:

    - `diff`: the gradient of `out`, with its shape and dtype.
    - `queries`, `keys`, `values`, `qkvo_weight_bias`, `attn_mask`: those that the forward call had.
    - `attn_weight` (optional): never read.
    - `mask_reservespace`, `othr_reservespace`: as the forward call wrote them. An empty one may be left out.

    Outputs, each like its forward input, and skipped if it is given as None:

    - `dqueries`: includes the share of `reslink`. In self-attention it is the whole gradient of the one input.
    - `dkeys`, `dvalues`, `dqkvo_weight_bias`: produced if those inputs are given.
    - `dbias_k`, `dbias_v`: produced if the Param declares `bias_k` and `bias_v`.

    Raises:
        ArgumentError: As for `MultiHeadAttnForward`; or `training` is False, or a reserve space is missing or has the
            wrong size.
        ArgumentTypeError: An argument is missing or unknown, or has the wrong dtype.
    """

    Param = MultiHeadAttnParam
    forward = MultiHeadAttnForward
    inputs = (
        *("diff", "queries", "keys", "values", "qkvo_weight_bias", "attn_mask", "attn_weight"),
        *("mask_reservespace", "othr_reservespace"),
    )
    outputs = ("dqueries", "dkeys", "dvalues", "dqkvo_weight_bias", "dbias_k", "dbias_v")
    optional = (*inputs[2:], *outputs)
    reserves = inputs[-2:]

    @classmethod
    def deduce(cls, param: MultiHeadAttnParam, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduced:
        if not param.training:
            raise ArgumentError("training is False; both passes need it, or the forward pass keeps nothing")
        produced, dtype = cast(Layouts, deduce_results(param, layouts)), layouts["queries"].dtype
        require_like(layouts, "diff", produced["out"], "that of the forward pass's out")
        require_like(layouts, "attn_weight", produced["attn_weight"], "that of the forward pass's")
        causes = {"othr_reservespace": "Param and shapes, and with training", "mask_reservespace": "dropout"}
        for name, cause in causes.items():
            require_reserve(layouts, name, produced[name], cause)

        deduced: Deduced = dict.fromkeys(cls.outputs)
        for name in layouts.keys() & INPUT_OF.values():
            deduced[f"d{name}"] = ordered_like(param, layouts[name], layouts[name].shape[2])
        if packed := layouts.get("qkvo_weight_bias"):
            deduced["dqkvo_weight_bias"] = TensorLayout(packed.shape, dtype)
        if packed := layouts.get("dqkvo_weight_bias"):
            require(packed.try_reshape(packed.size), layouts, "dqkvo_weight_bias", "its elements must be evenly spaced")
        for part in "kv" if param.has_bias_kv else "":
            deduced[f"dbias_{part}"] = TensorLayout((1, 1, param.width(part)), dtype)
        return deduced

    @classmethod
    def sample_values(cls, param: MultiHeadAttnParam, layouts: Layouts) -> Mapping[str, Any]:
        appended = {f"bias_{part}": np.ones((1, 1, param.width(part))) for part in "kv" if param.has_bias_kv}
        return {**MultiHeadAttnForward.sample_values(param, layouts), **appended}

    @classmethod
    def check_values(cls, param: MultiHeadAttnParam, tensors: Tensors) -> None:
        MultiHeadAttnForward.check_values(param, tensors)
