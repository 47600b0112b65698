"""GPU memory: allocation from CuPy's pool, blocking copies, and export."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..cpu import CpuHandle
from ..device import Device, Stream
from ..dtype import uint8
from ..layout import TensorLayout
from ..tensor import Tensor
from .driver import api, checked, context_of


@contextmanager
def _cupy_on(device: Device, stream: Stream | None) -> Iterator[None]:
    import cupy

    with (
        context_of(device.ordinal),
        cupy.cuda.Stream.from_external(stream) if stream else cupy.cuda.get_current_stream(),
    ):
        yield


def allocate(size: int, device: Device, stream: Stream) -> Tensor:
    """Bytes that, once dropped, the pool hands out again only for the same stream."""
    import cupy

    with _cupy_on(device, stream):
        memory = cupy.cuda.alloc(size)
    return Tensor(memory.ptr, TensorLayout((size,), uint8), device, memory, home_stream=stream)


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


def export_words(tensor: Tensor, consumer_stream: int | None) -> object:
    """A DLPack capsule of the tensor as unsigned integers."""
    import cupy

    size, low = tensor.dtype.itemsize, tensor.layout.span.low
    with _cupy_on(tensor.device, tensor.home_stream):
        memory = cupy.cuda.UnownedMemory(tensor.ptr + low, tensor.layout.nbytes, tensor, tensor.device.ordinal)
        strides = [step * size for step in tensor.strides]
        words = cupy.ndarray(tensor.shape, f"u{size}", cupy.cuda.MemoryPointer(memory, -low), strides)
        return words.__dlpack__(stream=consumer_stream)
