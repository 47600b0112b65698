"""The ways in which `wgmma` sums gradients: in one pass or two, and with tiles of keys whole or cut into parts."""

from functools import partial

import numpy as np
import pytest
from helpers import backward_arguments, ints, normal, on, qkv, reference
from recording_gpu import RecordingGpu

import oprkit as ok
from oprkit.algos.attention.backward import mma, wgmma
from oprkit.testing import Checker, OfflineHandle

REPEATS, DEPENDS = ok.Attribute.REPRODUCIBLE, ok.Attribute.ACCURACY_DEPEND_ON_BATCH


def layouts(batch, length, heads, kv_heads, size=128):
    q, k = (ok.TensorLayout((batch, length, count, size), ok.bfloat16) for count in (heads, kv_heads))
    return {"diff": q, "q": q, "k": k, "v": k, "out": q, "lse": ok.TensorLayout((batch, heads, length), ok.float32)}


def grouped(batch, queries, keys, size, form="dense"):
    """Six heads on two KV heads. A ragged form has empty and tiny sequences."""
    arrays = qkv(batch, queries, keys, heads=6, size=size, dtype=ok.bfloat16)
    arrays |= {name: arrays[name][:, :, :2] for name in "kv"}
    lengths = {"q": ints(queries, 0, 1, 65, queries - 60), "k": ints(129, keys, keys, 0, keys - 1)}
    if form == "padded":
        arrays |= {f"seqlens_{side}": each for side, each in lengths.items()}
    if form == "packed":
        arrays = {name: np.concatenate(x)[: lengths[name.replace("v", "k")].sum() + 9] for name, x in arrays.items()}
        arrays |= {f"cu_seqlens_{side}": ints(0, *each.cumsum()) for side, each in lengths.items()}
    return arrays


def gradient_bits(handle, arrays, config=None, **param):
    inputs, backward = on(handle, arrays), handle.create_operator("FusedAttnBackward", **param)
    backward.execution_policy = ok.ExecutionPolicy("wgmma", config=config)
    results = handle.create_operator("FusedAttnForward", **param)(**inputs)
    arguments = backward_arguments(backward, inputs, results, inputs["q"])
    return lambda: [x.numpy().view(np.uint16) for x in backward(**arguments)[:3]]


@pytest.mark.parametrize(
    ("parts", "size", "param"),
    [
        (2, 64, {"causal": True}),
        (3, 128, {}),
        (12, 128, {"window_left": 70, "window_right": 9}),
        (4, 72, {"causal": True, "alignment": "TOP_LEFT"}),
        (6, 256, {"causal": True}),
        (6, 64, {"causal": True, "softcap": 5}),
    ],
    ids=str,
)
@pytest.mark.parametrize("form", ["dense", "padded", "packed"])
@pytest.mark.parametrize("algorithm", ["wgmma", "mma"])
def test_tiles_of_keys_are_right_in_any_number_of_parts(hopper, monkeypatch, algorithm, form, parts, size, param):
    monkeypatch.setattr({"wgmma": wgmma, "mma": mma}[algorithm], "count_key_parts", lambda *_: parts)
    arrays, handle = grouped(1 if form == "dense" else 5, 330, 270, size, form), ok.create_handle(hopper.device)
    backward = handle.create_operator("FusedAttnBackward", **param)
    results = reference("FusedAttnForward", backward.param, **arrays)
    arguments = backward_arguments(backward, arrays, results, normal(*results.out.shape, dtype=ok.bfloat16))
    assert Checker(handle, type(backward), backward.param).check(algorithm, **arguments)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("batch", [1, 9])
def test_five_products_repeat_their_bits_when_many_blocks_share_each_sum(hopper, batch, causal, size):
    run = gradient_bits(hopper, grouped(batch, 2100, 2100, size), "five-products", causal=causal)
    first = run()
    assert all(all(map(np.array_equal, first, run())) for _ in range(8))


def test_without_accuracy_that_depends_on_the_batch_a_sequence_has_the_same_gradients_alone(hopper):
    handle, arrays = ok.create_handle(hopper.device), grouped(24, 1100, 1100, 128)
    handle.negative_attr = DEPENDS
    together = gradient_bits(handle, arrays, causal=True)()
    alone = gradient_bits(handle, {name: x[7:8] for name, x in arrays.items()}, causal=True)()
    assert all(np.array_equal(one[0], whole[7]) for one, whole in zip(alone, together, strict=True))


