"""Latent heads and `key_slots`: what only addresses and values on the device decide."""

import numpy as np
import pytest
from helpers import assert_close, each_policy, ints, normal, on, reference

import oprkit as ok

WIDTH, VALUES, PAGES = 576, 512, 20


def step(page=16, heads=16):
    table = np.random.default_rng(0).permutation(PAGES).astype(np.int32).reshape(2, -1)
    arrays = {"q": normal(2, 1, heads, WIDTH), "k": normal(PAGES, page, 1, WIDTH)}
    return arrays | {"page_table": table, "seqlens_k": ints(9 * page + 3, 7 * page + 1)}


def sparse_step():
    slots = np.random.default_rng(0).integers(-1, PAGES * 16, (2, 2, 150), np.int32)
    return {"q": normal(2, 2, 16, WIDTH), "k": normal(PAGES, 16, 1, WIDTH), "key_slots": slots}


def with_values(arrays):
    return arrays | {"v": arrays["k"][..., :VALUES]}


def expected_of(arrays):
    return reference(**with_values(arrays)).out.numpy()


def each_result(handle, tensors):
    operator = handle.create_operator("FusedAttn")
    for _ in each_policy(operator, **tensors):
        yield operator(**tensors).out


@pytest.mark.parametrize(("page", "heads"), [(3, 16), (16, 128), (64, 16)])
def test_slots_past_a_length_may_hold_anything(handle, page, heads):
    arrays = step(page, heads)
    expected = expected_of(arrays)
    for row, length in zip(arrays["page_table"], arrays["seqlens_k"], strict=True):
        pages, slots = np.divmod(np.arange(length, page * len(row)), page)
        arrays["k"][row[pages], slots] = np.nan
        row[-1] = -7 if length <= page * (len(row) - 1) else row[-1]
    for out in each_result(handle, with_values(on(handle, arrays))):
        assert_close(out, expected)


def test_slots_that_are_not_chosen_may_hold_anything(handle):
    arrays = sparse_step()
    arrays["key_slots"][arrays["key_slots"] == 0] = -1
    expected = expected_of(arrays)
    arrays["k"].reshape(-1, WIDTH)[np.setdiff1d(np.arange(PAGES * 16), arrays["key_slots"])] = np.nan
    for out in each_result(handle, with_values(on(handle, arrays))):
        assert_close(out, expected)


def test_a_slot_that_is_listed_twice_counts_twice(handle):
    arrays = {
        "q": np.zeros((1, 1, 1, 8), np.float16),
        "k": normal(2, 1, 8),
        "v": np.eye(2, 8, dtype=np.float16)[:, None],
    }
    for out in each_result(handle, on(handle, arrays | {"key_slots": ints([[1, 0, -1, 1]])})):
        assert_close(out.numpy()[0, 0, 0, :2], [1 / 3, 2 / 3])


@pytest.mark.parametrize(
    ("make", "name", "place", "bad", "spoiled"),
    [
        (step, "page_table", (1, 5), PAGES, 1),
        (lambda: step(64, 128), "page_table", (1, 5), -1, 1),
        (lambda: step(3), "page_table", (1, 0), 2**31 - 1, 1),
        (step, "seqlens_k", 1, 161, 1),
        (lambda: step(64, 128), "seqlens_k", 1, -1, 1),
        (sparse_step, "key_slots", (1, 0, 140), PAGES * 16, (1, 0)),
        (sparse_step, "key_slots", (1, 1, 0), -2, (1, 1)),
    ],
)
def test_a_bad_index_is_reported_and_spoils_only_its_own_rows(cuda_handle, make, name, place, bad, spoiled):
    arrays = make()
    expected = expected_of(arrays)
    arrays[name][place], expected[spoiled] = bad, np.nan
    for out in each_result(cuda_handle, with_values(on(cuda_handle, arrays))):
        with pytest.raises(ok.ArgumentError, match="sequence 1"):
            cuda_handle.synchronize()
        np.testing.assert_allclose(out.numpy(), expected, atol=4e-3, rtol=4e-3)


@pytest.mark.parametrize(("length", "appends"), [(-1, False), (-1, True), (160, True)])
def test_a_bad_length_spoils_its_sequence_beside_key_slots_too(cuda_handle, length, appends):
    arrays, operator = sparse_step(), cuda_handle.create_operator("DecodeAttn", allow_idle=False)
    arrays["key_slots"] %= 100
    expected = expected_of(arrays)
    arrays |= {"k_cache": arrays.pop("k"), "cache_seqlens": ints(150, length)}
    arrays |= {"page_table": np.arange(PAGES, dtype=np.int32).reshape(2, -1)}
    tensors = on(cuda_handle, arrays | ({"k": normal(2, 2, 1, WIDTH)} if appends else {}))
    tensors["v_cache"] = tensors["k_cache"][..., :VALUES]
    for policy in each_policy(operator, **tensors):
        out = operator(**tensors).out
        with pytest.raises(ok.ArgumentError, match="sequence 1: its length in cache_seqlens"):
            cuda_handle.synchronize()
        assert_close(out.numpy()[0], expected[0])
        assert np.isnan(out.numpy()[1]).all(), policy


def test_one_operator_follows_values_that_only_look_like_a_view_of_the_keys(handle):
    arrays, others = step(), normal(PAGES, 16, 1, WIDTH, seed=1)
    tensors, operator = on(handle, arrays), handle.create_operator("FusedAttn")
    pools = [(tensors["k"], arrays["k"]), (handle.tensor(others), others)]
    for _ in each_policy(operator, **with_values(tensors)):
        for pool, host in pools * 2:
            assert_close(operator(**tensors, v=pool[..., :VALUES]).out, reference(**arrays, v=host[..., :VALUES]).out)


@pytest.mark.parametrize("name", ["DecodeAttn", "KVCacheAppend"])
def test_k_alone_is_refused_where_the_values_would_stay_unwritten(handle, name):
    arrays, operator = step(), handle.create_operator(name)
    tensors = on(handle, {"q": arrays["q"], "k": normal(2, 1, 1, WIDTH), "page_table": arrays["page_table"]})
    pools = handle.tensor(normal(2, PAGES, 16, 1, WIDTH))
    tensors |= {"k_cache": pools[0], "cache_seqlens": handle.tensor(ints(3, 0))}
    for _ in range(3):  # so that the next is a replay
        operator(**tensors, v_cache=pools[0][..., :VALUES])
    with pytest.raises(ok.ArgumentError, match="v_cache must be a view that starts where k_cache does"):
        operator(**tensors, v_cache=pools[1][..., :VALUES])


@pytest.mark.usefixtures("cache")
def test_tuning_a_latent_append_leaves_the_cache_as_one_step_does(handle):
    arrays = step()
    given = {"q": arrays["q"], "k": normal(2, 1, 1, WIDTH), "page_table": arrays["page_table"]}
    given |= {"cache_seqlens": arrays["seqlens_k"], "k_cache": arrays["k"]}
    tensors, operator = on(handle, {name: x.copy() for name, x in given.items()}), handle.create_operator("DecodeAttn")
    handle.strategy = ok.Strategy.PROFILE
    out = operator(**tensors, v_cache=tensors["k_cache"][..., :VALUES]).out
    assert_close(out, reference("DecodeAttn", **given, v_cache=given["k_cache"][..., :VALUES]).out)
    assert np.array_equal(tensors["k_cache"].numpy(), given["k_cache"])
