"""A kernel's launch with its parameters packed, and moving that to other addresses."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..base import Launch
from ..launches import parts_of
from ..layout import round_up
from .driver import LEGACY_STREAM, is_capturing, library, raise_error
from .params import StructLayout
from .stream_state import BorrowedState, StreamState


class _Config(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("geometry", ctypes.c_uint * 7),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


class _Attribute(ctypes.Structure):
    """CUlaunchAttribute, with an int for its value."""

    _fields_ = (("id", ctypes.c_int64), ("value", ctypes.c_int * 16))


_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_START_EARLY = _Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,))


class KernelLaunch:
    """`geometry` is the grid, the block and the shared bytes."""

    def __init__(
        self,
        function: int,
        geometry: tuple[int, ...],
        params: StructLayout,
        fields: Mapping[str, object],
        stream_state: Callable[[int], StreamState] | None,
        starts_early: bool,
    ) -> None:
        self.kind = (function, geometry)
        self._stream_state, self._starts_early = stream_state, starts_early
        self._buffer = bytearray(round_up(params.size, 8))
        self.words = memoryview(self._buffer).cast("Q")
        params.pack(self._buffer, 0, fields if stream_state is None else {**fields, "state": None})
        offset, state = params.fields.get("state", (0, None))
        self._state_word = offset // 8 if isinstance(state, StructLayout) and state.name == "StreamState" else None
        self._config = _Config(geometry, None, ctypes.addressof(_START_EARLY))
        self._launch = library().cuLaunchKernelEx
        # The driver reads the struct through an array of one pointer.
        pointers = (ctypes.c_void_p * 1)(ctypes.addressof(ctypes.c_char.from_buffer(self._buffer)))
        self._arguments = (ctypes.byref(self._config), ctypes.c_void_p(function), pointers, None)

    def __call__(self, stream: int) -> None:
        # All that depends on the stream is written every time, so an interrupt leaves nothing half done.
        self._config.stream, state = stream, None
        if self._starts_early:
            # Any other stream may be destroyed while such launches are queued on it, and that hangs the GPU.
            self._config.attribute_count = stream <= LEGACY_STREAM or is_capturing(stream)
        if self._stream_state is not None and (at := self._state_word) is not None:
            self.words[at], self.words[at + 1] = state = self._stream_state(stream)
        if code := self._launch(*self._arguments):
            raise_error(code)
        if type(state) is BorrowedState:
            state.give_back(stream)


def count_sequences_from(launch: Launch, first: int) -> Launch:
    """For a launch on part of a batch, so that its faults name the sequences of the whole."""
    for part in parts_of(launch):
        if isinstance(part, KernelLaunch) and part._state_word is not None:
            part.words[part._state_word + 2] += first
    return launch


class AddressSlot(NamedTuple):
    """A word of a launch's parameters that is an argument's address plus an offset."""

    words: "memoryview[int]"
    position: int
    argument: int
    offset: int


def has_only_kernels(launch: Launch) -> bool:
    return all(type(part) is KernelLaunch for part in parts_of(launch))


def probe_shift(argument: int) -> int:
    """It keeps every alignment, and differs for each argument."""
    return (argument + 1) << 36


def find_address_slots(launch: Launch, shifted: Launch, addresses: Sequence[int]) -> list[AddressSlot] | None:
    """`shifted` was bound with `probe_shift` added to each address. None if they differ in more than those shifts."""
    arguments = {probe_shift(argument): argument for argument in range(len(addresses))}
    slots, pairs = [], (parts_of(launch), parts_of(shifted))
    if len(pairs[0]) != len(pairs[1]):
        return None
    for own, other in zip(*pairs, strict=True):
        if not (isinstance(own, KernelLaunch) and isinstance(other, KernelLaunch) and own.kind == other.kind):
            return None
        if own._stream_state is not None and (at := own._state_word) is not None:
            other.words[at : at + 2] = own.words[at : at + 2]
        for position, (word, moved) in enumerate(zip(own.words, other.words, strict=True)):
            if moved != word:
                if (argument := arguments.get(moved - word)) is None:
                    return None
                slots.append(AddressSlot(own.words, position, argument, word - addresses[argument]))
    return slots
