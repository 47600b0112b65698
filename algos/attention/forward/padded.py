from ....opr.attention.forward import FusedAttnForward
from ....opr.core.algorithm import register_algorithm
from ..every_rule import EVERY_RULE_AND_SLOTS
from ..padding import PaddingAlgorithm


@register_algorithm(FusedAttnForward, device=("cpu", "cuda"), priority=50)
class PaddedFusedAttn(PaddingAlgorithm):
    """Copies odd, unaligned or strided heads for the fused kernels."""

    takes = EVERY_RULE_AND_SLOTS
    read, written = ("q", "k", "v"), ("out",)
