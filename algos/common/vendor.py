"""What algorithms that call a vendor's library share."""

from typing import cast

from ...handle.base import Handle
from ...handle.cuda.handle import CudaHandle
from ...opr.algorithm import Availability, Unavailable


def has_real_gpu(handle: Handle) -> Availability:
    return True if cast(CudaHandle, handle).can_launch else Unavailable("its library needs a real GPU")