def test_only_a_policy_or_tuning_gives_up_the_order_of_the_sums(monkeypatch):
    backward = RecordingGpu(monkeypatch).create_operator("FusedAttnBackward", causal=True)
    problem, attributes = layouts(2, 4096, 32, 8), {}
    assert backward.plan(**problem).config == "five-products"
    for config in backward.plan(**problem).all_configs:
        backward.execution_policy = ok.ExecutionPolicy("wgmma", config=config)
        attributes[config] = backward.plan(**problem).attribute
    assert attributes == {
        "five-products": REPEATS | DEPENDS,
        "seven-products": REPEATS | DEPENDS,
        "batch-invariant": REPEATS,
        "unordered": DEPENDS,
    }


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("batch", "heads", "kv_heads", "is_cut"), [(1, 8, 1, True), (2, 2, 1, True), (8, 32, 8, False)]
)
def test_tiles_are_cut_when_they_would_leave_sms_idle(batch, heads, kv_heads, is_cut, causal):
    param, gpu = ok.FusedAttnBackward.Param(causal=causal), OfflineHandle().gpu
    shape = ok.FusedAttnBackward.deduce(param, layouts(batch, 4096, heads, kv_heads), {}).problem
    parts = wgmma.count_key_parts(param, shape, 128, gpu.sm_count)
    assert (parts > 1) == is_cut
    assert parts * batch * kv_heads * 4096 // 128 >= 0.9 * gpu.sm_count


def test_seven_products_come_first_where_unmasked_tiles_would_mostly_wait_for_their_turn(monkeypatch):
    backward = RecordingGpu(monkeypatch).create_operator("FusedAttnBackward")
    assert backward.plan(**layouts(1, 4096, 4, 4)).config == "seven-products"
    assert backward.plan(**layouts(2, 8192, 16, 16)).config == "five-products"
    assert backward.plan(**layouts(32, 384, 16, 16, 64)).config == "five-products"


@pytest.mark.parametrize(
    ("batch", "queries", "keys"), [(50_000, 1, 200), (9000, 3, 3), (1, 2**20, 16_000), (1, 9000, 9000)]
)
def test_the_default_workspace_stays_near_the_size_of_the_gradients(monkeypatch, batch, queries, keys):
    problem = layouts(batch, queries, 8, 8) | dict.fromkeys("kv", layouts(batch, keys, 8, 8)["k"])
    workspace = RecordingGpu(monkeypatch).create_operator("FusedAttnBackward").get_workspace_in_bytes(**problem)
    assert workspace <= 3 * problem["q"].nbytes + (300 << 20)


def test_a_workspace_of_two_floats_a_query_still_serves_and_warns(monkeypatch):
    gpu, problem = RecordingGpu(monkeypatch), layouts(1, 4096, 8, 1)
    backward, pinned = (gpu.create_operator("FusedAttnBackward", causal=True) for _ in range(2))
    pinned.execution_policy = ok.ExecutionPolicy("wgmma", config="batch-invariant")
    plan = pinned.plan(**problem)
    assert plan.workspace_in_bytes <= 8 * 4096 * 8 + 1024
    tensors = {name: gpu.place(layout) for name, layout in plan.layouts.items()}
    tensors["workspace"] = gpu.place(ok.TensorLayout((plan.workspace_in_bytes,), ok.uint8))
    with pytest.warns(UserWarning, match=r"wgmma \(batch-invariant\) for want of workspace; wgmma \(five-products\)"):
        assert gpu.recorded(partial(backward.exec, **tensors)) == gpu.recorded(plan.bind(**tensors))


@pytest.mark.parametrize("algorithm", ["wgmma", "mma"])
def test_a_smaller_batch_compiles_nothing(monkeypatch, algorithm):
    gpu = RecordingGpu(monkeypatch)
    backward = gpu.create_operator("FusedAttnBackward", causal=True)
    backward.execution_policy = algorithm
    backward.plan(**layouts(8, 4096, 32, 8))
    compiled = set(gpu.kernels)
    for batch, length in [(1, 128), (1, 2000), (3, 77)]:
        backward.plan(**layouts(batch, length, 32, 8))
    assert set(gpu.kernels) == compiled != set()
