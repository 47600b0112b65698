"""Classes of signatures that differ only in sizes and scales, and tracing a call so that it serves its class."""

import contextvars
import logging
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import itemgetter
from typing import Any, cast

from ...handle.base import Handle, Launch
from ...handle.cuda.launch import KernelLaunch
from ...handle.dtype import DType
from ...handle.foreign import Loan
from ...handle.interop import any_torch, is_cupy_array
from ...handle.launches import parts_of
from ...handle.layout import TensorLayout
from ...handle.symbols import Trace, UntraceableError, current_trace, example, lifted, pinned
from ...handle.tensor import Tensor
from .call import Call, Site
from .held_numbers import put_numbers, take_numbers
from .memos import LruCache
from .replay import Move, Replay, Resized
from .selection import Choice
from .signature import Form

logger = logging.getLogger("oprkit.dispatch")

_MOST_PATHS, _MOST_MODELS = 128, 256
_CREDIT, _HITS_A_TRACE = 16.0, 4
"""A class may make so many traces on trust. It earns each further one with hits, which save what that costs."""
_MISSES_TO_WARN = 200

Signature = tuple[Site, tuple[Any, ...], tuple[str, ...], tuple[Form, ...]]
"""A call's site, its settings, its keywords and its arguments' forms."""
Numbers = tuple[Any, ...]


def has_loans(signature: Signature) -> bool:
    return any(form[-1] is Loan for form in signature[3])


def _kinds_of_settings(site: Site, settings: tuple[Any, ...]) -> list[Any]:
    """Of a size or a scale its type, and of any other its value."""
    return [
        type(value) if is_number and type(value) in (int, float) else value
        for value, is_number in zip(settings, site.numbers)  # noqa: B905 (a keyword makes it slower)
    ]


def classify(signature: Signature) -> tuple[Hashable, Numbers]:
    """The key of its class, and its settings, shapes, strides, scales and the settings' held numbers in a row."""
    site, settings, keywords, forms = signature
    numbers, held = take_numbers(site, settings)
    kinds = _kinds_of_settings(site, numbers)
    for form in forms:
        numbers += (*form[0], *form[1], *form[2])
        kinds += len(form[0]), form[3:]
    return (site, keywords, *kinds), numbers + held


def _reader_like(signature: Signature) -> Callable[[Signature], Numbers | None]:
    """It gives the numbers of a signature that is of this one's class, much faster than `classify`."""
    site, settings, keywords, forms = signature
    if take_numbers(site, settings)[1]:
        key = classify(signature)[0]
        return lambda other: found[1] if other[0] is site and (found := classify(other))[0] == key else None
    rows = [
        ["".join(f"n{i}_{part}_{place}," for place in range(len(form[part]))) for part in range(3)]
        for i, form in enumerate(forms)
    ]
    rests = ["".join(f"k{i}_{place}," for place in range(3, len(form))) for i, form in enumerate(forms)]
    targets = ["(({}), ({}), ({}), {}),".format(*row, rest) for row, rest in zip(rows, rests, strict=True)]
    numbers = [names for row in rows for names in row]
    kinds = _kinds_of_settings(site, settings)
    seen = [f"type(settings[{i}])," if kind in (int, float) else f"settings[{i}]," for i, kind in enumerate(kinds)]
    source = f"""def read(signature):
    site, settings, keywords, forms = signature
    if (site, keywords) == head:
        try: ({"".join(targets)}) = forms
        except ValueError: return None
        if ({"".join(seen + rests)}) == kinds: return settings + ({"".join(numbers)})"""
    scope = {
        "__name__": __name__,
        "head": (site, keywords),
        "kinds": (*kinds, *(x for form in forms for x in form[3:])),
    }
    exec(source, scope)
    return cast(Callable[[Signature], Numbers | None], scope["read"])


@dataclass(frozen=True)
class Example:
    """A call that has been checked and bound in full."""

    handle: Handle
    signature: Signature
    values: tuple[Any, ...]
    viewed: Mapping[str, Any]
    addresses: tuple[int, ...]
    launch: Launch

    def trace_addresses(self) -> Move | None:
        return self.trace(Replay(), (), ())

    def trace(self, replay: Replay, numbers: Numbers, sources: Sequence[int | None]) -> Move | None:
        """Make the call again on symbols, and add it to the replay. The call itself is right whatever happens here."""
        name = self.signature[0].operator.name
        try:
            contextvars.copy_context().run(self._record, replay, numbers, sources)
        except UntraceableError as error:
            logger.debug("%s is not traced: %s", name, error)
        except Exception as error:  # a plugin may raise anything
            warnings.warn(f"{name} is slow on new shapes or addresses, as tracing raised {error!r}", RuntimeWarning, 1)
        else:
            return (resized := replay.resize(numbers)) and resized[0]
        return None

    def _record(self, replay: Replay, numbers: Numbers, sources: Sequence[int | None]) -> None:
        (site, settings, _, forms), trace = self.signature, Trace(replay.expressions, has_sizes=bool(numbers))
        current_trace.set(trace)
        addresses = tuple(trace.address(index, at) for index, at in enumerate(self.addresses))
        symbols, given = iter(_symbols(trace, numbers, sources)), {}
        settings = tuple(next(symbols, each) for each in settings)
        for (name, viewed), value, form, address in zip(
            self.viewed.items(), self.values, forms, addresses, strict=False
        ):
            own = [[next(symbols) for _ in part] for part in form[:3]] if numbers else []
            given[name] = _with_symbols(viewed, value, address, own)
        if numbers:
            settings = put_numbers(site, settings, self.signature[1], symbols)
        for size in fixed_sizes(site, given):
            pinned(size)
        call = Call(site, self.handle, settings, given, None)
        makers, launch = call.makers(), call.bind(addresses[len(self.values) :])
        kernels = cast(tuple[KernelLaunch, ...], parts_of(launch))
        if [each.describe() for each in kernels] != [cast(KernelLaunch, x).describe() for x in parts_of(self.launch)]:
            raise RuntimeError("the launch differs on symbols")
        run = self.handle._launcher(launch, any_torch(given.values()))
        replay.add(trace, numbers, len(addresses), kernels, run, makers, has_loans(self.signature))


