"""Inputs that other attention libraries have got wrong. Each runs on every algorithm that takes it."""

import dataclasses

import numpy as np
import pytest
from helpers import assert_close, each_algorithm, ints, layer_inputs, layer_param, on, qkv, reference

import oprkit as ok
from oprkit.testing import Checker


def attend(handle, param=None, **arrays):
    """Each algorithm's outputs as float64, once the Checker has passed them."""
    results = Checker(handle, "FusedAttnForward", **param or {}).check(**arrays)
    return [(outputs["out"].astype(np.float64), outputs["lse"]) for outputs in results.values()]


@pytest.mark.parametrize(("alignment", "keys_seen"), [("BOTTOM_RIGHT", (4, 5)), ("TOP_LEFT", (1, 2))])
def test_causal_alignment_is_a_named_choice(handle, alignment, keys_seen):
    arrays = qkv(1, 2, 5, 1, 8) | {
        "q": np.zeros((1, 2, 1, 8), np.float16),
        "v": np.eye(5, 8, dtype=np.float16)[None, :, None],
    }
    for out, _ in attend(handle, {"causal": True, "alignment": alignment}, **arrays):
        assert_close(out[0, :, 0], [[1 / n] * n + [0] * (8 - n) for n in keys_seen], 1e-3)


@pytest.mark.parametrize("dtype", [ok.float32, ok.float16], ids=str)
@pytest.mark.parametrize("hidden", [np.s_[:, 2], np.s_[1::2]], ids=["one-query", "one-head"])
def test_fully_masked_rows_give_zero_context_with_or_without_weights(handle, dtype, hidden):
    param = layer_param(attn_mask_type="USER_DEFINED_MASK", tensor_combination_type="ONLY_MASK")
    arrays = layer_inputs(param, dtype=dtype) | {"attn_mask": np.zeros((4, 5, 7), dtype.storage)}
    arrays["attn_mask"][hidden] = -np.inf
    expected = reference("MultiHeadAttn", param, **arrays).out
    for need_weights in (False, True):
        operator = handle.create_operator("MultiHeadAttn", param, need_weights=need_weights)
        for _ in each_algorithm(operator, **on(handle, arrays)):
            result = operator(**on(handle, arrays))
            assert_close(result.out, expected, 1e-5 if dtype == ok.float32 else 8e-3)
            assert not need_weights or not result.attn_weight.numpy()[hidden].any()
            if hidden == np.s_[:, 2]:
                assert (result.out.numpy()[:, 2] == arrays["qkvo_weight_bias"][-64:]).all()


@pytest.mark.parametrize(("queries", "logit"), [(1, -60000), (150, -60000), (150, -120), (150, 60000)])
def test_extreme_equal_logits_give_the_mean_of_v(handle, queries, logit):
    arrays = qkv(1, queries, 192, dtype=ok.bfloat16)
    arrays["q"][...], arrays["k"][...] = 30, logit / 30 / 64
    for out, lse in attend(handle, {"scale": 1}, **arrays):
        assert_close(out, np.broadcast_to(arrays["v"].astype(np.float64).mean(1, keepdims=True), out.shape), 2e-3)
        assert_close(lse, np.full(lse.shape, logit + np.log(192)), 1e-5)


@pytest.mark.parametrize("dtype", [ok.float16, ok.bfloat16], ids=str)
@pytest.mark.parametrize("rise", [-200, 4, 9.5, 12, 200])
@pytest.mark.parametrize("size", [64, 128])
def test_a_logit_far_above_those_met_before_takes_its_share(handle, size, rise, dtype):
    """`wgmma` meets keys last to first, and rescales a turn late and only in the warps that meet a new maximum."""
    arrays = qkv(1, 70, 700, 1, size, dtype)
    arrays["q"][..., 0], arrays["k"][..., 0] = 0, 0
    arrays["q"][:, ::3, :, 0], arrays["k"][:, 300, :, 0], arrays["k"][:, 3, :, 0] = size**0.5, rise, 1.5 * rise
    for out, _ in attend(handle, **arrays):
        if rise == 200:
            assert_close(out[0, ::3], np.broadcast_to(arrays["v"][0, 3].astype(np.float64), out[0, ::3].shape), 1e-6)


