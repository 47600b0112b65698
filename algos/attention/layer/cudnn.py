from typing import ClassVar

from ....handle.base import Handle
from ....opr.attention.layer import MultiHeadAttnForward
from ....opr.attention.layer_param import MultiHeadAttnParam
from ....opr.core.algorithm import Algorithm, Args, Availability, register_algorithm
from ...toolkit.cudnn_library import has_cudnn
from .fused import FusedLayer
from .parts import fits_cudnn


class OnCudnn(Algorithm[MultiHeadAttnParam]):
    """Listed before either pass's `fused`, it pins the attention to cuDNN's."""

    name = "cudnn"
    attention_algorithm: ClassVar[str | None] = "cudnn"

    def is_supported(self, handle: Handle) -> Availability:
        return has_cudnn(handle)

    def is_available(self, args: Args[MultiHeadAttnParam]) -> Availability:
        return fits_cudnn(args.param) and super().is_available(args)


@register_algorithm(MultiHeadAttnForward, device="cuda", priority=30)
class CudnnLayer(OnCudnn, FusedLayer):
    """Projections around cuDNN's graph attention; its own layer API is deprecated."""
