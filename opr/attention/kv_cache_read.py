"""KVCacheRead: what DecodeAttn attends to, as dense tensors and a mask, for algorithms that do not fuse the step."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...handle.dtype import DType, float32
from ...handle.layout import TensorLayout
from ..core.algorithm import Tensors
from ..core.operator import Deduction, register_operator
from ..core.rules import Layouts, layouts_of
from .cache_scales import SCALES, sample_scales
from .cache_window import CacheWindow, CacheWindowParam, find_window
from .operator import AttentionOperator


@dataclass(frozen=True, kw_only=True)
class KVCacheReadParam(CacheWindowParam):
    appended: bool = False
    """The queries' own tokens are in the caches, and `cache_seqlens` does not count them yet."""
    widen: bool = False
    """`k` and `v` are float32, whatever `q` is."""


@register_operator
class KVCacheRead(AttentionOperator[KVCacheReadParam]):
    """`k` and `v` are [batch, capacity, kv_heads, head_size] by slot, in the dtype of `q`, with zeros in the slots
    that no query sees. `mask` is [batch, heads, queries, capacity]: ALiBi plus the bias, and -inf where hidden.
    Only the layout of `q` is used."""

    Param = KVCacheReadParam
    inputs = (
        *("q", "k_cache", "v_cache", "cache_seqlens", "page_table", "v_page_table"),
        *("alibi_slopes", "bias", "cache_indirection"),
    )
    keyword_inputs = (*SCALES, "draft_mask")
    outputs = ("k", "v", "mask")
    optional = inputs[4:]

    @classmethod
    def deduce(cls, param: KVCacheReadParam, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduction:
        window = cls.window(param, layouts)
        cache, dtype = window.cache, float32 if param.widen else layouts["q"].dtype
        slots = (cache.batch, cache.capacity, cache.kv_heads)
        k, v = (TensorLayout((*slots, size), dtype) for size in (cache.head_size, cache.value_size))
        return Deduction(window, k=k, v=v, mask=TensorLayout(window.scores, float32))

    @classmethod
    def check_values(cls, param: KVCacheReadParam, tensors: Tensors) -> None:
        inputs = {name: tensor for name, tensor in tensors.items() if name not in cls.outputs}
        cls.window(param, layouts_of(inputs)).check_values(inputs)

    @classmethod
    def sample_values(cls, param: KVCacheReadParam, layouts: Layouts) -> Mapping[str, Any]:
        return sample_scales()

    @classmethod
    def window(cls, param: KVCacheReadParam, layouts: Layouts) -> CacheWindow:
        inputs = {name: layout for name, layout in layouts.items() if name not in cls.outputs}
        return find_window(param, inputs, param.appended)
