"""New arrays of the caller's kind."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..handle.base import Handle
from ..handle.cuda.memory import allocate_on_current_stream
from ..handle.interop import is_cupy_array, is_torch_tensor
from ..handle.layout import TensorLayout


class Maker(NamedTuple):
    make: Callable[[], Any]
    address: Callable[[Any], int]


def maker_like(like: Any, handle: Handle, layout: TensorLayout) -> Maker:
    """For arrays from the allocator of `like`'s library. Other DLPack libraries get Tensors."""
    storage = layout.dtype.storage
    if is_torch_tensor(like):
        torch = sys.modules["torch"]
        options = {"dtype": getattr(torch, storage.name), "device": like.device}
        return Maker(partial(torch.empty_strided, layout.shape, layout.strides, **options), torch.Tensor.data_ptr)
    if isinstance(like, np.ndarray):
        return Maker(lambda: handle.empty(layout).numpy(), lambda array: array.ctypes.data)
    if is_cupy_array(like):
        return Maker(partial(_cupy_array, handle.device.ordinal, layout), lambda array: array.data.ptr)
    return Maker(partial(handle.empty, layout), lambda tensor: tensor.ptr)


def _cupy_array(ordinal: int, layout: TensorLayout) -> Any:
    cupy = sys.modules["cupy"]
    strides = [step * layout.dtype.itemsize for step in layout.strides]
    with cupy.cuda.Device(ordinal):
        memory = allocate_on_current_stream(layout.nbytes, ordinal)
        return cupy.ndarray(layout.shape, layout.dtype.storage, memory, strides)
