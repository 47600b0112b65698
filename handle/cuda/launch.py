"""A kernel's launch with its parameters packed."""

import ctypes
from collections.abc import Callable, Mapping
from functools import partial

from ..base import Launch
from ..launches import parts_of
from ..layout import round_up
from .driver import LEGACY_STREAM, is_capturing, library, raise_error
from .params import Scalar, StructLayout, Symbols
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
_GEOMETRY, _PARAMS_AT = Scalar("I", 7), round_up(ctypes.sizeof(_Config), 64)
_STREAM_WORD = _Config.stream.offset // 8


_lasting_streams: dict[int, object] = {}


def keep_stream(pointer: int, owner: object) -> None:
    """For good, so that kernels may start early on it."""
    _lasting_streams[pointer] = owner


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
        self._stream_state, self._starts_early = stream_state, starts_early
        self._buffer = bytearray(_PARAMS_AT + round_up(params.size, 8))
        self.memory, self.words = memoryview(self._buffer), memoryview(self._buffer).cast("Q")
        """The launch's configuration, then its parameters."""
        self.symbols: Symbols = []
        _GEOMETRY.pack(self._buffer, 0, geometry, self.symbols)
        params.pack(
            self._buffer, _PARAMS_AT, fields if stream_state is None else {**fields, "state": None}, self.symbols
        )
        offset, state = params.fields.get("state", (0, None))
        has_state = isinstance(state, StructLayout) and state.name == "StreamState"
        self._state_word = (_PARAMS_AT + offset) // 8 if has_state else None
        self._config, self._function = _Config.from_buffer(self._buffer), function
        self._config.attributes = ctypes.addressof(_START_EARLY)
        # The driver reads the struct through an array of one pointer.
        pointers = (ctypes.c_void_p * 1)(ctypes.addressof(self._config) + _PARAMS_AT)
        arguments = ctypes.byref(self._config), ctypes.c_void_p(function), pointers, None
        self._launch = partial(library().cuLaunchKernelEx, *arguments)
        self._aim(0)

    def describe(self) -> tuple[object, ...]:
        """All that it does, before its first call."""
        return self._function, bytes(self._buffer), self._stream_state, self._starts_early

    def __call__(self, stream: int) -> None:
        # Only of the default stream does the address tell all. Another may have begun a capture, or be a new one.
        state = self._aim(stream) if stream or self.words[_STREAM_WORD] else None
        if code := self._launch():
            raise_error(code)
        if type(state) is BorrowedState:
            state.give_back(stream)

    def _aim(self, stream: int) -> StreamState | None:
        words, state = self.words, None
        words[_STREAM_WORD] = LEGACY_STREAM  # until the rest is written, in case of an interrupt
        if self._stream_state is not None and (at := self._state_word) is not None:
            words[at], words[at + 1] = state = self._stream_state(stream)
        if self._starts_early:
            # Any other stream may be destroyed while such launches are queued on it, and that hangs the GPU.
            may_capture = state is None or type(state) is BorrowedState
            is_lasting = stream <= LEGACY_STREAM or stream in _lasting_streams
            self._config.attribute_count = is_lasting or (may_capture and is_capturing(stream))
        words[_STREAM_WORD] = stream
        return state


def count_sequences_from(launch: Launch, first: int) -> Launch:
    """For a launch on part of a batch, so that its faults name the sequences of the whole."""
    for part in parts_of(launch):
        if isinstance(part, KernelLaunch) and part._state_word is not None:
            part.words[part._state_word + 2] += int(first)
    return launch


def has_only_kernels(launch: Launch) -> bool:
    return all(type(part) is KernelLaunch for part in parts_of(launch))
