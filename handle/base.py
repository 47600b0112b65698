"""Handle: one device, and the operators made on it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

from .attribute import Attribute
from .changes import changes
from .device import DEFAULT_STREAM, Device, Stream, as_stream
from .dtype import DType, int64, uint8
from .enums import as_enum
from .errors import ArgumentError, ArgumentTypeError, DeviceMismatchError
from .interop import as_tensor
from .layout import MAX_ALIGNMENT, TensorLayout, round_up
from .plugins import load_plugins
from .registry import registry
from .strategy import Strategy
from .tensor import Tensor

if TYPE_CHECKING:
    from ..opr.core.operator import Operator

T = TypeVar("T")
OperatorT = TypeVar("OperatorT", bound="Operator[Any]")

Launch = Callable[[int], None]
"""Queues work on the stream at the given address. On the CPU it does the work."""

COUNTER = TensorLayout((), int64, alignment=8)
_SETTINGS = ("workspace_limit_in_bytes", "positive_attr", "negative_attr", "_strategy")


class Handle(ABC):
    """Serves one thread at a time. `workspace_limit_in_bytes`, `positive_attr` and `negative_attr` are the
    defaults for every choice of algorithm."""

    can_launch = True
    """False on a handle that only compiles."""
    is_posing = False
    """True on a handle whose GPU runs the kernels of another."""

    def __init__(self, device: Device, stream: object = None) -> None:
        load_plugins()
        self.device = device
        self.strategy = Strategy.HEURISTIC
        self.stream = stream
        self.workspace_limit_in_bytes: int | None = None
        self.positive_attr = Attribute.DEFAULT
        self.negative_attr = Attribute.DEFAULT
        self._resources: dict[Hashable, object] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own resources and choices."""
        return vars(self) | {"_resources": {}}

    def __setattr__(self, name: str, value: object) -> None:
        is_change = name in _SETTINGS and getattr(self, name, None) is not value
        super().__setattr__(name, value)
        if is_change:
            changes.note()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.device})"

    @property
    def stream(self) -> object:
        """Where launches go unless a call says otherwise. None follows the arrays' library."""
        return self._stream and (self._stream.owner or self._stream.pointer)

    @stream.setter
    def stream(self, stream: object) -> None:
        self._stream = None if stream is None else as_stream(stream)

    @property
    def strategy(self) -> Strategy:
        """What to do about a problem that has no tuned result. A name can be assigned too."""
        return self._strategy

    @strategy.setter
    def strategy(self, strategy: Strategy | str) -> None:
        self._strategy: Strategy = as_enum("strategy", strategy, Strategy)

    @overload
    def create_operator(self, operator: type[OperatorT], /, param: object = None, **fields: Any) -> OperatorT: ...
    @overload
    def create_operator(self, operator: str, /, param: object = None, **fields: Any) -> "Operator[Any]": ...
    def create_operator(self, operator: object, /, param: object = None, **fields: Any) -> "Operator[Any]":
        """An operator by name or class. Keywords set fields of its Param."""
        return registry.operator(operator)(self, param, **fields)

    def tensor(self, array: object, dtype: DType | None = None) -> Tensor:
        """Wrap an array on this device, or copy one from elsewhere. `dtype` relabels and never converts."""
        source = as_tensor(array, dtype, self.launch_stream(None, ()))
        if source.device == self.device:
            return source
        from .cuda.memory import copy_span

        target = self.empty(source.layout)
        copy_span(target, source)
        return target

    def empty(self, layout: TensorLayout) -> Tensor:
        """An uninitialised tensor."""
        return self.allocate(layout, None, ())

    def alloc_workspace(self, size_in_bytes: int) -> Tensor:
        return self.empty(TensorLayout((size_in_bytes,), uint8))

    def allocate(self, layout: TensorLayout, stream: object, arrays: Iterable[object]) -> Tensor:
        """Memory that is safe to drop right after a launch on `arrays` that was given `stream`."""
        if not isinstance(layout, TensorLayout):
            raise ArgumentTypeError(f"layout is {layout!r}; it must be a TensorLayout")
        # Negative strides put the first element above the start; it still gets the full alignment.
        before = round_up(-layout.span.low, MAX_ALIGNMENT)
        ptr, owner, home = self._allocate_bytes(before + layout.span.high, stream, arrays)
        aligned = (
            layout if layout.alignment == MAX_ALIGNMENT else TensorLayout(layout.shape, layout.dtype, layout.strides)
        )
        return Tensor(ptr + before, aligned, self.device, owner, False, home)

    def view(self, name: str, array: object, stream: Stream | None = None) -> Tensor:
        """The argument `name` as a Tensor, which must be on this device."""
        try:
            tensor = as_tensor(array, None, stream)
        except (ArgumentTypeError, ArgumentError) as error:
            raise type(error)(f"{name}: {error}") from None
        self.require_local(name, tensor)
        return tensor

    def require_local(self, name: str, tensor: Tensor) -> None:
        if tensor.device != self.device:
            raise DeviceMismatchError(
                f"{name} is on {tensor.device}, but the handle is on {self.device}; copy it with handle.tensor()"
            )

    def resource(self, key: Hashable, make: Callable[[], T]) -> T:
        """Something made once and kept as long as the handle, such as a vendor library's context."""
        if key not in self._resources:
            with self.activate():
                self._resources[key] = make()
        return cast(T, self._resources[key])

    def launch_stream(self, stream: object, arrays: Iterable[object]) -> Stream:
        """The stream given, else the handle's, else the current one of the library that owns `arrays`."""
        return as_stream(stream) if stream is not None else self._stream or self._current_stream(arrays)

    def _launcher(self, launch: Launch, follows_torch: bool) -> Callable[[object], None]:
        """It makes the launch on a given stream, else the handle's, else the current one of torch or of CuPy."""
        return lambda stream: launch(0 if stream is None else as_stream(stream).pointer)

    def activate(self) -> AbstractContextManager[object]:
        """Make this device current, and restore the caller's afterwards."""
        return nullcontext()

    @abstractmethod
    def clear(self, tensor: Tensor) -> None:
        """Zero a contiguous tensor, after all pending work and before any later work."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the device, and raise if a kernel met a bad length or page number since the last call."""

    def poll(self) -> None:  # noqa: B027 (on the CPU, the call itself raises)
        """Raise for a bad length or page number that a kernel has reported by now. It never waits for the device."""

    def _keep_for_launch(self, needed: object, stream: object, follows_torch: bool) -> None:  # noqa: B027
        """Keep something alive until the launch that was just made has run."""

    def _new_counter(self) -> Tensor:
        """A COUNTER at zero, which launches can use for as long as they exist."""
        self.clear(counter := self.empty(COUNTER))
        return counter

    def _current_stream(self, arrays: Iterable[object]) -> Stream:
        return DEFAULT_STREAM

    @abstractmethod
    def _allocate_bytes(self, size: int, stream: object, arrays: Iterable[object]) -> tuple[int, object, Stream | None]:
        """The address, at MAX_ALIGNMENT; what owns the memory; and the stream that it was allocated for."""
