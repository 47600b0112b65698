"""KVCacheAppend: bias, rotation and append, without attention."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...handle.dtype import FLOATS, DType, int32
from ...handle.layout import TensorLayout
from ..core.algorithm import Tensors
from ..core.operator import Deduction, register_operator
from ..core.rules import Layouts, require, require_dtype
from .kv_cache import (
    CACHE_OF,
    AppendingOperator,
    KVCache,
    KVCacheParam,
    check_new_tokens,
    find_cache,
    locate_slots,
)
from .sequences import Sequences, find_sequences


class Append(NamedTuple):
    """The sizes of a valid problem."""

    cache: KVCache
    tokens: Sequences

    def check_values(self, tensors: Tensors) -> None:
        cache = self.cache
        appended = np.array([len(rows) * ("k" in tensors) for rows in self.tokens.read(tensors)], np.int64)
        for sequence, length in enumerate(cache.lengths(tensors, appended)):
            if length is not None:
                for name in CACHE_OF.values():
                    locate_slots(tensors, name, sequence, cache.slots(cache.kept(length, appended[sequence])))


@register_operator
class KVCacheAppend(AppendingOperator[KVCacheParam]):
    """Writes k and v, biased and rotated, into the caches, exactly as DecodeAttn would. `out` is the biased and
    rotated q, and `seqlens_k` the lengths after the call, for FusedAttnForward unless the cache is cyclic."""

    Param = KVCacheParam
    inputs = (
        *("q", "k_cache", "v_cache", "cache_seqlens", "k", "v", "page_table", "v_page_table"),
        *("q_bias", "k_bias", "v_bias", "rotary_cos", "rotary_sin", "seqlens", "cu_seqlens"),
    )
    outputs = ("out", "seqlens_k")
    optional = ("q", *inputs[4:], *outputs)

    @classmethod
    def deduce(cls, param: KVCacheParam, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduction:
        lead = "q" if "q" in layouts else "k"
        require(lead in layouts, layouts, "k", "KVCacheAppend needs k and v, or q, or all three")
        require_dtype(layouts, lead, *FLOATS)
        tokens = find_sequences(layouts, lead, "", None, may_be_paged=False)
        cache = find_cache(param, layouts, layouts[lead].dtype)
        require(tokens.batch == cache.batch, layouts, "cache_seqlens", f"{lead} has {tokens.batch} sequences")
        check_new_tokens(layouts, cache, lead)
        q = layouts.get("q")
        lengths = TensorLayout((cache.batch,), int32)
        return Deduction(Append(cache, tokens), out=q and TensorLayout(q.shape, q.dtype), seqlens_k=lengths)
