"""A CUDA handle for a GPU that is not there."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NoReturn

from ..handle.base import Handle
from ..handle.cuda.handle import CudaHandle
from ..handle.cuda.kernel import Kernel
from ..handle.cuda.nvrtc import Constant
from ..handle.device import Device
from ..handle.errors import ArgumentError, DeviceError
from .gpus import gpu_of, pose
from .posed_kernel import load_posed_kernel


class OfflineHandle(CudaHandle):
    """A `CudaHandle` that answers queries and compiles plans without a GPU, with NVRTC alone.

    It takes layouts only: allocating or launching raises `DeviceError`. Algorithms that need a vendor library are
    unavailable on it.

    Args:
        target: The GPU to compile for: "sm_80", "sm_86", "sm_89", "sm_90", "sm_100" or "sm_120".
        posed_by: Another of those, to compile what `PosingHandle(target, real_size=real_size)` would load on it.
        real_size: As for `PosingHandle`. It needs `posed_by`.

    Attributes:
        kernels: Each `Kernel` loaded so far, with its compile-time constants.

    Raises:
        UnknownNameError: `target` or `posed_by` is none of those GPUs.
        ArgumentError: `posed_by` cannot pose as `target`, or `real_size` is set without it.
    """

    can_launch = False

    def __init__(self, target: str = "sm_90", *, posed_by: str | None = None, real_size: bool = False) -> None:
        self.gpu, self.is_posing = gpu_of(target), posed_by is not None
        if self.is_posing:
            self.gpu = pose(gpu_of(posed_by), self.gpu, real_size)
        elif real_size:
            raise ArgumentError("real_size is that of the GPU that poses, and posed_by names none")
        Handle.__init__(self, Device("cuda"))
        self.kernels: dict[Kernel, dict[str, Constant]] = {}

    def activate(self) -> AbstractContextManager[object]:
        return nullcontext()

    def load_kernel(self, path: Path, entry: str, **constants: Constant) -> Kernel:
        kernel = super().load_kernel(path, entry, **constants)
        self.kernels[kernel] = constants
        return kernel

    def _load_kernel(self, path: Path, entry: str, declarations: str) -> Kernel:
        if self.is_posing:
            return load_posed_kernel(path, entry, self.gpu, declarations, self.device.ordinal)
        return super()._load_kernel(path, entry, declarations)

    def synchronize(self) -> None:
        """Nothing is ever pending."""

    def poll(self) -> None:
        """Nothing ever runs."""

    def _current_stream(self, arrays: Iterable[object]) -> NoReturn:
        raise DeviceError("an OfflineHandle takes layouts only; it has no memory and no streams")
