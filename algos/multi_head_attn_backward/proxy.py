from ...opr.algorithm import Args, Tensors, register_algorithm
from ...opr.composed import Recipe
from ...opr.multi_head_attn_backward import MultiHeadAttnBackward
from ...opr.multi_head_attn_param import MultiHeadAttnParam
from ..common.unfused_attention import CHUNKINGS, Chunking
from ..common.unfused_gradients import UnfusedGradients
from ..multi_head_attn.parts import core_param
from .layer import LayerBackwardAlgorithm


@register_algorithm(MultiHeadAttnBackward, device=("cpu", "cuda"), priority=10)
class ProxyLayerBackward(LayerBackwardAlgorithm):
    """Unfused, so it takes appended keys under any mask."""

    name = "proxy"

    def configs(self, args: Args[MultiHeadAttnParam]) -> tuple[Chunking, ...]:
        return CHUNKINGS

    def attend(self, args: Args[MultiHeadAttnParam], recipe: Recipe, tensors: Tensors) -> None:
        UnfusedGradients(recipe, core_param(args.param), tensors, args.config, args.param.appended_keys).record()
