"""The base of every `naive` algorithm."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...handle.attribute import Attribute
from ...handle.base import Launch
from ...handle.tensor import Array, Tensor
from ...handle.workspace import WorkspaceBundle
from ...opr.core.algorithm import Algorithm, Args, Binder, P, Tensors

NAIVE_PRIORITY = 100


def real_values(tensor: Tensor) -> Array:
    """As float64, with a quantised dtype's scale applied."""
    return tensor.numpy().astype(np.float64) * (tensor.dtype.scale or 1)


def sum_to(values: Array, shape: tuple[int, ...]) -> Array:
    """The gradient of broadcasting `shape` to that of `values`."""
    padded = (1,) * (values.ndim - len(shape)) + shape
    return np.asarray(values.sum(tuple(axis for axis, n in enumerate(padded) if n == 1)).reshape(shape))


def _binder(compute: Callable[[Tensors], None]) -> Binder:
    def bind(tensors: Tensors, bundle: WorkspaceBundle) -> Launch:
        def launch(stream: int) -> None:
            # Infinities and NaN pass through silently, as they do in a kernel.
            with np.errstate(all="ignore"):
                compute(tensors)

        return launch

    return bind


class _Reference(Algorithm[P]):
    name = "naive"
    attribute = Attribute.NAIVE | Attribute.REPRODUCIBLE | Attribute.EXACT


class NaiveAlgorithm(_Reference[P]):
    """Plain NumPy in float64, rounded once at the end. Every other algorithm is tested against it."""

    @abstractmethod
    def compute(self, param: P, tensors: Tensors) -> None: ...

    def prepare(self, args: Args[P], config: Any) -> Binder:
        return _binder(partial(self.compute, args.param))


class NaiveAttentionBackward(_Reference[P]):
    """The same for attention's gradients, which have two right answers. They need attention's output: `recomputed`
    finds it again in float64, and `as given` takes the rounded one from the forward pass, as fused kernels do."""

    @abstractmethod
    def compute(self, param: P, tensors: Tensors, reads_out: bool) -> None: ...

    def configs(self, args: Args[P]) -> tuple[str, ...]:
        return ("recomputed", "as given")

    def prepare(self, args: Args[P], config: str) -> Binder:
        return _binder(partial(self.compute, args.param, reads_out=config == "as given"))
