"""`oprkit.torch.vllm_flash_attn`, called as vLLM calls it."""

import pytest
import torch
from paged_step import (
    FP8,
    HEADS,
    KV_HEADS,
    SIZE,
    assert_results,
    descaled,
    descales,
    expected_step,
    joined,
    offsets,
    one_sequence,
    quantised,
    step,
)
from torch_helpers import Maker, Recorded

import oprkit as ok
from oprkit.torch import vllm_flash_attn
from oprkit.torch.vllm_flash_attn import flash_attn_varlen_func


def as_vllm(given, factors=(None, None, None)):
    lengths = {
        "cu_seqlens_q": given["cu_seqlens_q"],
        "seqused_k": given["seqlens_k"],
        "block_table": given["page_table"],
    }
    tensors = {name: given[name] for name in "qkv"} | {f"{n}_descale": x for n, x in zip("qkv", factors, strict=True)}
    return tensors | lengths | {"max_seqlen_q": len(given["q"]), "max_seqlen_k": 70, "causal": True, "fa_version": 3}


def fp8_step(make, *lengths):
    given = step(make, *lengths, dtype=FP8)
    return given | {"q": quantised(given["q"], FP8)}


@pytest.mark.parametrize("num_splits", [0, 1, 32])
def test_a_step_into_out_with_a_window_sinks_and_descales_that_do_not_apply(make, num_splits):
    given, sinks = step(make), make(HEADS, grad=False)
    plan = vllm_flash_attn.get_scheduler_metadata(4, 19, 70, HEADS, KV_HEADS, SIZE, given["seqlens_k"], page_size=16)
    assert (plan.dtype, plan.ndim, plan.device) == (torch.int32, 1, given["q"].device)
    rules = {"window_size": [20, 0], "softcap": 5.0, "softmax_scale": 0.1, "s_aux": sinks, "num_splits": num_splits}
    out = torch.empty_like(given["q"])
    results = flash_attn_varlen_func(
        **as_vllm(given, descales(make, "scalar", 4)),
        **rules,
        out=out,
        scheduler_metadata=plan,
        return_softmax_lse=True,
    )
    assert results[0] is out
    assert_results(make, results, expected_step(**given, window=(20, 0), softcap=5.0, scale=0.1, sinks=sinks))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("form", ["scalar", "head", "sequence"])
def test_fp8_pages(make, form, compiled):
    given, factors = fp8_step(make), descales(make, form, 4)
    torch.compiler.reset()
    function = torch.compile(flash_attn_varlen_func, fullgraph=True, backend="aot_eager", disable=not compiled)
    out = torch.empty_like(given["q"], dtype=torch.bfloat16)
    _, lse = function(**as_vllm(given, factors), out=out, return_softmax_lse=True)
    assert_results(make, (out, lse), expected_step(**given, descales=factors, causal=True))


def test_wide_queries_over_fp8_pages_need_no_copy_of_their_descales(make):
    given, (ignored, *factors) = step(make, dtype=FP8), descales(make, "scalar", 4)
    with Recorded() as recorded:
        results = flash_attn_varlen_func(**as_vllm(given, (ignored, *factors)), return_softmax_lse=True)
    ((_, arguments),) = recorded.calls
    assert {x.data_ptr() for x in factors} <= {x.data_ptr() for x in arguments if torch.is_tensor(x)}
    assert_results(make, results, expected_step(**given, descales=(ignored**0, *factors), causal=True))


@pytest.mark.parametrize("dtype", [None, FP8], ids=str)
def test_prefill_without_pages(make, dtype):
    counts, factors = ((3, 9), (8, 9), (8, 9)), descales(make, "sequence", 2)
    sides = zip(counts, (HEADS, KV_HEADS, KV_HEADS), strict=True)
    tensors = [quantised(make(sum(count), heads, SIZE, grad=False), dtype) for count, heads in sides]
    named = {f"{name}_descale": x for name, x in zip("qkv", factors, strict=True)}
    lengths = 9, offsets(make, counts[0]), 9, offsets(make, counts[1])
    results = flash_attn_varlen_func(*tensors, *lengths, causal=True, return_softmax_lse=True, **named)
    parts = [
        [descaled(x, row if dtype else row**0) for x, row in zip(whole.split(count), factor, strict=True)]
        for whole, count, factor in zip(tensors, counts, factors, strict=True)
    ]
    assert_results(make, results, joined([one_sequence(*each, causal=True) for each in zip(*parts, strict=True)]))


