"""When a vendor's plan is worth its second. The docs on choosing algorithms derive these numbers; none was measured."""

from typing import Any, cast

from ...handle.base import Handle
from ...handle.cuda.handle import CudaHandle
from ...opr.core.algorithm import Args

# Their fast tensor cores are driven by tcgen05, which no own kernel uses.
_OUT_OF_REACH = (100, 103)
_FEWEST_FLOPS = 100 * 10**9
_FLOPS_A_BYTE = 125


def has_unreached_tensor_cores(handle: Handle) -> bool:
    """Whether the GPU is sm_100 or sm_103, whose fastest tensor cores vendor libraries use and own kernels do not."""
    return cast(CudaHandle, handle).gpu.sm in _OUT_OF_REACH


def repays_plan(args: Args[Any], flops: int, extra_bytes: int = 0) -> bool:
    """Whether a problem is large enough to prefer a vendor library that is slow to plan; for `goes_before`.

    It is so only where `has_unreached_tensor_cores`, from 100 GFLOP. By an estimate, not a measurement, about 5,000
    such calls save the second that planning takes.

    Args:
        args: The problem.
        flops: Its work, in 16-bit floating-point operations.
        extra_bytes: What the vendor's algorithm reads and writes beyond oprkit's. Each byte takes 125 off `flops`.
    """
    return has_unreached_tensor_cores(args.handle) and bool(flops - _FLOPS_A_BYTE * extra_bytes >= _FEWEST_FLOPS)
