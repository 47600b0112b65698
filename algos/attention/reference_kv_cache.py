"""The KV cache's arithmetic in NumPy, for the `naive` algorithms.

New tokens are computed in float32, an operation at a time, so that every algorithm stores the same bytes.
"""

from typing import Any

import numpy as np

from ...handle.dtype import DType
from ...handle.tensor import Array
from ...opr.attention.cache_scales import SCALE_OF, is_by_token
from ...opr.attention.cache_window import CacheWindow, SeenTokens
from ...opr.attention.forward import FusedAttnParam
from ...opr.attention.kv_cache import CACHE_OF, KVCache, KVCacheParam, locate_slots
from ...opr.core.algorithm import Tensors
from ..toolkit.rounding import round_and_saturate
from .reference import SequenceRules

_LARGEST_STORED = {"qint8": 127, "qfloat8": 448}
_SCALE_LIMITS = np.float32(2**-64), np.float32(2**64)


def bias_and_rotate(param: KVCacheParam, tensors: Tensors, name: str, rows: Any, length: int = 0) -> Array:
    """The tokens that `rows` indexes in q, k or v, as [count, heads, size]. Unless they have `positions`, they are the
    last ones of a sequence of `length`."""
    x = np.array(tensors[name].numpy()[rows], np.float32)
    if f"{name}_bias" in tensors:
        x += tensors[f"{name}_bias"].numpy().astype(np.float32).reshape(x.shape[1:])
    if "rotary_cos" in tensors and name != "v" and (length or "positions" in tensors):
        given = tensors.get("positions")
        positions = given.numpy()[rows] if given else np.arange(length - len(x), length).clip(0)
        cos, sin = (tensors[f"rotary_{f}"].numpy()[positions, None].astype(np.float32) for f in ("cos", "sin"))
        pairs = np.arange(cos.shape[-1])
        first, second = (2 * pairs, 2 * pairs + 1) if param.rotary_interleaved else (pairs, pairs + len(pairs))
        a, b = x[..., first], x[..., second]
        x[..., first], x[..., second] = a * cos - b * sin, b * cos + a * sin
    return x


def _fitting_scales(values: Array, dtype: DType) -> Array:
    """Those that store each head's largest magnitude as the largest value. The limits keep them valid for a head of
    zeros or with an infinity, and NaN has no say."""
    largest = np.fmax.reduce(np.abs(values), -1, initial=0)
    return np.asarray(largest / (_LARGEST_STORED[dtype.name] * np.float32(dtype.unit))).clip(*_SCALE_LIMITS)


def _to_stored(values: Array, dtype: DType, scales: Array) -> Array:
    if dtype.is_quantized:
        values = values / (scales[..., None] * np.float32(dtype.unit))
        if dtype.name == "qint8":
            return round_and_saturate(values, dtype)
        values = values.clip(-_LARGEST_STORED[dtype.name], _LARGEST_STORED[dtype.name])
    return values.astype(dtype.storage)


def store(tensors: Tensors, cache: str, places: tuple[Any, ...], values: Array) -> None:
    """Write `values`, [count, heads, size], where `places` indexes the cache, and their scales if tokens have one."""
    target, name = tensors[cache], SCALE_OF[cache]
    if is_by_token(tensors, name):
        tensors[name].numpy()[places] = scales = _fitting_scales(values, target.dtype)
    else:
        scales = tensors[name].numpy() if name in tensors else np.ones((), np.float32)
    target.numpy()[places] = _to_stored(values, target.dtype, scales)


def append(param: KVCacheParam, cache: KVCache, tensors: Tensors, sequence: int, rows: Any, length: int) -> None:
    """Store the tokens that `rows` indexes in k and v as the last of a sequence of `length`."""
    for name, cache_name in (each for each in CACHE_OF.items() if each[0] in tensors):
        values = bias_and_rotate(param, tensors, name, rows, length)
        kept = cache.kept(length, len(values))
        places = locate_slots(tensors, cache_name, sequence, cache.slots(kept))
        store(tensors, cache_name, places, values[kept - length + len(values)])


def rules_of(window: CacheWindow, tensors: Tensors, seen: SeenTokens, scale: float, softcap: float) -> SequenceRules:
    param = window.param
    return SequenceRules(
        param=FusedAttnParam(causal=param.causal, window_left=param.window_left, softcap=softcap),
        tensors=tensors,
        scale=scale,
        sequence=seen.sequence,
        queries=window.queries,
        keys=seen.length,
        seen=seen,
        sink_tokens=param.sink_tokens,
    )
