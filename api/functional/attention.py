"""Attention, its KV cache and the whole layer."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ..handle.errors import OprkitError
from ..opr.attention.decode import DecodeAttn
from ..opr.attention.forward import FusedAttnForward
from ..opr.attention.kv_cache_append import KVCacheAppend
from ..opr.attention.layer import MultiHeadAttnForward
from ..opr.attention.layer_param import MultiHeadAttnParam
from ..opr.attention.merge import MergeAttn
from ..opr.attention.scores import Alignment, BiasType, ScoreParam
from ..opr.core.groups import name_members, unfold_groups
from .generic import call
from .scales import apply_scales, as_queries

A = TypeVar("A")


def attention(
    q: A,
    k: A,
    v: A,
    bias: A | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    alignment: Alignment | str = Alignment.BOTTOM_RIGHT,
    window_left: int = -1,
    window_right: int = -1,
    softcap: float = 0.0,
    bias_type: BiasType | str = BiasType.POST_SCALE_BIAS,
    dropout_prob: float = 0.0,
    seed: int = 0,
    rng_state: A | None = None,
    seqlens_q: A | None = None,
    seqlens_k: A | None = None,
    cu_seqlens_q: A | None = None,
    cu_seqlens_k: A | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: A | None = None,
    alibi_slopes: A | None = None,
    sinks: A | None = None,
    k_scale: A | float | None = None,
    v_scale: A | float | None = None,
    draft_mask: A | None = None,
    shared_prefix: A | None = None,
    key_slots: A | None = None,
    key_windows: A | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    tables: Mapping[str, A] | None = None,
    block_mask: A | None = None,
    out: A | None = None,
    return_lse: bool = False,
) -> Any:
    """FusedAttnForward's `out`, or with `return_lse` the pair `out, lse`. The scales are those of quantised pages:
    numbers, or float32 arrays by tensor, KV head or token. A float8 `q` has the scale 1.

    `score_mod(score, b, h, i, j)` and `mask_mod(b, h, i, j)` are written with NumPy's operators and functions. Any
    further arguments of theirs name arrays in `tables`."""
    arrays = {"q": q if page_table is None else as_queries(q), "k": k, "v": v, "bias": bias, "rng_state": rng_state}
    arrays |= {
        "seqlens_q": seqlens_q,
        "seqlens_k": seqlens_k,
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
    }
    arrays |= {"page_table": page_table, "alibi_slopes": alibi_slopes, "sinks": sinks}
    arrays |= {"draft_mask": draft_mask, "shared_prefix": shared_prefix, "key_slots": key_slots, "out": out}
    apply_scales(arrays, "k", "v", k_scale, v_scale)
    fields: dict[str, Any] = {"scale": scale, "causal": causal, "alignment": alignment, "softcap": softcap}
    fields |= {"bias_type": bias_type, "window_left": window_left, "window_right": window_right}
    fields |= {"dropout_prob": dropout_prob, "seed": seed, "max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}
    if key_windows is not None:
        arrays["key_windows"] = key_windows
    outputs: dict[str, Any] = {} if return_lse else {"lse": None}
    if score_mod is None and mask_mod is None and tables is None and block_mask is None:
        results = call(FusedAttnForward, q, arrays, outputs, fields)
    else:
        arrays |= {"tables": tables, "block_mask": block_mask}
        results = _call_with_functions(q, arrays, outputs, fields, score_mod, mask_mod)
    out = out if results["out"] is None else results["out"]
    return (out, results["lse"]) if return_lse else out


def _call_with_functions(
    q: object, arrays: dict[str, Any], outputs: dict[str, Any], fields: dict[str, Any], score_mod: Any, mask_mod: Any
) -> dict[str, Any]:
    """They are traced on every call, since the numbers that they captured may have changed."""
    traced = ScoreParam(score_mod=score_mod, mask_mod=mask_mod)
    arrays = unfold_groups(FusedAttnForward, traced, arrays)
    fields = fields | {"score_mod": traced.score_mod, "mask_mod": traced.mask_mod}
    try:
        return call(FusedAttnForward, q, arrays, outputs, fields)
    except OprkitError as error:
        name_members(error, FusedAttnForward, traced)
        raise


def decode_attention(
    q: A,
    k_cache: A,
    v_cache: A,
    cache_seqlens: A,
    k: A | None = None,
    v: A | None = None,
    *,
    page_table: A | None = None,
    v_page_table: A | None = None,
    q_bias: A | None = None,
    k_bias: A | None = None,
    v_bias: A | None = None,
    rotary_cos: A | None = None,
    rotary_sin: A | None = None,
    rotary_interleaved: bool = False,
    alibi_slopes: A | None = None,
    bias: A | None = None,
    sinks: A | None = None,
    cache_indirection: A | None = None,
    scale: float | None = None,
    causal: bool = True,
    window_left: int = -1,
    sink_tokens: int = 0,
    cyclic: bool = False,
    softcap: float = 0.0,
    k_scale: A | float | None = None,
    v_scale: A | float | None = None,
    draft_mask: A | None = None,
    positions: A | None = None,
    key_slots: A | None = None,
    out: A | None = None,
    return_lse: bool = False,
) -> Any:
    """DecodeAttn's `out`, or `out, lse`. It appends `k` and `v`. The scales are those of quantised caches."""
    arrays = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v}
    arrays |= {"cache_seqlens": cache_seqlens, "page_table": page_table, "v_page_table": v_page_table}
    arrays |= {"q_bias": q_bias, "k_bias": k_bias, "v_bias": v_bias, "rotary_cos": rotary_cos, "rotary_sin": rotary_sin}
    arrays |= {"alibi_slopes": alibi_slopes, "bias": bias, "sinks": sinks, "cache_indirection": cache_indirection}
    arrays |= {"draft_mask": draft_mask, "positions": positions, "key_slots": key_slots, "out": out}
    apply_scales(arrays, "k_cache", "v_cache", k_scale, v_scale)
    fields = {"scale": scale, "causal": causal, "window_left": window_left, "sink_tokens": sink_tokens}
    fields |= {"cyclic": cyclic, "softcap": softcap, "rotary_interleaved": rotary_interleaved}
    results = call(DecodeAttn, q, arrays, {} if return_lse else {"lse": None}, fields)
    out = out if results["out"] is None else results["out"]
    return (out, results["lse"]) if return_lse else out


