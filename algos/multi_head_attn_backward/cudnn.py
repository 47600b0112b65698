from ...handle.base import Handle
from ...opr.algorithm import Args, Availability, register_algorithm
from ...opr.multi_head_attn_backward import MultiHeadAttnBackward
from ...opr.multi_head_attn_param import MultiHeadAttnParam
from ..common.cudnn_library import has_cudnn
from ..multi_head_attn.parts import fits_cudnn
from .fused import FusedLayerBackward


@register_algorithm(MultiHeadAttnBackward, device="cuda", priority=30)
class CudnnLayerBackward(FusedLayerBackward):
    """Around cuDNN's graph attention."""

    name = "cudnn"
    attention_algorithm = "cudnn"

    def is_supported(self, handle: Handle) -> Availability:
        return has_cudnn(handle)

    def is_available(self, args: Args[MultiHeadAttnParam]) -> Availability:
        return fits_cudnn(args.param) and super().is_available(args)
