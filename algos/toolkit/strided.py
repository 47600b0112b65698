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


def grid_for(threads: int, gpu: Gpu) -> int:
    """Blocks of THREADS for a grid-stride loop."""
    return minimum(ceil_div(threads, THREADS), 64 * gpu.sm_count)


@dataclass(frozen=True)
class Walk:
    """A shape, and each tensor's strides along it."""

    shape: Shape
    strides: tuple[Shape, ...]

    @classmethod
    def over(cls, shape: Shape, strides: Sequence[Shape]) -> "Walk":
        """The same elements with as few axes as possible, in the first tensor's memory order."""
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
        """The others broadcast to the first."""
        shape = layouts[0].shape
        return cls.over(shape, [layout.broadcast_to(shape).strides for layout in layouts])

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def fields(self, **tensors: Tensor | None) -> dict[str, Any]:
        """The kernel's `axes` and `count`, and a TensorRef for each tensor, given in the walk's order."""
        pairs = zip(tensors.items(), self.strides, strict=True)
        refs = {name: tensor and {"data": tensor.ptr, "stride": strides} for (name, tensor), strides in pairs}
        return {"axes": {"count": len(self.shape), "size": self.shape}, "count": self.count, **refs}
