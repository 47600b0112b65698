"""The typical error of the 16-bit kernels. A tolerance bounds only the worst element, and misses a loss of a third."""

import numpy as np
import pytest
from helpers import each_policy, ints, normal, on, qkv

import oprkit as ok

pytestmark = [
    pytest.mark.parametrize("dtype", [ok.float16, ok.bfloat16], ids=str),
    pytest.mark.parametrize("deviation", [1, 3], ids=["flat", "sharp"]),
    pytest.mark.parametrize("size", [64, 128, 256]),
]


def errors_over_ideal(q, k, v, outputs):
    """The ideal rounds only its weights, of which the largest is 1, and its result. Arrays are [B, S, H, D].

    An online softmax comes to about 0.98. One that rounds the largest weight gives 1.03 when flat and 1.25 when sharp.
    """
    storage = q.dtype
    q, k, v = (x.astype(np.float64).swapaxes(1, 2) for x in (q, k, v))
    logits = q @ k.swapaxes(2, 3) / np.sqrt(q.shape[-1])
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    exact, ideal = (
        (each @ v / weights.sum(-1, keepdims=True)).swapaxes(1, 2)
        for each in (weights, weights.astype(storage).astype(np.float64))
    )

    def error(out):
        return np.linalg.norm(out.astype(storage).astype(np.float64) - exact)

    return {label: error(out) / error(ideal) for label, out in outputs.items()}


def outputs_of(operator, algorithms, arrays):
    arguments = on(operator.handle, arrays)
    policies = (each for each in each_policy(operator, **arguments) if each.algo in algorithms)
    return {str(policy): operator(**arguments).out.numpy() for policy in policies}


def test_prefill_adds_no_error_to_that_of_rounding_its_weights(cuda_handle, dtype, deviation, size):
    arrays = qkv(batch=1, queries=1024, keys=1024, size=size, dtype=dtype)
    arrays["q"] *= deviation
    outputs = outputs_of(cuda_handle.create_operator("FusedAttn"), ("wgmma", "mma"), arrays)
    ratios = errors_over_ideal(**arrays, outputs=outputs)
    assert np.max(list(ratios.values())) <= 1, ratios


def test_decode_adds_no_error_to_that_of_rounding_its_weights(cuda_handle, dtype, deviation, size):
    batch, heads, keys = 32, 32, 1024
    q = normal(batch, 1, heads, size, dtype=dtype)
    q *= deviation
    k, v = (normal(batch, keys, 1, size, dtype=dtype, seed=seed) for seed in (1, 2))
    arrays = {"q": q, "k_cache": k, "v_cache": v, "cache_seqlens": ints(*[keys] * batch)}
    outputs = outputs_of(cuda_handle.create_operator("DecodeAttn"), ("split_kv",), arrays)
    ratios = errors_over_ideal(q, k, v, outputs)
    assert np.max(list(ratios.values())) <= 1, ratios
