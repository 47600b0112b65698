"""GPU memory: allocation from CuPy's pool, blocking copies, and export."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..cpu import CpuHandle
from ..device import Device, Stream
from ..tensor import Tensor
from .driver import LEGACY_STREAM, api, checked, context_of, is_capturing
from .retention import retention_of


@contextmanager
def _cupy_on(device: Device, stream: Stream | None) -> Iterator[None]:
    import cupy

    with (
        context_of(device.ordinal),
        cupy.cuda.Stream.from_external(stream) if stream else cupy.cuda.get_current_stream(),
    ):
        yield


def allocate_on_current_stream(size: int, ordinal: int) -> Any:
    """A pointer into CuPy's pool, on the current device. Once it is dropped, the pool hands it out again only for the
    same stream. The pool knows nothing of graphs, so what is allocated during a capture stays with the graph."""
    cupy = sys.modules["cupy"]
    memory = cupy.cuda.alloc(size)
    retention_of(ordinal).keep_if_captured(cupy.cuda.get_current_stream().ptr, memory)
    return memory


def allocate(size: int, device: Device, stream: Stream) -> Any:
    with _cupy_on(device, stream):
        return allocate_on_current_stream(size, device.ordinal)


def copy_span(target: Tensor, source: Tensor) -> None:
    """Copy between tensors of one layout, gaps included, after all pending work and before any later work."""
    contexts = [context_of(tensor.device.ordinal) for tensor in (source, target) if tensor.device.kind == "cuda"]
    for context in contexts:
        context.synchronize()
    if source.layout.size:
        low = source.layout.span.low
        with contexts[0]:
            checked(api().cuMemcpy(target.ptr + low, source.ptr + low, source.layout.nbytes))
        contexts[0].synchronize()


def clear(tensor: Tensor) -> None:
    context = context_of(tensor.device.ordinal)
    context.synchronize()
    with context:
        checked(api().cuMemsetD8(tensor.ptr, 0, tensor.layout.nbytes))
    context.synchronize()


def download(tensor: Tensor) -> Tensor:
    return CpuHandle().tensor(tensor)


def as_cupy(tensor: Tensor, storage: object) -> Any:
    """A CuPy view, whose elements are of `storage`."""
    import cupy

    size, low = tensor.dtype.itemsize, tensor.layout.span.low
    memory = cupy.cuda.UnownedMemory(tensor.ptr + low, tensor.layout.nbytes, tensor, tensor.device.ordinal)
    strides = [step * size for step in tensor.strides]
    return cupy.ndarray(tensor.shape, storage, cupy.cuda.MemoryPointer(memory, -low), strides)


def export_words(tensor: Tensor, consumer_stream: int | None) -> object:
    """A DLPack capsule of the tensor as unsigned integers."""
    with _cupy_on(tensor.device, tensor.home_stream):
        return as_cupy(tensor, f"u{tensor.dtype.itemsize}").__dlpack__(stream=consumer_stream)


def device_at(pointer: int) -> Device:
    """Where CUDA memory is. An empty array has no address, and is taken to be on CuPy's current device."""
    import cupy

    if not pointer:
        return Device("cuda", cupy.cuda.runtime.getDevice())
    return Device(
        "cuda",
        checked(api().cuPointerGetAttribute(api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, pointer)),
    )


def order_streams(device: Device, earlier: int, later: int) -> None:
    """Make what is queued on `later` from now on wait for what has been queued on `earlier`. A capture cannot wait
    for work outside it, which must have ended before its graph is replayed."""
    driver = api()
    if (earlier or LEGACY_STREAM) != (later or LEGACY_STREAM):
        with context_of(device.ordinal):
            if is_capturing(later) and not is_capturing(earlier):
                return
            event = checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
            checked(driver.cuEventRecord(event, earlier))
            checked(driver.cuStreamWaitEvent(later, event, 0))
            driver.cuEventDestroy(event)
