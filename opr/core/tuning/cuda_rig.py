"""The Rig of a GPU: its own stream, memory outside any pool, and times with a cold L2."""

import sys
import time
from functools import cache, cached_property
from typing import Any

from ....handle.base import Launch
from ....handle.cuda import memory, nvrtc
from ....handle.cuda.driver import api, checked, context_of
from ....handle.cuda.handle import CudaHandle
from ....handle.cuda.launch import keep_stream
from ....handle.dtype import uint8
from ....handle.layout import TensorLayout
from ....handle.registry import registry
from ....handle.tensor import Tensor
from .rig import Rig

_BYTES_A_MICROSECOND = 3e6  # about the most that any GPU writes
_MOST_FLUSHES = 50


class _Allocation:
    def __init__(self, ordinal: int, size: int) -> None:
        context = context_of(ordinal)
        with context:
            result = api().cuMemAlloc(max(size, 1))
        if result[0] == api().CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError(f"cuda:{ordinal} has no {size} bytes free")
        pointer = checked(result)
        self.ptr = int(pointer)
        context.release_with(self, lambda: api().cuMemFree(pointer))


@cache
def _stream_of(ordinal: int) -> Any:
    """An algorithm's kernels overlap on it as they do in a graph, which can decide between configurations."""
    with context_of(ordinal):
        stream = sys.modules["cupy"].cuda.Stream(non_blocking=True)
    keep_stream(stream.ptr, stream)
    return stream


class CudaRig(Rig):
    settling_microseconds = 150_000
    _handle: CudaHandle
    _flushed: Tensor | None = None
    _host_microseconds = 0.0

    def device_name(self) -> str:
        return f"{self._handle.gpu.name}, {self._handle.gpu.sm_count} SMs"

    def versions(self) -> dict[str, str]:
        found = {name: str(version() or "absent") for name, version in registry.libraries.items()}
        return {"driver": str(checked(api().cuDriverGetVersion())), "NVRTC": nvrtc.version(), **found}

    def is_capturing(self, stream: object) -> bool:
        # A query on layouts does not say whose stream the call will use.
        handle, torch = self._handle, sys.modules.get("torch")
        streams = {handle.launch_stream(stream, ()).pointer, handle._stream_address(follows_torch=False)}
        if torch and torch.cuda.is_initialized():
            streams.add(handle._stream_address(follows_torch=True))
        with handle.activate():
            # An error means that another stream is capturing, on which the default one depends.
            return any(any(api().cuStreamIsCapturing(pointer)) for pointer in streams)

    def fill(self, tensor: Tensor, byte: int) -> None:
        low, size = tensor.layout.span.low, tensor.layout.nbytes
        self.run(lambda stream: checked(api().cuMemsetD8Async(tensor.ptr + low, byte, size, stream)))

    def copy(self, target: Tensor, source: Tensor) -> None:
        memory.copy_span(target, source)

    def run(self, launch: Launch) -> None:
        context_of(self._handle.device.ordinal).synchronize()
        with self._handle.activate():
            start = time.perf_counter()
            launch(self._stream.ptr)
            self._host_microseconds = 1e6 * (time.perf_counter() - start)
            checked(api().cuStreamSynchronize(self._stream.ptr))

    def microseconds(self, launch: Launch) -> float:
        """The flushes of L2 last as long as the host took to queue the last launch, so its cost is left out."""
        driver, stream, size = api(), self._stream.ptr, 2 * self._l2_bytes
        self._flushed = self._flushed or self._allocate(size)
        flushes = min(2 + int(self._host_microseconds * _BYTES_A_MICROSECOND / size), _MOST_FLUSHES)
        with self._handle.activate():
            before, after = self._events
            for _ in range(flushes):
                checked(driver.cuMemsetD8Async(self._flushed.ptr, 0, size, stream))
            before.record(self._stream)
            start = time.perf_counter()
            launch(stream)
            self._host_microseconds = 1e6 * (time.perf_counter() - start)
            after.record(self._stream)
            after.synchronize()
            return float(1e3 * sys.modules["cupy"].cuda.get_elapsed_time(before, after))

    def release(self) -> None:
        self._flushed = None

    @property
    def _stream(self) -> Any:
        return _stream_of(self._handle.device.ordinal)

    @cached_property
    def _l2_bytes(self) -> int:
        """The device's own, which a posing handle does not tell."""
        return context_of(self._handle.device.ordinal).attribute("L2_CACHE_SIZE")

    @cached_property
    def _events(self) -> list[Any]:
        return [sys.modules["cupy"].cuda.Event() for _ in range(2)]

    def _allocate(self, size: int) -> Tensor:
        block = _Allocation(self._handle.device.ordinal, size)
        return Tensor(block.ptr, TensorLayout((size,), uint8), self._handle.device, block)