@pytest.mark.parametrize("size", [64, 128])
def test_prefill_gives_the_same_bits_alone_and_in_a_batch_when_asked(cuda_handle, size):
    cuda_handle.negative_attr = ok.Attribute.ACCURACY_DEPEND_ON_BATCH
    operator, together = cuda_handle.create_operator("FusedAttn"), qkv(33, 510, 510, 4, size)
    one, many = (operator(**on(cuda_handle, {name: x[:n] for name, x in together.items()})).out for n in (1, 33))
    assert one.numpy()[0].tobytes() == many.numpy()[0].tobytes()


@pytest.mark.parametrize("size", [64, 256])
def test_packed_queries_without_keys_give_zeros(handle, size):
    arrays = {name: array[0] for name, array in qkv(1, 9, 10, size=size).items()}
    for out, lse in attend(handle, **arrays, cu_seqlens_q=ints(0, 0, 9, 9), cu_seqlens_k=ints(0, 6, 6, 10)):
        assert not out.any()
        assert (lse == -np.inf).all()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("size", [64, 128])
def test_nan_in_padding_never_reaches_the_result(handle, size, causal):
    arrays, lengths = qkv(3, 200, 200, size=size), ints(11, 200, 131)
    for array in arrays.values():
        array[np.arange(200) >= lengths[:, None]] = np.nan
    for out, _ in attend(handle, {"causal": causal}, **arrays, seqlens_q=lengths, seqlens_k=lengths):
        assert np.isfinite(out).all()


def test_nan_in_one_packed_sequence_stays_in_it(handle):
    arrays, offsets = {name: array[0] for name, array in qkv(1, 300, 300).items()}, ints(0, 70, 160, 290)
    for array in arrays.values():
        array[70:160] = array[290:] = np.nan
    for out, _ in attend(handle, **arrays, cu_seqlens_q=offsets, cu_seqlens_k=offsets):
        assert np.isfinite(out[:70]).all()
        assert np.isfinite(out[160:]).all()


def test_nan_in_unused_page_slots_never_reaches_the_result(handle):
    pools = {name: np.full((5, 8, 2, 64), np.nan, np.float16) for name in "kv"}
    linear = qkv(1, 3, 11)
    for name, pool in pools.items():
        pool[3], pool[1, :3] = linear[name][0, :8], linear[name][0, 8:]
    for out, _ in attend(handle, q=linear["q"], **pools, page_table=ints(3, 1, 0)[None], seqlens_k=ints(11)):
        assert_close(out, reference(**linear).out)


def test_nan_in_the_layers_padding_never_reaches_the_result(handle):
    param = layer_param(attn_mask_type="CUDNN_STYLE_MASK", tensor_combination_type="ONLY_MASK", reslink=True)
    arrays = layer_inputs(param, dtype=ok.float16) | {"attn_mask": ints(*[0] * 5, *[7] * 5, 5, 2, 7, 3)}
    arrays["queries"][1, 2:] = arrays["keys"][1, 3:] = arrays["values"][1, 3:] = np.nan
    for outputs in Checker(handle, "MultiHeadAttn", param, tolerance=8e-3).check(**arrays).values():
        assert np.isfinite(outputs["out"]).all()
        assert not outputs["out"][1, 2:].any()


@pytest.mark.parametrize("layout", list(ok.MHALayout), ids=lambda layout: layout.name)
def test_one_operator_follows_changes_of_strides_and_dtype(handle, layout):
    operator = handle.create_operator("FusedAttn", causal=True)
    interleave = {
        "NOT_INTERLEAVED": lambda q, k, v: np.stack([q, k, v]),
        "QKV_INTERLEAVED": lambda q, k, v: np.stack([q, k, v], 2),
        "KV_INTERLEAVED": lambda q, k, v: np.stack([k, v], 2),
        "SBH_INTERLEAVED": lambda q, k, v: np.stack([q, k, v], 3).swapaxes(0, 1),
    }[layout.name]
    for dtype, tolerance in ((ok.bfloat16, 2e-2), (ok.float16, 3e-3)):
        arrays = qkv(2, 140, 140, dtype=dtype)
        dense, expected = on(handle, arrays), reference(param=operator.param, **arrays).out
        q, k, v = ok.split_qkv(handle.tensor(interleave(**arrays).ravel()), layout, 2, 140, 2, 64)
        for _ in each_algorithm(operator, **dense):
            assert_close(operator(**dense).out, expected, tolerance)
            assert_close(operator(q or dense["q"], k, v).out, expected, tolerance)


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_an_input_with_all_strides_zero_equals_its_dense_copy(handle, name):
    arrays = qkv()
    arrays[name] = np.broadcast_to(np.float16(0.5), arrays[name].shape)
    for out, _ in attend(handle, **arrays):
        assert_close(out, reference(**arrays | {name: arrays[name].copy()}).out)


