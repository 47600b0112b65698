from typing import ClassVar

from ...opr.algorithm import Args, Availability, Tensors, register_algorithm
from ...opr.composed import Recipe
from ...opr.fused_attn_backward import FusedAttnBackward
from ...opr.multi_head_attn_backward import MultiHeadAttnBackward
from ...opr.multi_head_attn_param import MultiHeadAttnParam
from ..multi_head_attn.parts import core_param, fits_fused_attention
from .layer import LayerBackwardAlgorithm


@register_algorithm(MultiHeadAttnBackward, device=("cpu", "cuda"), priority=80)
class FusedLayerBackward(LayerBackwardAlgorithm):
    """Around FusedAttnBackward. It also follows a forward pass that returned its weights."""

    name = "fused"
    attention_algorithm: ClassVar[str | None] = None

    def is_available(self, args: Args[MultiHeadAttnParam]) -> Availability:
        return fits_fused_attention(args.param)

    def attend(self, args: Args[MultiHeadAttnParam], recipe: Recipe, tensors: Tensors) -> None:
        recipe.call("attention", FusedAttnBackward, core_param(args.param), self.attention_algorithm, **tensors)
