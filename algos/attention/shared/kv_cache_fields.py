"""Values for the structs and constants of kv_cache.cuh, new_tokens.cuh and cache_window.cuh."""

from ....handle.cuda.nvrtc import Constant
from ....handle.dtype import float32
from ....opr.attention.cache_scales import SCALES
from ....opr.attention.cache_window import CacheWindow
from ....opr.attention.kv_cache import CACHE_OF, KVCache, KVCacheParam, table_of
from ....opr.core.algorithm import Tensors
from ....opr.core.rules import Layouts
from ....opr.core.takes import Takes
from .fields import page_table_fields, reach, with_axes

CACHE_TAKES = Takes(params=(..., "allow_idle"))
STEP_TAKES = Takes(inputs=(..., *SCALES, "positions", "draft_mask"), params=(..., "allow_idle"))
NEW_TOKENS = ("k", "v", "q_bias", "k_bias", "v_bias", "rotary_cos", "rotary_sin")
"""The inputs that give new_tokens.cuh something to do."""


def cache_constants(layouts: Layouts, cache: KVCache) -> dict[str, Constant]:
    return {
        "Elem": layouts["q" if "q" in layouts else "k"].dtype,
        "KeyElem": layouts["k_cache"].dtype,
        "ValueElem": layouts["v_cache"].dtype,
        "RotaryElem": layouts["rotary_cos"].dtype if "rotary_cos" in layouts else float32,
        "HEAD_SIZE": cache.head_size,
        "VALUE_SIZE": cache.value_size,
        "IS_CYCLIC": cache.cyclic,
        "HAS_BEAMS": "cache_indirection" in layouts,
    }


def cache_fields(cache: KVCache, tensors: Tensors) -> dict[str, object]:
    def side(name: str) -> dict[str, object]:
        pages = page_table_fields(tensors, name, table_of(tensors, name))
        return {"tokens": tensors[name], "pages": pages, "scale": tensors[name].dtype.unit}

    return {
        **{name: side(cache_name) for name, cache_name in CACHE_OF.items()},
        "lengths": tensors["cache_seqlens"],
        "batch": cache.batch,
        "kv_heads": cache.kv_heads,
        "capacity": cache.capacity,
        "longest": cache.longest,
        "sink_tokens": cache.sink_tokens,
        "allow_idle": cache.allow_idle,
    }


def new_token_fields(param: KVCacheParam, tensors: Tensors) -> dict[str, object]:
    def source(name: str) -> dict[str, object] | None:
        if name not in tensors:
            return None
        bias = tensors.get(f"{name}_bias")
        return {"tokens": with_axes(tensors[name], 4), "bias": bias and bias.reshape(*tensors[name].shape[-2:])}

    cos = tensors.get("rotary_cos")
    rotary = {"cos": cos, "sin": tensors.get("rotary_sin"), "pairs": cos and cos.shape[1]}
    return {**{name: source(name) for name in "qkv"}, "rotary": rotary | {"interleaved": param.rotary_interleaved}}


def window_fields(window: CacheWindow, tensors: Tensors) -> dict[str, object]:
    beams = tensors.get("cache_indirection")
    return {
        "cache": cache_fields(window.cache, tensors),
        "bias": with_axes(tensors.get("bias"), 4),
        "alibi_slopes": with_axes(tensors.get("alibi_slopes"), 2),
        "beams": beams,
        "beam_width": beams and beams.shape[1],
        "queries": window.queries,
        "appended": window.appended,
        "group_size": window.group_size,
        "keys_before": reach(window.param.window_left),
        "keys_after": reach(0 if window.param.causal else -1),
    }
