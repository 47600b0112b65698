"""All that a call's choice and launch depend on, read from its arguments as quickly as can be."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...handle.dtype import DType
from ...handle.interop import is_cupy_array, is_torch_tensor
from ...handle.layout import MAX_ALIGNMENT, TensorLayout, alignment_of
from ...handle.tensor import Tensor
from ..preprocess import Preprocessed

Form = tuple[Any, ...]
"""An argument's shape, its strides in its library's unit and its dtype's numbers; then all else but its address and
contents."""

_LOW_BITS = MAX_ALIGNMENT - 1
_ALIGNMENTS = [alignment_of(low_bits) for low_bits in range(MAX_ALIGNMENT)]


def _reader_for(value: object) -> Callable[[Any], tuple[int, Form]] | None:
    if is_torch_tensor(value):
        return _read_torch
    if is_cupy_array(value):
        return _read_cupy
    if isinstance(value, np.ndarray):
        return lambda x: (x.ctypes.data, (x.shape, x.strides, (), x.dtype, x.flags.writeable))
    if isinstance(value, Tensor):
        return _read_tensor
    if isinstance(value, Preprocessed):
        return lambda x: (0, ((), (), (), x._identity))
    if isinstance(value, DType):
        return lambda x: (0, ((), (), x.numbers, x.name))
    return (lambda x: (0, ((), (), (), x))) if isinstance(value, TensorLayout | None) else None


def _read_torch(x: Any) -> tuple[int, Form]:
    at, shape = x.data_ptr(), x.shape
    # One that has no memory must not pass for one that has.
    alignment = None if not at else _ALIGNMENTS[at & _LOW_BITS] if shape else at % x.itemsize
    return at, (shape, x.stride(), (), alignment, x.dtype, x.get_device(), x.is_neg())


def _read_cupy(x: Any) -> tuple[int, Form]:
    at, shape = x.data.ptr, x.shape
    alignment = _ALIGNMENTS[at & _LOW_BITS] if shape else at % x.itemsize
    return at, (shape, x.strides, (), alignment, x.dtype, x.data.device_id)


def _read_tensor(x: Tensor) -> tuple[int, Form]:
    layout, dtype = x.layout, x.layout.dtype
    return x.ptr, (
        layout.shape,
        layout.strides,
        dtype.numbers,
        dtype.name,
        layout.alignment,
        x.device,
        x.readonly,
        type(x.owner),
    )


readers: dict[type, Callable[[Any], tuple[int, Form]]] = {}
"""By an argument's type, what gives its address and its Form."""


def is_readable(value: object) -> bool:
    """Another library's array is not, as it must be asked for its memory on every call."""
    if (reader := readers.get(type(value)) or _reader_for(value)) is None:
        return False
    readers[type(value)] = reader
    try:
        reader(value)
    except RuntimeError:  # torch's error for a tensor without plain memory
        return False
    return True
