from typing import ClassVar

from ....handle.dtype import HALF_FLOATS
from ....opr.attention.forward import FusedAttnForward
from ....opr.attention.layer import MultiHeadAttnForward
from ....opr.attention.layer_param import MultiHeadAttnParam
from ....opr.attention.weights import AttnWeights
from ....opr.core.algorithm import Args, Availability, Tensors, Unavailable, register_algorithm
from ....opr.core.composed import Recipe
from .layer import LayerAlgorithm
from .parts import core_param, fits_fused_attention


@register_algorithm(MultiHeadAttnForward, device=("cpu", "cuda"), priority=80)
class FusedLayer(LayerAlgorithm):
    """Projections around FusedAttnForward."""

    name = "fused"
    attention_algorithm: ClassVar[str | None] = None

    def is_available(self, args: Args[MultiHeadAttnParam]) -> Availability:
        if args.param.need_weights and args.layouts["queries"].dtype not in HALF_FLOATS:
            return Unavailable("need_weights in float32 would compute the scores twice, unfused")
        return fits_fused_attention(args.param)

    def attend(self, args: Args[MultiHeadAttnParam], recipe: Recipe, tensors: Tensors) -> None:
        param, core = core_param(args.param), dict(tensors)
        if weights := core.pop("weights", None):
            scoring = {name: core.get(name) for name in (*AttnWeights.inputs, *AttnWeights.keyword_inputs)}
            recipe.call("weights", AttnWeights, param, **scoring, weights=weights)
        recipe.call("attention", FusedAttnForward, param, self.attention_algorithm, **core)
