"""The few device words that a handle keeps for each stream."""

from enum import IntFlag
from typing import NamedTuple

from ..device import DEFAULT_STREAM, Device
from ..dtype import int32
from ..layout import TensorLayout
from ..tensor import Tensor
from . import memory

COUNTERS = 1024
_SLOT_WORDS = 1 + COUNTERS
# Slots are made in bulk because a stream is often first seen during graph capture, when nothing may be allocated.
_SLOTS_A_BLOCK = 512


class Fault(IntFlag):
    """Bad values that kernels report. `algos/include/params.cuh` has the same bits."""

    LENGTH = 1
    PAGE_NUMBER = 2
    CACHE_LENGTH = 4
    BEAM = 8
    SCALE = 16


FAULT_RULES = {
    Fault.LENGTH: "a length in seqlens_* or cu_seqlens_* is negative, past its tensor, or over max_seqlen_*",
    Fault.PAGE_NUMBER: "page_table or v_page_table holds a page number outside the pool",
    Fault.CACHE_LENGTH: "a length in cache_seqlens, with its new tokens, is past the cache or the rotary tables",
    Fault.BEAM: "cache_indirection holds a beam that does not exist",
    Fault.SCALE: "filter_scale holds a value that is not positive and finite",
}


class StreamState(NamedTuple):
    """Device addresses of int32 words."""

    faults: int
    """Kernels OR `Fault` bits into it."""
    counters: int
    """COUNTERS of them, zero at every launch: a kernel that counts in one leaves it zero."""


class StreamStates:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._blocks: list[Tensor] = []
        self._states: dict[int, StreamState] = {}
        self._add_block()

    def get(self, stream: int) -> StreamState:
        if stream not in self._states:
            block, slot = divmod(len(self._states), _SLOTS_A_BLOCK)
            if block == len(self._blocks):
                self._add_block()
            words = self._blocks[block][slot]
            self._states[stream] = StreamState(faults=words[0].ptr, counters=words[1].ptr)
        return self._states[stream]

    def take_faults(self) -> Fault:
        """Wait for the device, then read and clear what kernels reported."""
        faults = Fault(0)
        for block in self._blocks:
            for slot, word in enumerate(block[: len(self._states), 0].numpy().tolist()):
                if word:
                    faults |= word
                    memory.clear(block[slot, 0])
        return faults

    def _add_block(self) -> None:
        layout = TensorLayout((_SLOTS_A_BLOCK, _SLOT_WORDS), int32)
        self._blocks.append(memory.allocate(layout.nbytes, self._device, DEFAULT_STREAM).view(layout))
        memory.clear(self._blocks[-1])
