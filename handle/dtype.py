"""Element types."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import ml_dtypes
import numpy as np

from .errors import ArgumentError, ArgumentTypeError
from .symbols import Symbol, example, lifted


@dataclass(frozen=True, slots=True)
class DType:
    """An element type. A quantised one represents the real value `(stored - zero_point) * scale`.

    Use the constants, such as `float16`, and the functions, such as `QuantizedS8`, rather than this constructor.
    Quantised dtypes are equal only if their scales and zero points are.

    Attributes:
        name: "float32", "float16", "bfloat16", "int32", "int64", "uint8" or "bool"; or, if quantised, "qint8",
            "quint8", "qint32" or "qfloat8".
        storage: The NumPy dtype of the stored values.
        scale: The quantisation scale, or None if it is not quantised.
        zero_point: The stored value that represents 0.
        numbers: `(scale, zero_point)`, or `()` if it is not quantised. Kernels take these at run time.
    """

    name: str
    storage: np.dtype[Any]
    scale: float | None = None
    zero_point: int = 0
    numbers: tuple[Any, ...] = field(init=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "numbers", () if self.scale is None else (self.scale, self.zero_point))

    def with_numbers(self, numbers: Sequence[Any]) -> "DType":
        """Return the same type with another `(scale, zero_point)`. They are neither checked nor rounded."""
        return DType(self.name, self.storage, *numbers)

    @property
    def itemsize(self) -> int:
        """The size of an element in bytes."""
        return self.storage.itemsize

    @property
    def is_quantized(self) -> bool:
        """Whether it is one of the quantised types, which have a scale."""
        return self.name in QUANTIZED_DTYPES

    @property
    def unit(self) -> float:
        """The real value of one step of the stored value: `scale`, or 1.0 if it is not quantised."""
        return 1.0 if self.scale is None else self.scale

    def __repr__(self) -> str:
        if self.scale is None:
            return self.name
        zero_point = f", {self.zero_point}" if self.name == "quint8" or example(self.zero_point) else ""
        return f"{self.name}({np.float32(example(self.scale))!s}{zero_point})"


float32 = DType("float32", np.dtype(np.float32))
"""IEEE single precision."""
float16 = DType("float16", np.dtype(np.float16))
"""IEEE half precision."""
bfloat16 = DType("bfloat16", np.dtype(ml_dtypes.bfloat16))
"""16-bit floats with float32's range. In NumPy they are `ml_dtypes.bfloat16`."""
int32 = DType("int32", np.dtype(np.int32))
"""Signed 32-bit integers, as for sequence lengths and page tables."""
int64 = DType("int64", np.dtype(np.int64))
"""Signed 64-bit integers."""
uint8 = DType("uint8", np.dtype(np.uint8))
"""Plain bytes, as for workspaces. Quantised uint8 is `Quantized8Asymm`."""
bool_ = DType("bool", np.dtype(np.bool_))
"""Booleans of one byte each."""

HALF_FLOATS = (float16, bfloat16)
"""The 16-bit float dtypes: float16 and bfloat16."""
FLOATS = (float32, *HALF_FLOATS)
"""The float dtypes without a scale: float32, float16 and bfloat16."""
FLOAT_NAMES = tuple(dtype.name for dtype in FLOATS)
PLAIN_DTYPES = {dtype.name: dtype for dtype in (*FLOATS, int32, int64, uint8, bool_)}


@lifted
def to_float32(number: float) -> float:
    """Round a number to float32, and return it as a Python float. Overflow gives an infinity."""
    with np.errstate(over="ignore"):
        return float(np.float32(number))


def _quantized(name: str, storage: type, scale: float, zero_point: int = 0) -> DType:
    if not isinstance(scale, Real):
        raise ArgumentTypeError(f"the scale of {name} is {scale!r}; it must be a number")
    rounded = to_float32(scale)
    if not 0 < rounded < math.inf:
        raise ArgumentError(f"the scale of {name} is {scale!r}; it must be positive and finite in float32")
    return DType(name, np.dtype(storage), rounded, zero_point)


def as_whole_zero_point(name: str, value: Any) -> Any:
    is_symbol, value = type(value) is Symbol, value[()] if isinstance(value, np.ndarray) else value
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise ArgumentTypeError(f"the zero point of {name} is {value!r}; it must be an integer")
    return value if is_symbol else int(value)


def _as_zero_point(name: str, value: Any, low: int) -> Any:
    whole = as_whole_zero_point(name, value)
    if not low <= whole <= low + 255:
        raise ArgumentError(f"the zero point of {name} is {whole}; it must be from {low} to {low + 255}")
    return whole


def QuantizedS8(scale: float, zero_point: int = 0) -> DType:
    """Return the int8 dtype, "qint8", whose real values are `(stored - zero_point) * scale`.

    Raises:
        ArgumentError: `scale`, which is rounded to float32, is not positive and finite; or `zero_point` is outside -128
            to 127.
        ArgumentTypeError: `scale` is not a number, or `zero_point` is not an integer.
    """
    return _quantized("qint8", np.int8, scale, _as_zero_point("qint8", zero_point, -128))


def Quantized8Asymm(scale: float, zero_point: int) -> DType:
    """Return the uint8 dtype, "quint8", whose real values are `(stored - zero_point) * scale`.

    Raises:
        ArgumentError: `scale`, which is rounded to float32, is not positive and finite; or `zero_point` is outside 0 to
            255.
        ArgumentTypeError: `scale` is not a number, or `zero_point` is not an integer.
    """
    return _quantized("quint8", np.uint8, scale, _as_zero_point("quint8", zero_point, 0))


def QuantizedS32(scale: float) -> DType:
    """Return the int32 dtype, "qint32", whose real values are `stored * scale`, as for an int8 convolution's bias.

    Raises:
        ArgumentError: `scale`, which is rounded to float32, is not positive and finite.
        ArgumentTypeError: `scale` is not a number.
    """
    return _quantized("qint32", np.int32, scale)


def QuantizedF8(scale: float) -> DType:
    """Return the float8 (e4m3fn) dtype, "qfloat8", whose real values are `stored * scale`.

    Raises:
        ArgumentError: `scale`, which is rounded to float32, is not positive and finite.
        ArgumentTypeError: `scale` is not a number.
    """
    return _quantized("qfloat8", ml_dtypes.float8_e4m3fn, scale)


QUANTIZED_DTYPES: dict[str, Callable[..., DType]] = {
    "qint8": QuantizedS8,
    "quint8": Quantized8Asymm,
    "qint32": QuantizedS32,
    "qfloat8": QuantizedF8,
}
QUANTIZED_BYTES = ("qint8", "quint8")
"""The names of the 8-bit quantised integer dtypes. Only these can have a zero point."""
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
