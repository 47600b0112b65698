"""TensorLayout: all that a plan may know about a tensor."""

import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .dtype import DType
from .errors import ArgumentError, ArgumentTypeError
from .symbols import Symbol, current_trace, gcd, minimum

MAX_ALIGNMENT = 256
MAX_NDIM = 7

Shape = tuple[int, ...]
"""A tuple with an integer for each axis: lengths or strides."""


def ceil_div(value: int, divisor: int) -> int:
    """Divide integers, rounding up."""
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `value`."""
    return ceil_div(value, multiple) * multiple


def alignment_of(*byte_offsets: int) -> int:
    """Return the largest power of two, up to 256, that divides every one of these addresses or byte offsets."""
    return gcd(MAX_ALIGNMENT, *byte_offsets)


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def as_integers(what: str, values: Iterable[int]) -> Shape:
    try:
        return tuple([each if type(each) in (int, Symbol) else operator.index(each) for each in values])
    except TypeError:
        raise ArgumentTypeError(f"{what} is {values!r}; it must be a sequence of integers") from None


class Span(NamedTuple):
    """The bytes [low, high) that a tensor reaches, counted from its pointer."""

    low: int
    high: int


@dataclass(frozen=True, slots=True, init=False)
class TensorLayout:
    """A tensor without its memory: shape, dtype, strides and alignment. It is immutable and hashable.

    Queries and plans need only layouts. Strides that address nothing, those of length-1 axes and of empty tensors, are
    set to their row-major values, so that equal memory gives equal layouts.

    Attributes:
        shape: The lengths of at most 7 axes.
        dtype: The element type.
        strides: The step along each axis, in elements; row-major by default. They may be zero or negative.
        alignment: What the first element's address is a multiple of, in bytes: a power of two, at least the element's
            size, and capped at 256. A layout without axes is aligned as its element is.
        span: `(low, high)`, the half-open range of bytes that the tensor reaches, relative to its first element.

    Raises:
        ArgumentError: There are too many axes, a length is negative, the strides do not match the shape, or the
            alignment is invalid.
        ArgumentTypeError: `dtype` is not an oprkit dtype, or the shape or strides are not integers.
    """

    shape: Shape
    dtype: DType
    strides: Shape
    alignment: int
    span: Span = field(compare=False)
    _hash: int = field(compare=False)
    """Not taken under a trace, where it would fix every size."""

    def __init__(
        self, shape: Iterable[int], dtype: DType, strides: Iterable[int] | None = None, alignment: int = MAX_ALIGNMENT
    ) -> None:
        shape = as_integers("shape", shape)
        if not isinstance(dtype, DType):
            raise ArgumentTypeError(f"dtype is {dtype!r}; it must be an oprkit dtype, such as oprkit.float32")
        if len(shape) > MAX_NDIM or any(n < 0 for n in shape):
            raise ArgumentError(f"shape is {shape}; it must have at most {MAX_NDIM} lengths, none negative")
        if any(n >= 2**63 for n in shape):
            raise ArgumentError(f"shape is {shape}; each length must fit an int64")
        dense = dense_strides(shape)
        given = dense if strides is None else as_integers("strides", strides)
        if len(given) != len(shape):
            raise ArgumentError(f"strides are {given}; shape {shape} needs {len(shape)} of them")
        if not isinstance(alignment, int) or alignment < dtype.itemsize or alignment & (alignment - 1):
            raise ArgumentError(
                f"alignment is {alignment!r} bytes; for {dtype} it must be a power of two, at least {dtype.itemsize}"
            )
        if 0 in shape:
            strides, span, alignment = dense, Span(0, 0), MAX_ALIGNMENT
        else:
            strides = tuple(step if n > 1 else usual for n, step, usual in zip(shape, given, dense, strict=True))
            reaches = [(n - 1) * step * dtype.itemsize for n, step in zip(shape, strides, strict=True)]
            span = Span(sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + dtype.itemsize)
        key = (shape, dtype, strides, minimum(alignment, MAX_ALIGNMENT) if shape else dtype.itemsize)
        for name, value in zip(self.__slots__, (*key, span, not current_trace.get() and hash(key)), strict=True):
            object.__setattr__(self, name, value)

    def __hash__(self) -> int:
        return self._hash or hash((self.shape, self.dtype, self.strides, self.alignment))

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        # The stored hash holds for this process only.
        return TensorLayout, (self.shape, self.dtype, self.strides, self.alignment)

    def __repr__(self) -> str:
        text = f"{self.dtype}[{','.join(map(str, self.shape))}]"
        if not self.is_contiguous():
            text += f" strides({','.join(map(str, self.strides))})"
        return text if self.alignment == MAX_ALIGNMENT or not self.shape else f"{text} alignment({self.alignment})"

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes from the lowest element to the highest, gaps included."""
        return self.span.high - self.span.low

    def is_contiguous(self) -> bool:
        """Whether the strides are row-major, with no gaps."""
        return self.strides == dense_strides(self.shape)

    def has_aligned_rows(self, alignment: int) -> bool:
        """Whether the last axis has stride 1, and each row along it starts at a multiple of `alignment` bytes."""
        steps = (step * self.dtype.itemsize for n, step in zip(self.shape[:-1], self.strides, strict=False) if n > 1)
        is_dense = self.strides[-1:] in ((), (1,))
        return self.size == 0 or (is_dense and alignment_of(self.alignment, *steps) >= alignment)

    def may_overlap_itself(self) -> bool:
        """Whether two elements might share memory, as after broadcasting.

        The test is conservative: False proves that none do. It is False for any slice or permutation of a contiguous
        layout.
        """
        reach = 0
        for step, n in sorted((abs(step), n) for n, step in zip(self.shape, self.strides, strict=True) if n > 1):
            if step <= reach:
                return self.size > 0
            reach += step * (n - 1)
        return False

    def permute(self, *axes: int) -> "TensorLayout":
        """Reorder the axes, so that axis `i` of the result is axis `axes[i]`.

        Raises:
            ArgumentError: `axes` is not a permutation of `range(ndim)`.
        """
        if sorted(as_integers("axes", axes)) != list(range(self.ndim)):
            raise ArgumentError(f"axes are {axes}; they must be a permutation of the {self.ndim} axes of {self}")
        shape, strides = ([values[axis] for axis in axes] for values in (self.shape, self.strides))
        return TensorLayout(shape, self.dtype, strides, self.alignment)

    def broadcasts_to(self, shape: Shape) -> bool:
        """Whether it can be broadcast to `shape` by NumPy's rules."""
        shape = as_integers("shape", shape)
        pairs = zip(self.shape[::-1], shape[::-1], strict=False)
        return self.ndim <= len(shape) and all(have in (1, want) for have, want in pairs)

    def broadcast_to(self, shape: Shape) -> "TensorLayout":
        """Broadcast to `shape` by NumPy's rules. Repeated axes get stride 0.

        Raises:
            ArgumentError: The shapes are incompatible.
        """
        if not self.broadcasts_to(shape):
            raise ArgumentError(f"{self} does not broadcast to {list(shape)}")
        kept = [step if n > 1 else 0 for n, step in zip(self.shape, self.strides, strict=True)]
        return TensorLayout(shape, self.dtype, [0] * (len(shape) - self.ndim) + kept, self.alignment)

    def try_reshape(self, *shape: int) -> "TensorLayout | None":
        """Like `reshape`, but return None where that raises `ArgumentError` for the size or the strides."""
        if math.prod(as_integers("shape", shape)) != self.size or any(n < 0 for n in shape):
            return None
        if self.size == 0:
            return TensorLayout(shape, self.dtype)
        axes = [(n, step) for n, step in zip(self.shape, self.strides, strict=True) if n > 1]
        strides, left, step = [], 1, 1
        for wanted in reversed(shape):
            # `left` elements, `step` apart, remain of the old axes taken so far.
            while left % wanted:
                outer, outer_step = axes.pop()
                if left == 1:
                    step = outer_step
                elif outer_step != left * step:
                    return None
                left *= outer
            strides.append(step)
            left, step = left // wanted, step * wanted
        return TensorLayout(shape, self.dtype, strides[::-1], self.alignment)

    def reshape(self, *shape: int) -> "TensorLayout":
        """Give the same elements, in row-major order, another shape. No length may be -1.

        Raises:
            ArgumentError: The number of elements differs, or the new shape would need a copy.
        """
        reshaped = self.try_reshape(*shape)
        if reshaped is None:
            raise ArgumentError(f"{self} cannot be viewed as {list(shape)}")
        return reshaped


def place_in_order(layouts: Mapping[str, TensorLayout]) -> tuple[dict[str, int], int]:
    """Lay tensors out one after another in one buffer, each at a multiple of 256 bytes.

    Returns:
        Each tensor's byte offset by name, and the offset at which the last one ends.
    """
    offsets, end = {}, 0
    for name, layout in layouts.items():
        offsets[name] = round_up(end, MAX_ALIGNMENT)
        end = offsets[name] + layout.nbytes
    return offsets, end
