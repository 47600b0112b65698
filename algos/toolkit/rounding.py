"""Rounding to quantised integers, for the `naive` algorithms."""

import numpy as np

from ...handle.dtype import DType
from ...handle.tensor import Array


def round_and_saturate(steps: Array, dtype: DType) -> Array:
    """To the nearest stored value, with ties away from zero. NaN becomes 0."""
    wide, limits = steps.astype(np.float64), np.iinfo(dtype.storage)
    whole = np.trunc(wide)
    rounded = whole + np.copysign(np.abs(wide - whole) >= 0.5, wide)
    return np.asarray(np.nan_to_num(rounded.clip(limits.min, limits.max)), dtype.storage)
