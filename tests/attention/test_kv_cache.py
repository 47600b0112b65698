"""What the operators store in a cache, and the memory that they may write."""

from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_close, decode_inputs, each_algorithm, ints, normal, on, reference

import oprkit as ok
from oprkit.testing import Checker


def stored(handle, values, dtype):
    """The bytes that each algorithm of each operator appends for `values`."""
    tokens = np.resize(np.float32(values), (1, 1, 1, -(-len(values) // 8) * 8))
    arrays = {"q": np.zeros_like(tokens), "cache_seqlens": ints(0), "k": tokens, "v": tokens}

    def caches():
        return {f"{name}_cache": handle.tensor(np.zeros(tokens.shape, dtype.storage), dtype) for name in "kv"}

    for name in ("KVCacheAppend", "DecodeAttn"):
        operator = handle.create_operator(name)
        for _ in each_algorithm(operator, **on(handle, arrays), **caches()):
            operator(**on(handle, arrays), **(written := caches()))
            yield from (cache.numpy().ravel()[: len(values)] for cache in written.values())


def test_int8_rounds_ties_away_from_zero_and_saturates(handle):
    steps = {0.5: 1, -0.5: -1, 2.5: 3, 0.49999997: 0, 126.5: 127, 300: 127, -128.4: -128, -np.inf: -128, np.nan: 0}
    for found in stored(handle, np.float32(list(steps)) / 4, ok.QuantizedS8(0.25)):
        assert found.tolist() == list(steps.values())


def test_fp8_rounds_ties_to_even_and_saturates(handle):
    codes = np.arange(127, dtype=np.uint8)
    exact = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    ties = (exact[:-1] + exact[1:]) / 2
    for values, expected in [
        (exact, codes),
        (-ties, 0x80 | (codes[1:] & 0xFE)),
        (np.nextafter(ties, np.float32(0)), codes[:-1]),
        (np.nextafter(ties, np.float32(500)), codes[1:]),
        (np.resize(np.float32([465, 1e30, np.inf, -np.inf, np.nan]), 126), np.resize([126, 126, 126, 254, 127], 126)),
    ]:
        for found in stored(handle, 2 * values, ok.QuantizedF8(2.0)):
            np.testing.assert_array_equal(found.view(np.uint8), expected)


@pytest.mark.parametrize("stored_as", [ok.float16, ok.QuantizedS8(0.04), ok.QuantizedF8(0.5)], ids=str)
def test_chunked_prefill_and_decoding_share_one_cache(handle, stored_as):
    """A prompt gives the same bytes and results in two chunks as a token at a time."""
    tokens = {name: normal(1, 21, heads, 64, seed=ord(name)) for name, heads in (("q", 4), ("k", 2), ("v", 2))}
    constants = {f"{name}_bias": normal(*x.shape[2:]) / 4 for name, x in tokens.items()}
    constants |= {"rotary_cos": np.cos(normal(21, 16)), "rotary_sin": np.sin(normal(21, 16))}
    constants["page_table"] = ints(2, 0, 3)[None]

    def run(step, edges):
        pools = {f"{name}_cache": np.zeros((4, 8, 2, 64), stored_as.storage) for name in "kv"}
        pools, outs = {name: handle.tensor(pool, stored_as) for name, pool in pools.items()}, []
        for start, end in pairwise(edges):
            chunk = {name: x[:, start:end] for name, x in tokens.items()}
            outs.append(step(**on(handle, chunk | constants | {"cache_seqlens": ints(start)}), **pools).out.numpy())
        return np.concatenate(outs, 1), [pool.numpy().tobytes() for pool in pools.values()]

    def prefill(**inputs):
        q, lengths = handle.create_operator("KVCacheAppend")(**inputs)
        pages = {"k": inputs["k_cache"], "v": inputs["v_cache"], "page_table": inputs["page_table"]}
        return handle.create_operator("FusedAttn", causal=True)(q, **pages, seqlens_k=lengths)

    (chunked, chunked_bytes), (decoded, decoded_bytes) = (
        run(prefill, [0, 13, 21]),
        run(handle.create_operator("DecodeAttn"), range(22)),
    )
    assert chunked_bytes == decoded_bytes
    assert_close(chunked, decoded)


def test_a_cyclic_cache_equals_a_long_one_under_the_same_window(handle):
    window = {"window_left": 5, "sink_tokens": 2}
    long, short = (
        on(handle, {f"{name}_cache": np.full((1, capacity, 2, 8), np.nan, np.float16) for name in "kv"})
        for capacity in (30, 8)
    )
    for length in range(30):
        new = {name: normal(1, 1, 2, 8, seed=3 * length + i) for i, name in enumerate("qkv")}
        new = on(handle, new | {"cache_seqlens": ints(length)})
        expected = handle.create_operator("DecodeAttn", **window)(**new, **long).out
        assert_close(handle.create_operator("DecodeAttn", **window, cyclic=True)(**new, **short).out, expected, 1e-3)


def test_keys_and_values_may_take_pages_from_one_pool(handle):
    arrays, operator = decode_inputs([40, 300], page=16), handle.create_operator("DecodeAttn")
    pool = np.concatenate([arrays["k_cache"], arrays["v_cache"]])
    expected = reference("DecodeAttn", **arrays).out

    def arguments():
        tables = {"v_page_table": arrays["page_table"] + len(pool) // 2}
        return on(handle, arrays | tables) | dict.fromkeys(("k_cache", "v_cache"), handle.tensor(pool.copy()))

    for _ in each_algorithm(operator, **arguments()):
        assert_close(operator(**(inputs := arguments())).out, expected)
        np.testing.assert_array_equal(inputs["k_cache"].numpy(), np.concatenate([arrays["k_cache"], arrays["v_cache"]]))


def test_keys_and_values_may_be_interleaved_views(handle):
    arrays = decode_inputs([40, 300], page=16)
    pool = handle.tensor(np.stack([arrays["k_cache"], arrays["v_cache"]], 1))
    result = handle.create_operator("DecodeAttn")(**on(handle, arrays) | {"k_cache": pool[:, 0], "v_cache": pool[:, 1]})
    assert_close(result.out, reference("DecodeAttn", **arrays).out)


@pytest.mark.parametrize("name", ["DecodeAttn", "KVCacheAppend"])
def test_a_cache_that_is_appended_to_must_be_writable_and_apart(cpu_handle, name):
    arrays, operator = decode_inputs([3, 4]), cpu_handle.create_operator(name)
    before = arrays["k_cache"].copy()
    with pytest.raises(ok.ArgumentError, match="k_cache overlaps v_cache"):
        operator(**arrays | {"v_cache": arrays["k_cache"]})
    arrays["v_cache"].flags.writeable = False
    with pytest.raises(ok.ArgumentError, match="v_cache is read-only"):
        operator(**arrays)
    np.testing.assert_array_equal(arrays["k_cache"], before)
    assert operator(**arrays | {"k": None, "v": None}).out.shape == arrays["q"].shape


def test_checking_leaves_the_callers_caches_alone(handle):
    arrays = decode_inputs([3, 4])
    before = arrays["k_cache"].copy()
    for result in Checker(handle, "DecodeAttn").check(**arrays).values():
        np.testing.assert_array_equal(result["k_cache"][[0, 1], [3, 4]], arrays["k"][:, 0])
    np.testing.assert_array_equal(arrays["k_cache"], before)
