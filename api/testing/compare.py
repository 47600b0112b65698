"""How far a result is from its reference, element by element."""

from numbers import Real

import numpy as np

from ..handle.dtype import DType, bfloat16, float16, float32
from ..handle.errors import ArgumentError
from ..handle.tensor import Array

TOLERANCES: dict[DType, float] = {float32: 2e-5, float16: 4 * 2.0**-10, bfloat16: 4 * 2.0**-7}
"""Four units in the last place for 16-bit floats. Other dtypes must match exactly."""


def as_tolerance(value: object) -> float:
    """Under NaN or an infinity, any result would pass."""
    if not (isinstance(value, Real) and not value < 0 and value < 1e30):
        raise ArgumentError(f"tolerance is {value!r}; it must be a finite number, at least 0")
    return float(value)


def element_scales(expected: Array, floor: float = 0.0) -> Array:
    """For each element the largest of: its size, the typical size of its row or the whole, `floor`.

    An element near zero is a sum of terms as large as its neighbours, so they set its scale.
    """
    expected = np.array(expected, np.float64, ndmin=1)
    if not expected.size:
        return expected
    squares = np.square(np.where(np.isfinite(expected), expected, 0))
    largest = np.maximum(np.maximum(squares, squares.mean(-1, keepdims=True)), max(squares.mean(), floor**2))
    return np.asarray(np.sqrt(largest))


def relative_errors(actual: Array, expected: Array, floor: float = 0.0) -> Array:
    """Each difference over its element's scale. Infinities and NaN must match exactly."""
    actual, expected = (np.array(x, np.float64, ndmin=1) for x in (actual, expected))
    with np.errstate(all="ignore"):
        errors = np.abs(actual - expected) / element_scales(expected, floor)
    same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return np.where(same, 0, np.where(np.isnan(errors), np.inf, errors))


def typical_size(values: Array) -> float:
    """The root mean square of the finite values."""
    values = np.asarray(values, np.float64)
    finite = values[np.isfinite(values)]
    return float(np.sqrt(np.square(finite).sum() / max(finite.size, 1)))


def mismatches(actual: Array, expected: Array) -> Array:
    """1 where the values differ, else 0. NaN matches NaN."""
    with np.errstate(invalid="ignore"):
        return np.array((actual != expected) & ((actual == actual) | (expected == expected)), np.float64, ndmin=1)