class SizeClass:
    def __init__(self) -> None:
        self._replay, self._credit, self._misses = Replay(), _CREDIT, 0
        self._sources: list[int | None] = []
        """For each number, the first that has always equalled it, or None if it has never changed."""
        self._first: dict[Hashable, Numbers] = {}
        self.read: Callable[[Signature], Numbers | None] | None = None

    def resize(self, numbers: Numbers) -> Resized | None:
        try:
            resized = self._replay.resize(numbers)
        except ArithmeticError:  # a number out of all range, which a Call then names
            return None
        if resized and self._credit < _CREDIT:
            self._credit += 1 / _HITS_A_TRACE
        return resized

    def count_miss(self, choice: Choice) -> None:
        self._misses += 1
        if self._misses == _MISSES_TO_WARN and (self._credit < _CREDIT / 2 or not self._replay.paths):
            logger.warning(
                f"{choice.args.operator.name} on {choice.algorithm.name} has met {self._misses} new shapes that it "
                "could not replay, each at a millisecond or more of the host's time; pad to fewer shapes, or keep plans"
            )

    def learn(self, call: Example, numbers: Numbers) -> Move | None:
        """It traces only once the numbers have varied under the same fixed axes, as a model's layers each come once."""
        if len(self._first) > _MOST_MODELS:
            self._first.clear()
        first = self._first.setdefault(fixed_sizes(call.signature[0], call.viewed), numbers)
        # A path that serves it was added after its entry was made.
        if first == numbers or self._credit < 1 or self._replay.paths == _MOST_PATHS or self.resize(numbers):
            return None
        self._credit -= 1
        columns = list(zip(self._sources or [None] * len(numbers), first, numbers, map(type, numbers), strict=True))
        sources = [None if each[0] is None and each[1] == each[2] else columns.index(each) for each in columns]
        if sources != self._sources:
            self._replay, self._sources = Replay(), sources
        return call.trace(self._replay, numbers, sources)


class SizeClasses:
    """Of one dispatcher. New shapes come in runs of one class, so it first asks the one that it last found twice."""

    def __init__(self, capacity: int) -> None:
        self.by_key = LruCache(capacity)
        self._last = self._favourite = SizeClass()

    def resize(self, signature: Signature) -> Resized | None:
        if self._favourite.read and (numbers := self._favourite.read(signature)):
            return self._favourite.resize(numbers)
        key, numbers = classify(signature)
        found = self.by_key.get(key, SizeClass)
        if (resized := found.resize(numbers)) and found is self._last:
            self._favourite, found.read = found, found.read or _reader_like(signature)
        self._last = found
        return resized


def fixed_sizes(site: Site, viewed: Mapping[str, Any]) -> tuple[int, ...]:
    axes, fixed = dict(site.axes), site.operator.fixed_axes
    tensors = {name: x for name, x in viewed.items() if name in fixed and isinstance(x, Tensor) and x.ndim}
    return tuple(x.shape[axes.get(name, range(x.ndim))[i % x.ndim]] for name, x in tensors.items() for i in fixed[name])


@lru_cache(maxsize=_MOST_MODELS)
def _picker(*places: int) -> Callable[[Numbers], Any]:
    """The same places have the same one, so that a path does not repeat its parent's guard."""
    return lifted(itemgetter(*places))


def _symbols(trace: Trace, numbers: Numbers, sources: Sequence[int | None]) -> list[Any]:
    """A number that has never changed is a constant, and equal ones are one symbol. Two guards hold them to that."""
    whole, found = trace.numbers(numbers), list(numbers)
    own = {index: sources[index] for index, number in enumerate(numbers) if type(number) in (int, float)}
    if constants := [index for index, source in own.items() if source is None]:
        pinned(_picker(*constants)(whole))
    varying = {index: source for index, source in own.items() if source is not None}
    if copies := {index: source for index, source in varying.items() if source != index}:
        bool(_picker(*copies)(whole) == _picker(*copies.values())(whole))
    for index, source in varying.items():
        found[index] = trace.number(source, numbers[source])
    return found


def _with_symbols(viewed: Any, original: Any, address: int, numbers: list[list[Any]]) -> Any:
    """`numbers` are the first three parts of the original's Form, or nothing."""
    shape, strides, of_dtype = numbers or ([], [], [])
    if isinstance(viewed, DType) and of_dtype:
        return viewed.with_numbers(of_dtype)
    if not isinstance(viewed, Tensor):
        return viewed
    layout, unit = viewed.layout, original.itemsize if is_cupy_array(original) else 1
    if numbers and tuple(map(example, shape)) == layout.shape and not any(unit > 1 and step % unit for step in strides):
        dtype = layout.dtype.with_numbers(of_dtype) if of_dtype else layout.dtype
        layout = TensorLayout(shape, dtype, [step // unit for step in strides], layout.alignment)
    else:  # such as a workspace, which is viewed as bytes
        list(map(pinned, shape + strides + of_dtype))
    return replace(viewed, ptr=address, layout=layout)
