"""Rounding to quantised integers, for the `naive` algorithms."""

import numpy as np

from ...handle.dtype import DType
from ...handle.tensor import Array, Tensor


def round_and_saturate(steps: Array, dtype: DType) -> Array:
    """To the nearest whole step, with ties away from zero, and then past the zero point. NaN becomes real zero."""
    wide, limits = steps.astype(np.float64), np.iinfo(dtype.storage)
    whole = np.trunc(wide)
    rounded = np.nan_to_num(whole + np.copysign(np.abs(wide - whole) >= 0.5, wide)) + dtype.zero_point
    return np.asarray(rounded.clip(limits.min, limits.max), dtype.storage)


def in_float32(tensor: Tensor) -> Array:
    """Its real values, rounded as a kernel's are."""
    dtype = tensor.dtype
    return np.asarray((tensor.numpy().astype(np.float32) - np.float32(dtype.zero_point)) * np.float32(dtype.unit))


def as_stored(values: Array, dtype: DType) -> Array:
    """Real values in any dtype of floats or quantised integers. The division is in their own precision."""
    if dtype.is_quantized:
        return round_and_saturate(np.asarray(values / values.dtype.type(dtype.unit)), dtype)
    return values.astype(np.float32).astype(dtype.storage)
