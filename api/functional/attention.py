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
    """Scaled dot-product attention, `softmax(scale * q @ k.T + bias) @ v` for each head.

    It runs `FusedAttnForward`, which has the rules in full, and records no gradient. The result is the same kind of
    array as `q`.

    Args:
        q: Dense, `[batch, queries, heads, head_size]`, or packed, `[tokens, heads, head_size]`; float32, float16 or
            bfloat16. Over pages it may be float8 (e4m3), with the scale 1.
        k: Dense, packed, or a paged KV cache, `[pages, page_size, kv_heads, head_size]`, in the dtype of the result.
            `kv_heads` must divide `heads` (GQA). Pages may be int8 or float8.
        v: Like `k`, but its last axis, `value_size`, may differ.
        bias: Broadcasts to `[batch, heads, queries, keys]`. A float one is added to the scores; a boolean one keeps the
            keys where it is true.
        scale: Multiplies the scores. None is `1 / sqrt(head_size)`.
        causal: Hide the keys after the diagonal.
        alignment: Where the diagonal lies: `"BOTTOM_RIGHT"` lines up the last query and key, and `"TOP_LEFT"`, as in
            PyTorch, the first.
        window_left: The keys that a query sees before the diagonal; -1 is unbounded.
        window_right: Likewise after it.
        softcap: If positive, a scaled score x becomes `softcap * tanh(x / softcap)`.
        bias_type: A `BiasType`: whether a float `bias` is added before or after the scale.
        dropout_prob: The probability of dropping a weight, below 1.
        seed: The seed of dropout. Each call with the same seed draws a new mask.
        rng_state: int64 `[2]`, a seed and an offset that fix the dropout mask, in place of `seed`.
        seqlens_q: int32 `[batch]`, the lengths of padded queries.
        seqlens_k: int32 `[batch]`, the lengths of padded or paged keys.
        cu_seqlens_q: int32 `[batch + 1]`, cumulative lengths, which packed queries need.
        cu_seqlens_k: The same for the keys.
        max_seqlen_q: A promise that no query sequence is longer, which saves some algorithms work.
        max_seqlen_k: The same for the keys.
        page_table: int32 `[batch, max_pages]`, each sequence's pages. It needs `seqlens_k`.
        alibi_slopes: float32 `[heads]` or `[batch, heads]`.
        sinks: float32 `[heads]`, one more logit in each softmax, which has no value.
        k_scale: The scale that int8 or float8 keys need: a number, or float32 `[]`, `[kv_heads]` or
            `[pages, page_size, kv_heads]`.
        v_scale: The same for the values.
        draft_mask: bool `[batch, T, T]`, T at most 64. In a sequence of n <= T queries, which of the last n keys each
            sees, in place of `causal`.
        shared_prefix: int32 `[1]`, a promise that all sequences have so many leading tokens in the same pages, and that
            every query sees them.
        key_slots: int32 `[batch, queries, n]` or `[tokens, n]`, the only keys that each query sees, as
            `page * page_size + offset`, or -1 for none.
        key_windows: int32 `[2, queries]`, `[2, batch, queries]` or `[2, tokens]`: the first key that each query sees,
            and the one past its last.
        score_mod: A function `(score, b, h, i, j, ...)` that gives the logit of query `i` and key `j`, in sequence `b`
            and head `h`. It is written with NumPy's operations, and traced on every call.
        mask_mod: Likewise `(b, h, i, j, ...)`, true where the query sees the key.
        tables: The arrays that the functions read, by the names of their further arguments.
        block_mask: The output of `CreateBlockMask` for the same `mask_mod`, tables and sizes. It only saves time.
        out: Where to write the result. By default it is allocated.
        return_lse: Also return the log-sum-exp of each row's logits.

    Returns:
        `out`, with the shape of `q` but `value_size` channels, in its dtype; a float8 `q` gives bfloat16 by default.
            With `return_lse`, the pair `(out, lse)`, where `lse` is float32 `[batch, heads, queries]` or
            `[heads, tokens]`. A query that sees no key gets zeros and -inf.

    Raises:
        ArgumentError: Shapes disagree, arguments do not combine, a function cannot be traced, or a value is out of
            range. On a GPU, a bad length, page number or scale gives NaN, and a later call raises.
        ArgumentTypeError: A dtype is wrong, or quantised pages have no scale.
    """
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
    """One generation step: append the new keys and values to a KV cache in place, and attend to it.

    It runs `DecodeAttn`, which has the rules in full, and records no gradient. The result is the same kind of array as
    `q`.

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
    """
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
    """Write new keys and values to the given slots of a KV cache, in place.

    It runs `KVCacheAppend` with `slots`, and records no gradient. For biases, rotary embedding or an append by lengths,
    use that operator, or `run("KVCacheAppend", ...)`.

    Args:
        k: The new keys, `[tokens, kv_heads, head_size]` or `[batch, length, kv_heads, head_size]`; float32, float16 or
            bfloat16.
        v: The new values, like `k` but with the channels of `v_cache`. It is None if `v_cache` is a view of the first
            channels of `k_cache` (MLA).
        k_cache: `[pages, page_size, kv_heads, head_size]`, in the dtype of `k`, int8 or float8 (e4m3). A row of a
            linear cache counts as a page.
        v_cache: Like `k_cache`, but its last axis may differ.
        slots: int32 or int64, `[tokens]` or with the leading axes of `k`. Each is `page * page_size + offset`, or -1 to
            skip the token. No two tokens may have the same slot.
        k_scale: The scale that an int8 or float8 `k_cache` needs, by which the keys are divided: a number, or float32
            `[]` or `[kv_heads]`. If it is float32 `[pages, page_size, kv_heads]`, the call chooses a scale for each
            token and head, and writes it there.
        v_scale: The same for `v_cache`.

    Raises:
        ArgumentError: Shapes disagree, or a slot or scale is out of range. On a GPU, a later call reports such a value.
        ArgumentTypeError: A dtype is wrong, or a quantised cache has no scale.
    """
    arrays = {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots}
    apply_scales(arrays, "k_cache", "v_cache", k_scale, v_scale)
    call(KVCacheAppend, k, arrays, {}, {})


