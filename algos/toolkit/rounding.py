"""Rounding to quantised integers, for the `naive` algorithms."""

import numpy as np

from ...handle.dtype import DType
from ...handle.tensor import Array, Tensor


def round_and_saturate(steps: Array, dtype: DType) -> Array:
    """Quantise values that are already divided by the scale, and return them in `dtype`'s integer storage type.

    They are rounded to nearest with ties away from zero, offset by the zero point, and clamped. NaN gives the zero
    point.
    """
    wide, limits = steps.astype(np.float64), np.iinfo(dtype.storage)
    whole = np.trunc(wide)
    rounded = np.nan_to_num(whole + np.copysign(np.abs(wide - whole) >= 0.5, wide)) + dtype.zero_point
    return np.asarray(rounded.clip(limits.min, limits.max), dtype.storage)


def in_float32(tensor: Tensor) -> Array:
    """Return a tensor's real values, dequantised in float32 arithmetic, so that they round as in a kernel."""
    dtype = tensor.dtype
    return np.asarray((tensor.numpy().astype(np.float32) - np.float32(dtype.zero_point)) * np.float32(dtype.unit))


def as_stored(values: Array, dtype: DType) -> Array:
    """Convert real values to the storage type of a float or quantised integer dtype (not qfloat8).

    Floats are rounded through float32. For a quantised dtype they are divided by the scale in their own precision, and
    then go through `round_and_saturate`.
    """
    if dtype.is_quantized:
        return round_and_saturate(np.asarray(values / values.dtype.type(dtype.unit)), dtype)
    return values.astype(np.float32).astype(dtype.storage)
