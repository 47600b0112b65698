"""WorkspaceBundle: one buffer carved into aligned chunks."""

from collections.abc import Iterable
from itertools import accumulate

from .dtype import uint8
from .errors import ArgumentError, ArgumentTypeError, OutOfRangeError, WorkspaceError
from .interop import as_tensor
from .layout import MAX_ALIGNMENT, TensorLayout, alignment_of, as_integers, round_up
from .tensor import Tensor


def as_workspace(buffer: object, needed: int) -> Tensor:
    """View `buffer` as flat bytes, and refuse it if it holds fewer than `needed`."""
    try:
        # The bytes' own label does not matter, so int8 needs no scale here.
        tensor = as_tensor(buffer, uint8 if str(getattr(buffer, "dtype", "")).endswith("int8") else None)
    except ArgumentTypeError as error:
        raise ArgumentTypeError(f"workspace: {error}") from None
    if not tensor.layout.is_contiguous():
        raise WorkspaceError(f"workspace is {tensor.layout}; it must be contiguous")
    if tensor.layout.nbytes < needed:
        raise WorkspaceError(f"workspace has {tensor.layout.nbytes} bytes; {needed} are needed")
    if tensor.ndim == 1 and tensor.dtype == uint8:
        return tensor
    return tensor.view(TensorLayout((tensor.layout.nbytes,), uint8))


class WorkspaceBundle:
    """Divides one workspace buffer into aligned chunks.

    An algorithm returns a bundle without a buffer from `get_workspace_bundle`, and its binder receives the same chunks
    over the caller's workspace. A chunk's index may be negative; one out of range raises `OutOfRangeError`.

    Args:
        buffer: A contiguous array of at least `total_size_in_bytes()`, at any alignment; or None, to compute sizes.
        sizes: The bytes of each chunk.
        align: A power of two. Each chunk starts at a multiple of this many bytes.

    Raises:
        WorkspaceError: The buffer is too small or not contiguous.
        ArgumentError: A size is negative, or `align` is not a power of two.
    """

    def __init__(self, buffer: object, sizes: Iterable[int], align: int = 512) -> None:
        self._sizes = as_integers("sizes", sizes)
        if any(size < 0 for size in self._sizes):
            raise ArgumentError(f"sizes are {list(self._sizes)}; none may be negative")
        if not isinstance(align, int) or align < 1 or align & (align - 1):
            raise ArgumentError(f"align is {align!r}; it must be a power of two")
        self._align = align
        self._offsets = tuple(accumulate((round_up(size, align) for size in self._sizes), initial=0))
        self.set(buffer)

    def total_size_in_bytes(self) -> int:
        """Return the size that a buffer needs, including the padding to align one at any address."""
        return self._offsets[-1] and self._offsets[-1] + self._align

    def nr_workspace(self) -> int:
        """Return the number of chunks."""
        return len(self._sizes)

    def set(self, buffer: object) -> None:
        """Replace the buffer, or remove it with None. Raises `WorkspaceError` if it is too small or not contiguous."""
        self._buffer = None if buffer is None else as_workspace(buffer, self.total_size_in_bytes())

    def carve(self, buffer: object) -> "WorkspaceBundle":
        """Return a new bundle with the same chunks over `buffer`."""
        return WorkspaceBundle(buffer, self._sizes, self._align)

    def ptr(self) -> int:
        """Return the buffer's address before alignment, or 0 without a buffer."""
        return 0 if self._buffer is None else self._buffer.ptr

    def get(self, index: int) -> int:
        """Return a chunk's address, or without a buffer its byte offset."""
        return round_up(self.ptr(), self._align) + self._offsets[self._position(index)]

    def get_size(self, index: int) -> int:
        """Return a chunk's size in bytes, without padding."""
        return self._sizes[self._position(index)]

    def get_workspace(self, index: int) -> Tensor:
        """Return a chunk as a 1-D uint8 tensor. Raises `WorkspaceError` without a buffer."""
        if self._buffer is None:
            raise WorkspaceError("the bundle has no buffer; give it one with set()")
        alignment = self._align if self._align >= MAX_ALIGNMENT else alignment_of(self.get(index))
        layout = TensorLayout((self.get_size(index),), uint8, alignment=alignment)
        return Tensor(self.get(index), layout, self._buffer.device, self._buffer.owner)

    def get_tensor(self, index: int, layout: TensorLayout) -> Tensor:
        """Return a chunk viewed under `layout`. Raises `ArgumentError` if the layout does not fit in it."""
        return self.get_workspace(index).view(layout)

    def _position(self, index: int) -> int:
        try:
            return range(len(self._sizes))[index]
        except (IndexError, TypeError):
            raise OutOfRangeError(f"index is {index!r}; the bundle has {len(self._sizes)} chunks") from None