def merge_attention(out_a: A, lse_a: A, out_b: A, lse_b: A) -> tuple[A, A]:
    """Merge attention over two disjoint sets of keys into attention over their union.

    It runs `MergeAttn`, and records no gradient. Where an `lse` is -inf, that part is empty and has no effect.

    Args:
        out_a: Attention over the first set, `[batch, queries, heads, value_size]` or `[tokens, heads, value_size]`;
            float32, float16 or bfloat16.
        lse_a: Its log-sum-exp, float32 `[batch, heads, queries]` or `[heads, tokens]`.
        out_b: Attention of the same queries over the second set, like `out_a`.
        lse_b: Its log-sum-exp, like `lse_a`.

    Returns:
        The pair `(out, lse)`, like `out_a` and `lse_a`.

    Raises:
        ArgumentError: The shapes disagree.
        ArgumentTypeError: A dtype is wrong.
    """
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
    """A whole multi-head attention layer, projections included, with MegDNN's packed weights.

    It runs `MultiHeadAttnForward`, which describes the Param's fields, and records no gradient.

    Args:
        queries: `[batch, L, embedding_size]`; float32, float16 or bfloat16, which the other data shares.
        keys: `[batch, S, k_size]`. Leave out `keys` and `values` for self-attention.
        values: `[batch, S, v_size]`.
        qkvo_weight_bias: `param.weight_count()` elements: Wq, Wk, Wv, Wo, each `[input, output]`, then bq, bk, bv, bo,
            less those that the Param turns off.
        attn_mask: Its shape and dtype depend on the Param's `AttnMaskType`.
        bias_k: `[1, 1, width after projection]`, a key that is appended to each sequence.
        bias_v: The same for the values.
        param: A `MultiHeadAttnForward.Param`.
        training: Turn the Param's dropout on. It always overrides `param.training`.
        rng_state: int64 `[2]`, a seed and an offset that fix the dropout masks.
        **fields: Fields of the Param, such as `num_heads`, in place of `param` or overriding it.

    Returns:
        `out`, `[batch, L, oproj_size]`, or the heads side by side if `oproj_size` is 0. With `need_weights`, the pair
            `(out, attn_weight)`, where the weights are `[batch * num_heads, L, S + appended keys]`.

    Raises:
        ArgumentError: The Param's fields contradict one another, or the arguments do not match them.
        ArgumentTypeError: A dtype is wrong, or a field is unknown.
    """
    arrays = {"queries": queries, "keys": keys, "values": values, "qkvo_weight_bias": qkvo_weight_bias}
    arrays |= {"attn_mask": attn_mask, "bias_k": bias_k, "bias_v": bias_v, "rng_state": rng_state}
    results = call(MultiHeadAttnForward, queries, arrays, {}, fields | {"training": training}, param)
    return results["out"] if results["attn_weight"] is None else (results["out"], results["attn_weight"])
