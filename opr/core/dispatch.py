"""The one way from a call to its launch: a table by signature, for `exec`, the short call and every function.

A signature is a call's site, settings and argument forms. Signatures that differ only in sizes and scales make up a
class, whose replay serves one that was never seen. Where that has no answer, a Call does the work in full, and is then
traced so that the next like it need not.
"""

import threading
from collections.abc import Hashable
from typing import Any

from ...handle.base import Handle
from ...handle.changes import changes
from ...handle.cuda.launch import has_only_kernels
from ...handle.device import CPU
from ...handle.interop import any_torch
from ...handle.launches import parts_of
from ...handle.registry import registry
from ...handle.strategy import Strategy
from .call import Call, Makers, Site, view_arguments
from .classes import Example, Signature, SizeClass, SizeClasses, classify, has_loans
from .memos import memos_of
from .plan import runner
from .replay import Move, Run
from .signature import is_readable, readers
from .tuning.rig import rig_of
from .tuning.store import TuningCache

_KEPT = 1024
_MOST_TRACED_KERNELS = 256
_ADDRESS_TRACES = 3
"""For one signature. One serves, unless its outputs are sometimes in place or interleaved."""
_NO_CALL = None, None, None, None


def _unbound(*addresses: int) -> None:
    return None


class _Entry:
    __slots__ = ("binds", "has_loans", "makers", "move")

    def __init__(self, move: Move, makers: Makers, has_loans: bool) -> None:
        self.move, self.makers, self.has_loans, self.binds = move, makers, has_loans, 0

    def extend(self, move: Move | None) -> None:
        earlier = self.move
        if move:
            self.move = move if earlier is _unbound else lambda *addresses: move(*addresses) or earlier(*addresses)


