from ....opr.attention.forward import FusedAttnForward, FusedAttnParam
from ....opr.core.algorithm import Args, register_algorithm
from ....opr.core.composed import ComposedAlgorithm, Recipe
from ..every_rule import EVERY_RULE
from ..unfused import CHUNKINGS, Chunking, UnfusedAttention


@register_algorithm(FusedAttnForward, device=("cpu", "cuda"), priority=10)
class ProxyFusedAttn(ComposedAlgorithm[FusedAttnParam]):
    """Unfused, for any dtype, head size and strides."""

    name = "proxy"
    is_last_resort = True
    takes = EVERY_RULE
    traceable = True

    def configs(self, args: Args[FusedAttnParam]) -> tuple[Chunking, ...]:
        return CHUNKINGS

    def compose(self, args: Args[FusedAttnParam], recipe: Recipe) -> None:
        UnfusedAttention(recipe, args.param, recipe.arguments, args.config).record()
