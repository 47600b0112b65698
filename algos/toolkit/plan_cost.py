"""When a vendor's plan is worth its second. docs/selection.md derives these numbers; none was measured."""

from typing import Any, cast

from ...handle.base import Handle
from ...handle.cuda.handle import CudaHandle
from ...opr.core.algorithm import Args

# Their fast tensor cores are driven by tcgen05, which no own kernel uses.
_OUT_OF_REACH = (100, 103)
_FEWEST_FLOPS = 100 * 10**9
_FLOPS_A_BYTE = 125


def has_unreached_tensor_cores(handle: Handle) -> bool:
    """Whether a vendor's matrix products are several times as fast as those of oprkit's `mma`."""
    return cast(CudaHandle, handle).gpu.sm in _OUT_OF_REACH


def repays_plan(args: Args[Any], flops: int, extra_bytes: int = 0) -> bool:
    """Whether those tensor cores save a plan's time within about 5,000 calls. `flops` counts 16-bit operations, and
    `extra_bytes` is what the vendor's way reads and writes beyond the own."""
    return has_unreached_tensor_cores(args.handle) and bool(flops - _FLOPS_A_BYTE * extra_bytes >= _FEWEST_FLOPS)
