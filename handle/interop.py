"""Other libraries' arrays as Tensors, without a copy. Nothing here imports those libraries."""

import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from . import foreign
from .device import CPU, Device, Stream
from .dtype import DType, dtype_of_storage
from .errors import ArgumentError, ArgumentTypeError, DeviceMismatchError
from .layout import Shape, TensorLayout, alignment_of
from .tensor import Tensor


def is_torch_tensor(array: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def any_torch(arrays: Iterable[object]) -> bool:
    if torch := sys.modules.get("torch"):
        for array in arrays:
            if isinstance(array.owner if type(array) is Tensor else array, torch.Tensor):
                return True
    return False


def any_loan(tensors: Iterable[Tensor]) -> bool:
    return any(type(tensor.owner) is foreign.Loan for tensor in tensors)


def is_cupy_array(array: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


@lru_cache(maxsize=1024)
def _layout(shape: Shape, strides: Shape | None, storage: object, label: DType | None, alignment: int) -> TensorLayout:
    dtype = dtype_of_storage(str(storage).removeprefix("torch."), label)
    if strides is not None and isinstance(storage, np.dtype):
        if any(step % storage.itemsize for n, step in zip(shape, strides, strict=True) if n > 1):
            raise ArgumentError(f"strides are {strides} bytes; they must be multiples of the size of {dtype}")
        strides = tuple(step // storage.itemsize for step in strides)
    return TensorLayout(shape, dtype, strides, alignment)


def _torch_device(array: Any) -> Device:
    if array.is_cuda:
        return Device("cuda", array.get_device())
    if not array.is_cpu:
        raise DeviceMismatchError(f"the array is on {array.device}; only CPU and CUDA memory is taken")
    return CPU


def device_of(array: Any) -> Device:
    """Of anything that `as_tensor` takes, whatever its dtype."""
    if is_torch_tensor(array):
        return _torch_device(array)
    if isinstance(array, np.ndarray):
        return CPU
    return Device("cuda", array.data.device_id) if is_cupy_array(array) else as_tensor(array).device


def as_tensor(array: Any, label: DType | None = None, stream: Stream | None = None) -> Tensor:
    """View an array. One of another library than NumPy, CuPy or torch has its pending work ordered before `stream`."""
    if label is not None and not isinstance(label, DType):
        raise ArgumentTypeError(f"dtype is {label!r}; it must be an oprkit dtype, such as oprkit.QuantizedS8(0.1)")
    if isinstance(array, Tensor):
        if label is None:
            return array
        return array.view(TensorLayout(array.shape, dtype_of_storage(array.dtype.storage.name, label), array.strides))
    owner, readonly = array, False
    strides: Shape | None
    if isinstance(array, bytearray | memoryview):
        array = owner = np.asarray(array)
    if is_torch_tensor(array):
        if array.layout is not sys.modules["torch"].strided or array.is_nested or array.is_neg():
            raise ArgumentTypeError("a sparse, nested or lazily negated torch tensor has no plain strided memory")
        # An alias keeps the memory alive even if the caller's tensor is later pointed at other storage.
        device, owner = _torch_device(array), array.detach()
        ptr, shape, strides, storage = array.data_ptr(), array.shape, array.stride(), array.dtype
        if not ptr and array.numel():
            raise ArgumentTypeError("a torch tensor has no memory; it is a lazy zero, or its storage was freed")
    elif isinstance(array, np.ndarray):
        device, readonly = CPU, not array.flags.writeable
        ptr, shape, strides, storage = array.ctypes.data, array.shape, array.strides, array.dtype
    elif is_cupy_array(array):
        device = Device("cuda", array.data.device_id)
        ptr, shape, strides, storage = array.data.ptr, array.shape, array.strides, array.dtype
    else:
        ptr, shape, strides, storage, device, owner, readonly = foreign.export(array, stream)
    return Tensor(ptr, _layout(shape, strides, storage, label, alignment_of(ptr)), device, owner, readonly)
