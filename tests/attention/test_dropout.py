"""The dropout rule of docs/reference/training.md, and when a mask is fresh."""

import dataclasses

import numpy as np
import pytest
import torch
from helpers import each_algorithm, layer_inputs, layer_param, on, on_gpu, qkv, reference

import oprkit as ok


def splitmix64(x):
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ x >> shift) * factor % 2**64
    return x ^ x >> 31


def philox(left, right):
    for index in range(10):
        high, low = divmod(left * 0xD256D193, 2**32)
        left, right = high ^ right ^ index * 0x9E3779B9 % 2**32, low
    return left, right


def is_kept(probability, seed, offset, plane, row, column):
    high, low = divmod(splitmix64(splitmix64(splitmix64(seed) ^ offset) ^ plane), 2**32)
    word = philox(low ^ (row | 8), high ^ (column | 8))[row >> 3 & 1]
    return (word >> 16 if column & 8 else word) % 2**16 >= round(probability * 2**16)


def mask(probability, shape, seed=0, offset=0):
    param = ok.DropoutForward.Param(probability)
    return (
        reference("Dropout", param, src=np.ones(shape, np.float32), rng_state=np.array([seed, offset]))[0].numpy() > 0
    )


def test_the_generators_give_their_published_values():
    assert splitmix64(0) == 0xE220A8397B1DCDAF
    assert philox(0, 0) == (0xFF1DAE59, 0x6CD10DF2)


def test_every_attention_algorithm_draws_the_documented_mask(handle):
    batch, heads, queries, keys, state = 2, 2, 70, 64, (2**62 + 5, 2**40)
    places = np.ndindex(batch * heads, queries, keys)
    expected = np.reshape([is_kept(0.3, *state, *place) for place in places], (batch, heads, queries, keys))
    np.testing.assert_array_equal(mask(0.3, expected.shape, *state), expected)

    arrays = qkv(batch, queries, keys, heads) | {"rng_state": np.array(state)}
    arrays["q"][...], arrays["v"][...] = 0, np.eye(keys)[:, None]
    operator, inputs = handle.create_operator("FusedAttn", dropout_prob=0.3), on(handle, arrays)
    for name in each_algorithm(operator, **inputs):
        weights = operator(**inputs).out.numpy().swapaxes(1, 2)
        np.testing.assert_allclose(weights, expected / 0.7 / keys, 2e-3, err_msg=name)


@pytest.mark.parametrize("probability", [0.01, 0.1, 0.5, 0.9])
def test_masks_have_the_right_rate_and_no_correlation(probability):
    shape = (4, 256, 256)
    kept, others = mask(probability, shape), [mask(probability, shape, seed=1), mask(probability, shape, offset=1)]
    five_sigma = 5 / kept.size**0.5
    assert abs(kept.mean() - (1 - probability)) < five_sigma * (probability * (1 - probability)) ** 0.5
    others += [np.roll(kept, 1, 0), *(np.roll(kept, step, axis) for step in (1, 8, 16) for axis in (1, 2))]
    assert all(abs(np.corrcoef(kept.ravel(), other.ravel())[0, 1]) < five_sigma for other in others)


def operator_with_dropout(handle, family):
    if family == "FusedAttn":
        return handle.create_operator(family, dropout_prob=0.5, seed=6), qkv()
    param = layer_param(attn_prob=0.5, out_prob=0.5, seed=6)
    return handle.create_operator(family, param), layer_inputs(param, dtype=ok.float16)


@pytest.mark.parametrize("family", ["FusedAttn", "MultiHeadAttn"])
def test_each_call_draws_afresh_and_its_state_draws_the_same_again(handle, family):
    operator, arrays = operator_with_dropout(handle, family)

    def run(**state):
        return operator(**on(handle, arrays | state)).out.numpy().tobytes()

    calls = [run() for _ in range(3)]
    assert len(set(calls)) == 3
    assert [run(rng_state=np.array([6, offset])) for offset in range(3)] == calls
    assert run() == run(rng_state=np.array([6, 3]))
    operator.param = dataclasses.replace(operator.param, seed=7)
    assert run() == run(rng_state=np.array([7, 4]))


@pytest.mark.parametrize("family", ["FusedAttn", "MultiHeadAttn"])
def test_each_replay_of_a_graph_draws_afresh(cuda_handle, family):
    operator, arrays = operator_with_dropout(cuda_handle, family)
    inputs = on_gpu(arrays)
    results = operator(**inputs)
    workspace = cuda_handle.alloc_workspace(operator.get_workspace_in_bytes(**inputs))
    graph, replays = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        operator.exec(**inputs, **results._asdict(), workspace=workspace)
    for _ in range(3):
        graph.replay()
        torch.cuda.synchronize()
        replays.append(results.out.numpy())
    for offset, replay in enumerate(replays, 1):
        again = operator(**inputs, rng_state=torch.tensor([6, offset], device="cuda"))
        np.testing.assert_array_equal(replay, again.out.numpy())
    assert not np.array_equal(*replays[:2])