def append_kv(
    k: A,
    v: A | None,
    k_cache: A,
    v_cache: A,
    slots: A,
    *,
    k_scale: A | float | None = None,
    v_scale: A | float | None = None,
) -> None:
    """Write token i of `k` and `v` to the slot `slots[i]`, which is page * page_size + offset, or -1 to skip it.
    A quantised cache gets the values over their scale. Scales by token are not read but written. Where `v_cache` is a
    view of `k_cache`'s first channels, `v` is None."""
    arrays = {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots}
    apply_scales(arrays, "k_cache", "v_cache", k_scale, v_scale)
    call(KVCacheAppend, k, arrays, {}, {})


def merge_attention(out_a: A, lse_a: A, out_b: A, lse_b: A) -> tuple[A, A]:
    """MergeAttn's `out, lse`: attention over the union of two disjoint sets of keys, from that over each."""
    results = call(MergeAttn, out_a, {"out_a": out_a, "lse_a": lse_a, "out_b": out_b, "lse_b": lse_b}, {}, {})
    return results["out"], results["lse"]


def multi_head_attention(
    queries: A,
    keys: A | None = None,
    values: A | None = None,
    qkvo_weight_bias: A | None = None,
    attn_mask: A | None = None,
    bias_k: A | None = None,
    bias_v: A | None = None,
    *,
    param: MultiHeadAttnParam | None = None,
    training: bool = False,
    rng_state: A | None = None,
    **fields: Any,
) -> Any:
    """MultiHeadAttnForward's `out`, or with `need_weights` the pair `out, attn_weight`. Other keywords are fields of
    the Param. `training` turns its dropout on."""
    arrays = {"queries": queries, "keys": keys, "values": values, "qkvo_weight_bias": qkvo_weight_bias}
    arrays |= {"attn_mask": attn_mask, "bias_k": bias_k, "bias_v": bias_v, "rng_state": rng_state}
    results = call(MultiHeadAttnForward, queries, arrays, {}, fields | {"training": training}, param)
    return results["out"] if results["attn_weight"] is None else (results["out"], results["attn_weight"])
