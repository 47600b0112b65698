from ...handle.base import Handle
from ...opr.algorithm import Args, Availability, Unavailable, register_algorithm
from ...opr.multi_head_attn import MultiHeadAttnForward
from ...opr.multi_head_attn_param import AttnMaskType, MultiHeadAttnParam
from ..common.cudnn_library import check_installation
from ..common.devices import has_real_gpu
from .fused import FusedLayer


@register_algorithm(MultiHeadAttnForward, device="cuda", priority=30)
class CudnnLayer(FusedLayer):
    """Projections around cuDNN's graph attention; its own layer API is deprecated."""

    name = "cudnn"
    attention_algorithm = "cudnn"

    def is_supported(self, handle: Handle) -> Availability:
        return has_real_gpu(handle) and check_installation()

    def is_available(self, args: Args[MultiHeadAttnParam]) -> Availability:
        param = args.param
        if param.has_dropout:
            return Unavailable("cuDNN draws its own dropout masks, which no other algorithm can reproduce")
        if param.attn_mask_type in (AttnMaskType.USER_DEFINED_MASK, AttnMaskType.CUDNN_STYLE_MASK):
            return Unavailable(f"attn_mask_type is {param.attn_mask_type.name}; it takes NO_MASK and DEFAULT_MASK")
        return super().is_available(args)
