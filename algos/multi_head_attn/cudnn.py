from ...handle.base import Handle
from ...opr.algorithm import Args, Availability, register_algorithm
from ...opr.multi_head_attn import MultiHeadAttnForward
from ...opr.multi_head_attn_param import MultiHeadAttnParam
from ..common.cudnn_library import has_cudnn
from .fused import FusedLayer
from .parts import fits_cudnn


@register_algorithm(MultiHeadAttnForward, device="cuda", priority=30)
class CudnnLayer(FusedLayer):
    """Projections around cuDNN's graph attention; its own layer API is deprecated."""

    name = "cudnn"
    attention_algorithm = "cudnn"

    def is_supported(self, handle: Handle) -> Availability:
        return has_cudnn(handle)

    def is_available(self, args: Args[MultiHeadAttnParam]) -> Availability:
        return fits_cudnn(args.param) and super().is_available(args)
