"""A kernel's launch with its parameters packed, and moving that to other addresses."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..base import Launch
from ..launches import parts_of
from ..layout import round_up
from .driver import library, raise_error
from .params import StructLayout
from .stream_state import StreamState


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
        self._params, self._stream_state, self._stream = params, stream_state, -1
        self._buffer = bytearray(round_up(params.size, 8))
        self.words = memoryview(self._buffer).cast("Q")
        params.pack(self._buffer, 0, fields if stream_state is None else {**fields, "state": None})
        self._config = _Config(geometry, None, ctypes.addressof(_START_EARLY), starts_early)
        self._launch = library().cuLaunchKernelEx
        # The driver reads the struct through an array of one pointer.
        pointers = (ctypes.c_void_p * 1)(ctypes.addressof(ctypes.c_char.from_buffer(self._buffer)))
        self._arguments = (ctypes.byref(self._config), ctypes.c_void_p(function), pointers, None)

    def __call__(self, stream: int) -> None:
        if stream != self._stream:
            self.aim_at(stream)
        if code := self._launch(*self._arguments):
            raise_error(code)

    def aim_at(self, stream: int) -> None:
        if self._stream_state is not None:
            offset, state = self._params.fields["state"]
            state.pack(self._buffer, offset, self._stream_state(stream)._asdict())
        self._config.stream = self._stream = stream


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
        if own._stream != -1:
            other.aim_at(own._stream)
        for position, (word, moved) in enumerate(zip(own.words, other.words, strict=True)):
            if moved != word:
                if (argument := arguments.get(moved - word)) is None:
                    return None
                slots.append(AddressSlot(own.words, position, argument, word - addresses[argument]))
    return slots
