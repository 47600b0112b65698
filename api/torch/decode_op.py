"""`oprkit::decode_attention`, which appends to its caches."""

from typing import Any

import torch
from torch import Tensor

from ..functional.generic import with_scale
from ..opr.attention.decode import DecodeAttn
from .common import (
    autocast,
    has_dispatch_mode,
    is_eager,
    needs_gradient,
    refuse_forward_mode,
    require_one_device,
    run_operator,
)
from .declaration import Declaration
from .no_gradient import call_without_gradient

_OP = Declaration(
    DecodeAttn,
    DecodeAttn.inputs,
    4,
    ("scale", "causal", "window_left", "sink_tokens", "cyclic", "softcap", "rotary_interleaved", "k_scale", "v_scale"),
    written=("k_cache", "v_cache"),
    k_scale="float?",
    v_scale="float?",
)
_CAST = ("q", "k", "v", "q_bias", "k_bias", "v_bias")


def _run(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, fields = _OP.split(arguments)
    for name in "kv":
        tensors[f"{name}_cache"] = with_scale(tensors[f"{name}_cache"], fields.pop(f"{name}_scale"))
    results = run_operator(DecodeAttn, tensors, fields)
    return results["out"], results["lse"]


_decode = torch.library.custom_op(
    "oprkit::decode_attention", _run, mutates_args=_OP.written, schema=f"({_OP.arguments}) -> (Tensor, Tensor)"
)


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
    named = _OP.check_tensors(
        *(q, k_cache, v_cache, cache_seqlens, k, v, page_table, v_page_table, q_bias, k_bias, v_bias),
        *(rotary_cos, rotary_sin, alibi_slopes, bias, sinks, cache_indirection),
    )
    if k_cache.dtype != torch.float32:  # a float32 cache keeps the step in float32
        named.update(zip(_CAST, autocast(q, k, v, q_bias, k_bias, v_bias), strict=True))
    tensors = tuple(named.values())
    fields = _OP.check_settings(
        scale, causal, window_left, sink_tokens, cyclic, softcap, rotary_interleaved, k_scale, v_scale
    )
    if is_eager(*tensors) and not (has_dispatch_mode() or needs_gradient(*tensors)):
        out, lse = _run(*tensors, *fields)
        torch.autograd.graph.increment_version([] if k is None else [k_cache, v_cache])
    else:
        out, lse = call_without_gradient(_decode, *tensors, *fields)
    return (out, lse) if return_lse else out
