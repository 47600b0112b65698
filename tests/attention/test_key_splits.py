"""`wgmma` and `mma` on few queries: a tile's keys split over several blocks, and strips whose rows are heads."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from helpers import assert_close, decode_inputs, in_form, ints, normal, on, reference
from recording_gpu import RecordingGpu

import oprkit as ok
from oprkit.algos.attention.forward import tiles
from oprkit.testing import Checker, OfflineHandle

DEPENDS = ok.Attribute.ACCURACY_DEPEND_ON_BATCH
KEYS = 1500
RULES = {
    "plain": (128, {}, {}),
    "causal": (64, {"causal": True}, {}),
    "window": (128, {"window_left": 700, "window_right": 3}, {}),
    "sinks and slopes": (128, {"causal": True}, {"sinks": (), "alibi_slopes": ()}),
    "bias and softcap": (80, {"softcap": 9}, {"bias": ("queries", KEYS)}),
    "dropout": (64, {"dropout_prob": 0.3}, {}),
    "wide": (256, {"causal": True}, {}),
}


def attention_inputs(form, queries, heads, size, dtype=ok.bfloat16):
    """Two KV heads. A ragged form has empty, short and long sequences."""
    batch = 1 if form == "dense" else 4
    shapes = {"q": (queries, heads), "k": (KEYS, 2), "v": (KEYS, 2)}
    arrays = {name: normal(batch, *shape, size, dtype=dtype, seed=ord(name)) for name, shape in shapes.items()}
    lengths = {"q": ints(queries, 1, 0, queries - queries // 3), "k": ints(KEYS, 1100, 900, 0)}
    return in_form(form, arrays, lengths, ints(1488, 1, 777, 0))


def split_policy(operator, algorithm="wgmma", **arguments):
    operator.execution_policy = algorithm
    (config,) = [each for each in operator.plan(**arguments).all_configs if str(each).endswith("split")]
    return ok.ExecutionPolicy(algorithm, config=config)


def deal(monkeypatch, shares):
    monkeypatch.setattr(tiles, "count_shares", lambda *_: shares)


def layouts(batch, queries, keys, heads, kv_heads):
    q, k = (ok.TensorLayout((batch, *each, 128), ok.bfloat16) for each in ((queries, heads), (keys, kv_heads)))
    return {"q": q, "k": k, "v": k}


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize(("queries", "heads", "shares"), [(1, 40, 30), (3, 14, 1000), (150, 4, 60)])
@pytest.mark.parametrize("form", ["dense", "padded", "packed", "paged"])
@pytest.mark.parametrize("algorithm", ["wgmma", "mma"])
def test_split_keys_are_right(hopper, monkeypatch, algorithm, form, queries, heads, shares, rules):
    deal(monkeypatch, shares)
    (size, param, extras), handle = RULES[rules], ok.create_handle(hopper.device)
    arrays = attention_inputs(form, queries, heads, size)
    for name, axes in extras.items():
        values = normal(heads, *(queries if n == "queries" else n for n in axes), dtype=ok.float32)
        arrays[name] = abs(values) / 300 if name == "alibi_slopes" else values
    forward = handle.create_operator("FusedAttnForward", max_seqlen_q=queries, **param)
    policy = split_policy(forward, algorithm, **on(handle, arrays))
    assert Checker(handle, type(forward), forward.param).check(policy, **arrays)


@pytest.mark.parametrize(("dtype", "size"), [(ok.float32, 36), (ok.float32, 256), (ok.bfloat16, 320)], ids=str)
def test_split_keys_are_right_in_float32_and_in_slices(cuda_handle, monkeypatch, dtype, size):
    deal(monkeypatch, 60)
    forward, arrays = cuda_handle.create_operator("FusedAttnForward"), attention_inputs("padded", 40, 4, size, dtype)
    assert Checker(cuda_handle, "FusedAttnForward").check(
        split_policy(forward, "mma", **on(cuda_handle, arrays)), **arrays
    )


@pytest.mark.parametrize(
    ("sizes", "config"),
    [((1, 4, 8192, 32, 8), "split"), ((1, 256, 256, 32, 8), "short"), ((8, 2048, 2048, 32, 8), "whole")],
    ids=str,
)
def test_mma_cuts_a_problem_as_finely_as_fills_the_gpu(needs_nvrtc, sizes, config):
    forward = OfflineHandle("sm_80").create_operator("FusedAttnForward", causal=True)
    assert str(forward.get_algorithm_info_heuristic(**layouts(*sizes)).policy) == f"mma ({config})"


@pytest.mark.parametrize("keys", [2100, 5000, 9000, 40_000])
def test_any_number_of_parts_is_merged_and_repeats_its_bits(hopper, keys):
    arrays = {"q": normal(1, 2, 24, 64), "k": normal(1, keys, 1, 64), "v": normal(1, keys, 1, 64, seed=1)}
    forward, inputs = hopper.create_operator("FusedAttnForward", causal=True), on(hopper, arrays)
    assert str(forward.plan(**inputs).config).endswith("-split")
    results, expected = [forward(**inputs) for _ in range(5)], reference(param=forward.param, **arrays)
    assert_close(results[0].out, expected.out, 1e-3)
    assert_close(results[0].lse, expected.lse, 1e-4)
    assert all(np.array_equal(each.out.numpy(), results[0].out.numpy()) for each in results)


@pytest.mark.parametrize("gain", [100, 3000])
def test_parts_with_large_logits_are_weighed_rightly(hopper, gain):
    """Equal keys in different parts tie for the largest logit, so each must count as much."""
    arrays = attention_inputs("dense", 20, 4, 64, ok.float16)
    arrays |= {"q": arrays["q"] * np.float16(gain), "k": np.tile(arrays["k"][:, :500], (1, 3, 1, 1))}
    forward, inputs = hopper.create_operator("FusedAttnForward"), on(hopper, arrays)
    forward.execution_policy = split_policy(forward, **inputs)
    assert_close(forward(**inputs).out, reference(**arrays).out, 1e-2)


def test_a_token_has_the_same_bits_whether_its_strip_has_tokens_or_heads(hopper):
    handle, arrays = ok.create_handle(hopper.device), attention_inputs("dense", 40, 40, 128)
    handle.negative_attr = DEPENDS
    forward = handle.create_operator("FusedAttnForward", causal=True)
    among_many = forward(**on(handle, arrays)).out.numpy()
    few = forward(**on(handle, arrays | {"q": arrays["q"][:, -2:]})).out.numpy()
    assert np.array_equal(few, among_many[:, -2:])


@pytest.mark.parametrize("appended", [False, True])
@pytest.mark.parametrize("page", [None, 16])
@pytest.mark.parametrize("heads", [17, 32, 71, 150])
def test_decoding_with_many_heads_on_one_cache_is_right_beside_idle_rows(hopper, heads, page, appended):
    arrays = decode_inputs([3000, -1, 0, 1, 700], None, page, heads, 1, appended=appended)
    decode = hopper.create_operator("DecodeAttn", allow_idle=True)
    assert Checker(hopper, type(decode), decode.param).check("wgmma", **arrays)


@pytest.mark.parametrize("appended", [False, True])
@pytest.mark.parametrize("fault", ["page_table", "cache_seqlens"])
def test_a_fault_in_one_part_spoils_its_whole_sequence_and_no_other(hopper, fault, appended):
    handle, arrays = ok.create_handle(hopper.device), decode_inputs([2000] * 3, None, 16, 32, 1, appended=appended)
    expected, bad = reference("DecodeAttn", **{name: x.copy() for name, x in arrays.items()}), arrays[fault].copy()
    bad[(1, 70) if fault == "page_table" else 1] = 10**6
    decode = handle.create_operator("DecodeAttn")
    decode.execution_policy = "wgmma"
    results = decode(**on(handle, arrays | {fault: bad}))
    with pytest.raises(ok.ArgumentError, match=f"sequence 1: [^;]*{fault}"):
        handle.synchronize()
    assert np.isnan(results.out.numpy()[1]).all() and np.isnan(results.lse.numpy()[1]).all()
    assert_close(results.out.numpy()[::2], expected.out.numpy()[::2])


@pytest.mark.parametrize("algorithm", ["wgmma", "mma"])
def test_sequences_that_a_bad_offset_makes_overlap_stay_within_the_workspace(hopper, algorithm):
    handle, pool = ok.create_handle(hopper.device), normal(512, 16, 1, 128)
    arrays = {"q": normal(512, 8, 128), "k": pool, "v": pool, "page_table": np.tile(ints(*range(512)), (3, 1))}
    inputs = on(handle, arrays | {"cu_seqlens_q": ints(0, 512, 0, 512), "seqlens_k": ints(8192, 8192, 8192)})
    forward = handle.create_operator("FusedAttnForward", causal=True)
    forward.execution_policy = split_policy(forward, algorithm, **inputs)
    needed = forward.get_workspace_in_bytes(**inputs)
    memory = handle.tensor(np.full(2 * needed, 7, np.uint8))
    forward(**inputs, workspace=memory[:needed])
    with pytest.raises(ok.ArgumentError, match="sequence 1"):
        handle.synchronize()
    assert (memory.numpy()[needed:] == 7).all()


@pytest.mark.parametrize("name", ["DecodeAttn", "FusedAttnForward"])
def test_a_step_without_room_for_the_records_still_splits_its_keys(monkeypatch, name):
    gpu, problem = RecordingGpu(monkeypatch), layouts(3, 1, 32768, 64, 1)
    if name == "DecodeAttn":
        cache, lengths = problem["k"], ok.TensorLayout((3,), ok.int32)
        problem = {"q": problem["q"], "k_cache": cache, "v_cache": cache, "cache_seqlens": lengths}
    operator = gpu.create_operator(name)
    assert "wgmma" in str(operator.plan(**problem).policy)
    gpu.workspace_limit_in_bytes = operator.get_workspace_in_bytes(**problem) - 1
    assert "wgmma" not in str(operator.plan(**problem).policy) and operator.plan(**problem).algorithm == "split_kv"


def test_the_workspace_of_the_largest_batch_serves_every_smaller_one(monkeypatch):
    gpu = RecordingGpu(monkeypatch)
    decode = gpu.create_operator("DecodeAttn")

    def step(batch):
        q, cache, _ = layouts(batch, 1, 2048, 32, 1).values()
        return q, cache, cache, ok.TensorLayout((batch,), ok.int32)

    gpu.workspace_limit_in_bytes = decode.get_workspace_in_bytes(*step(100))
    assert {decode.plan(*step(batch)).algorithm for batch in range(1, 101)} <= {"wgmma", "split_kv"}


@pytest.mark.parametrize(
    ("sizes", "is_split"),
    [
        ((1, 128, 32768, 8, 1), True),
        ((1, 4, 8192, 32, 8), True),
        ((1, 4096, 4096, 1, 1), True),
        ((1, 512, 512, 32, 8), False),
        ((8, 2048, 2048, 32, 8), False),
    ],
    ids=str,
)
def test_keys_are_split_where_whole_tiles_would_leave_sms_idle(monkeypatch, sizes, is_split):
    gpu = RecordingGpu(monkeypatch)
    plan = gpu.create_operator("FusedAttnForward", causal=True).plan(**layouts(*sizes))
    assert plan.config.splits_keys == (plan.workspace_in_bytes > 0) == is_split
    assert DEPENDS in plan.attribute or not is_split
    gpu.negative_attr = DEPENDS
    invariant = gpu.create_operator("FusedAttnForward", causal=True).plan(**layouts(*sizes))
    assert invariant.algorithm == "step" if sizes[2] > 8192 else not invariant.config.splits_keys


def test_the_records_never_outgrow_a_fixed_size(monkeypatch):
    forward, draw = RecordingGpu(monkeypatch).create_operator("FusedAttnForward"), np.random.default_rng(0)
    for batch, queries, keys in 2 ** draw.uniform(0, (9, 12, 20), (60, 3)):
        problem = layouts(int(batch), int(queries), int(keys), 32, 4)
        forward.execution_policy = split_policy(forward, **problem)
        assert 0 < forward.get_workspace_in_bytes(**problem) < 140 << 20


@pytest.mark.parametrize("way", ["exec", "bind"])
def test_a_program_that_brings_no_workspace_runs_whole_tiles_and_is_warned(monkeypatch, way):
    gpu, problem = RecordingGpu(monkeypatch), layouts(1, 128, 32768, 8, 1)
    forward, whole = (gpu.create_operator("FusedAttnForward") for _ in range(2))
    plan = forward.plan(**problem)
    whole.execution_policy = ok.ExecutionPolicy("wgmma", config=replace(plan.config, splits_keys=False))
    tensors = {name: gpu.place(layout) for name, layout in plan.layouts.items()}
    with pytest.warns(UserWarning, match=r"wgmma \(128x128\) for want of workspace; wgmma \(128x128-split\)"):
        launches = gpu.recorded(partial(forward.exec, **tensors) if way == "exec" else plan.bind(**tensors))
    assert launches == gpu.recorded(whole.plan(**problem).bind(**tensors))
