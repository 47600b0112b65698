"""Recognising an `exec` whose layouts were seen before, so that it only sets addresses and launches."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...handle.base import Handle
from ...handle.cuda.launch import AddressSlot, find_address_slots, has_only_kernels, probe_shift
from ...handle.interop import is_cupy_array, is_torch_tensor
from ...handle.registry import registry
from ...handle.tensor import Tensor
from ..preprocess import Preprocessed
from .memos import LruCache, memos_of
from .plan import Step
from .selection import Choice

T = TypeVar("T")

_KEPT = 256
_LOW_BITS = 511  # they decide an argument's alignment, and where a workspace's first chunk starts

Reader = Callable[[Any], tuple[int, object]]
"""Gives an argument's address, and all else that `exec` reads of it apart from its contents."""


def _reader_for(value: object) -> Reader:
    if value is None:
        return lambda _: (0, None)
    if is_torch_tensor(value):
        return lambda x: (
            at := x.data_ptr(),
            (at & _LOW_BITS, x.shape, x.stride(), x.dtype, x.get_device(), x.is_neg()),
        )
    if is_cupy_array(value):
        return lambda x: (at := x.data.ptr, (at & _LOW_BITS, x.shape, x.strides, x.dtype, x.data.device_id))
    if isinstance(value, np.ndarray):
        return lambda x: (x.ctypes.data, (x.flags.writeable, x.shape, x.strides, x.dtype))
    if isinstance(value, Tensor):
        return lambda x: (x.ptr, (x.ptr & _LOW_BITS, x.layout, x.device, x.readonly, type(x.owner)))
    if isinstance(value, Preprocessed):
        return lambda x: (x._data.ptr, x._identity)
    raise TypeError("another library's array must be asked on every call")


_readers: dict[type, Reader] = {}

Signature = tuple[Hashable, tuple[int, ...]]
"""What fixes a call's problem, and its addresses in the order of its arguments."""


def signature(positional: tuple[object, ...], keywords: Mapping[str, object]) -> Signature | None:
    """None if it cannot be read quickly."""
    values = (*positional, *keywords.values())
    try:
        try:
            addresses, forms = zip(*[_readers[type(value)](value) for value in values])  # noqa: B905 (all are pairs)
        except KeyError:
            _readers.update({type(value): _reader_for(value) for value in values})
            return signature(positional, keywords)
    except (TypeError, ValueError, RuntimeError):  # the last is torch's error for a tensor without plain memory
        return None
    return (forms, *keywords), addresses


class _Pair(NamedTuple):
    """Two arguments, whose spans meet if the second's address minus the first's is between `low` and `high`."""

    written: int
    other: int
    low: int
    high: int
    accepted: int
    """That difference in the call that was checked in full, such as one on interleaved views."""


class _MovableStep:
    """A step of kernels alone. Its addresses are words of their parameters, so they can be overwritten."""

    def __init__(self, step: Step, choice: Choice, names: list[str], addresses: tuple[int, ...]) -> None:
        self._step, self._choice, self._names, self._first = step, choice, names, addresses
        self._addresses: tuple[int, ...] | None = addresses
        self._slots: list[AddressSlot] | None = None
        self._pairs: list[_Pair] = []

    def at(self, addresses: tuple[int, ...]) -> Step | None:
        if addresses == self._addresses:
            return self._step
        if self._slots is None and not self._probe():
            return None
        for written, other, low, high, accepted in self._pairs:
            if low < (distance := addresses[other] - addresses[written]) < high and distance != accepted:
                return None
        self._addresses = None  # until every word is written, in case of an interrupt
        for words, position, argument, offset in self._slots or ():
            words[position] = addresses[argument] + offset
        self._addresses = addresses
        return self._step

    def _probe(self) -> bool:
        """It waits for the first move, so that a problem that comes once does not pay for it."""
        tensors, first = dict(self._step._tensors), self._first
        places = {name: index for index, name in enumerate(self._names) if name in tensors and first[index]}
        moved = tensors | {name: replace(tensors[name], ptr=first[at] + probe_shift(at)) for name, at in places.items()}
        workspace = moved.pop("workspace", None)
        with self._choice.args.handle.activate():
            slots = find_address_slots(self._step._launch, self._choice.bind(moved, workspace), first)
        spans = {at: tensors[name].layout.span for name, at in places.items() if tensors[name].layout.size}
        written = [places[name] for name in (*self._choice.args.written, "workspace") if places.get(name) in spans]
        self._pairs = [
            _Pair(at, other, spans[at].low - span.high, spans[at].high - span.low, first[other] - first[at])
            for at in written
            for other, span in spans.items()
            if other != at
        ]
        self._slots = slots  # last, as it says that the probe is complete
        return slots is not None


class Repeats:
    """One operator's latest steps. They hold addresses and no memory, so the caller's tensors are freed as usual."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._settings: object = None
        self._kept: dict[Hashable, Any] = {}
        self._notes = LruCache(_KEPT)

    def find(self, call: Signature | None) -> Step | None:
        self._drop_if_outdated()
        return self.find_after_note(call)

    def find_after_note(self, call: Signature | None) -> Step | None:
        if call is None:
            return None
        movable: _MovableStep | None = self._kept.get(call[0])
        return movable.at(call[1]) if movable else self._kept.get(call)

    def _drop_if_outdated(self) -> None:
        handle = self._handle
        settings = (
            handle.workspace_limit_in_bytes,
            handle.positive_attr,
            handle.negative_attr,
            handle._strategy,
            memos_of(handle).retunings,
            registry.generation,
        )
        if settings != self._settings:
            self._kept, self._notes, self._settings = {}, LruCache(_KEPT), settings

    def note(self, key: Hashable, make: Callable[[], T]) -> T:
        """Keeps something else that holds as long as the choices do, such as a workspace's size."""
        self._drop_if_outdated()
        return self._notes.get(key, make)

    def keep(self, call: Signature | None, names: list[str], step: Step, choice: Choice) -> None:
        """`names` are those of the call's arguments, in order."""
        if call is None:
            return
        if (
            choice.is_traceable
            and not step._is_on_cpu
            and has_only_kernels(step._launch)
            and choice.bundle._align <= _LOW_BITS + 1
        ):
            self._kept[call[0]] = _MovableStep(step, choice, names, call[1])
        else:
            self._kept[call] = step
        if len(self._kept) > _KEPT:
            del self._kept[next(iter(self._kept))]
