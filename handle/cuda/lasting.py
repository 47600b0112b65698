"""Small pieces of zeroed memory that are never freed, because a CUDA graph may use them after every owner is gone."""

import ctypes
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from typing import Any

from .driver import api, checked, context_of

_PORTABLE_AND_MAPPED = 3


class Slots:
    """Hands out addresses `size` bytes apart, from blocks of `count` that `allocate` makes."""

    def __init__(self, allocate: Callable[[int], int], size: int, count: int) -> None:
        self._allocate, self._size, self._block_bytes = allocate, size, size * count
        self._fresh: Iterator[int] = iter(())
        self._returned: list[int] = []

    def take(self) -> int:
        # Each step is atomic, so neither threads nor an interrupt can make it hand out one slot twice.
        try:
            return self._returned.pop()
        except IndexError:
            while (address := next(self._fresh, None)) is None:
                start = self._allocate(self._block_bytes)
                self._fresh = iter(range(start, start + self._block_bytes, self._size))
            return address

    def give_back(self, address: int) -> None:
        """It must hold zeros again."""
        self._returned.append(address)


class LastingMemory:
    """Of one GPU. Allocating waits for no work of the caller's, and is allowed while a graph is being captured."""

    def __init__(self, ordinal: int) -> None:
        self._context = context_of(ordinal)

    def on_device(self, size: int) -> int:
        driver = api()
        with self._context.beside_captures():
            pointer = checked(driver.cuMemAlloc(size))
            checked(driver.cuMemsetD8Async(pointer, 0, size, self._stream))
            checked(driver.cuStreamSynchronize(self._stream))
        return int(pointer)

    def on_host(self, size: int) -> int:
        """Kernels reach it at the same address."""
        with self._context.beside_captures():
            address = int(checked(api().cuMemHostAlloc(size, _PORTABLE_AND_MAPPED)))
        ctypes.memset(address, 0, size)
        return address

    @cached_property
    def _stream(self) -> Any:
        return checked(api().cuStreamCreate(api().CUstream_flags.CU_STREAM_NON_BLOCKING))


lasting_memory = cache(LastingMemory)
