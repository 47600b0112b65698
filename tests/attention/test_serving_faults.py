"""Bad scales, slots and positions on the GPU: each is reported, stays in bounds, and spoils only what depends on it."""

import numpy as np
import pytest
from helpers import assert_close, decode_inputs, each_policy, ints, normal, on, reference

import oprkit as ok
from oprkit.testing.guarded import GuardedTensor

FP8 = ok.QuantizedF8(1)
BAD_SCALES = [0, -1, np.inf, np.nan]


def quantised_decode(scale_shape, appended):
    arrays = decode_inputs([100, 70], page=16, appended=appended)
    for name in "kv":
        cache = arrays[f"{name}_cache"]
        arrays[f"{name}_cache"] = ok.create_handle("cpu").tensor(cache.astype(FP8.storage), FP8)
        arrays[f"{name}_scale"] = np.full(cache.shape[3 - scale_shape : 3], 0.5, np.float32)
    return arrays


def as_forward(arrays):
    names = {"k_cache": "k", "v_cache": "v", "cache_seqlens": "seqlens_k"}
    return {names.get(name, name): array for name, array in arrays.items()}


def assert_spoils(handle, name, arrays, expected, words, spoiled, spared):
    """Under every algorithm. `spoiled` and `spared` index `out`."""
    operator, tensors = handle.create_operator(name), on(handle, arrays)
    for policy in each_policy(operator, **tensors):
        out = operator(**tensors).out
        with pytest.raises(ok.ArgumentError, match=words):
            handle.synchronize()
        assert np.isnan(out.numpy()[spoiled]).all(), policy
        for index in spared:
            assert_close(out.numpy()[index], expected.out.numpy()[index])


@pytest.mark.parametrize("bad", BAD_SCALES)
@pytest.mark.parametrize("scale", ["k_scale", "v_scale"])
@pytest.mark.parametrize("name", ["DecodeAttn", "FusedAttnForward"])
def test_a_bad_scale_of_a_token_spoils_its_sequence_and_head(cuda_handle, name, scale, bad):
    arrays = quantised_decode(3, appended=False)
    arrays = arrays if name == "DecodeAttn" else as_forward(arrays)
    expected = reference(name, **arrays)
    arrays[scale][arrays["page_table"][1, 2], 5, 1] = bad
    spared = (0, np.s_[1, :, :2])
    assert_spoils(cuda_handle, name, arrays, expected, "sequence 1: a value of k_scale", np.s_[1, :, 2:], spared)


@pytest.mark.parametrize("scale", ["k_scale", "v_scale"])
@pytest.mark.parametrize("name", ["DecodeAttn", "FusedAttnForward"])
def test_a_bad_scale_of_a_head_spoils_that_head(cuda_handle, name, scale):
    arrays = quantised_decode(1, appended=name == "DecodeAttn")
    arrays = arrays if name == "DecodeAttn" else as_forward(arrays)
    expected = reference(name, **arrays)
    arrays[scale][0] = -1
    assert_spoils(cuda_handle, name, arrays, expected, "k_scale or v_scale", np.s_[:, :, :2], [np.s_[:, :, 2:]])


@pytest.mark.parametrize("name", ["DecodeAttn", "FusedAttnForward"])
def test_the_scales_of_unused_slots_may_hold_anything(handle, name):
    arrays = quantised_decode(3, appended=name == "DecodeAttn")
    for row, length in zip(arrays["page_table"], arrays["cache_seqlens"], strict=True):
        pages, slots = np.divmod(np.arange(length, 16 * len(row)), 16)
        arrays["k_scale"][row[pages], slots], arrays["v_scale"][row[pages], slots] = np.nan, 0
    arrays = arrays if name == "DecodeAttn" else as_forward(arrays)
    operator, tensors = handle.create_operator(name), on(handle, arrays)
    expected = reference(name, **arrays)
    for _ in each_policy(operator, **tensors):
        out = operator(**tensors).out
        handle.synchronize()
        assert_close(out, expected.out)


@pytest.mark.parametrize("bad", [-1, 9, 2**32])
def test_a_bad_position_spoils_its_sequence(cuda_handle, bad):
    arrays = decode_inputs([100, 70]) | {"positions": np.array([[8], [0]], np.int64)}
    arrays |= {f"rotary_{name}": np.tanh(normal(9, 16, seed=ord(name[0]))) for name in ("cos", "sin")}
    expected = reference("DecodeAttn", **arrays)
    arrays["positions"][1] = bad
    assert_spoils(cuda_handle, "DecodeAttn", arrays, expected, "sequence 1: positions", 1, [0])


def slot_inputs(size):
    arrays = {name: normal(4, 2, size, seed=ord(name)) for name in "qkv"}
    arrays |= {f"rotary_{name}": normal(9, 8, seed=ord(name[0])) for name in ("cos", "sin")}
    arrays |= {name: np.zeros((3, 4, 2, size), np.float16) for name in ("k_cache", "v_cache")}
    return arrays | {"slots": np.array([11, 0, 5, 6], np.int64), "positions": ints(3, 8, 0, 1)}


@pytest.mark.parametrize("size", [64, 20])
@pytest.mark.parametrize("bad", [-2, 12, 2**32, -(2**63)])
def test_a_bad_slot_is_skipped(cuda_handle, bad, size):
    arrays, expected = slot_inputs(size), slot_inputs(size)
    arrays["slots"][2], expected["slots"][2] = bad, -1
    rotated, tensors = reference("KVCacheAppend", **expected).out, on(cuda_handle, arrays)
    caches = {
        name: GuardedTensor(cuda_handle, tensors[name].layout, 0xFF, arrays[name]) for name in ("k_cache", "v_cache")
    }
    out = cuda_handle.create_operator("KVCacheAppend")(**tensors | {name: x.tensor for name, x in caches.items()}).out
    with pytest.raises(ok.ArgumentError, match="token 2: its slot"):
        cuda_handle.synchronize()
    np.testing.assert_array_equal(out.numpy(), rotated.numpy())
    for name, cache in caches.items():
        assert cache.inspect().stray_write is None
        np.testing.assert_array_equal(cache.inspect().values, expected[name])


@pytest.mark.parametrize("size", [64, 20])
def test_a_bad_position_spoils_one_query_and_one_key(cuda_handle, size):
    arrays, expected = slot_inputs(size), slot_inputs(size)
    arrays["positions"][2] = 9
    rotated, tensors = reference("KVCacheAppend", **expected).out.numpy(), on(cuda_handle, arrays)
    rotated[2] = expected["k_cache"][1, 1] = np.nan
    out = cuda_handle.create_operator("KVCacheAppend")(**tensors).out
    with pytest.raises(ok.ArgumentError, match="token 2"):
        cuda_handle.synchronize()
    np.testing.assert_array_equal(out.numpy(), rotated)
    for name in ("k_cache", "v_cache"):
        np.testing.assert_array_equal(tensors[name].numpy(), expected[name])


def test_the_position_of_a_skipped_token_may_hold_anything(handle):
    arrays, expected = (slot_inputs(64) for _ in range(2))
    for each in (arrays, expected):
        del each["q"]
        each["slots"][2] = -1
    arrays["positions"][2] = -7
    reference("KVCacheAppend", **expected)
    handle.create_operator("KVCacheAppend")(**(tensors := on(handle, arrays)))
    handle.synchronize()
    np.testing.assert_array_equal(tensors["k_cache"].numpy(), expected["k_cache"])
