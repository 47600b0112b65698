"""A CUDA handle for a GPU that is not there."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NoReturn

from ..handle.base import Handle
from ..handle.cuda.handle import CudaHandle, Gpu
from ..handle.cuda.kernel import Kernel
from ..handle.cuda.nvrtc import Constant
from ..handle.device import Device
from ..handle.errors import DeviceError, UnknownNameError, unknown_name

GPUS = {
    "sm_80": Gpu("A100", 80, 108, 163 << 10, 40 << 20),
    "sm_86": Gpu("A10", 86, 72, 99 << 10, 6 << 20),
    "sm_89": Gpu("L4", 89, 58, 99 << 10, 48 << 20),
    "sm_90": Gpu("H100", 90, 132, 227 << 10, 50 << 20),
}


class OfflineHandle(CudaHandle):
    """Answers queries and compiles plans for one of GPUS, with NVRTC alone. It cannot allocate or launch, and
    algorithms that need a vendor library are unavailable on it. `kernels` collects what was compiled."""

    can_launch = False

    def __init__(self, target: str = "sm_90") -> None:
        if not isinstance(target, str) or target not in GPUS:
            raise UnknownNameError(unknown_name("target", target, GPUS))
        Handle.__init__(self, Device("cuda"))
        self.gpu = GPUS[target]
        self.kernels: dict[Kernel, dict[str, Constant]] = {}

    def activate(self) -> AbstractContextManager[object]:
        return nullcontext()

    def load_kernel(self, path: Path, entry: str, **constants: Constant) -> Kernel:
        kernel = super().load_kernel(path, entry, **constants)
        self.kernels[kernel] = constants
        return kernel

    def synchronize(self) -> None:
        """Nothing is ever pending."""

    def poll(self) -> None:
        """Nothing ever runs."""

    def _current_stream(self, arrays: Iterable[object]) -> NoReturn:
        raise DeviceError("an OfflineHandle takes layouts only; it has no memory and no streams")
