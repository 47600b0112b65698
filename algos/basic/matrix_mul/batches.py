"""The batch axes of a matrix product, and its operands as BLAS describes them."""

from typing import NamedTuple

from ....opr.core.algorithm import Unavailable
from ....opr.core.param import INT32_MAX
from ....opr.core.rules import Layouts
from ...toolkit.strided import Walk

_MAX_BATCH = 65535


def batch_walk(layouts: Layouts) -> Walk:
    """Over c, a, b and the bias, in that order."""
    c = layouts["c"]
    batch = c.shape[:-2]
    strides = [layouts[name].broadcast_to(batch + layouts[name].shape[-2:]).strides[:-2] for name in "cab"]
    of_bias = layouts["bias"].broadcast_to(c.shape).strides[:-2] if "bias" in layouts else (0,) * len(batch)
    return Walk.over(batch, [*strides, of_bias])


class Matrix(NamedTuple):
    """As stored: `outer` dense runs of `inner` values, `leading` apart. The runs are rows, unless it is transposed."""

    inner: int
    outer: int
    leading: int
    transposed: bool
    batch_stride: int


class Matrices(NamedTuple):
    batch: int
    bias_batch_stride: int
    c: Matrix
    a: Matrix
    b: Matrix


def _matrix(shape: tuple[int, int], strides: tuple[int, int], batch_stride: int) -> Matrix | None:
    for transposed in (False, True):
        (outer, inner), (outer_step, inner_step) = (shape[::-1], strides[::-1]) if transposed else (shape, strides)
        leading = outer_step if outer > 1 else inner
        if (inner == 1 or inner_step == 1) and inner <= leading <= INT32_MAX >= outer and batch_stride >= 0:
            return Matrix(inner, outer, leading, transposed, batch_stride)
    return None


def as_matrices(layouts: Layouts) -> Matrices | Unavailable:
    walk = batch_walk(layouts)
    if len(walk.shape) > 1:
        return Unavailable("the batch axes do not merge into one evenly strided axis")
    batch, names = walk.count, (*"cab", "bias")
    batch_strides = {name: steps[0] if batch > 1 else 0 for name, steps in zip(names, walk.strides, strict=True)}
    if (bias := layouts.get("bias")) and (batch_strides["bias"] < 0 or (bias.shape[-1] > 1 and bias.strides[-1] != 1)):
        return Unavailable(f"bias is {bias}; its rows must be dense and in order")
    shapes = {name: (layouts[name].shape[-2], layouts[name].shape[-1]) for name in "cab"}
    strides = {name: (layouts[name].strides[-2], layouts[name].strides[-1]) for name in "cab"}
    rows, has_one_b = shapes["a"][0], batch_strides["b"] == batch_strides["bias"] == 0
    if has_one_b and all(batch_strides[name] == rows * strides[name][0] for name in "ca"):
        # A single tall product is faster than many short ones.
        shapes |= {name: (batch * rows, shapes[name][1]) for name in "ca"}
        batch, batch_strides = 1, dict.fromkeys(names, 0)
    matrices = []
    for name in "cab":
        matrix = _matrix(shapes[name], strides[name], batch_strides[name])
        if matrix is None or (name == "c" and matrix.transposed):
            return Unavailable(f"{name} is {layouts[name]}; it needs {'' if name == 'c' else 'columns or '}rows dense")
        matrices.append(matrix)
    if batch > _MAX_BATCH:
        return Unavailable(f"a batch of {batch} is over {_MAX_BATCH}")
    return Matrices(batch, batch_strides["bias"], *matrices)
