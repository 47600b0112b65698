"""Walking several strided tensors together, for kernels that use `Axes` and `locate_element`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...handle.cuda.handle import Gpu
from ...handle.layout import Shape, TensorLayout, ceil_div
from ...handle.symbols import minimum
from ...handle.tensor import Tensor

THREADS = 256
"""The block size that `grid_for` assumes."""


def grid_for(threads: int, gpu: Gpu) -> int:
    """Return the number of blocks of `THREADS` for a grid-stride loop over `threads` items: at most 64 for each SM."""
    return minimum(ceil_div(threads, THREADS), 64 * gpu.sm_count)


@dataclass(frozen=True)
class Walk:
    """A joint iteration over strided tensors, for kernels that use `ok::locate_element` of `<oprkit/params.cuh>`.

    Attributes:
        shape: The lengths of the axes to iterate over, outermost first.
        strides: For each tensor, its strides along those axes, in elements.
    """

    shape: Shape
    strides: tuple[Shape, ...]

    @classmethod
    def over(cls, shape: Shape, strides: Sequence[Shape]) -> "Walk":
        """Build a walk over `shape` from each tensor's strides, in the first tensor's memory order.

        Axes of length 1 are dropped, and axes that are contiguous in every tensor are merged.
        """
        axes = [(n, steps) for n, *steps in zip(shape, *strides, strict=True) if n != 1]
        merged: list[tuple[int, list[int]]] = []
        for n, steps in sorted(axes, key=lambda axis: -abs(axis[1][0])):
            if merged and merged[-1][1] == [n * step for step in steps]:
                n *= merged.pop()[0]
            merged.append((n, steps))
        sizes, columns = zip(*(merged or [(1, [1] * len(strides))]), strict=True)
        return cls(sizes, tuple(zip(*columns, strict=True)))

    @classmethod
    def over_layouts(cls, *layouts: TensorLayout) -> "Walk":
        """Like `over`, for the first layout's shape, to which the others are broadcast."""
        shape = layouts[0].shape
        return cls.over(shape, [layout.broadcast_to(shape).strides for layout in layouts])

    @property
    def count(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def fields(self, **tensors: Tensor | None) -> dict[str, Any]:
        """Return keywords for `Kernel.bind`: `axes`, `count`, and an `ok::TensorRef` under each tensor's name.

        Give the tensors in the order of `strides`. None leaves that field zero.
        """
        pairs = zip(tensors.items(), self.strides, strict=True)
        refs = {name: tensor and {"data": tensor.ptr, "stride": strides} for (name, tensor), strides in pairs}
        return {"axes": {"count": len(self.shape), "size": self.shape}, "count": self.count, **refs}
