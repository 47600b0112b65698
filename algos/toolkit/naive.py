"""The base of every `naive` algorithm."""

from abc import abstractmethod
from functools import partial
from typing import Any

import numpy as np

from ...handle.attribute import Attribute
from ...handle.tensor import Array, Tensor
from ...opr.core.algorithm import Algorithm, Args, Binder, P, Tensors

NAIVE_PRIORITY = 100


def real_values(tensor: Tensor) -> Array:
    """As float64, with a quantised dtype's scale and zero point applied."""
    return (tensor.numpy().astype(np.float64) - tensor.dtype.zero_point) * tensor.dtype.unit


def sum_to(values: Array, shape: tuple[int, ...]) -> Array:
    """The gradient of broadcasting `shape` to that of `values`."""
    padded = (1,) * (values.ndim - len(shape)) + shape
    return np.asarray(values.sum(tuple(axis for axis, n in enumerate(padded) if n == 1)).reshape(shape))


class NaiveAlgorithm(Algorithm[P]):
    """Plain NumPy in float64, rounded once at the end. Every other algorithm is tested against it."""

    name = "naive"
    attribute = Attribute.NAIVE | Attribute.REPRODUCIBLE | Attribute.EXACT

    @abstractmethod
    def compute(self, args: Args[P], tensors: Tensors) -> None: ...

    def prepare(self, args: Args[P], config: Any) -> Binder:
        def launch(tensors: Tensors, stream: int) -> None:
            # Infinities and NaN pass through silently, as they do in a kernel.
            with np.errstate(all="ignore"):
                self.compute(args, tensors)

        return lambda tensors, _: partial(launch, tensors)
