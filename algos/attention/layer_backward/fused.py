from typing import ClassVar

from ....opr.attention.backward import FusedAttnBackward
from ....opr.attention.layer_backward import MultiHeadAttnBackward
from ....opr.attention.layer_param import MultiHeadAttnParam
from ....opr.core.algorithm import Args, Availability, Tensors, register_algorithm
from ....opr.core.composed import Recipe
from ..layer.parts import core_param, fits_fused_attention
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
