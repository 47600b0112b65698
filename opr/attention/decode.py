"""DecodeAttn: one generation step's attention over a KV cache."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...handle.dtype import DType, float32
from ...handle.layout import TensorLayout
from ..core.operator import Deduction, register_operator
from ..core.rules import Layouts
from .cache_scales import SCALES, sample_scales
from .cache_window import CacheWindowParam, find_window
from .key_slots import check_key_slots, sample_key_slots
from .kv_cache import AppendingOperator, table_of
from .scores import check_softcap


@dataclass(frozen=True, kw_only=True)
class DecodeAttnParam(CacheWindowParam):
    scale: float | None = None
    """None is 1/sqrt(head_size)."""
    softcap: float = 0.0

    def check(self) -> None:
        super().check()
        check_softcap(self.softcap)

    def scale_for(self, head_size: int) -> float:
        return head_size**-0.5 if self.scale is None else self.scale


@register_operator
class DecodeAttn(AppendingOperator[DecodeAttnParam]):
    """Biases and rotates the new tokens, appends k and v to the caches in place, and attends to the caches."""

    Param = DecodeAttnParam
    inputs = (
        *("q", "k_cache", "v_cache", "cache_seqlens", "k", "v", "page_table", "v_page_table"),
        *("q_bias", "k_bias", "v_bias", "rotary_cos", "rotary_sin"),
        *("alibi_slopes", "bias", "sinks", "cache_indirection"),
    )
    keyword_inputs = (*SCALES, "positions", "draft_mask", "key_slots")
    outputs = ("out", "lse")
    optional = (*inputs[4:], "lse")

    @classmethod
    def deduce(cls, param: DecodeAttnParam, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduction:
        window, q = find_window(param, layouts, appends="k" in layouts), layouts["q"]
        check_key_slots(param, layouts, "k_cache")
        out = TensorLayout((*q.shape[:3], window.cache.value_size), q.dtype)
        return Deduction(window, out=out, lse=TensorLayout(window.scores[:3], float32))

    @classmethod
    def sample_values(cls, param: DecodeAttnParam, layouts: Layouts) -> Mapping[str, Any]:
        cache, queries = cls.deduce(param, layouts, {}).problem.cache, layouts["q"].shape[1]
        rows, held = np.arange(cache.batch), np.full(cache.batch, min(cache.capacity, cache.longest))
        values: dict[str, Any] = {"alibi_slopes": np.array(2**-8), **sample_scales()}
        values |= sample_key_slots(layouts, "k_cache")
        for name in (name for name in ("k_cache", "v_cache") if "page_table" in layouts):
            # No two sequences may append to one page, so they share out the pool.
            (pages, page_size), table = layouts[name].shape[:2], table_of(layouts, name)
            share = min(max(pages // max(cache.batch, 1), 1), layouts[table].shape[1])
            values[table] = rows[:, None] * share + np.minimum(np.arange(layouts[table].shape[1]), share - 1)
            held = np.where(rows < pages, np.minimum(held, share * page_size), -1)
        if beams := layouts.get("cache_indirection"):
            values["cache_indirection"] = np.arange(beams.shape[1])[:, None]
        # A negative length leaves a row idle.
        return values | {"cache_seqlens": held - queries * ("k" in layouts)}
