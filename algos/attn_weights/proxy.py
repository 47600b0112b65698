from ...opr.algorithm import Args, register_algorithm
from ...opr.attn_weights import AttnWeights, as_attention
from ...opr.composed import ComposedAlgorithm, Recipe
from ...opr.fused_attn import FusedAttnParam
from ..common.unfused_attention import CHUNKINGS, Chunking, UnfusedAttention


@register_algorithm(AttnWeights, device=("cpu", "cuda"), priority=10)
class ProxyAttnWeights(ComposedAlgorithm[FusedAttnParam]):
    """Unfused, for any dtype, head size and strides."""

    name = "proxy"

    def configs(self, args: Args[FusedAttnParam]) -> tuple[Chunking, ...]:
        return CHUNKINGS

    def compose(self, args: Args[FusedAttnParam], recipe: Recipe) -> None:
        UnfusedAttention(recipe, args.param, as_attention(recipe.arguments), args.config).record()
