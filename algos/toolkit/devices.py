"""What algorithms ask of a CUDA handle."""

from typing import cast

from ...handle.base import Handle
from ...handle.cuda.handle import CudaHandle
from ...opr.core.algorithm import Availability, Unavailable


def has_real_gpu(handle: Handle) -> Availability:
    """Whether vendor libraries can run on this CUDA handle: it is neither an `OfflineHandle` nor a `PosingHandle`."""
    if handle.is_posing:
        return Unavailable("the GPU is posing as another, and its library would run the real one's kernels")
    return True if handle.can_launch else Unavailable("its library needs a real GPU")


def is_hopper(handle: Handle) -> Availability:
    """Whether a CUDA handle's GPU is sm_90, the only one with `wgmma` instructions; for `is_supported`."""
    gpu = cast(CudaHandle, handle).gpu
    return True if gpu.sm == 90 else Unavailable(f"the GPU is sm_{gpu.sm}; wgmma exists only on sm_90")
