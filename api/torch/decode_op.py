"""`oprkit::decode_attention`, which appends to its caches, and `oprkit::decode_attention_into`, which takes more."""

from typing import Any

import torch
from torch import Tensor

from ..functional.calls import Arrays
from ..functional.scales import apply_scales
from ..opr.attention.decode import DecodeAttn
from .common import (
    autocast,
    is_unwatched,
    lse_like,
    mark_written,
    out_like,
    refuse_forward_mode,
    require_one_device,
    run_operator,
)
from .declaration import Declaration
from .no_gradient import call_without_gradient, refuse_gradient_now
from .plain_values import present_tensors
from .scales import APPEND_SCALES, Scale, as_scale, is_by_token, number_of, scales_for_append, take_scales, tensor_of
from .written_views import call_into, fix_pool_shapes, restore_latent_values, without_latent_values

_FIELDS = ("scale", "causal", "window_left", "sink_tokens", "cyclic", "softcap", "rotary_interleaved")
_CACHES = ("k_cache", "v_cache")
_OP = Declaration(
    DecodeAttn, DecodeAttn.inputs, 4, (*_FIELDS, "k_scale", "v_scale"), _CACHES, k_scale="float?", v_scale="float?"
)
_GIVEN = (*DecodeAttn.inputs, "draft_mask", "positions", "key_slots", "out")
_INTO = Declaration(
    DecodeAttn,
    ("out", *_GIVEN[:-1], *APPEND_SCALES),
    5,
    (*_FIELDS, "k_unit", "v_unit"),
    ("out", *_CACHES, *APPEND_SCALES[2:]),
    k_unit="float?",
    v_unit="float?",
)
_CAST = ("q", "k", "v", "q_bias", "k_bias", "v_bias")


def _run(tensors: Arrays, fields: dict[str, Any], k_scale: Scale, v_scale: Scale) -> Arrays:
    apply_scales(tensors, *_CACHES, k_scale, v_scale)
    return run_operator(DecodeAttn, tensors, fields)


@torch.library.custom_op(
    "oprkit::decode_attention", mutates_args=_OP.written, schema=f"({_OP.arguments}) -> (Tensor, Tensor)"
)
def _decode(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, fields = _OP.split(arguments)
    restore_latent_values(tensors)
    results = _run(tensors, fields, fields.pop("k_scale"), fields.pop("v_scale"))
    return results["out"], results["lse"]


@_decode.register_fake
def _(q: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    require_one_device(q, k_cache, v_cache, *rest)
    return out_like(q, v_cache), lse_like(q)


@torch.library.custom_op(
    "oprkit::decode_attention_into", mutates_args=_INTO.written, schema=f"({_INTO.arguments}) -> Tensor"
)
def _decode_into(*arguments: Any) -> Tensor:
    """Returns `lse`."""
    tensors, fields = _INTO.split(arguments)
    restore_latent_values(tensors)
    return _run(tensors, fields, *take_scales(tensors, fields))["lse"]


@_decode_into.register_fake
def _(out: Tensor, q: Tensor, *rest: Any) -> Tensor:
    require_one_device(out, q, *rest)
    return lse_like(q)


def _through_op(tensors: Arrays, settings: tuple[Any, ...], k_scale: Scale, v_scale: Scale) -> tuple[Tensor, ...]:
    scales = scales_for_append(k_scale, v_scale) if "k" in tensors else [tensor_of(k_scale), tensor_of(v_scale)]
    tensors = tensors | {name: x for name, x in zip(APPEND_SCALES, scales, strict=False) if x is not None}
    if "page_table" in tensors:
        fix_pool_shapes(tensors["k_cache"], tensors["v_cache"], *scales[2:])
    tensors = {name: each for name, each in without_latent_values(tensors).items() if each is not None}
    if "out" in tensors:
        refuse_gradient_now("out=", tensors)
    if all(name in _OP.tensors for name in tensors):
        return call_without_gradient(_decode, *[tensors.get(name) for name in _OP.tensors], *settings)
    return call_without_gradient(call_into, _decode_into, *[tensors.get(name) for name in _INTO.tensors], *settings)


def decode_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    page_table: Tensor | None = None,
    v_page_table: Tensor | None = None,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    v_bias: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
    alibi_slopes: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    scale: float | None = None,
    causal: bool = True,
    window_left: int = -1,
    sink_tokens: int = 0,
    cyclic: bool = False,
    softcap: float = 0.0,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    draft_mask: Tensor | None = None,
    positions: Tensor | None = None,
    key_slots: Tensor | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`oprkit.functional.decode_attention` as an op. It has no gradient."""
    refuse_forward_mode()
    given = (q, k_cache, v_cache, cache_seqlens, k, v, page_table, v_page_table, q_bias, k_bias, v_bias)
    more = (rotary_cos, rotary_sin, alibi_slopes, bias, sinks, cache_indirection, draft_mask, positions, key_slots, out)
    tensors = present_tensors(4, _GIVEN, given + more)
    if torch._C._is_any_autocast_enabled() and k_cache.dtype != torch.float32:  # which keeps the step in float32
        cast = zip(_CAST, autocast(q, k, v, q_bias, k_bias, v_bias), strict=True)
        tensors |= {name: each for name, each in cast if each is not None}
    k_scale, v_scale = as_scale("k_scale", k_scale, k_cache), as_scale("v_scale", v_scale, v_cache)
    rules = scale, causal, window_left, sink_tokens, cyclic, softcap, rotary_interleaved
    settings = _OP.check_settings(*rules, number_of(k_scale), number_of(v_scale))
    if is_unwatched(*tensors.values(), tensor_of(k_scale), tensor_of(v_scale)):
        results = _run(tensors, dict(zip(_FIELDS, settings, strict=False)), k_scale, v_scale)
        appended = [] if k is None else [k_cache, v_cache, *filter(is_by_token, (k_scale, v_scale))]
        mark_written(appended if out is None else [out, *appended])
        out, lse = results.get("out", out), results["lse"]
    else:
        out, lse = _through_op(tensors, settings, k_scale, v_scale)
    return (out, lse) if return_lse else out
