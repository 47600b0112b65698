"""New arrays of the caller's kind."""

import sys
from functools import cache
from typing import Any

import numpy as np

from ..handle.base import Handle
from ..handle.cuda.lasting import lasting_memory
from ..handle.cuda.memory import allocate_on_current_stream
from ..handle.dtype import DType
from ..handle.interop import is_cupy_array, is_torch_tensor
from ..opr.core.call import Allocate, Allocator, Extent, allocate_tensors, layouts_in

_SHARED_WORKSPACE_BYTES = 1 << 20


def allocator_for(like: object) -> Allocator:
    """That of `like`'s library. Other DLPack libraries get Tensors."""
    if is_torch_tensor(like):
        return allocate_torch
    return (
        _allocate_numpy if isinstance(like, np.ndarray) else _allocate_cupy if is_cupy_array(like) else allocate_tensors
    )


def allocate_torch(handle: Handle, dtype: DType) -> Allocate:
    torch = sys.modules["torch"]
    kind, device = getattr(torch, dtype.storage.name), torch.device(str(handle.device))
    # Compiled models allocate with this. It skips torch's dispatcher, which is most of the cost.
    ordinal, on_current_device = device.index, torch._C._dynamo.guards._empty_strided_cuda
    is_only_gpu = ordinal is not None and torch._C._cuda_getDeviceCount() == 1

    def allocate(extent: Extent, stream: object, arguments: object) -> tuple[Any, int]:
        if is_only_gpu or (ordinal is not None and torch._C._cuda_getDevice() == ordinal):
            array = on_current_device(extent[0], extent[1], kind)
        else:
            array = torch.empty_strided(extent[0], extent[1], dtype=kind, device=device)
        return array, array.data_ptr()

    return allocate


def allocate_torch_workspace(handle: Handle, dtype: DType) -> Allocate:
    """Launches on the default stream run in order and are never captured, so small workspaces there are one buffer."""
    allocate, ordinal = allocate_torch(handle, dtype), handle.device.ordinal
    if handle.device.kind != "cuda":
        return allocate
    current_stream, shared = sys.modules["torch"]._C._cuda_getCurrentRawStream, (None, _shared_workspace(ordinal))

    def take(extent: Extent, stream: object, arguments: Any) -> tuple[Any, int]:
        is_default = stream is None and not (handle._stream or current_stream(ordinal))
        return shared if is_default and extent[0][0] <= _SHARED_WORKSPACE_BYTES else allocate(extent, stream, arguments)

    return take


@cache
def _shared_workspace(ordinal: int) -> int:
    return lasting_memory(ordinal).on_device(_SHARED_WORKSPACE_BYTES)


def _allocate_numpy(handle: Handle, dtype: DType) -> Allocate:
    layout_of = layouts_in(dtype)
    return lambda extent, stream, arguments: ((tensor := handle.empty(layout_of(extent))).numpy(), tensor.ptr)


def _allocate_cupy(handle: Handle, dtype: DType) -> Allocate:
    cupy, ordinal, layout_of = sys.modules["cupy"], handle.device.ordinal, layouts_in(dtype)

    def allocate(extent: Extent, stream: object, arguments: object) -> tuple[Any, int]:
        with cupy.cuda.Device(ordinal):
            memory = allocate_on_current_stream(layout_of(extent).nbytes, ordinal)
            strides = [step * dtype.itemsize for step in extent[1]]
            return cupy.ndarray(extent[0], dtype.storage, memory, strides), memory.ptr

    return allocate
