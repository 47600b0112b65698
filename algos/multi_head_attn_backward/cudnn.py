from ...opr.algorithm import register_algorithm
from ...opr.multi_head_attn_backward import MultiHeadAttnBackward
from ..multi_head_attn.cudnn import OnCudnn
from .fused import FusedLayerBackward


@register_algorithm(MultiHeadAttnBackward, device="cuda", priority=30)
class CudnnLayerBackward(OnCudnn, FusedLayerBackward):
    """Around cuDNN's graph attention."""