def test_one_split_gives_a_token_the_same_bits_alone_and_in_a_batch(make):
    given = step(make, (1, 40, 1), (1500, 300, 900))
    alone = given | {name: given[name][:1] for name in ("q", "seqlens_k", "page_table")}
    alone["cu_seqlens_q"] = make.ints(0, 1)
    outs = [flash_attn_varlen_func(**as_vllm(x) | {"max_seqlen_k": 1500}, num_splits=1)[0] for x in (given, alone)]
    assert torch.equal(*outs)


def test_one_split_excludes_what_depends_on_the_batch_and_follows_the_shared_handle(cpu_handle, monkeypatch):
    given, shared = as_vllm(step(Maker(cpu_handle.device))), ok.functional.shared_handle("cpu")
    flash_attn_varlen_func(**given, num_splits=1)
    assert shared.negative_attr == ok.Attribute.DEFAULT
    monkeypatch.setattr(shared, "negative_attr", ok.Attribute.NAIVE)
    with pytest.raises(ok.NoAlgorithmError):
        flash_attn_varlen_func(**given, num_splits=1)
    monkeypatch.setattr(shared, "negative_attr", ok.Attribute.DEFAULT)
    monkeypatch.setattr(shared, "workspace_limit_in_bytes", 1 << 40)  # so that nothing chosen before is reused
    for algorithm in ok.handle.registry.registry.algorithms(ok.FusedAttnForward, "cpu"):
        monkeypatch.setattr(type(algorithm), "attribute", algorithm.attribute | ok.Attribute.ACCURACY_DEPEND_ON_BATCH)
    flash_attn_varlen_func(**given, num_splits=2)
    with pytest.raises(ok.NoAlgorithmError, match="ACCURACY_DEPEND_ON_BATCH"):
        flash_attn_varlen_func(**given, num_splits=1)


@pytest.mark.parametrize("form", ["scalar", "sequence"])
def test_a_replayed_graph_follows_the_lengths_and_the_descales(cuda_handle, form):
    make = Maker(cuda_handle.device)
    given, later, factors = fp8_step(make), fp8_step(make, (9, 1, 10, 4), (9, 66, 30, 41)), descales(make, form, 4)
    flash_attn_varlen_func(**as_vllm(given, factors))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = flash_attn_varlen_func(**as_vllm(given, factors), return_softmax_lse=True)
    for name, value in later.items():
        given[name].copy_(value)
    for each in factors:
        each[0, 0] /= 2
    graph.replay()
    assert_results(make, results, expected_step(**later, descales=factors, causal=True))


def test_the_versions():
    assert [vllm_flash_attn.is_fa_version_supported(version) for version in (2, 3, 4)] == [True, True, False]
    assert vllm_flash_attn.fa_version_unsupported_reason(3) is None


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        *(({name: torch.ones(1)}, ok.UnsupportedError, name) for name in ("q_v", "output_scale", "dynamic_causal")),
        ({"mask_mod": max}, ok.UnsupportedError, "mask_mod"),
        ({"cp_world_size": 2}, ok.UnsupportedError, "cp_world_size is 2"),
        ({"fa_version": 4}, ok.UnsupportedError, "fa_version is 4"),
        ({"fa_version": 1}, ok.ArgumentError, "fa_version is 1"),
        ({"seqused_k": None}, ok.ArgumentError, "exactly one"),
        ({"seqused_k": None, "cu_seqlens_k": torch.ones(5)}, ok.ArgumentError, "block_table needs seqused_k"),
        ({"block_table": [[0]]}, ok.ArgumentTypeError, "block_table is a list"),
        ({"k_descale": torch.ones(3, KV_HEADS)}, ok.ArgumentError, r"k_descale is \[3, 2\]; it must be \[4, 2\]"),
        ({"v_descale": 0.5}, ok.ArgumentTypeError, "v_descale is a float"),
        ({"q_descale": torch.ones(4, KV_HEADS).half()}, ok.ArgumentTypeError, "q_descale is torch.float16"),
    ],
)
def test_what_is_not_supported_or_is_wrong_raises(cpu_handle, change, error, message):
    with pytest.raises(error, match=message):
        flash_attn_varlen_func(**as_vllm(fp8_step(Maker(cpu_handle.device))) | change)
