from ....opr.attention.layer_backward import MultiHeadAttnBackward
from ....opr.attention.layer_param import MultiHeadAttnParam
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ....opr.core.composed import Recipe
from ..layer.parts import core_param
from ..unfused import CHUNKINGS, Chunking
from ..unfused_gradients import UnfusedGradients
from .layer import LayerBackwardAlgorithm


@register_algorithm(MultiHeadAttnBackward, device=("cpu", "cuda"), priority=10)
class ProxyLayerBackward(LayerBackwardAlgorithm):
    """Unfused, so it takes appended keys under any mask."""

    name = "proxy"
    is_last_resort = True

    def configs(self, args: Args[MultiHeadAttnParam]) -> tuple[Chunking, ...]:
        return CHUNKINGS

    def attend(self, args: Args[MultiHeadAttnParam], recipe: Recipe, tensors: Tensors) -> None:
        UnfusedGradients(recipe, core_param(args.param), tensors, args.config, args.param.appended_keys).record()
