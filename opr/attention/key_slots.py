"""`key_slots`: for each query, the only slots of a pool of keys that it sees."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...handle.dtype import int32
from ...handle.errors import ArgumentError
from ...handle.layout import TensorLayout
from ...handle.tensor import Array
from ..core.algorithm import Tensors
from ..core.param import INT32_MAX, Param
from ..core.rules import Layouts, require, require_dtype
from .cache_scales import check_scale_values
from .sequences import MAX_TOKENS

_NEED_POSITIONS = (
    *("bias", "alibi_slopes", "key_windows", "draft_mask", "shared_prefix", "v_page_table", "cache_indirection"),
    *("window_left", "window_right", "sink_tokens", "score_mod", "mask_mod", "dropout_prob"),
)


def pool_shape(pool: TensorLayout) -> tuple[int, int]:
    """The `(pages, page_size)` of the keys or values that `key_slots` indexes. A tensor of three axes is one page."""
    pages, page_size = (1, *pool.shape[:-2])[-2:]
    return pages, page_size


def check_key_slots(param: Param, layouts: Layouts, pool: str) -> None:
    if (slots := layouts.get("key_slots")) is None:
        return
    tokens = layouts["q"].shape[:-2]
    require_dtype(layouts, "key_slots", int32)
    fits = slots.ndim == len(tokens) + 1 and slots.shape[:-1] == tokens and slots.shape[-1] <= MAX_TOKENS
    require(fits, layouts, "key_slots", f"it must be {list(tokens)}, the tokens of q, by at most {MAX_TOKENS} slots")
    require(layouts[pool].ndim in (3, 4), layouts, pool, "it must be [pages, page_size, heads, head_size], or one page")
    require(math.prod(pool_shape(layouts[pool])) <= INT32_MAX, layouts, pool, f"key_slots reaches {INT32_MAX} slots")
    given = {*layouts, *param.changed_fields()}
    for name in (name for name in _NEED_POSITIONS if name in given):
        raise ArgumentError(f"key_slots does not combine with {name}, as a slot has no position in a sequence")


def locate_key_slots(tensors: Tensors, pool: str, token: tuple[int, ...]) -> tuple[Array, ...]:
    """From CPU tensors, a NumPy index into the argument `pool` of the keys that `key_slots` lists for a query.

    `token` is the query's index in the leading axes of `q`. A slot outside the pool raises `ArgumentError`.
    """
    slots, (pages, page_size) = tensors["key_slots"].numpy()[token], pool_shape(tensors[pool].layout)
    for bad in np.flatnonzero((slots < -1) | (slots >= pages * page_size)):
        raise ArgumentError(f"key_slots{[*token, int(bad)]} is {slots[bad]}; {pool} has {pages * page_size} slots")
    return tuple(np.divmod(slots[slots >= 0], max(page_size, 1)))[4 - tensors[pool].ndim :]


def check_slot_values(tensors: Tensors, pool: str, scaled: Sequence[str], tokens: Iterable[tuple[int, ...]]) -> None:
    """On the CPU, raise for a bad slot of these tokens, or for a bad scale there of the pools that are `scaled`."""
    for token in tokens:
        places = locate_key_slots(tensors, pool, token)
        for name in scaled:
            check_scale_values(tensors, name, places)


def sample_key_slots(layouts: Layouts, pool: str) -> dict[str, Any]:
    """Scattered over the pool, as an indexer's are."""
    if (slots := layouts.get("key_slots")) is None:
        return {}
    count = math.prod(pool_shape(layouts[pool]))
    return {"key_slots": np.random.default_rng(0).integers(-(not count), count, slots.shape)}
