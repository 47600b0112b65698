from typing import ClassVar

from ...opr.algorithm import Args, Availability, Tensors, Unavailable, register_algorithm
from ...opr.composed import Recipe
from ...opr.fused_attn import FusedAttnForward
from ...opr.multi_head_attn import MultiHeadAttnForward
from ...opr.multi_head_attn_param import MultiHeadAttnParam
from .layer import LayerAlgorithm
from .parts import core_param, fits_fused_attention


@register_algorithm(MultiHeadAttnForward, device=("cpu", "cuda"), priority=80)
class FusedLayer(LayerAlgorithm):
    """Projections around FusedAttnForward."""

    name = "fused"
    attention_algorithm: ClassVar[str | None] = None

    def is_available(self, args: Args[MultiHeadAttnParam]) -> Availability:
        if args.param.need_weights:
            return Unavailable("need_weights is set, and fused attention never stores its weights")
        return fits_fused_attention(args.param)

    def attend(self, args: Args[MultiHeadAttnParam], recipe: Recipe, tensors: Tensors) -> None:
        recipe.call("attention", FusedAttnForward, core_param(args.param), self.attention_algorithm, **tensors)
