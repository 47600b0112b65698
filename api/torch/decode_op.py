"""`oprkit::decode_attention`, which appends to its caches."""

from typing import Any

import torch
from torch import Tensor

from ..functional.calls import caller
from ..functional.generic import with_scale
from ..opr.attention.decode import DecodeAttn
from .common import attributes, autocast, is_unobserved, refuse_forward_mode, require_one_device
from .no_gradient import call_without_gradient
from .plain_values import as_flag, as_number, as_optional_float, require_tensors

_TENSORS = DecodeAttn.inputs
_CAST = ("q", "k", "v", "q_bias", "k_bias", "v_bias")
_FIELDS = ("scale", "causal", "window_left", "sink_tokens", "cyclic", "softcap", "rotary_interleaved")
_SCHEMA = (
    "(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor cache_seqlens, "
    f"{', '.join(f'Tensor? {name}' for name in _TENSORS[4:])}, "
    "float? scale, bool causal, int window_left, int sink_tokens, "
    "bool cyclic, float softcap, bool rotary_interleaved, float? k_scale, float? v_scale) -> (Tensor, Tensor)"
)


def _run(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors = dict(zip(_TENSORS, arguments, strict=False))
    for name, scale in zip(("k_cache", "v_cache"), arguments[-2:], strict=True):
        tensors[name] = with_scale(tensors[name], scale)
    fields = dict(zip(_FIELDS, arguments[len(_TENSORS) : -2], strict=True))
    results = caller(DecodeAttn, (), attributes(), **fields)(tensors["q"], **tensors)
    return results["out"], results["lse"]


_decode = torch.library.custom_op("oprkit::decode_attention", _run, mutates_args=("k_cache", "v_cache"), schema=_SCHEMA)


@_decode.register_fake
def _(q: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    require_one_device(q, k_cache, v_cache, *rest)
    lse = q.new_empty((q.shape[0], q.shape[2], q.shape[1]), dtype=torch.float32)
    return q.new_empty((*q.shape[:3], v_cache.shape[-1])), lse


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
    k_scale: float | None = None,
    v_scale: float | None = None,
    return_lse: bool = False,
) -> Any:
    """`oprkit.functional.decode_attention` as an op. It has no gradient."""
    refuse_forward_mode()
    given = (
        *(q, k_cache, v_cache, cache_seqlens, k, v, page_table, v_page_table, q_bias, k_bias, v_bias),
        *(rotary_cos, rotary_sin, alibi_slopes, bias, sinks, cache_indirection),
    )
    named = dict(zip(_TENSORS, given, strict=True))
    require_tensors(4, **named)
    if k_cache.dtype != torch.float32:  # a float32 cache keeps the step in float32
        named.update(zip(_CAST, autocast(q, k, v, q_bias, k_bias, v_bias), strict=True))
    tensors = tuple(named.values())
    fields = (
        as_optional_float("scale", scale),
        as_flag("causal", causal),
        as_number("window_left", window_left, int),
        as_number("sink_tokens", sink_tokens, int),
        as_flag("cyclic", cyclic),
        as_number("softcap", softcap, float),
        as_flag("rotary_interleaved", rotary_interleaved),
        as_optional_float("k_scale", k_scale),
        as_optional_float("v_scale", v_scale),
    )
    if is_unobserved(*tensors):
        out, lse = _run(*tensors, *fields)
        torch.autograd.graph.increment_version([] if k is None else [k_cache, v_cache])
    else:
        out, lse = call_without_gradient(_decode, *tensors, *fields)
    return (out, lse) if return_lse else out
