from ....opr.attention.layer import MultiHeadAttnForward
from ....opr.attention.layer_param import MultiHeadAttnParam
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ....opr.core.composed import Recipe
from ..unfused import CHUNKINGS, Chunking, UnfusedAttention
from .layer import LayerAlgorithm
from .parts import core_param


@register_algorithm(MultiHeadAttnForward, device=("cpu", "cuda"), priority=10)
class ProxyLayer(LayerAlgorithm):
    """Unfused, for any dtype and mask."""

    name = "proxy"
    is_last_resort = True

    def configs(self, args: Args[MultiHeadAttnParam]) -> tuple[Chunking, ...]:
        return CHUNKINGS

    def attend(self, args: Args[MultiHeadAttnParam], recipe: Recipe, tensors: Tensors) -> None:
        UnfusedAttention(recipe, core_param(args.param), tensors, args.config, args.param.appended_keys).record()
