"""Element types."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import ml_dtypes
import numpy as np

from .errors import ArgumentError, ArgumentTypeError
from .symbols import example, lifted


@dataclass(frozen=True, slots=True)
class DType:
    """An element type. A quantised one stands for `stored value * scale`."""

    name: str
    storage: np.dtype[Any]
    scale: float | None = None

    @property
    def itemsize(self) -> int:
        return self.storage.itemsize

    @property
    def is_quantized(self) -> bool:
        return self.name in QUANTIZED_DTYPES

    @property
    def unit(self) -> float:
        """The real value of a stored 1."""
        return 1.0 if self.scale is None else self.scale

    def __repr__(self) -> str:
        return self.name if self.scale is None else f"{self.name}({np.float32(example(self.scale))!s})"


float32 = DType("float32", np.dtype(np.float32))
float16 = DType("float16", np.dtype(np.float16))
bfloat16 = DType("bfloat16", np.dtype(ml_dtypes.bfloat16))
int32 = DType("int32", np.dtype(np.int32))
int64 = DType("int64", np.dtype(np.int64))
uint8 = DType("uint8", np.dtype(np.uint8))
bool_ = DType("bool", np.dtype(np.bool_))

HALF_FLOATS = (float16, bfloat16)
FLOATS = (float32, *HALF_FLOATS)
PLAIN_DTYPES = {dtype.name: dtype for dtype in (*FLOATS, int32, int64, uint8, bool_)}


@lifted
def to_float32(number: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(number))


def _quantized(name: str, storage: type, scale: float) -> DType:
    if not isinstance(scale, Real):
        raise ArgumentTypeError(f"the scale of {name} is {scale!r}; it must be a number")
    rounded = to_float32(scale)
    if not 0 < rounded < math.inf:
        raise ArgumentError(f"the scale of {name} is {scale!r}; it must be positive and finite in float32")
    return DType(name, np.dtype(storage), rounded)


def QuantizedS8(scale: float) -> DType:
    """int8 with a scale."""
    return _quantized("qint8", np.int8, scale)


def QuantizedS32(scale: float) -> DType:
    """int32 with a scale."""
    return _quantized("qint32", np.int32, scale)


def QuantizedF8(scale: float) -> DType:
    """float8 (e4m3) with a scale."""
    return _quantized("qfloat8", ml_dtypes.float8_e4m3fn, scale)


QUANTIZED_DTYPES = {"qint8": QuantizedS8, "qint32": QuantizedS32, "qfloat8": QuantizedF8}
_BYTE_RELABELS = {("uint8", "qfloat8"), ("int8", "uint8")}


def dtype_of_storage(storage_name: str, label: DType | None) -> DType:
    """The dtype of an array whose library calls its elements `storage_name`, relabelled if `label` is given."""
    if label is None:
        if storage_name in PLAIN_DTYPES:
            return PLAIN_DTYPES[storage_name]
        if storage_name in ("int8", "float8_e4m3fn"):
            maker = "QuantizedS8" if storage_name == "int8" else "QuantizedF8"
            raise ArgumentTypeError(f"{storage_name} needs a scale: wrap it with handle.tensor(array, {maker}(scale))")
        raise ArgumentTypeError(f"dtype {storage_name} is not supported; use one of {', '.join(PLAIN_DTYPES)}")
    if not isinstance(label, DType):
        raise ArgumentTypeError(f"dtype is {label!r}; it must be an oprkit dtype, such as oprkit.float32")
    # CuPy has no float8, so its users hold that as bytes; and a workspace's bytes may be signed.
    if storage_name != label.storage.name and (storage_name, label.name) not in _BYTE_RELABELS:
        raise ArgumentTypeError(f"an array of {storage_name} cannot be relabelled {label}; convert it first")
    return label
