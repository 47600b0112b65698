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
"""A function that enqueues work on the CUDA stream whose address it is given. On the CPU it does the work at once."""

COUNTER = TensorLayout((), int64, alignment=8)
_SETTINGS = ("workspace_limit_in_bytes", "positive_attr", "negative_attr", "_strategy")


class Handle(ABC):
    """The context of one device: it creates operators, allocates tensors and remembers choices of algorithm.

    Get one from `create_handle`. A handle serves one thread at a time; separate handles can work in parallel.

    Attributes:
        device: The device that its operators run on.
        workspace_limit_in_bytes: The most workspace that a chosen algorithm may need, or None for no limit. Like the
            next two, it can be assigned, and does not apply to a pinned algorithm.
        positive_attr: The `Attribute` flags that a chosen algorithm must all have.
        negative_attr: The `Attribute` flags that a chosen algorithm must not have.
        can_launch: False on a handle that only compiles, such as `oprkit.testing.OfflineHandle`.
        is_posing: True on a handle that runs the kernels of another GPU model, such as `oprkit.testing.PosingHandle`.
    """

    can_launch = True
    is_posing = False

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
        """The stream for calls that name none: a CuPy or torch stream, or a stream's address. It can be assigned.

        With None, a call uses torch's current stream if any of its arrays is a torch tensor, and otherwise CuPy's.
        """
        return self._stream and (self._stream.owner or self._stream.pointer)

    @stream.setter
    def stream(self, stream: object) -> None:
        self._stream = None if stream is None else as_stream(stream)

    @property
    def strategy(self) -> Strategy:
        """The `Strategy` for problems that have no tuned result. A member or its name can be assigned."""
        return self._strategy

    @strategy.setter
    def strategy(self, strategy: Strategy | str) -> None:
        self._strategy: Strategy = as_enum("strategy", strategy, Strategy)

    @overload
    def create_operator(self, operator: type[OperatorT], /, param: object = None, **fields: Any) -> OperatorT: ...
    @overload
    def create_operator(self, operator: str, /, param: object = None, **fields: Any) -> "Operator[Any]": ...
    def create_operator(self, operator: object, /, param: object = None, **fields: Any) -> "Operator[Any]":
        """Create an operator that runs on this handle.

        Args:
            operator: A registered operator's class, name or alias.
            param: An instance of the operator's `Param`. By default one is built from `fields`.
            **fields: Fields of the Param, which override those of `param`. An enum member may be given by name.

        Raises:
            UnknownNameError: No operator, or no member of a field's enum, has that name.
            ArgumentTypeError: A field is unknown, missing or of the wrong type.
            ArgumentError: A field's value is out of range.
        """
        return registry.operator(operator)(self, param, **fields)

    def tensor(self, array: object, dtype: DType | None = None) -> Tensor:
        """Return `array` as a Tensor on this device: a view if it is already there, and otherwise a copy.

        A copy keeps the strides, and waits for the device.

        Args:
            array: A Tensor; a NumPy, CuPy or torch array; or any array with DLPack or the CUDA array interface.
            dtype: Reinterprets the elements and never converts them. int8 and float8 arrays need it for their scale, as
                in `QuantizedS8(0.02)`. uint8 bytes may be reinterpreted as `QuantizedF8`.

        Raises:
            ArgumentTypeError: `array` is not such an array, its dtype is unsupported (float64, for one), or `dtype` has
                another storage type.
        """
        source = as_tensor(array, dtype, self.launch_stream(None, ()))
        if source.device == self.device:
            return source
        from .cuda.memory import copy_span

        target = self.empty(source.layout)
        copy_span(target, source)
        return target

    def empty(self, layout: TensorLayout) -> Tensor:
        """Allocate an uninitialised tensor with the shape, dtype and strides of `layout`, aligned to 256 bytes.

        On a GPU the memory belongs to the handle's stream, or else to CuPy's current one. If another stream uses it,
        keep the tensor alive until that work is done.
        """
        return self.allocate(layout, None, ())

    def alloc_workspace(self, size_in_bytes: int) -> Tensor:
        """Allocate an uninitialised uint8 tensor of `size_in_bytes` elements, as `empty` does."""
        return self.empty(TensorLayout((size_in_bytes,), uint8))

    def allocate(self, layout: TensorLayout, stream: object, arrays: Iterable[object]) -> Tensor:
        """Like `empty`, but on the stream that `launch_stream(stream, arrays)` gives.

        The tensor may therefore be dropped as soon as the launch that uses it is enqueued on that stream.
        """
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
        """Return `array` as a Tensor without copying it.

        Args:
            name: What error messages call the array.
            array: Anything that `tensor` takes without a `dtype`.
            stream: A result of `launch_stream`. For an array of another library than NumPy, CuPy or torch, this stream
                is made to wait for the array's pending work.

        Raises:
            DeviceMismatchError: The array is on another device.
            ArgumentTypeError: It is not an array, or its dtype is unsupported.
        """
        try:
            tensor = as_tensor(array, None, stream)
        except (ArgumentTypeError, ArgumentError) as error:
            raise type(error)(f"{name}: {error}") from None
        self.require_local(name, tensor)
        return tensor

    def require_local(self, name: str, tensor: Tensor) -> None:
        """Raise `DeviceMismatchError` if `tensor` is on another device. The message calls it `name`."""
        if tensor.device != self.device:
            raise DeviceMismatchError(
                f"{name} is on {tensor.device}, but the handle is on {self.device}; copy it with handle.tensor()"
            )

    def resource(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the object cached under `key`, such as a vendor library's context.

        The first time, it is made by calling `make` with this device current. It lives as long as the handle.
        """
        if key not in self._resources:
            with self.activate():
                self._resources[key] = make()
        return cast(T, self._resources[key])

    def launch_stream(self, stream: object, arrays: Iterable[object]) -> Stream:
        """Resolve the stream of a call: `stream`, else the handle's, else the current one of the arrays' library.

        That library is torch if any of `arrays` is a torch tensor, and otherwise CuPy. The result can be passed as any
        `stream` argument, and its `pointer` is the stream's address.
        """
        return as_stream(stream) if stream is not None else self._stream or self._current_stream(arrays)

    def _launcher(self, launch: Launch, follows_torch: bool) -> Callable[[object], None]:
        """It makes the launch on a given stream, else the handle's, else the current one of torch or of CuPy."""
        return lambda stream: launch(0 if stream is None else as_stream(stream).pointer)

    def activate(self) -> AbstractContextManager[object]:
        """Return a context manager that makes this device current, and restores the previous one on exit."""
        return nullcontext()

    @abstractmethod
    def clear(self, tensor: Tensor) -> None:
        """Fill a contiguous tensor with zero bytes. It waits for the device before and after."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all work on the device, on every stream.

        Raises:
            ArgumentError: A kernel of this handle met a bad value in device memory, such as a sequence length or a page
                number out of range. Raising clears the fault.
            DeviceError: The driver reported a failure.
        """

    def poll(self) -> None:  # noqa: B027 (on the CPU, the call itself raises)
        """Report the faults that `synchronize` would, as far as kernels have met them yet, without waiting.

        On the CPU it does nothing, because the faulty call itself raises.

        Raises:
            ArgumentError: A kernel of this handle met a bad value in device memory. Raising clears the fault.
        """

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