class Dispatcher:
    """Of one handle. Its table holds addresses and no memory, so the caller's arrays are freed as usual."""

    def __init__(self, handle: Handle) -> None:
        self.handle, self._memos = handle, memos_of(handle)
        self._lock = threading.RLock()  # launches are shared, and autograd calls from threads of its own
        self._table: dict[Hashable, Any] = {}
        """An _Entry by signature, and by entry and addresses the Run of a call that was bound in full."""
        self._costly: dict[Hashable, Any] = {}
        """The part of the table that no replay made, the oldest first. A stream of new shapes does not evict it."""
        self._evicted: dict[Hashable, Any] = {}
        """Freed one for each new entry. While the count of objects is level, Python's collector does not run."""
        self._classes = SizeClasses(_KEPT)
        self._met: set[int] = set()
        """Hashes of replayed signatures. One enters the table when it returns, as freeing cold entries is slow."""
        self._latest: dict[Site, tuple[Any, ...]] = {}
        """The signature, entry and addresses that were written last, and their Run. No two sites share a launch."""
        self._conditions: object = None
        self._change_seen: object = None

    def call(
        self, site: Site, settings: tuple[Any, ...], keywords: tuple[str, ...], values: tuple[Any, ...], stream: object
    ) -> dict[str, Any]:
        """`keywords` name the last of the values. Returns what the call allocated."""
        addresses, forms = [], []
        try:
            for value in values:
                address, form = readers[type(value)](value)
                addresses.append(address)
                forms.append(form)
        except (KeyError, RuntimeError):
            return self.call(site, settings, keywords, self._readable(site, keywords, values, stream), stream)
        signature, made = (site, settings, keywords, (*forms,)), {}
        with self._lock:
            if changes.latest is not self._change_seen:
                self._check_conditions()
            latest, entry, loaded, run = self._latest.get(site, _NO_CALL)
            if signature != latest:  # which is quicker than hashing it
                entry, loaded = self._table.get(signature) or self._admit(signature, values, stream), None
            for name, allocate, extent in entry.makers:
                made[name], address = allocate(extent, stream, values)
                addresses.append(address)
            if addresses != loaded:
                self._latest[site] = _NO_CALL  # until every word is written, in case of an interrupt
                run = entry.move(*addresses) or self._table.get((entry, *addresses))
                run = run or self._bind(entry, signature, values, (*addresses,), stream)
                self._latest[site] = signature, entry, addresses, run
            run(stream)
        if entry.has_loans:
            self.handle._keep_for_launch(values, stream, any_torch(values))
        return made

    def _check_conditions(self) -> None:
        handle, seen = self.handle, changes.latest
        settings = handle.workspace_limit_in_bytes, handle.positive_attr, handle.negative_attr, handle._strategy
        conditions = settings, self._memos.retunings, registry.generation, TuningCache._imports
        if conditions != self._conditions:
            self._table, self._costly, self._evicted, self._latest = {}, {}, {}, {}
            self._classes, self._conditions = SizeClasses(_KEPT), conditions
        self._change_seen = seen

    def _readable(self, site: Site, keywords: tuple[str, ...], values: tuple[Any, ...], stream: object) -> Any:
        unread = [not is_readable(value) for value in values]
        viewed = self._view(site, keywords, values, stream).values() if any(unread) else values
        return tuple(new if is_unread else old for old, new, is_unread in zip(values, viewed, unread, strict=True))

    def _view(self, site: Site, keywords: tuple[str, ...], values: tuple[Any, ...], stream: object) -> dict[str, Any]:
        count = len(values) - len(keywords)
        given = site.operator.name_arguments(values[:count], dict(zip(keywords, values[count:], strict=True)), True)
        return view_arguments(site, self.handle, given, stream)

    def _keep(self, key: Hashable, value: Any) -> Any:
        self._table[key] = self._costly[key] = value
        if len(self._costly) > _KEPT:
            oldest = next(iter(self._costly))
            del self._costly[oldest], self._table[oldest]
            self._latest.clear()
        return value

    def _admit(self, signature: Signature, values: tuple[Any, ...], stream: object) -> Any:
        if resized := self._classes.resize(signature):
            if (mark := hash(signature)) not in self._met:
                if len(self._met) >= _KEPT:
                    self._met.clear()
                self._met.add(mark)
                return _Entry(*resized)
            if len(self._table) >= len(self._costly) + _KEPT // 4:
                self._evicted, self._table = self._table, self._costly.copy()
            if self._evicted:
                self._evicted.popitem()
            entry = self._table[signature] = _Entry(*resized)
            return entry
        site, settings, keywords, _ = signature
        viewed = self._view(site, keywords, values, stream)
        makers = Call(site, self.handle, settings, viewed, stream).makers() if site.allocator else ()
        return self._keep(signature, _Entry(_unbound, makers, has_loans(signature)))

    def _bind(
        self, entry: _Entry, signature: Signature, values: tuple[Any, ...], addresses: tuple[int, ...], stream: object
    ) -> Run:
        (site, settings, keywords, _), (key, numbers) = signature, classify(signature)
        # Where the class's traces do not fit the addresses, as for an output in place, a second class may.
        size_class = self._classes.by_key.get(key if entry.move is _unbound else (key,), SizeClass)
        if (resized := size_class.resize(numbers)) and (run := resized[0](*addresses)):
            entry.extend(resized[0])
            return run
        viewed = self._view(site, keywords, values, stream)
        call = Call(site, self.handle, settings, viewed, stream)
        launch = call.bind(addresses[len(values) :])
        entry.binds += 1
        if entry.binds == 1 and self.handle.device != CPU:
            size_class.count_miss(call.choice)
        if call.choice.is_traceable and has_only_kernels(launch) and len(parts_of(launch)) <= _MOST_TRACED_KERNELS:
            example = Example(self.handle, signature, values, viewed, addresses, launch)
            if 1 < entry.binds <= 1 + _ADDRESS_TRACES:
                entry.extend(example.trace_addresses())
            # A problem that is met under capture is left untuned, which must not decide for its class.
            elif entry.binds == 1 and not (
                self.handle.strategy is Strategy.PROFILE and rig_of(self.handle).is_capturing(stream)
            ):
                entry.extend(size_class.learn(example, numbers))
        run = runner(call.choice.args, call.tensors, launch, any_torch(values))
        self._keep((entry, *addresses), run)
        return run


def dispatcher_of(handle: Handle) -> Dispatcher:
    return handle.resource(Dispatcher, lambda: Dispatcher(handle))
