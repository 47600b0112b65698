from ...opr.algorithm import Args, register_algorithm
from ...opr.composed import ComposedAlgorithm, Recipe
from ...opr.elementwise import Fill
from ...opr.fused_attn import FusedAttnParam
from ...opr.fused_attn_backward import FusedAttnBackward
from ..common.unfused_attention import CHUNKINGS, Chunking
from ..common.unfused_gradients import UnfusedGradients


@register_algorithm(FusedAttnBackward, device=("cpu", "cuda"), priority=10)
class ProxyFusedAttnBackward(ComposedAlgorithm[FusedAttnParam]):
    """Unfused, for any dtype, head size and strides."""

    name = "proxy"

    def configs(self, args: Args[FusedAttnParam]) -> tuple[Chunking, ...]:
        return CHUNKINGS

    def compose(self, args: Args[FusedAttnParam], recipe: Recipe) -> None:
        if not args.layouts["q"].shape[-2]:
            for name in args.written:
                recipe.call("clear", Fill, dst=recipe.arguments[name])
            return
        UnfusedGradients(recipe, args.param, recipe.arguments, args.config).record()
