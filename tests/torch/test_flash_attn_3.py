"""`oprkit.torch.flash_attn_3`, against a loop over sequences in float64."""

from itertools import accumulate

import pytest
import torch
from paged_step import (
    FP8,
    HEADS,
    KV_HEADS,
    PAGE,
    SIZE,
    assert_results,
    descaled,
    descales,
    exact,
    expected_step,
    joined,
    offsets,
    one_sequence,
    quantised,
    step,
)
from torch_helpers import Maker, Recorded, plain_attention

import oprkit as ok
from oprkit.torch import flash_attn_3 as fa3


def named(factors):
    return {f"{name}_descale": each for name, each in zip("qkv", factors, strict=True)}


def packed(results):
    """Dense `out` and `lse`, as if their sequences were packed."""
    out, lse, *_ = results
    return (out, lse) if out.ndim == 3 else (out.flatten(0, 1), lse.transpose(0, 1).flatten(1))


def test_results_and_gradients_with_arguments_by_position(make):
    def ours(q, k, v):
        return fa3.flash_attn_func(q, k, v, 0.2, False, None, None, None, None, (4, 2), 0, 3.0, 2, True, True, 8)

    tensors = make(2, 7, HEADS, SIZE), make(2, 9, KV_HEADS, SIZE), make(2, 9, KV_HEADS, SIZE)
    make.assert_same_function(ours, lambda *x: plain_attention(*x, window=(4, 2), scale=0.2, softcap=3.0), *tensors)


def test_both_ways_to_pack_qkv(make):
    make.assert_same_function(
        lambda x: fa3.flash_attn_qkvpacked_func(x, 0.2, True),
        lambda x: plain_attention(*x.unbind(2), causal=True, scale=0.2),
        make(2, 7, 3, 2, SIZE),
    )
    make.assert_same_function(
        lambda x: fa3.flash_attn_qkvpacked_func(x, num_heads_q=4),
        lambda x: plain_attention(*x.split([4, 2, 2], 2)),
        make(2, 7, 8, SIZE),
    )


