"""The KV cache's arithmetic in NumPy, for the `naive` algorithms.

New tokens are computed in float32, an operation at a time, so that every algorithm stores the same bytes.
"""

from typing import Any

import numpy as np

from ...handle.dtype import DType
from ...handle.tensor import Array
from ...opr.attention.cache_window import CacheWindow, SeenTokens
from ...opr.attention.kv_cache import CACHE_OF, KVCache, KVCacheParam, locate_slots
from ...opr.core.algorithm import Tensors
from ..toolkit.rounding import round_and_saturate

_LARGEST_E4M3 = 448


def bias_and_rotate(param: KVCacheParam, tensors: Tensors, name: str, tokens: Array, length: int) -> Array:
    """`tokens`, [count, heads, size] of q, k or v, are the last ones of a sequence of `length`."""
    x = tokens.astype(np.float32)
    if f"{name}_bias" in tensors:
        x += tensors[f"{name}_bias"].numpy().astype(np.float32).reshape(x.shape[1:])
    if "rotary_cos" in tensors and name != "v" and length:
        positions = np.arange(length - len(x), length).clip(0)
        cos, sin = (tensors[f"rotary_{f}"].numpy()[positions, None].astype(np.float32) for f in ("cos", "sin"))
        pairs = np.arange(cos.shape[-1])
        first, second = (2 * pairs, 2 * pairs + 1) if param.rotary_interleaved else (pairs, pairs + len(pairs))
        a, b = x[..., first], x[..., second]
        x[..., first], x[..., second] = a * cos - b * sin, b * cos + a * sin
    return x


def _to_stored(values: Array, dtype: DType) -> Array:
    if dtype.scale is not None:
        values = values / np.float32(dtype.scale)
        if dtype.name == "qint8":
            return round_and_saturate(values, dtype)
        values = values.clip(-_LARGEST_E4M3, _LARGEST_E4M3)
    return values.astype(dtype.storage)


def append(param: KVCacheParam, cache: KVCache, tensors: Tensors, sequence: int, rows: Any, length: int) -> None:
    """Store the tokens that `rows` indexes in k and v as the last of a sequence of `length`."""
    for name, cache_name in CACHE_OF.items():
        tokens, target = tensors[name].numpy()[rows], tensors[cache_name]
        kept = cache.kept(length, len(tokens))
        values = bias_and_rotate(param, tensors, name, tokens, length)[kept - length + len(tokens)]
        target.numpy()[locate_slots(tensors, cache_name, sequence, cache.slots(kept))] = _to_stored(
            values, target.dtype
        )


def read_seen(tensors: Tensors, cache: str, seen: SeenTokens) -> Array:
    """float64 [tokens, kv_heads, size]. Nothing else of the cache is read."""
    return np.asarray(tensors[cache].numpy()[seen.places[cache]].astype(np.float64) * (tensors[cache].dtype.scale or 1))


def mask_logits(logits: Array | float, window: CacheWindow, tensors: Tensors, seen: SeenTokens) -> Array:
    """Add ALiBi and the bias to [heads, queries, tokens], and set what a query does not see to -inf."""
    param = window.param
    age = np.arange(seen.length - window.queries, seen.length)[:, None] - seen.positions
    visible = (age <= param.window_left) | (seen.positions < param.sink_tokens) | (param.window_left < 0)
    if param.causal:
        visible = visible & (age >= 0)
    if "alibi_slopes" in tensors:
        slopes = np.broadcast_to(tensors["alibi_slopes"].numpy(), window.scores[:2])[seen.sequence]
        logits = logits - slopes[:, None, None] * np.abs(age)
    if "bias" in tensors:
        bias = np.broadcast_to(tensors["bias"].numpy(), window.scores)[seen.sequence][..., seen.slots]
        if bias.dtype == np.bool_:
            visible = visible & bias
        else:
            logits = logits + bias.astype(np.float64)
    return np.broadcast_to(np.where(visible, logits, -np.inf), (window.heads, *age.shape))
