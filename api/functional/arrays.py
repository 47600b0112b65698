"""New arrays of the caller's kind."""

import sys
from functools import cache
from typing import Any

import numpy as np

from ..handle.base import Handle
from ..handle.cuda.memory import allocate_on_current_stream
from ..handle.dtype import DType
from ..handle.interop import is_cupy_array, is_torch_tensor
from ..handle.layout import Shape, TensorLayout
from ..opr.core.call import Allocator, Maker, allocate_tensors


def allocator_for(like: object) -> Allocator:
    """That of `like`'s library. Other DLPack libraries get Tensors."""
    if is_torch_tensor(like):
        return allocate_torch
    return (
        _allocate_numpy if isinstance(like, np.ndarray) else _allocate_cupy if is_cupy_array(like) else allocate_tensors
    )


@cache
def _torch_options(device: object, storage: np.dtype[Any]) -> tuple[Any, ...]:
    torch = sys.modules["torch"]
    return torch.empty_strided, getattr(torch, storage.name), torch.device(str(device))


def allocate_torch(handle: Handle, shape: Shape, strides: Shape, dtype: DType) -> Maker:
    empty, kind, device = _torch_options(handle.device, dtype.storage)
    return lambda stream, arguments: (array := empty(shape, strides, dtype=kind, device=device), array.data_ptr())


def _allocate_numpy(handle: Handle, shape: Shape, strides: Shape, dtype: DType) -> Maker:
    layout = TensorLayout(shape, dtype, strides)
    return lambda stream, arguments: ((tensor := handle.empty(layout)).numpy(), tensor.ptr)


def _allocate_cupy(handle: Handle, shape: Shape, strides: Shape, dtype: DType) -> Maker:
    cupy, ordinal, size = sys.modules["cupy"], handle.device.ordinal, TensorLayout(shape, dtype, strides).nbytes

    def make(stream: object, arguments: object) -> tuple[Any, int]:
        with cupy.cuda.Device(ordinal):
            memory = allocate_on_current_stream(size, ordinal)
            return cupy.ndarray(shape, dtype.storage, memory, [step * dtype.itemsize for step in strides]), memory.ptr

    return make
