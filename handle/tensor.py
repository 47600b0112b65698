"""Tensor: a pointer, a layout and a device."""

from dataclasses import dataclass, replace
from functools import lru_cache
from types import EllipsisType, SimpleNamespace
from typing import Any, NoReturn, TypeAlias

import numpy as np

from . import dlpack
from .device import Device, Stream, parse_device
from .dtype import DType
from .errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from .layout import Shape, TensorLayout, alignment_of
from .symbols import lifted

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
"""A NumPy array of any dtype."""
Index: TypeAlias = int | slice | EllipsisType

_OVERLAP_SEARCH_STEPS: Any = 1_000_000


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    """A strided view of CPU or GPU memory.

    Get one from `Handle.tensor`, `Handle.empty` or `Tensor.from_pointer`. Indexing with integers, slices and `...`
    gives a view, or raises `OutOfRangeError`; no method but `numpy` copies. `cupy.asarray` and `torch.from_dlpack` view
    it in place. It has no arithmetic, and cannot be pickled or deep-copied.

    Attributes:
        ptr: The address of the first element.
        layout: Its shape, dtype, strides and alignment.
        device: Where the memory is.
        owner: An object that keeps the memory alive, if any.
        readonly: Whether operators refuse to write to it.
        home_stream: The stream on which oprkit allocated the memory, if it did. A library that imports the tensor waits
            for that stream.
    """

    ptr: int
    layout: TensorLayout
    device: Device
    owner: object = None
    readonly: bool = False
    home_stream: Stream | None = None

    @classmethod
    def from_pointer(cls, ptr: int, layout: TensorLayout, device: object, owner: object = None) -> "Tensor":
        """Wrap memory that the caller manages, without copying it.

        Args:
            ptr: The address of the first element. Nothing checks that the memory exists.
            layout: The shape, dtype and strides. Its alignment is replaced by that of `ptr`.
            device: "cpu", "cuda" or "cuda:N", or a `Device`.
            owner: An object to keep alive as long as the tensor and its views.

        Raises:
            ArgumentError: `ptr` is null and the layout has elements, or it is not aligned to the element's size.
        """
        if not isinstance(ptr, int) or not isinstance(layout, TensorLayout):
            raise ArgumentTypeError(f"ptr and layout are {ptr!r} and {layout!r}; they must be an int and a layout")
        if ptr <= 0 and layout.size:
            raise ArgumentError(f"ptr is {ptr}; {layout} needs memory")
        aligned = TensorLayout(layout.shape, layout.dtype, layout.strides, alignment_of(ptr))
        return cls(ptr, aligned, parse_device(device), owner)

    def __repr__(self) -> str:
        return f"Tensor({self.layout}, {self.device})"

    def __copy__(self) -> "Tensor":
        return self

    def __reduce__(self) -> NoReturn:
        # The copy would own new memory, and still point at the old.
        raise ArgumentTypeError(f"{self} is a view of memory and cannot be pickled or deep-copied; use its numpy()")

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self.layout.shape

    @property
    def strides(self) -> Shape:
        """The step along each axis, in elements."""
        return self.layout.strides

    @property
    def dtype(self) -> DType:
        """The element type."""
        return self.layout.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.layout.ndim

    def view(self, layout: TensorLayout, byte_offset: int = 0) -> "Tensor":
        """Reinterpret the memory that starts `byte_offset` bytes past `ptr` under another layout, of any dtype.

        Raises:
            ArgumentError: The view reaches outside this tensor's span, or is not aligned to its element's size.
        """
        if not isinstance(layout, TensorLayout) or not isinstance(byte_offset, int | np.integer):
            raise ArgumentTypeError(f"a view takes a TensorLayout and an int, not {layout!r} and {byte_offset!r}")
        low, high = self.layout.span
        if layout.size and not low <= byte_offset + layout.span.low <= byte_offset + layout.span.high <= high:
            raise ArgumentError(f"{layout} at byte {byte_offset} reaches outside {self.layout}")
        alignment = alignment_of(self.layout.alignment, byte_offset)
        aligned = TensorLayout(layout.shape, layout.dtype, layout.strides, alignment)
        return replace(self, ptr=self.ptr + byte_offset, layout=aligned)

    def permute(self, *axes: int) -> "Tensor":
        """Return a view with the axes reordered, as by `TensorLayout.permute`."""
        return replace(self, layout=self.layout.permute(*axes))

    def reshape(self, *shape: int) -> "Tensor":
        """Return a view with another shape, as by `TensorLayout.reshape`. It raises rather than copy."""
        return replace(self, layout=self.layout.reshape(*shape))

    def broadcast_to(self, shape: Shape) -> "Tensor":
        """Return a view that is broadcast to `shape`, as by `TensorLayout.broadcast_to`."""
        return replace(self, layout=self.layout.broadcast_to(shape))

    def __getitem__(self, index: Index | tuple[Index, ...]) -> "Tensor":
        parts: list[Any] = list(index) if isinstance(index, tuple) else [index]
        gap = next((axis for axis, part in enumerate(parts) if part is Ellipsis), len(parts))
        named = len(parts) - (gap < len(parts))
        parts[gap : gap + 1] = [slice(None)] * (self.ndim - named)
        try:
            taken = [_taken(n, part) for n, part in zip(self.shape, parts, strict=True)]
        except (IndexError, ValueError):
            raise OutOfRangeError(f"the index {index!r} does not fit {self.layout}") from None
        except TypeError:
            raise ArgumentTypeError(f"the index is {index!r}; it takes integers, slices and one `...`") from None
        axes = list(zip(taken, self.strides, strict=True))
        kept = [(length, step * stride) for (_, length, step), stride in axes if length is not None]
        offset = sum(first * stride for (first, _, _), stride in axes)
        layout = TensorLayout([length for length, _ in kept], self.dtype, [stride for _, stride in kept])
        return self.view(layout, offset * self.dtype.itemsize)

    def overlaps(self, other: "Tensor") -> bool:
        """Whether the two tensors share a byte. Interleaved views with no byte in common do not.

        Only addresses are compared, not devices. Strides that are too intricate to decide count as overlapping.
        """
        if not isinstance(other, Tensor):
            raise ArgumentTypeError(f"other is a {type(other).__name__}; wrap it with handle.tensor")
        (low, high), (other_low, other_high), distance = self.layout.span, other.layout.span, other.ptr - self.ptr
        # With `|`, a trace holds whichever of the two lies first.
        if low == high or other_low == other_high or (distance <= low - other_high) | (distance >= high - other_low):
            return False
        return bool(_share_a_byte(distance, *((x.shape, x.strides, x.dtype.itemsize) for x in (self, other))))

    def numpy(self) -> Array:
        """Return the stored values as a NumPy array, without applying a quantised dtype's scale.

        On the CPU it is a view. From a GPU it is a copy, made after waiting for the whole device.
        """
        if self.device.kind == "cpu":
            return self._addressed().view(self.dtype.storage)
        from .cuda.memory import download

        return download(self).numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self.device.kind != "cpu":
            raise ArgumentTypeError(f"{self} is not copied to the host implicitly; call its numpy()")
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_code(self.device)

    def __dlpack__(
        self, *, stream: int | None = None, max_version: object = None, dl_device: object = None, copy: object = None
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a Tensor is exported only as a view on its own device")
        if self.device.kind == "cpu":
            # Only DLPack 1 can say that memory is read-only.
            version: dict[str, Any] = {"max_version": max_version} if self.readonly and max_version else {}
            return dlpack.relabel(self._addressed().__dlpack__(**version), self.dtype)
        from .cuda.memory import export_words

        return dlpack.relabel(export_words(self, stream), self.dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        if self.device.kind != "cuda" or self.dtype.storage.isbuiltin != 1:
            raise AttributeError(f"{self} has no CUDA array interface, which is for NumPy's own dtypes on a GPU")
        return {
            "version": 3,
            "data": (self.ptr if self.layout.size else 0, self.readonly),
            "typestr": self.dtype.storage.str,
            "shape": self.shape,
            "strides": tuple(step * self.dtype.itemsize for step in self.strides),
            "stream": self.home_stream and (self.home_stream.pointer or 1),
        }

    def __cupy_get_ndarray__(self) -> Any:
        """`cupy.asarray` asks this of what has no CUDA array interface. float8 comes as bytes."""
        import cupy

        if self.device.kind == "cpu":
            return cupy.asarray(self.numpy())
        from .cuda.memory import as_cupy, order_streams

        if self.home_stream:
            order_streams(self.device, self.home_stream.pointer, cupy.cuda.get_current_stream(self.device.ordinal).ptr)
        return as_cupy(self, np.uint8 if self.dtype.name == "qfloat8" else self.dtype.storage)

    def _addressed(self) -> Array:
        """A NumPy array of unsigned words at this address. It may be read only if the device is the CPU."""
        if self.layout.size == 0:
            return np.empty(self.shape, f"u{self.dtype.itemsize}")
        return _words(self.ptr, self.shape, self.strides, self.dtype.itemsize, self.readonly, self.owner)


def _taken(length: int, part: int | slice) -> tuple[int, int | None, int]:
    """The first index, the length and the step that `part` takes of an axis. An integer leaves no length."""
    if isinstance(part, slice) and part.start is part.stop is part.step is None:
        return 0, length, 1  # `range` would tie a replay to this length
    chosen = range(length)[part]
    return (chosen.start, len(chosen), chosen.step) if isinstance(chosen, range) else (chosen, None, 0)


def _words(ptr: int, shape: Shape, strides: Shape, size: int, readonly: bool = True, owner: object = None) -> Array:
    steps = tuple(step * size for step in strides)
    interface = {"version": 3, "data": (ptr, readonly), "typestr": f"=u{size}", "shape": shape, "strides": steps}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


@lifted
@lru_cache(maxsize=1024)
def _share_a_byte(distance: int, first: tuple[Shape, Shape, int], second: tuple[Shape, Shape, int]) -> bool:
    """Of two shapes, strides and element sizes. NumPy solves this from addresses, and reads no memory."""
    try:
        return bool(
            np.shares_memory(_words(1 << 60, *first), _words((1 << 60) + distance, *second), _OVERLAP_SEARCH_STEPS)
        )
    except np.exceptions.TooHardError:
        return True
