from ....opr.attention.backward import FusedAttnBackward
from ....opr.core.algorithm import register_algorithm
from ..padding import PaddingAlgorithm
from ..shared.fields import FUNCTION_TAKES


@register_algorithm(FusedAttnBackward, device=("cpu", "cuda"), priority=50)
class PaddedFusedAttnBackward(PaddingAlgorithm):
    """Copies odd, unaligned or strided heads for the fused kernels."""

    takes = FUNCTION_TAKES
    read, written = ("q", "k", "v", "out", "diff"), ("dq", "dk", "dv")
