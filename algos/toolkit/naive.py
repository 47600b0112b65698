"""The base of every `naive` algorithm."""

from abc import abstractmethod
from functools import partial
from typing import Any

import numpy as np

from ...handle.attribute import Attribute
from ...handle.tensor import Array, Tensor
from ...opr.core.algorithm import Algorithm, Args, Binder, P, Tensors

NAIVE_PRIORITY = 100
"""The priority at which the built-in `naive` algorithms are registered on the CPU."""


def real_values(tensor: Tensor) -> Array:
    """Return a tensor's values as a float64 NumPy array, with a quantised dtype's scale and zero point applied."""
    return (tensor.numpy().astype(np.float64) - tensor.dtype.zero_point) * tensor.dtype.unit


def sum_to(values: Array, shape: tuple[int, ...]) -> Array:
    """Sum `values` down to `shape`, over the axes along which that broadcasts: the gradient of broadcasting."""
    padded = (1,) * (values.ndim - len(shape)) + shape
    return np.asarray(values.sum(tuple(axis for axis, n in enumerate(padded) if n == 1)).reshape(shape))


class NaiveAlgorithm(Algorithm[P]):
    """The base of an operator's CPU reference algorithm, `naive`, against which all the others are tested.

    A subclass writes `compute` in plain NumPy, by convention in float64 with one rounding at the end.
    """

    name = "naive"
    attribute = Attribute.NAIVE | Attribute.REPRODUCIBLE | Attribute.EXACT

    @abstractmethod
    def compute(self, args: Args[P], tensors: Tensors) -> None:
        """Compute the outputs, and write them in place, as in `tensors["dst"].numpy()[...] = result`.

        `tensors` has the arguments that are present, on the CPU. NumPy's floating-point warnings are off.
        """

    def prepare(self, args: Args[P], config: Any) -> Binder:
        def launch(tensors: Tensors, stream: int) -> None:
            # Infinities and NaN pass through silently, as they do in a kernel.
            with np.errstate(all="ignore"):
                self.compute(args, tensors)

        return lambda tensors, _: partial(launch, tensors)
