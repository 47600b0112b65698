"""How far a result is from its reference, element by element."""

import numpy as np

from ..handle.dtype import DType, bfloat16, float16, float32
from ..handle.tensor import Array

TOLERANCES: dict[DType, float] = {float32: 2e-5, float16: 4 * 2.0**-10, bfloat16: 4 * 2.0**-7}
"""Four units in the last place for 16-bit floats. Other dtypes must match exactly."""


def relative_errors(actual: Array, expected: Array) -> Array:
    """Each difference over the larger of the expected value and the typical size of its row and of the whole.

    An element near zero is a sum of terms as large as its neighbours, so they set its scale. Infinities and NaN
    must match exactly.
    """
    actual, expected = (np.array(x, np.float64, ndmin=1) for x in (actual, expected))
    if not expected.size:
        return expected
    squares = np.square(np.where(np.isfinite(expected), expected, 0))
    scale = np.sqrt(np.maximum(np.maximum(squares, squares.mean(-1, keepdims=True)), squares.mean()))
    with np.errstate(all="ignore"):
        errors = np.abs(actual - expected) / scale
    same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return np.where(same, 0, np.where(np.isnan(errors), np.inf, errors))


def mismatches(actual: Array, expected: Array) -> Array:
    """1 where the values differ, else 0. NaN matches NaN."""
    with np.errstate(invalid="ignore"):
        return np.array((actual != expected) & ((actual == actual) | (expected == expected)), np.float64, ndmin=1)
