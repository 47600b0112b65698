from ....opr.attention.forward import FusedAttnForward, FusedAttnParam
from ....opr.core.algorithm import Args, register_algorithm
from ..every_rule import EVERY_RULE_AND_SLOTS
from ..padding import PaddingAlgorithm
from .latent_pieces import WIDEST_KEYS, WIDEST_VALUES, LatentAlgorithm


@register_algorithm(FusedAttnForward, device=("cpu", "cuda"), priority=50)
class PaddedFusedAttn(PaddingAlgorithm):
    """Copies odd, unaligned or strided heads for the fused kernels."""

    takes = EVERY_RULE_AND_SLOTS
    read, written = ("q", "k", "v"), ("out",)

    def widest(self, args: Args[FusedAttnParam]) -> tuple[int, int]:
        return super().widest(args) if LatentAlgorithm.takes.complaint(args) else (WIDEST_KEYS, WIDEST_VALUES)
