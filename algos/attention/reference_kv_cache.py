"""The KV cache's arithmetic in NumPy, for the `naive` algorithms.

New tokens are computed in float32, an operation at a time, so that every algorithm stores the same bytes.
"""

from typing import Any

import numpy as np

from ...handle.dtype import DType
from ...handle.tensor import Array
from ...opr.attention.cache_window import CacheWindow, SeenTokens
from ...opr.attention.forward import FusedAttnParam
from ...opr.attention.kv_cache import CACHE_OF, KVCache, KVCacheParam, locate_slots
from ...opr.core.algorithm import Tensors
from ..toolkit.rounding import round_and_saturate
from .reference import SequenceRules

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
    if dtype.is_quantized:
        values = values / np.float32(dtype.unit)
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
