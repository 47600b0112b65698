"""Errors that are within the tolerance one by one, and too large or too one-sided together.

Rounding errors have no common sign, so they average out; a wrong scale or a truncation does not. Each bound therefore
starts at the tolerance, for one sample, and falls with the root of the sample count to what rounding can leave in
every element alike.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..handle.dtype import DType
from ..handle.tensor import Array
from .compare import element_scales


class Shares(NamedTuple):
    """Of the tolerance, for any number of samples."""

    mean: float
    bias: float


# A tolerance of four units in the last place leaves one for the mean and 3/4 for a bias. Equal attention weights all
# round the same way before the second product, by up to half a unit.
_SHARES_16_BIT = Shares(1 / 4, 3 / 16)
# This tolerance is for long sums, and tensor cores truncate those.
_SHARES_FLOAT32 = Shares(1 / 2, 1 / 2)
# A scale of 1/2 makes every second value a tie, and ties to even move half of those. Truncation moves one value in two.
_SHARE_OF_STEPS = 0.3


class Drift(NamedTuple):
    kind: str
    value: float
    bound: float
    samples: float

    def __str__(self) -> str:
        return (
            f"a {self.kind} of {self.value:.3g}; the bound is {self.bound:.3g} "
            f"for about {self.samples:.0f} independent samples"
        )


def float_drifts(actual: Array, expected: Array, dtype: DType, tolerance: float, floor: float) -> Iterator[Drift]:
    """Those over their bounds, among the errors that `relative_errors` measures."""
    scales, shares = element_scales(expected, floor), _SHARES_16_BIT if dtype.itemsize == 2 else _SHARES_FLOAT32
    actual, expected, counted = _in_play(actual, expected)
    errors, sizes = (actual - expected) / scales[counted], expected / scales[counted]
    if not errors.any():
        return
    weights, alike = np.square(sizes), np.ones(sizes.shape)
    if weights.any():
        # The least-squares slope. Values near zero, such as a gradient that cancels, say little about a scale.
        slope = (errors * sizes).sum() / weights.sum()
        yield from _if_over("scale error", slope, shares.bias, tolerance, expected, weights)
    yield from _if_over("mean signed error", errors.mean(), shares.bias, tolerance, expected, alike)
    yield from _if_over("mean error", np.abs(errors).mean(), shares.mean, tolerance, expected, alike)


def step_drifts(actual: Array, expected: Array) -> Iterator[Drift]:
    """The same for integers that may each be one step off."""
    actual, expected, _ = _in_play(actual, expected)
    if expected.size:
        steps = np.abs(actual - expected).mean()
        yield from _if_over("mean error, in steps,", steps, _SHARE_OF_STEPS, 1, expected, np.ones(expected.shape))


def _in_play(actual: Array, expected: Array) -> tuple[Array, Array, Array]:
    """Without the infinities, NaN and zeros that match, which would dilute an average. Also says which are left."""
    actual, expected = (np.array(x, np.float64, ndmin=1) for x in (actual, expected))
    counted = np.isfinite(expected) & ((expected != 0) | (actual != 0))
    return actual[counted], expected[counted], counted


def _if_over(
    kind: str, value: float, share: float, tolerance: float, expected: Array, weights: Array
) -> Iterator[Drift]:
    if abs(value) > share * tolerance:
        samples = _independent_samples(expected, weights)
        bound = tolerance * (share + (1 - share) / np.sqrt(samples))
        if abs(value) > bound:
            yield Drift(kind, float(value), float(bound), samples)


def _independent_samples(expected: Array, weights: Array) -> float:
    """A row shares its softmax and a column its weights, so only about the root of the count is independent. Equal
    values may all round alike, so they count as one."""
    by_value = np.bincount(np.unique(expected, return_inverse=True)[1], weights / weights.sum())
    count = weights.sum()
    return float(min(count, np.sqrt(count), 1 / np.square(by_value).sum()))
