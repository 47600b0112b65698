"""The host's side of quantized.cuh, and what its users take."""

from ...handle.dtype import QUANTIZED_BYTES, DType, to_float32
from ...handle.symbols import lifted
from ...opr.core.takes import ZERO_POINT, Takes

WITH_ZERO_POINTS = Takes(dtypes=(..., *QUANTIZED_BYTES, ZERO_POINT))
"""A `Takes` that adds qint8 and quint8, with any zero point, to the default dtypes."""


@lifted
def _reciprocal(scale: float) -> float:
    """0 for a scale so extreme that a remainder could leave float32's range."""
    return to_float32(1 / scale) if 2**-60 < scale < 2**60 else 0.0


def steps_fields(dtype: DType) -> dict[str, float]:
    """Return a kernel's `Steps`, of quantized.cuh, for a dtype: its `scale`, `reciprocal` and `zero_point`.

    A dtype that is not quantised has scale 1. `reciprocal` is 0 for a scale outside 2^-60 to 2^60.
    """
    return {"scale": dtype.unit, "reciprocal": _reciprocal(dtype.unit), "zero_point": dtype.zero_point}
