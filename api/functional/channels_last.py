"""Arrays that are NCHW in shape and NHWC in memory, as torch's `channels_last` ones are."""

from typing import Any

import numpy as np

from ..handle.cuda.memory import allocate_on_current_stream
from ..handle.interop import is_cupy_array, is_torch_tensor
from ..handle.tensor import Tensor


def has_channels_last(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether channels lie no further apart than pixels do. A single pixel shows no order."""
    if len(shape) != 4:
        return False
    between_pixels = [abs(strides[axis]) for axis in (2, 3) if shape[axis] > 1]
    return len(between_pixels) > 0 and 0 < strides[1] <= min(between_pixels)


def can_permute(array: object) -> bool:
    return isinstance(array, Tensor | np.ndarray) or is_torch_tensor(array) or is_cupy_array(array)


def _permuted(array: Any, *last_axes: int) -> Any:
    first = array.ndim - 3
    axes = (*range(first), *(first + axis for axis in last_axes))
    return array.permute(*axes) if hasattr(array, "permute") else array.transpose(axes)


def as_nhwc(array: Any) -> Any:
    return None if array is None else _permuted(array, 1, 2, 0)


def as_nchw(array: Any) -> Any:
    return _permuted(array, 2, 0, 1)


def as_dense_nhwc(filter: Any) -> Any:
    """On a GPU, the fast algorithms take a filter only in the order of its image. It is small, so it is copied."""
    view = as_nhwc(filter)
    if is_cupy_array(view) and not view.flags.c_contiguous:
        with view.device:
            # A graph keeps this memory, and would not keep that of CuPy's own copy.
            dense = type(view)(view.shape, view.dtype, allocate_on_current_stream(view.nbytes, view.device.id))
            dense[...] = view
        return dense
    return view.contiguous() if is_torch_tensor(view) else view
