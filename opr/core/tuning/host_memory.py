"""Refusing to make up tensors that the host cannot hold. Linux would grant the memory, and kill the process later."""

import os
from collections.abc import Iterable

from ....handle.errors import OprkitError
from ....handle.layout import TensorLayout

_COMPUTED_BYTES = 16  # an element in float64, and one temporary


class OutOfMemoryError(OprkitError, MemoryError):
    """A problem's tensors do not fit."""


def require_host_memory(layouts: Iterable[object], computes: bool = True) -> None:
    """If it `computes` on them, the host holds all at once. Otherwise each only passes through, to the device."""
    tensors = [layout for layout in layouts if isinstance(layout, TensorLayout)]
    sizes = [max(each.nbytes, each.size * (_COMPUTED_BYTES if computes else each.dtype.itemsize)) for each in tensors]
    needed, memory = sum(sizes) if computes else max(sizes, default=0), _physical_memory()
    if needed > memory:
        largest = tensors[sizes.index(max(sizes))]
        raise OutOfMemoryError(
            f"with {largest} it needs {needed >> 30:,} GiB of host memory; the limit is this machine's "
            f"{memory / 2**30:.1f} GiB"
        )


def _physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
