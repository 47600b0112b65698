"""The CUDA driver: checked calls, and contexts."""

import ctypes
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

from ..errors import DeviceError


@cache
def api() -> Any:
    from cuda.bindings import driver

    return driver


@cache
def library() -> ctypes.CDLL:
    """For launches. The bindings convert their arguments anew each time, for about 2 µs."""
    return ctypes.CDLL("libcuda.so.1")


@cache
def quick_library() -> ctypes.PyDLL:
    """For calls too short to be worth releasing the GIL."""
    return ctypes.PyDLL("libcuda.so.1")


def raise_error(code: int) -> NoReturn:
    raise DeviceError(f"the CUDA driver reported {api().CUresult(code).name}")


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned, if it succeeded."""
    if result[0]:
        raise_error(result[0])
    return result[1] if len(result) > 1 else None


class Context:
    """A device's primary context, the one CuPy and torch use. `with` makes it current, then restores the caller's."""

    def __init__(self, ordinal: int) -> None:
        self._driver = api()
        checked(self._driver.cuInit(0))
        count = checked(self._driver.cuDeviceGetCount())
        if ordinal >= count:
            raise DeviceError(f"there is no cuda:{ordinal}; the number of GPUs here is {count}")
        self.device = checked(self._driver.cuDeviceGet(ordinal))
        self._context = checked(self._driver.cuDevicePrimaryCtxRetain(self.device))
        self.address = int(self._context)

    def __enter__(self) -> None:
        checked(self._driver.cuCtxPushCurrent(self._context))

    def __exit__(self, *exception: object) -> None:
        self._driver.cuCtxPopCurrent()

    def attribute(self, name: str) -> int:
        key = getattr(self._driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(self._driver.cuDeviceGetAttribute(key, self.device)))

    def synchronize(self) -> None:
        with self:
            checked(self._driver.cuCtxSynchronize())

    def release_with(self, owner: object, release: Callable[[], object]) -> None:
        """Call `release` when `owner` is collected. That may be during a graph capture, which freeing memory or
        unloading a module would otherwise invalidate."""
        driver = self._driver

        def release_safely() -> None:
            with self:
                _, mode = driver.cuThreadExchangeStreamCaptureMode(
                    driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
                )
                try:
                    release()
                finally:
                    driver.cuThreadExchangeStreamCaptureMode(mode)

        weakref.finalize(owner, release_safely).atexit = False


context_of = cache(Context)
