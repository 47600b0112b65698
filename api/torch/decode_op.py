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
    """One generation step: append the new keys and values to a KV cache in place, and attend to it.

    It is `oprkit.functional.decode_attention` as a torch op, and has no gradient. `DecodeAttn` has the rules in full.

    Args:
        q: `[batch, queries, heads, head_size]`; float32, float16 or bfloat16. `queries` is 1, or a few draft tokens.
        k_cache: Linear, `[batch, capacity, kv_heads, head_size]`, or paged, `[pages, page_size, kv_heads, head_size]`,
            in the dtype of `q`, int8 or float8 (e4m3). `kv_heads` must divide `heads` (GQA).
        v_cache: Like `k_cache`, but its last axis, `value_size`, may differ.
        cache_seqlens: int32 `[batch]`, the lengths before this call, which does not advance them. A negative one marks
            an idle row, which gets zeros.
        k: The new keys, `[batch, queries, kv_heads, head_size]`, in the dtype of `q`. Without them nothing is written,
            and the queries are the cache's last tokens.
        v: The new values, likewise. Leave them out if `v_cache` is a view of the first channels of `k_cache` (MLA).
        page_table: int32 `[batch, max_pages]`, each sequence's pages. `capacity` is then `max_pages * page_size`.
        v_page_table: Like `page_table`, if the values have their own.
        q_bias: `[heads, head_size]` or flat, in the dtype of `q`, added before the rotation.
        k_bias: The same for `k`.
        v_bias: The same for `v`.
        rotary_cos: Float `[max_positions, R / 2]`, for rotary embedding of the first R channels of `q` and `k`.
        rotary_sin: Like `rotary_cos`.
        rotary_interleaved: Rotate adjacent channels as pairs, as GPT-J does, and not the two halves, as Llama does.
        alibi_slopes: float32 `[heads]` or `[batch, heads]`.
        bias: Broadcasts to `[batch, heads, queries, capacity]`, by slot. A float one is added to the scores; a boolean
            one keeps the keys where it is true.
        sinks: float32 `[heads]`, one more logit in each softmax, which has no value.
        cache_indirection: int32 `[batch / beams, beams, capacity]`, the beam whose cache holds each slot.
        scale: Multiplies the scores. None is `1 / sqrt(head_size)`.
        causal: Hide later tokens from each query.
        window_left: The tokens that a query sees before its own; -1 is unbounded.
        sink_tokens: The first tokens of a sequence, which no window hides and a cyclic cache never overwrites.
        cyclic: Let tokens past the capacity overwrite the oldest ones. It needs `window_left`.
        softcap: If positive, a scaled score x becomes `softcap * tanh(x / softcap)`.
        k_scale: The scale that an int8 or float8 `k_cache` needs: a number, or float32 `[]`, `[kv_heads]` or with the
            cache's first three axes. An append writes the last form, and reads the others.
        v_scale: The same for `v_cache`.
        draft_mask: bool `[batch, T, T]`, T at most 64. If `queries <= T`, which of the last `queries` tokens each query
            sees, in place of `causal`.
        positions: int32 or int64 `[batch, queries]`, the new tokens' rows of the rotary tables, if those are not their
            positions in the sequence.
        key_slots: int32 `[batch, queries, n]`, the only slots that each query sees, as `page * page_size + offset`, or
            -1 for none.
        out: Where to write the result. By default it is allocated.
        return_lse: Also return the log-sum-exp of each row's logits.

    Returns:
        `out`, `[batch, queries, heads, value_size]` in the dtype of `q`. With `return_lse`, the pair `(out, lse)`,
            where `lse` is float32 `[batch, heads, queries]`.

    Raises:
        ArgumentError: Shapes disagree, arguments do not combine, or a value is out of range. On a GPU, a bad length,
            page number or scale gives NaN, and a later call raises.
        ArgumentTypeError: A dtype is wrong, or a quantised cache has no scale.
        UnsupportedError: A backward pass reaches it, or `out` is given while an argument needs a gradient.
    """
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
