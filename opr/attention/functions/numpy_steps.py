"""What each step means, in NumPy. Floats are float64, and integers wrap as a kernel's do."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .steps import Kind, Step

STORAGE = {Kind.BOOL: np.bool_, Kind.INT32: np.int32, Kind.INT64: np.int64, Kind.FLOAT32: np.float64}


def _integer_power(base: Any, exponent: Any) -> Any:
    # Past 63 it overflows anyway, unless the base is 0, 1 or -1, for which the exponent's parity is enough.
    bounded = np.where((exponent < 0) | (exponent > 63), 62 + (exponent & 1), exponent)
    return np.where((exponent < 0) & (base != 1) & (base != -1), 0, np.power(base, bounded))


_ON_ALL: dict[str, Callable[..., Any]] = {
    "clamp_min": np.maximum,
    "clamp_max": np.minimum,
    "sign": lambda x: (x > 0).astype(x.dtype) - (x < 0),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
}
_ON_INTEGERS: dict[str, Callable[..., Any]] = {"power": _integer_power, "remainder": lambda x, y: x - x // y * y}


def _cast(x: Any, kind: Kind) -> Any:
    if x.dtype != np.float64 or kind is Kind.BOOL:
        return x.astype(STORAGE[kind])
    limits: Any = np.iinfo(np.int32 if kind is Kind.INT32 else np.int64)
    inside = np.where(abs(x) < -float(limits.min), x, 0).astype(limits.dtype)
    return np.where(x >= -float(limits.min), limits.max, np.where(x <= limits.min, limits.min, inside))


def compute(step: Step, operands: Sequence[Any]) -> Any:
    if step.operation == "cast":
        return _cast(operands[0], step.kind)
    if step.kind is not Kind.FLOAT32 and step.operation in _ON_INTEGERS:
        return _ON_INTEGERS[step.operation](*operands)
    return (_ON_ALL.get(step.operation) or getattr(np, step.operation))(*operands)


def element_index(shape: Sequence[int], indices: Sequence[Any]) -> tuple[Any, ...]:
    """A negative index counts from the end, and one that is still outside is clamped."""
    wide = (index.astype(np.int64) for index in indices)
    return tuple(np.clip(np.where(i < 0, i + n, i), 0, n - 1) for i, n in zip(wide, shape, strict=True))


def as_float32(x: Any) -> Any:
    return np.asarray(x, np.float32).astype(np.float64)
