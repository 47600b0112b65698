"""create_handle: the right handle for this machine."""

import ctypes
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .base import Handle
from .cpu import CpuHandle
from .cuda import nvrtc
from .cuda.driver import library
from .cuda.handle import CudaHandle
from .device import CPU, Device, parse_device
from .errors import ArgumentError, DeviceError, OprkitError

GpuMaker = Callable[[Device, object], CudaHandle]

_gpu_makers: list[GpuMaker] = []


def driver_version() -> int | None:
    """The newest CUDA that the NVIDIA driver runs, as 13000 for 13.0; None without a driver."""
    try:
        driver = library()
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value


@contextmanager
def opening(device: Device) -> Iterator[None]:
    """Around the making of a GPU's handle. Whatever is missing becomes a DeviceError that says what to install."""
    version = driver_version()
    if version is None:
        raise DeviceError(f"{device} needs an NVIDIA driver, and this machine has none")
    extra = "cuda13" if version >= 13000 else "cuda12"
    advice = f"{device} needs oprkit's {extra} extra: pip install 'oprkit[{extra}]'"
    try:
        yield
    except OprkitError:
        raise
    except Exception as error:  # packages that are missing, or are for another CUDA, raise many types
        raise DeviceError(f"{advice} ({type(error).__name__}: {error})") from error
    if nvrtc.release()[0] > version // 1000:
        raise DeviceError(f"{advice} (the driver runs CUDA {version // 1000}, and NVRTC is {nvrtc.version()})")


@contextmanager
def making_gpu_handles(make: GpuMaker) -> Iterator[None]:
    """Within it, `create_handle` calls `make` in place of CudaHandle."""
    _gpu_makers.append(make)
    try:
        yield
    finally:
        _gpu_makers.remove(make)


def _open_gpu(device: Device, stream: object) -> CudaHandle:
    with opening(device):
        return (_gpu_makers[-1] if _gpu_makers else CudaHandle)(device, stream)


def create_handle(device: object = None, *, stream: object = None) -> Handle:
    """Create a `Handle`, from which operators are made.

    Args:
        device: "cpu", "cuda" (the first GPU) or "cuda:N", or a `Device` or `torch.device`. By default the first GPU, or
            the CPU if that cannot be opened and no `stream` is given. That fallback gives a RuntimeWarning if the
            machine has an NVIDIA driver.
        stream: The handle's stream: a CuPy or torch stream, or a stream's address. By default each call uses the
            current stream of its arrays' library.

    Returns:
        A `CudaHandle` for a GPU. A CPU handle runs the NumPy reference algorithms.

    Raises:
        DeviceError: The GPU asked for does not exist, is older than sm_80, or lacks its driver or Python packages.
        ArgumentError: `device` is malformed, or the CPU is given a stream.
    """
    if device is None and stream is None:
        try:
            return _open_gpu(Device("cuda"), None)
        except DeviceError as error:
            if driver_version() is not None:
                warnings.warn(f"oprkit is running on the CPU: {error}", RuntimeWarning, stacklevel=2)
            return CpuHandle()
    wanted = parse_device("cuda" if device is None else device)
    if wanted != CPU:
        return _open_gpu(wanted, stream)
    if stream is not None:
        raise ArgumentError(f"stream is {stream!r}; a CPU handle has no streams")
    return CpuHandle()