@pytest.mark.parametrize("dtype", [ok.float32, ok.float16], ids=str)
def test_skewed_packed_lengths_with_exact_short_and_limited_workspace(handle, dtype):
    arrays = {name: array[0] for name, array in qkv(1, 502, 502, dtype=dtype).items()}
    arrays |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), ints(0, 1, 2, 502))
    attend(handle, **arrays)

    operator, inputs = handle.create_operator("FusedAttn"), on(handle, arrays)
    out = handle.tensor(np.full_like(arrays["q"], 7))
    for _ in each_algorithm(operator, **inputs, lse=None):
        if needed := operator.get_workspace_in_bytes(**inputs, lse=None):
            with pytest.raises(ok.WorkspaceError, match=f"has {needed - 1} bytes; {needed} are needed"):
                operator.exec(**inputs, out=out, workspace=handle.alloc_workspace(needed - 1))
    assert (out.numpy() == 7).all()

    limit = 1 << 20 if dtype == ok.float16 else 3 << 19
    fitting = operator.get_algorithm_info_heuristic(**inputs, workspace_limit_in_bytes=limit)
    assert fitting.workspace_in_bytes <= limit
    Checker(handle, "FusedAttn").check(fitting.policy, **arrays)


@pytest.mark.parametrize(("size", "page"), [(72, 48), (20, 1), (128, None)])
def test_workspace_is_linear_in_length_on_every_algorithm(handle, size, page):
    def workspaces(length):
        pool = (length // page, page) if page else (1, length)
        layouts = {name: ok.TensorLayout((*pool, 2, size), ok.bfloat16) for name in "kv"}
        layouts["q"] = ok.TensorLayout((1, length, 14, size), ok.bfloat16)
        if page:
            layouts["page_table"] = ok.TensorLayout((1, length // page), ok.int32)
            layouts["seqlens_k"] = ok.TensorLayout((1,), ok.int32)
        infos = handle.create_operator("FusedAttn", causal=True).get_all_algorithms_info(**layouts)
        return {info.name: info.workspace_in_bytes for info in infos}

    short, long = workspaces(1536), workspaces(4 * 1536)
    assert "proxy" in short
    assert all(long[name] <= 4 * short[name] for name in short)


@pytest.mark.parametrize("mask", ["NO_MASK", "DEFAULT_MASK", "CUDNN_STYLE_MASK"])
@pytest.mark.parametrize("length", [1024, 32768])
def test_the_layers_memory_is_linear_in_length_unless_weights_are_wanted(handle, mask, length):
    handle = ok.create_handle(handle.device)
    if length == 1024:  # so few tiles may have their keys split, whose records are bounded by a test of their own
        handle.negative_attr = ok.Attribute.ACCURACY_DEPEND_ON_BATCH

    def sizes(length):
        operator = handle.create_operator(
            "MultiHeadAttn", layer_param(attn_mask_type=mask, tensor_combination_type="ONLY_MASK")
        )
        data, weights = ok.TensorLayout((1, length, 64), ok.float16), ok.TensorLayout((4 * 65 * 64,), ok.float16)
        layouts = (data, data, data, weights, ok.TensorLayout((2 * length + 2,), ok.int32) if "CUDNN" in mask else None)
        workspaces = {info.name: info.workspace_in_bytes for info in operator.get_all_algorithms_info(*layouts)}
        return workspaces | operator.get_reservespace(*layouts)

    short, long = sizes(length), sizes(4 * length)
    assert short["othr_reservespace"] > 0
    assert all(long[name] <= 4 * short[name] for name in short)


def test_a_sliced_view_and_python_numbers_as_scale(handle):
    whole = handle.tensor(np.arange(32, dtype=np.float32).reshape(4, 8))
    copied = handle.create_operator("Relayout")(whole[:, :3]).dst
    np.testing.assert_array_equal(copied.numpy(), np.arange(32).reshape(4, 8)[:, :3])

    operator, arrays = handle.create_operator("FusedAttn"), qkv()
    for scale in (0.25, np.float64(0.25), np.float16(0.25), 1):
        operator.param = dataclasses.replace(operator.param, scale=scale)
        scaled = arrays | {"q": arrays["q"] * np.float16(8 * scale)}
        assert_close(operator(**on(handle, arrays)).out, reference(**scaled).out)
