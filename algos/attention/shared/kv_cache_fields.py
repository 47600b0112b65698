"""Values for the structs and constants of kv_cache.cuh, new_tokens.cuh and cache_window.cuh."""

from dataclasses import replace
from typing import Any

from ....handle.cuda.nvrtc import Constant
from ....handle.dtype import float32, int32
from ....handle.symbols import minimum
from ....opr.attention.cache_scales import SCALES
from ....opr.attention.cache_window import CacheWindow
from ....opr.attention.kv_cache import CACHE_OF, KVCache, KVCacheParam, table_of
from ....opr.attention.latent import K_ALONE
from ....opr.core.algorithm import Tensors
from ....opr.core.param import INT32_MAX
from ....opr.core.rules import Layouts
from ....opr.core.takes import Takes
from .fields import page_table_fields, reach, scale_constants, with_axes

CACHE_TAKES = Takes(inputs=(..., *SCALES, "positions", "draft_mask"), params=(..., "allow_idle"))
LATENT_CACHE_TAKES = replace(CACHE_TAKES, inputs=(*CACHE_TAKES.inputs, K_ALONE))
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
        "HAS_POSITIONS": "positions" in layouts,
        "PositionElem": layouts["positions"].dtype if "positions" in layouts else int32,
        **scale_constants(layouts),
    }


def side_fields(tensors: Tensors) -> dict[str, Any]:
    def side(name: str) -> dict[str, object]:
        pages = page_table_fields(tensors, name, table_of(tensors, name))
        return {"tokens": tensors[name], "pages": pages, "scale": tensors[name].dtype.unit}

    return {name: side(cache_name) for name, cache_name in CACHE_OF.items()}


def cache_fields(cache: KVCache, tensors: Tensors) -> dict[str, object]:
    return {
        **side_fields(tensors),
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


def position_fields(tensors: Tensors) -> dict[str, object] | None:
    if "positions" not in tensors:
        return None
    limit = minimum(tensors["rotary_cos"].shape[0], INT32_MAX)
    return {"of_tokens": with_axes(tensors["positions"], 2), "limit": limit}


def draft_fields(tensors: Tensors) -> dict[str, object] | None:
    mask = tensors.get("draft_mask")
    return {"mask": mask, "tokens": mask.shape[1]} if mask else None


def window_fields(window: CacheWindow, tensors: Tensors) -> dict[str, object]:
    beams, draft = tensors.get("cache_indirection"), tensors.get("draft_mask")
    is_causal = window.queries > draft.shape[1] if draft else window.param.causal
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
        "keys_after": reach(0 if is_causal else -1),
    }
