"""The scales of a quantised cache that are arrays: one for all of it, one a head, or one a token and head."""

from typing import Any

import numpy as np

from ...handle.dtype import float32
from ...handle.errors import ArgumentError
from ..core.algorithm import Tensors
from ..core.rules import Layouts, require, require_dtype, require_shape

QUANTIZED_CACHES = ("qint8", "qfloat8")
SCALE_OF = {"k": "k_scale", "v": "v_scale", "k_cache": "k_scale", "v_cache": "v_scale", "src": "src_scale"}
"""Maps the name of an argument that may be quantised, such as `"k_cache"`, to that of its array of scales."""
SCALES = ("k_scale", "v_scale")
"""The names of the inputs that hold the scales of quantised keys and values."""


def is_by_token(arguments: Layouts | Tensors, scale: str) -> bool:
    """Whether the argument named `scale` is given, and has a value for each cached token and head."""
    return scale in arguments and arguments[scale].ndim == 3


def check_scales(layouts: Layouts, *caches: str) -> None:
    for name in caches:
        if (scale := SCALE_OF[name]) in layouts:
            cache = layouts[name]
            is_cache = cache.dtype.name in QUANTIZED_CACHES and cache.ndim == 4
            require(is_cache, layouts, scale, f"it is for a quantised cache, and {name} is {cache}")
            require_dtype(layouts, scale, float32)
            meaning = f"one for all of {name}, one a head, or one a token and head"
            require_shape(layouts, scale, meaning, (), cache.shape[2:3], cache.shape[:3])


def check_scale_values(tensors: Tensors, cache: str, places: tuple[Any, ...]) -> None:
    """On the CPU, raise for a bad scale of the tokens that `places` indexes in the first two axes of `cache`."""
    if (name := SCALE_OF[cache]) not in tensors:
        return
    scales, (outer, rows) = tensors[name].numpy(), np.broadcast_arrays(*places)
    used = np.broadcast_to(scales, tensors[cache].shape[:3])[outer, rows]
    for token, head in np.argwhere(~((used > 0) & (used < np.inf))):
        index = [int(outer[token]), int(rows[token]), int(head)][3 - scales.ndim :]
        raise ArgumentError(f"{name}{index or ''} is {used[token, head]}; it must be positive and finite")


def sample_scales() -> dict[str, Any]:
    return dict.fromkeys(SCALES, np.array(1.0))
