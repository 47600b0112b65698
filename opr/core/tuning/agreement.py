"""Whether two algorithms gave the same result, up to rounding. It must be quick on large outputs."""

import numpy as np

from ....handle.dtype import QUANTIZED_BYTES, DType, bfloat16, float16, float32
from ....handle.layout import TensorLayout
from ....handle.tensor import Array
from ..rules import Layouts

# Of a row's norm. Both sides round, on the caller's data, so these are looser than the Checker's.
_TOLERANCES: dict[DType, float] = {float32: 2e-3, float16: 0.015, bfloat16: 0.06}
_ELEMENTS_A_CHUNK = 1 << 18


def tolerance_for(layouts: Layouts) -> float:
    """That of the problem's coarsest floats."""
    return max((_TOLERANCES.get(layout.dtype, 0) for layout in layouts.values()), default=0)


def disagreement(actual: Array, expected: Array, layout: TensorLayout, tolerance: float, steps: int = 1) -> str | None:
    """`steps` are allowed between quantised bytes."""
    words = f"u{actual.itemsize}"
    if np.array_equal(actual.view(words), expected.view(words)):
        return None
    if layout.dtype in _TOLERANCES:
        error = _largest_row_error(actual, expected)
        return None if error <= tolerance else f"a row is off by {error:.2g} of its size"
    step = np.abs(actual.astype(np.float32 if actual.itemsize == 1 else np.float64) - expected).max()
    return None if step <= steps * (layout.dtype.name in QUANTIZED_BYTES) else f"an element is off by {step:g}"


def _largest_row_error(actual: Array, expected: Array) -> float:
    """Over the row's own norm or the typical one, if that is larger. Infinities and NaN must be in the same places."""
    width = expected.shape[-1] if expected.ndim else 1
    actual, expected, step = actual.reshape(-1, width), expected.reshape(-1, width), max(_ELEMENTS_A_CHUNK // width, 1)
    errors, sizes = np.empty((2, len(expected)))
    with np.errstate(all="ignore"):
        for first in range(0, len(expected), step):
            rows = slice(first, first + step)
            found, wanted = (x[rows].astype(np.float32).astype(np.float64) for x in (actual, expected))
            if not np.isfinite(wanted.sum()):
                special = ~np.isfinite(wanted)
                if not np.array_equal(found[special], wanted[special], equal_nan=True):
                    return np.inf
                found[special] = wanted[special] = 0
            found -= wanted
            errors[rows], sizes[rows] = np.vecdot(found, found), np.vecdot(wanted, wanted)
        ratios = np.where(errors == 0, 0, errors / np.maximum(sizes, sizes.mean()))
    return float(np.sqrt(np.nan_to_num(ratios.max(), nan=np.inf, posinf=np.inf)))
