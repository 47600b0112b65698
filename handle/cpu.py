"""The CPU handle."""

from collections.abc import Iterable

import numpy as np

from .base import Handle
from .device import CPU
from .layout import MAX_ALIGNMENT, round_up
from .tensor import Tensor


class CpuHandle(Handle):
    def __init__(self) -> None:
        super().__init__(CPU)

    def clear(self, tensor: Tensor) -> None:
        tensor.numpy()[...] = 0

    def synchronize(self) -> None:
        """Nothing is ever pending on the CPU."""

    def _allocate_bytes(self, size: int, stream: object, arrays: Iterable[object]) -> tuple[int, object, None]:
        if size >= 2**62:  # NumPy would call it a ValueError
            raise MemoryError(f"{size} bytes cannot be allocated")
        memory = np.empty(size + MAX_ALIGNMENT, np.uint8)
        return round_up(memory.ctypes.data, MAX_ALIGNMENT), memory, None