def test_fp8_with_descales_by_sequence(make):
    tensors = [quantised(make(2, 9, heads, SIZE, grad=False), FP8) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    factors = descales(make, "sequence", 2)
    results = fa3.flash_attn_func(*tensors, causal=True, **named(factors), return_attn_probs=True)
    assert len(results) == 2 and results[0].dtype == torch.bfloat16
    rows = [[descaled(x[item], each[item]) for x, each in zip(tensors, factors, strict=True)] for item in range(2)]
    assert_results(make, packed(results), joined([one_sequence(*each, causal=True) for each in rows]))


@pytest.mark.parametrize(("used_q", "used_k"), [(None, None), ((2, 6), None), (None, (7, 8)), ((4, 0), (5, 3))])
def test_varlen_ignores_the_tokens_that_are_not_used(make, used_q, used_k):
    queries, keys = (4, 8), (9, 11)

    def ours(q, k, v):
        used = [each and make.ints(*each) for each in (used_q, used_k)]
        return fa3.flash_attn_varlen_func(
            q, k, v, offsets(make, queries), offsets(make, keys), 8, 11, *used, None, True
        )

    def theirs(q, k, v):
        outs = []
        for q_, k_, v_, n, m in zip(
            q.split(queries), k.split(keys), v.split(keys), used_q or queries, used_k or keys, strict=True
        ):
            outs += plain_attention(q_[None, :n], k_[None, :m], v_[None, :m], causal=True)[0], 0 * q_[n:]
        return torch.cat(outs)

    make.assert_same_function(ours, theirs, make(12, HEADS, SIZE), make(20, KV_HEADS, SIZE), make(20, KV_HEADS, SIZE))


def test_varlen_takes_padded_keys(make):
    q, k, v = make(5, HEADS, SIZE), make(2, 9, KV_HEADS, SIZE), make(2, 9, KV_HEADS, SIZE)
    results = fa3.flash_attn_varlen_func(
        q, k, v, make.ints(0, 2, 5), None, 3, None, seqused_k=make.ints(9, 4), return_attn_probs=True
    )
    assert_results(make, results, expected_step(q, k, v, make.ints(0, 1)[:, None], make.ints(0, 2, 5), make.ints(9, 4)))


@pytest.mark.parametrize("splits", [1, 5])
def test_combine(make, splits):
    outs, lses = make(splits, 2, 3, HEADS, SIZE, grad=False).float(), make(splits, 2, HEADS, 3, grad=False).float().mT
    lses[0, 0], lses[:, 1, 1] = -torch.inf, -torch.inf
    expected = (exact(outs) * exact(lses).softmax(0).nan_to_num()[..., None]).sum(0), exact(lses).logsumexp(0)
    assert_results(make, fa3.flash_attn_combine(outs, lses), expected)
    out = torch.empty_like(outs[0], dtype=torch.bfloat16)
    assert fa3.flash_attn_combine(outs, lses, out, torch.bfloat16)[0] is out
    assert torch.equal(out, fa3.flash_attn_combine(outs, lses)[0].bfloat16())


@pytest.mark.parametrize("form", [None, "scalar", "sequence"])
def test_a_ragged_step_over_pages_is_one_op(make, form):
    given, factors = step(make, dtype=form and FP8), form and descales(make, form, 4)
    given["q"] = quantised(given["q"], form and FP8)
    plan = fa3.get_scheduler_metadata(4, 19, 70, HEADS, KV_HEADS, SIZE, given["seqlens_k"], attention_chunk=0)
    with Recorded() as recorded:
        out, lse, *rest = fa3.flash_attn_with_kvcache(
            *(given[name] for name in "qkv"),
            cache_seqlens=given["seqlens_k"],
            page_table=given["page_table"],
            cu_seqlens_q=given["cu_seqlens_q"],
            cu_seqlens_k_new=offsets(make, given["seqlens_k"].tolist()),  # SGLang passes it with no new keys
            max_seqlen_q=19,
            causal=True,
            scheduler_metadata=plan,
            return_softmax_lse=True,
            **(named(factors) if form else {}),
        )
    assert len(recorded.calls) == 1 and len(rest) == 2
    assert_results(make, (out, lse), expected_step(**given, descales=factors, causal=True))


def rotated(x, positions, cos, sin):
    turned = torch.view_as_complex(x.unflatten(-1, (-1, 2))) * torch.complex(exact(cos), exact(sin))[positions, None]
    return torch.view_as_real(turned).flatten(-2)


def cache_step(make, queries, new, paged=False, rotary=None, dtype=None, form=None, leftpad=False, **more):
    """`queries` and `new` are a count for all three sequences, or one for each."""

    def tokens(counts, heads):
        lead = (3, counts) if isinstance(counts, int) else (sum(counts),)
        return quantised(make(*lead, heads, SIZE, grad=False), dtype)

    shape = (9, PAGE) if paged else (4, 3 * PAGE)
    given = {name: quantised(make(*shape, KV_HEADS, SIZE, grad=False), dtype) for name in ("k_cache", "v_cache")}
    given |= {"q": tokens(queries, HEADS), "cache_seqlens": make.ints(30, 9, 17), **more}
    if new is not None:
        given |= {"k": tokens(new, KV_HEADS), "v": tokens(new, KV_HEADS)}
    if isinstance(queries, tuple):
        given |= {"cu_seqlens_q": offsets(make, queries), "max_seqlen_q": max(queries)}
    if isinstance(new, tuple):
        given["cu_seqlens_k_new"] = offsets(make, new)
    if paged:
        given["page_table"] = torch.randperm(9).view(3, 3).to(make.device, torch.int32)
    if rotary:
        angles = 3 * make(64, SIZE // 2, grad=False)
        given |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
    if rotary == "elsewhere":
        given["rotary_seqlens"] = make.ints(2, 50, 17)
    if leftpad:
        given["cache_leftpad"] = make.ints(11, 0, 3)
    return given | (named(descales(make, form, 3)) if dtype else {})


def expected_cache_step(given):
    """`out` and `lse`, packed, and both caches."""

    def sequences(name, bounds):
        return exact(given[name]).split(given[bounds].diff().tolist()) if bounds in given else exact(given[name])

    caches, results = [exact(given[name]) for name in ("k_cache", "v_cache")], []
    for item, q in enumerate(sequences("q", "cu_seqlens_q")):
        before, fresh = int(given["cache_seqlens"][item]), []
        if "k" in given:
            fresh = [sequences(name, "cu_seqlens_k_new")[item] for name in "kv"]
        slots = torch.arange(before + (len(fresh[0]) if fresh else 0))
        rows, places = torch.full_like(slots, item), slots
        if "page_table" in given:
            rows, places = given["page_table"][item].cpu()[slots // PAGE], slots % PAGE
        if "rotary_cos" in given:
            start, tables = int(given.get("rotary_seqlens", given["cache_seqlens"])[item]), ("rotary_cos", "rotary_sin")
            q = rotated(q, start + torch.arange(len(q)) * given.get("causal", False), *map(given.get, tables))
            fresh[0] = rotated(fresh[0], start + torch.arange(len(fresh[0])), *map(given.get, tables))
        for cache, tokens in zip(caches, fresh, strict=False):
            cache[rows[before:], places[before:]] = tokens
        first = int(given.get("cache_leftpad", [0] * 3)[item])
        tensors = [q, *(cache[rows[first:], places[first:]] for cache in caches)]
        if "q_descale" in given:
            tensors = [descaled(x, given[f"{name}_descale"][item]) for name, x in zip("qkv", tensors, strict=True)]
        results.append(one_sequence(*tensors, causal=given.get("causal", False)))
    return joined(results), caches


CACHE_STEPS = {
    "decode": {"queries": 1, "new": 1, "rotary": "here"},
    "one split": {"queries": 3, "new": 3, "paged": True, "rotary": "here", "causal": True, "num_splits": 1},
    "one split, no append": {"queries": 1, "new": None, "num_splits": 1},
    "ragged": {"queries": (1, 7, 0), "new": (1, 7, 0), "paged": True, "rotary": "here", "causal": True},
    "ragged, no mask": {"queries": (2, 0, 5), "new": (4, 1, 0), "rotary": "elsewhere"},
    "ragged queries": {"queries": (2, 1, 5), "new": 2, "leftpad": True, "rotary": "elsewhere", "causal": True},
    "ragged keys": {"queries": 2, "new": (3, 0, 6), "paged": True, "rotary": "elsewhere", "causal": True},
    "ragged, padded": {"queries": (2, 1, 5), "new": None, "leftpad": True},
    "fp8 rows": {"queries": 1, "new": None, "dtype": FP8, "form": "head"},
    "fp8 append": {"queries": 2, "new": 2, "dtype": FP8, "form": "scalar", "leftpad": True, "causal": True},
    "fp8 ragged": {"queries": (1, 7, 2), "new": (1, 7, 2), "paged": True, "dtype": FP8, "form": "sequence"},
}


def assert_cache_step(make, results, given, expected):
    assert_results(make, packed(results), expected[0])
    for name, cache in zip(("k_cache", "v_cache"), expected[1], strict=True):
        make.assert_close(given[name], cache)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", CACHE_STEPS)
def test_cache_steps(make, name, compiled):
    given = cache_step(make, **CACHE_STEPS[name])
    expected = expected_cache_step(given)
    torch.compiler.reset()
    function = torch.compile(fa3.flash_attn_with_kvcache, fullgraph=True, backend="aot_eager", disable=not compiled)
    results = function(**given, return_softmax_lse=True)
    assert len(results) == 4
    assert_cache_step(make, results, given, expected)


@pytest.mark.parametrize("form", ["dense", "append"])
def test_uint8_holds_the_bytes_of_float8(make, form):
    given = cache_step(make, 2, 2, dtype=FP8, form="sequence")
    function = fa3.flash_attn_with_kvcache
    if form == "dense":
        function, given = fa3.flash_attn_func, {name: given[name] for name in "qkv"}
    as_bytes = {name: x.view(torch.uint8).clone() if x.dtype == FP8 else x for name, x in given.items()}
    assert torch.equal(function(**as_bytes), function(**given))


def test_the_op_of_a_ragged_append(make):
    with Recorded() as recorded:
        fa3.flash_attn_with_kvcache(**cache_step(make, **CACHE_STEPS["ragged"]))
    torch.library.opcheck(*recorded.calls[0])


@pytest.mark.parametrize("name", ["ragged queries", "fp8 ragged"])
def test_a_replayed_graph_follows_the_lengths(cuda_handle, name):
    make = Maker(cuda_handle.device)
    given = cache_step(make, **CACHE_STEPS[name])
    fa3.flash_attn_with_kvcache(**given)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = fa3.flash_attn_with_kvcache(**given, return_softmax_lse=True)
    given["cache_seqlens"] += 5
    given["cu_seqlens_q"].copy_(make.ints(0, *accumulate(reversed(CACHE_STEPS[name]["queries"]))))
    expected = expected_cache_step(given)
    graph.replay()
    assert_cache_step(make, results, given, expected)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("decode", {"qv": torch.ones(1)}, ok.UnsupportedError, "qv is not supported"),
        ("decode", {"attention_chunk": 8}, ok.UnsupportedError, "attention_chunk is not supported"),
        ("decode", {"page_table": torch.ones(3)}, ok.ArgumentError, r"page_table is \[3\]"),
        ("ragged", {"cu_seqlens_q": None}, ok.ArgumentError, r"q is \[8, 4, 64\]"),
        ("ragged", {"cu_seqlens_k_new": None}, ok.ArgumentError, r"k is \[8, 2, 64\]"),
        ("ragged", {"rotary_seqlens": torch.ones(2).int()}, ok.ArgumentError, r"rotary_seqlens is \[2\]"),
        ("ragged", {"max_seqlen_q": 6}, ok.ArgumentError, "the length 7"),
        ("fp8 append", {"k": torch.ones(3, 2, KV_HEADS, SIZE)}, ok.ArgumentTypeError, "append_kv quantises"),
        ("fp8 append", {"v": torch.ones(3, 2, KV_HEADS, SIZE).char()}, ok.ArgumentTypeError, "v is torch.int8"),
        ("ragged", {"k": torch.ones(8, KV_HEADS, SIZE).to(FP8)}, ok.ArgumentTypeError, "must be torch.float32"),
    ],
)
def test_what_a_cache_step_does_not_take_raises(cpu_handle, name, change, error, message):
    with pytest.raises(error, match=message):
        fa3.flash_attn_with_kvcache(**cache_step(Maker(cpu_handle.device), **CACHE_STEPS[name]) | change)


def test_what_the_other_functions_do_not_take_raises():
    q, bounds = torch.ones(1, 4, 2, 8), torch.tensor([0, 4], dtype=torch.int32)
    with pytest.raises(ok.UnsupportedError, match="qv"):
        fa3.flash_attn_func(q, q, q, qv=q)
    with pytest.raises(ok.UnsupportedError, match="attention_chunk"):
        fa3.flash_attn_varlen_func(q[0], q[0], q[0], bounds, bounds, 4, 4, attention_chunk=2)
    with pytest.raises(ok.UnsupportedError, match="both q and k to be packed"):
        fa3.flash_attn_varlen_func(q[0], q, q, bounds, None, 4, 4, seqused_q=bounds[1:])
    with pytest.raises(ok.ArgumentError, match="num_heads_q None"):
        fa3.flash_attn_qkvpacked_func(q)
    with pytest.raises(ok.ArgumentError, match="lse_partial"):
        fa3.flash_attn_combine(q[None], q[None, ..., 0].mT)
