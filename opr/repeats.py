"""Recognising an `exec` that was made before, so that it only launches."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from ..handle.base import Handle
from ..handle.interop import is_cupy_array, is_torch_tensor
from ..handle.registry import registry
from ..handle.tensor import Tensor
from .plan import Step
from .preprocess import PreprocessedFilter

_KEPT = 256

Reader = Callable[[Any], object]
"""Gives all that `exec` reads of an argument, apart from its contents."""


def _reader_for(value: object) -> Reader:
    if value is None:
        return lambda _: None
    if is_torch_tensor(value):
        return lambda x: (x.data_ptr(), x.shape, x.stride(), x.dtype, x.get_device(), x.is_neg())
    if is_cupy_array(value):
        return lambda x: (x.data.ptr, x.shape, x.strides, x.dtype, x.data.device_id)
    if isinstance(value, np.ndarray):
        return lambda x: (x.__array_interface__["data"], x.shape, x.strides, x.dtype)
    if isinstance(value, Tensor):
        return lambda x: (x.ptr, x.layout, x.device, x.readonly, type(x.owner))
    if isinstance(value, PreprocessedFilter):
        return lambda x: x._identity
    raise TypeError("a DLPack producer must be asked on every call")


_readers: dict[type, Reader] = {}


def signature(positional: tuple[object, ...], keywords: Mapping[str, object]) -> Hashable:
    """Equal for two calls on the same memory under the same layouts. None if that cannot be told quickly."""
    values = (*positional, *keywords.values())
    try:
        try:
            return (*keywords, *[_readers[type(value)](value) for value in values])
        except KeyError:
            _readers.update({type(value): _reader_for(value) for value in values})
            return signature(positional, keywords)
    except (TypeError, RuntimeError):  # torch's error for a tensor without plain memory
        return None


class Repeats:
    """One operator's latest steps. They hold addresses and no memory, so the caller's tensors are freed as usual."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._settings: object = None
        self._steps: dict[Hashable, Step] = {}

    def find(self, key: Hashable) -> Step | None:
        handle = self._handle
        settings = (
            *(handle.workspace_limit_in_bytes, handle.positive_attr, handle.negative_attr),
            *(handle._strategy, handle._memos.retunings, registry.generation),
        )
        if settings != self._settings:
            self._settings, self._steps = settings, {}
        return self._steps.get(key)

    def keep(self, key: Hashable, step: Step) -> None:
        if key is not None:
            self._steps[key] = step
            if len(self._steps) > _KEPT:
                del self._steps[next(iter(self._steps))]
