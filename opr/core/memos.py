"""What a handle remembers. It is bounded, so that a stream of new shapes leaves memory flat."""

import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from ...handle.base import Handle
from ...handle.changes import changes
from ...handle.symbols import is_tracing_sizes

T = TypeVar("T")

_KEPT = 4096


class LruCache:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[Hashable, Any] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """The value kept under `key`, made now if there is none."""
        value = self._entries.get(key)
        if value is None:
            value = self._entries[key] = make()
            if len(self._entries) > self._capacity:
                self._entries.popitem(last=False)
        else:
            self._entries.move_to_end(key)
        return cast(T, value)

    def forget(self, key: Hashable) -> None:
        self._entries.pop(key, None)


class _BySizes(LruCache):
    """Its keys hold layouts. Under a trace it keeps nothing, as looking one up would fix all its sizes."""

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        return make() if is_tracing_sizes() else super().get(key, make)


class Memos:
    """The kinds are kept apart, so that the thousands of parts of one composed algorithm
    evict no other problem's choice, and nothing cheap evicts a vendor's plan."""

    def __init__(self) -> None:
        self.problems = _BySizes(_KEPT)
        self.choices = _BySizes(_KEPT)
        self.part_choices = _BySizes(_KEPT)
        self.vendor_plans = LruCache(_KEPT)
        self.selections = _BySizes(_KEPT)
        self.rankings = LruCache(_KEPT)
        self.measured = LruCache(_KEPT)
        self.planned_shapes = LruCache(_KEPT)
        self._warned = LruCache(_KEPT)
        self.tuned_problems: dict[type, set[str]] = defaultdict(set)
        self.retunings = 0

    def warn_once(self, key: Hashable, message: str) -> None:
        def warn() -> bool:
            warnings.warn(message, stacklevel=1)
            return True

        self._warned.get(key, warn)

    def forget_selections(self) -> None:
        self.selections = _BySizes(_KEPT)
        self.retunings += 1
        changes.note()


def memos_of(handle: Handle) -> Memos:
    return handle.resource(Memos, Memos)
