from ....opr.attention.backward import FusedAttnBackward
from ....opr.attention.forward import FusedAttnParam
from ....opr.basic.elementwise import Fill
from ....opr.core.algorithm import Args, register_algorithm
from ....opr.core.composed import ComposedAlgorithm, Recipe
from ..every_rule import EVERY_RULE
from ..unfused import CHUNKINGS, Chunking
from ..unfused_gradients import UnfusedGradients


@register_algorithm(FusedAttnBackward, device=("cpu", "cuda"), priority=10)
class ProxyFusedAttnBackward(ComposedAlgorithm[FusedAttnParam]):
    """Unfused, for any dtype, head size and strides."""

    name = "proxy"
    is_last_resort = True
    takes = EVERY_RULE
    traceable = True

    def configs(self, args: Args[FusedAttnParam]) -> tuple[Chunking, ...]:
        return CHUNKINGS

    def compose(self, args: Args[FusedAttnParam], recipe: Recipe) -> None:
        if not args.layouts["q"].shape[-2]:
            for name in args.written:
                recipe.call("clear", Fill, dst=recipe.arguments[name])
            return
        UnfusedGradients(recipe, args.param, recipe.arguments, args.config).record()
