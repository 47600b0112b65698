"""Running and timing launches apart from the caller's work, for tuning."""

import ctypes
import platform
import time

from ....handle.base import Handle, Launch
from ....handle.layout import MAX_ALIGNMENT, TensorLayout, round_up
from ....handle.tensor import Tensor


class Rig:
    """On the CPU. Every method returns with its work finished."""

    settling_microseconds = 0
    """How long the device must be busy before its clocks are steady."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def device_name(self) -> str:
        return f"CPU {platform.machine()}"

    def versions(self) -> dict[str, str]:
        """Of the libraries that the device's algorithms call."""
        import numpy

        return {"NumPy": numpy.__version__}

    def is_capturing(self, stream: object) -> bool:
        """Whether a graph is being captured on a stream that a call with `stream` might use."""
        return False

    def empty(self, layout: TensorLayout) -> Tensor:
        """A tensor of exactly this layout, whose memory goes back to the system when it is dropped."""
        start = round_up(-layout.span.low, MAX_ALIGNMENT) + layout.alignment % MAX_ALIGNMENT
        return self._allocate(start + layout.span.high).view(layout, start)

    def copy_of(self, source: Tensor) -> Tensor:
        """A new tensor with the layout and the contents of one that may be on the CPU."""
        target = self.empty(source.layout)
        self.copy(target, source)
        return target

    def fill(self, tensor: Tensor, byte: int) -> None:
        ctypes.memset(tensor.ptr + tensor.layout.span.low, byte, tensor.layout.nbytes)

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Between tensors of one layout. The source may be on the CPU."""
        low = source.layout.span.low
        ctypes.memmove(target.ptr + low, source.ptr + low, source.layout.nbytes)

    def run(self, launch: Launch) -> None:
        launch(0)

    def microseconds(self, launch: Launch) -> float:
        start = time.perf_counter()
        launch(0)
        return 1e6 * (time.perf_counter() - start)

    def release(self) -> None:
        """Free what timing needed."""

    def _allocate(self, size: int) -> Tensor:
        return self._handle.alloc_workspace(size)


def rig_of(handle: Handle) -> Rig:
    from .cuda_rig import CudaRig

    return handle.resource(
        Rig, lambda: CudaRig(handle) if handle.device.kind == "cuda" and handle.can_launch else Rig(handle)
    )
