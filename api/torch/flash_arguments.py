"""The arguments that all of FlashAttention's interfaces have, in oprkit's terms."""

from typing import Any

import torch
from torch import Tensor

from ..handle.errors import ArgumentError, UnsupportedError
from ..handle.layout import round_up
from .options import Options
from .plain_values import as_int_pair, as_number, as_optional_float, require_tensors
from .signed_weights_op import LENGTH_STEP


def score_fields(scale: Any, causal: Any, window_size: Any, softcap: Any) -> tuple[Any, int, int, float]:
    """The scale, both windows and the softcap. `causal` is a right window of 0, and a negative value means none."""
    if type(causal) is not bool and causal is not None and as_number("causal", causal, int) not in (0, 1):
        raise ArgumentError(f"causal is {causal}; it must be True or False")
    left, right = as_int_pair("window_size", window_size)
    scale, softcap = as_optional_float("softmax_scale", scale), as_number("softcap", softcap, float)
    return scale, max(left, -1), 0 if causal else max(right, -1), max(softcap, 0.0)


def options_of(scores: tuple[Any, int, int, float], dropout_p: float = 0.0, *rest: Any) -> Options:
    """From `score_fields`. The `rest` are the last fields of Options."""
    scale, left, right, softcap = scores
    return Options(scale, right == 0, "BOTTOM_RIGHT", left, right or -1, softcap, dropout_p, *rest)


def length_hint(name: str, longest: int | Tensor) -> int:
    """Rounded up, so that batches which differ only in their longest sequence are one problem."""
    return round_up(as_number(name, longest, int), LENGTH_STEP)


def require_axes(name: str, tensor: Tensor, *axes: str) -> None:
    if not isinstance(tensor, Tensor) or tensor.ndim != len(axes):
        require_tensors(1, **{name: tensor})
        raise ArgumentError(f"{name} is {list(tensor.shape)}; it must be [{', '.join(axes)}]")


def refuse(**arguments: object) -> None:
    """Raise for the first of these that is given."""
    for name, value in arguments.items():
        if value is not None:
            raise UnsupportedError(f"{name} is not supported")


def is_batch_invariant(num_splits: Any) -> bool:
    """Engines ask for a single split to get the same bits in any batch. Any other number is only a hint."""
    return bool(as_number("num_splits", num_splits, int) == 1)


def no_schedule(cache_seqlens: Tensor) -> Tensor:
    """What stands for a plan of the tiles, which the kernels here make for themselves, on the device."""
    require_tensors(1, cache_seqlens=cache_seqlens)
    return cache_seqlens.new_empty(0, dtype=torch.int32)


def page_table_of(batch: int, cache_batch_idx: Tensor | None, table: Tensor | None, name: str) -> Tensor | None:
    """With `cache_batch_idx`, a row of the cache is one page. `name` is the caller's for `table`."""
    if cache_batch_idx is None and table is None:
        return None
    require_tensors(0, cache_batch_idx=cache_batch_idx, **{name: table})
    if cache_batch_idx is None:
        if table is not None and table.ndim != 2:
            raise ArgumentError(f"{name} is {list(table.shape)}; it must be [{batch}, max_pages]")
        return table
    if table is not None:
        raise ArgumentError(f"give either cache_batch_idx or {name}, not both")
    if cache_batch_idx.shape != (batch,):
        raise ArgumentError(f"cache_batch_idx is {list(cache_batch_idx.shape)}; it must be [{batch}], a row a sequence")
    return cache_batch_idx[:, None]


def check_append(k: Tensor | None, rotary_cos: Tensor | None, cache_seqlens: int | Tensor | None) -> None:
    if k is None and rotary_cos is not None:
        raise ArgumentError("rotary_cos needs new k and v")
    if k is not None and cache_seqlens is None:
        raise ArgumentError("new k and v need cache_seqlens")


def cache_in_use(
    batch: int, k_cache: Tensor, v_cache: Tensor, table: Tensor | None, cache_seqlens: int | Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The caches without their spare rows, and a length for each sequence."""
    if table is None and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    if cache_seqlens is None:
        cache_seqlens = k_cache.shape[1] * (1 if table is None else table.shape[1])
    if not isinstance(cache_seqlens, Tensor):
        cache_seqlens = k_cache.new_full((batch,), as_number("cache_seqlens", cache_seqlens, int), dtype=torch.int32)
    return k_cache, v_cache, cache_seqlens
