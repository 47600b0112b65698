from typing import ClassVar

from ...opr.algorithm import Args, Availability, Tensors, Unavailable, register_algorithm
from ...opr.composed import Recipe
from ...opr.fused_attn import FusedAttnForward
from ...opr.multi_head_attn import MultiHeadAttnForward
from ...opr.multi_head_attn_param import AttnMaskType, MultiHeadAttnParam
from .layer import LayerAlgorithm, core_param

_POSITIONAL_MASKS = (AttnMaskType.DEFAULT_MASK, AttnMaskType.CUDNN_STYLE_MASK)


@register_algorithm(MultiHeadAttnForward, device=("cpu", "cuda"), priority=80)
class FusedLayer(LayerAlgorithm):
    """Projections around FusedAttnForward."""

    name = "fused"
    attention_algorithm: ClassVar[str | None] = None

    def is_available(self, args: Args[MultiHeadAttnParam]) -> Availability:
        param = args.param
        if param.need_weights:
            return Unavailable("need_weights is set, and fused attention never stores its weights")
        if param.appended_keys and param.attn_mask_type in _POSITIONAL_MASKS:
            return Unavailable(f"it cannot exempt bias_k or add_zero_attn from {param.attn_mask_type.name}")
        return super().is_available(args)

    def attend(self, args: Args[MultiHeadAttnParam], recipe: Recipe, tensors: Tensors) -> None:
        recipe.call("attention", FusedAttnForward, core_param(args.param), self.attention_algorithm, **tensors)
