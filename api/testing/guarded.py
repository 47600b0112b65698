"""A tensor whose surroundings are watched."""

from typing import NamedTuple

import numpy as np

from ..handle.base import Handle
from ..handle.cpu import CpuHandle
from ..handle.interop import as_tensor
from ..handle.layout import MAX_ALIGNMENT, TensorLayout, round_up
from ..handle.tensor import Array

GUARD_BYTES = 4096


class Inspection(NamedTuple):
    values: Array
    changed: bool
    """Whether any element differs from what it started as."""
    stray_write: int | None
    """The first changed byte that belongs to no element, counted from the tensor's pointer."""


def _filled(size: int, byte: int) -> Array:
    buffer = CpuHandle().alloc_workspace(size).numpy()
    buffer[...] = byte
    return buffer


class GuardedTensor:
    """A tensor on the handle's device, with exactly its layout's alignment, in a buffer filled with `poison`."""

    def __init__(self, handle: Handle, layout: TensorLayout, poison: int, values: Array | None = None) -> None:
        self._layout = layout
        self._start = round_up(GUARD_BYTES - layout.span.low, MAX_ALIGNMENT) + layout.alignment % MAX_ALIGNMENT
        host = _filled(self._start + layout.span.high + GUARD_BYTES, poison)
        if values is not None:
            self._elements(host)[...] = values
        self._before = host.copy()
        self._buffer = handle.tensor(host)
        self.tensor = self._buffer.view(layout, self._start)

    def inspect(self) -> Inspection:
        after = self._buffer.numpy()
        differs = after != self._before
        owned = _filled(after.size, 0)
        self._elements(owned).view(f"i{self._layout.dtype.itemsize}")[...] = -1
        strays = np.flatnonzero(differs & (owned == 0))
        first_stray = int(strays[0]) - self._start if strays.size else None
        return Inspection(self._elements(after), bool((differs & (owned != 0)).any()), first_stray)

    def _elements(self, buffer: Array) -> Array:
        return as_tensor(buffer).view(self._layout, self._start).numpy()
