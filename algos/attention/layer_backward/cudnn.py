from ....opr.attention.layer_backward import MultiHeadAttnBackward
from ....opr.core.algorithm import register_algorithm
from ..layer.cudnn import OnCudnn
from .fused import FusedLayerBackward


@register_algorithm(MultiHeadAttnBackward, device="cuda", priority=30)
class CudnnLayerBackward(OnCudnn, FusedLayerBackward):
    """Around cuDNN's graph attention."""
