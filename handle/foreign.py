"""Arrays of other libraries than NumPy, CuPy and torch, through DLPack or the CUDA array interface."""

import sys
from typing import Any, NamedTuple

import numpy as np

from . import dlpack
from .device import CPU, Device, Stream
from .errors import ArgumentTypeError, OprkitError
from .layout import Shape

# They promise their users that an array never changes, and do not say so in every export.
_LIBRARIES_OF_CONSTANTS = ("jax", "jaxlib", "tensorflow")


class Loan(NamedTuple):
    """The owner of such an array's memory. Its library knows nothing of our launches, so they must keep it alive."""

    array: object
    capsule: object = None


class Export(NamedTuple):
    ptr: int
    shape: Shape
    strides: Shape | None
    """In bytes if `storage` is a NumPy dtype, else in elements."""
    storage: object
    device: Device
    owner: Loan
    readonly: bool


def export(array: Any, stream: Stream | None) -> Export:
    """The array's pending work is ordered before `stream`, by default CuPy's current one."""
    kind = type(array)
    try:
        if hasattr(array, "__dlpack__"):
            found = _through_dlpack(array, stream)
        elif hasattr(array, "__cuda_array_interface__"):
            found = _through_interface(array, stream)
        else:
            raise ArgumentTypeError(f"a {kind.__name__} is not a Tensor or a NumPy, CuPy, torch, DLPack or CUDA array")
    except OprkitError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        if "Tracer" in kind.__name__:
            cause = "it stands for an array while JAX traces; call oprkit outside jit, grad and vmap"
        raise ArgumentTypeError(f"a {kind.__name__} gave no memory ({cause})") from error
    is_constant = kind.__module__.partition(".")[0] in _LIBRARIES_OF_CONSTANTS
    return found._replace(readonly=found.readonly or is_constant)


def _consumer(device: Device, stream: Stream | None) -> int:
    """Both protocols call the default stream 1."""
    if stream is None and (cupy := sys.modules.get("cupy")):
        return int(cupy.cuda.get_current_stream(device.ordinal).ptr) or 1
    return (stream and stream.pointer) or 1


def _through_dlpack(array: Any, stream: Stream | None) -> Export:
    device = dlpack.device_of(array)
    ordering = {} if device == CPU else {"stream": _consumer(device, stream)}
    try:
        capsule = array.__dlpack__(**ordering, max_version=dlpack.VERSION)
    except TypeError:  # the standard's way to find a producer from before DLPack 1
        capsule = array.__dlpack__(**ordering)
    return Export(*dlpack.read(capsule), device, Loan(array, capsule), dlpack.forbids_writing(capsule))


def _through_interface(array: Any, stream: Stream | None) -> Export:
    from .cuda.memory import device_at, order_streams

    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise ArgumentTypeError("a masked array has no plain strided memory")
    (ptr, readonly), strides = interface["data"], interface.get("strides")
    device, storage = device_at(ptr), np.dtype(interface["typestr"])
    if interface.get("stream") is not None:
        order_streams(device, interface["stream"], _consumer(device, stream))
    return Export(
        ptr or 0, tuple(interface["shape"]), strides and tuple(strides), storage, device, Loan(array), readonly
    )
