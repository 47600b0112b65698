"""DLPack capsules, read and written in place, because NumPy and CuPy each refuse some of our dtypes."""

import ctypes
from typing import Any, cast

from .device import CPU, Device
from .dtype import DType
from .errors import DeviceMismatchError
from .layout import Shape

VERSION = (1, 0)

_CPU, _CUDA, _PINNED_HOST = 1, 2, 3
_READ_ONLY, _IS_A_COPY = 1, 2
_UNVERSIONED = b"dltensor"
_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5}
_TYPES = {f"{kind}{bits}": (code, bits) for kind, code in _TYPE_CODES.items() for bits in (8, 16, 32, 64, 128)}
_TYPES |= {"bool": (6, 8), "float8_e4m3fn": (10, 8)}
_TYPE_NAMES = {code: name for name, code in _TYPES.items()}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    """DLManagedTensorVersioned."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _versioned(capsule: object) -> _Versioned | None:
    if _capsule_name(capsule) == _UNVERSIONED:
        return None
    return _Versioned.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))


def _contents(capsule: object) -> _DLTensor:
    if versioned := _versioned(capsule):
        return cast(_DLTensor, versioned.tensor)
    return _DLTensor.from_address(_capsule_pointer(capsule, _UNVERSIONED))


def forbids_writing(capsule: object) -> bool:
    """What is written to a producer's copy would be lost."""
    versioned = _versioned(capsule)
    return bool(versioned and versioned.flags & (_READ_ONLY | _IS_A_COPY))


def device_code(device: Device) -> tuple[int, int]:
    return (_CPU, 0) if device.kind == "cpu" else (_CUDA, device.ordinal)


def device_of(array: Any) -> Device:
    code, ordinal = array.__dlpack_device__()
    if code not in (_CPU, _CUDA, _PINNED_HOST):
        raise DeviceMismatchError(f"the array is on DLPack device type {code!r}; only CPU and CUDA memory is taken")
    return Device("cuda", ordinal) if code == _CUDA else CPU


def read(capsule: object) -> tuple[int, Shape, Shape | None, str]:
    """Pointer, shape, strides and dtype name. They are valid while the capsule lives."""
    tensor = _contents(capsule)
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None
    name = _TYPE_NAMES.get((tensor.code, tensor.bits), f"DLPack type {tensor.code} of {tensor.bits} bits")
    return tensor.data + tensor.byte_offset, tuple(tensor.shape[: tensor.ndim]), strides, name


def relabel(capsule: object, dtype: DType) -> object:
    """Give a capsule of unsigned integers its real element type."""
    tensor = _contents(capsule)
    tensor.code, tensor.bits = _TYPES[dtype.storage.name]
    return capsule
