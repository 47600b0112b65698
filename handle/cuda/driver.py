"""The CUDA driver: checked calls, and contexts."""

import ctypes
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn

from ..errors import DeviceError

LEGACY_STREAM = 1
"""It and 0 are the addresses of the default stream that all threads share. It cannot be captured."""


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


class _StreamQueries(threading.local):
    """Launches make these, so all is ready but the call."""

    def __init__(self) -> None:
        self.status, self.identity = (ctypes.c_int * 1)(), (ctypes.c_uint64 * 1)()
        self.get_status, self.get_identity = quick_library().cuStreamIsCapturing, quick_library().cuStreamGetId
        self.get_status.argtypes = self.get_identity.argtypes = (ctypes.c_void_p, ctypes.c_void_p)


_stream_queries = cache(_StreamQueries)


def is_capturing(stream: int) -> bool:
    if stream <= LEGACY_STREAM:
        return False
    queries = _stream_queries()
    if code := queries.get_status(stream, status := queries.status):
        raise_error(code)
    return bool(status[0])


def stream_id(stream: int) -> int:
    """A number that no other stream of this process has had, or will. The stream must not be capturing."""
    queries = _stream_queries()
    if code := queries.get_identity(stream, identity := queries.identity):
        raise_error(code)
    return int(identity[0])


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

    @contextmanager
    def beside_captures(self) -> Iterator[None]:
        """Like `with`, and allows the calls that would otherwise invalidate a graph capture, such as freeing memory."""
        exchange = self._driver.cuThreadExchangeStreamCaptureMode
        with self:
            _, mode = exchange(self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                yield
            finally:
                exchange(mode)

    def release_with(self, owner: object, release: Callable[[], object]) -> None:
        """Call `release` when `owner` is collected, which may be during a graph capture."""

        def release_safely() -> None:
            with self.beside_captures():
                release()

        weakref.finalize(owner, release_safely).atexit = False


context_of = cache(Context)
