"""A GPU that runs as an older one would."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..functional.calls import fresh_gpu_handles
from ..handle.create import driver_version, making_gpu_handles, opening
from ..handle.cuda import nvrtc
from ..handle.cuda.handle import CudaHandle
from ..handle.cuda.kernel import Kernel
from ..handle.device import CPU, Device, parse_device
from ..handle.errors import ArgumentError, ArgumentTypeError, DeviceError
from .gpus import gpu_of, pose
from .posed_kernel import load_posed_kernel


class PosingHandle(CudaHandle):
    """A `CudaHandle` that makes the GPU behave as an older model, to test that model's code paths.

    It chooses algorithms as on `target`, and runs that GPU's PTX within that GPU's shared memory. Algorithms that need
    a vendor library are unavailable on it, as they would run the real GPU's kernels.

    Args:
        target: "sm_80", "sm_86", "sm_89", "sm_90", "sm_100" or "sm_120".
        device: The real GPU.
        stream: As for `create_handle`.
        real_size: Keep the real GPU's SM count, L2 size and blocks per SM, so that launches fill it. By default the SM
            count and L2 size are the target's.

    Raises:
        UnknownNameError: `target` is none of those GPUs.
        ArgumentError: The device cannot run the target's PTX, or has less shared memory or fewer SMs than it needs.
        DeviceError: The GPU cannot be opened, or NVRTC is newer than the driver.
    """

    is_posing = True

    def __init__(self, target: str, device: object = "cuda", *, stream: object = None, real_size: bool = False) -> None:
        _check_pose(target, real_size)
        if (place := parse_device(device)) == CPU:
            raise ArgumentError(f"device is {device!r}; only a GPU can pose as {target}")
        with opening(place):
            super().__init__(place, stream)
        self.gpu = pose(self.gpu, gpu_of(target), real_size)
        _require_readable_ptx()

    def _load_kernel(self, path: Path, entry: str, declarations: str) -> Kernel:
        return load_posed_kernel(path, entry, self.gpu, declarations, self.device.ordinal)


@contextmanager
def posing_as(target: str, *, real_size: bool = False) -> Iterator[None]:
    """A context manager within which every new GPU handle is a `PosingHandle` for `target`.

    It applies in every thread, to `create_handle` and to the handles of `oprkit.functional` and `oprkit.torch`, which
    get new ones. Handles that were created before it are unaffected.
    """
    _check_pose(target, real_size)

    def make(device: Device, stream: object) -> PosingHandle:
        return PosingHandle(target, device, stream=stream, real_size=real_size)

    with making_gpu_handles(make), fresh_gpu_handles():
        yield


def _check_pose(target: object, real_size: object) -> None:
    gpu_of(target)
    if not isinstance(real_size, bool):
        raise ArgumentTypeError(f"real_size is {real_size!r}; it must be True or False")


def _require_readable_ptx() -> None:
    """A driver loads the cubins of a later minor release, but not its PTX."""
    major, rest = divmod(driver_version() or 0, 1000)
    if nvrtc.release() > (major, rest // 10):
        raise DeviceError(
            f"posing needs an NVRTC that is no newer than the driver's CUDA {major}.{rest // 10}, as the driver "
            f"compiles its PTX; it is {nvrtc.version()}"
        )
