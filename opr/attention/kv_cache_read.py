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
    """Copies what `DecodeAttn` attends to out of a KV cache, as dense tensors and a mask.

    It is a building block for decoding that is not fused. `DecodeAttn` describes the arguments that the two share.

    Inputs, in positional order; all after `cache_seqlens` are optional:

    - `q`: `[batch, queries, heads, head_size]`, float. Only its shape and dtype are used.
    - `k_cache`, `v_cache`, `cache_seqlens`, `page_table`, `v_page_table`, `alibi_slopes`, `bias`, `cache_indirection`,
      and by keyword `k_scale`, `v_scale`, `draft_mask`: as for `DecodeAttn`.

    Outputs:

    - `k`, `v`: `[batch, capacity, kv_heads, head_size]` (`value_size` for `v`), by slot, in the dtype of `q`. They are
      dequantised, with zeros in the slots that no query sees.
    - `mask`: float32 `[batch, heads, queries, capacity]`: ALiBi plus the bias, and -inf where a key is hidden.

    Parameters of `create_operator`:

    - `causal=True`, `window_left=-1`, `sink_tokens=0`, `cyclic=False`, `allow_idle=True`: as for `DecodeAttn`.
      `rotary_interleaved=False` has no effect.
    - `appended=False`: the queries' own tokens are in the caches, though `cache_seqlens` does not count them yet.
    - `widen=False`: `k` and `v` are float32, whatever `q` is.

    Raises:
        ArgumentError: Shapes disagree, or a param, length, page number, beam or scale is out of range.
        ArgumentTypeError: An argument is missing or unknown, or has the wrong dtype.
    """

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
        """Check the inputs' layouts, and give the sizes of the problem."""
        inputs = {name: layout for name, layout in layouts.items() if name not in cls.outputs}
        return find_window(param, inputs, param.appended)
