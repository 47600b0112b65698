"""What a kernel finds in its `StreamState`: where to report faults, and work counters that are its alone.

Launches on one stream run in order, so they share that stream's counters. A captured launch has its own, because
nothing says where its graph will be replayed, or beside what.
"""

import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from .driver import LEGACY_STREAM, is_capturing, stream_id
from .lasting import Slots, lasting_memory
from .retention import retention_of

COUNTERS = 1024
"""The number of int32 work counters in a kernel's `state.counters`. They start at zero, and must be left so."""
_SETS_A_BLOCK = 512
# Nothing tells when a stream is gone. So past this many, a launch borrows counters until it has run.
_STREAMS_WITH_OWN_COUNTERS = 1024


class StreamState(NamedTuple):
    faults: int
    """The address of the handle's FaultRecord."""
    counters: int
    """The address of COUNTERS int32 words, zero at every launch: a kernel that counts in one leaves it zero."""


class BorrowedState(StreamState):
    give_back: Callable[[int], None]
    """To be called with the stream, after the launch."""


class _Loan:
    """Its counters go back when it is dropped."""


class _Counters:
    """Of one GPU, for all its handles."""

    def __init__(self, ordinal: int) -> None:
        self.sets = Slots(lasting_memory(ordinal).on_device, 4 * COUNTERS, _SETS_A_BLOCK)
        self._retention = retention_of(ordinal)
        self._by_stream: dict[int | None, int] = {None: self.sets.take()}

    def of_stream(self, identity: int | None) -> int | None:
        """None is the identity of the legacy default stream."""
        if identity not in self._by_stream and len(self._by_stream) < _STREAMS_WITH_OWN_COUNTERS:
            self._by_stream.setdefault(identity, self.sets.take())
        return self._by_stream.get(identity)

    def give_back_after_use(self, address: int, stream: int) -> None:
        self._retention.keep(stream, loan := _Loan())
        weakref.finalize(loan, self.sets.give_back, address).atexit = False


_counters_of = cache(_Counters)


class StreamStates:
    """Of one handle."""

    def __init__(self, ordinal: int, faults: int) -> None:
        self._counters, self._faults = _counters_of(ordinal), faults
        self._by_stream: dict[int | None, StreamState] = {}

    def for_launch(self, stream: int) -> StreamState:
        """The device must be current."""
        if stream <= LEGACY_STREAM:
            identity = None
        elif is_capturing(stream):
            return self._borrow()
        else:
            # Not its address: all threads' default streams have the same, and a new stream may take an old one's.
            identity = stream_id(stream)
        return self._by_stream.get(identity) or self._meet(identity)

    def _meet(self, identity: int | None) -> StreamState:
        if (counters := self._counters.of_stream(identity)) is None:
            return self._borrow()
        return self._by_stream.setdefault(identity, StreamState(self._faults, counters))

    def _borrow(self) -> StreamState:
        state = BorrowedState(self._faults, self._counters.sets.take())
        state.give_back = partial(self._counters.give_back_after_use, state.counters)
        return state
