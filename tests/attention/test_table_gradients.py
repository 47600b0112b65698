"""The gradients of a score function's tables, which many threads sum, and which must still repeat bit for bit."""

import numpy as np
import pytest
from helpers import backward_arguments, ints, normal, on, qkv

import oprkit as ok
from oprkit.testing import OfflineHandle

CPU = ok.create_handle("cpu")
QUERIES, KEYS, HEADS = 150, 200, 2


def learned(s, b, h, i, j, gain, relative, by_key, frozen):
    """One element for all scores, long runs of one element, and a table that is read twice, with no runs."""
    return s * gain + relative[h, np.clip(i - j, -20, 20)] + by_key[b, j] * by_key[b, i] * frozen[h]


def mask_mod(b, h, i, j):
    return (j != 7) & ((j < 128) | (i >= 128))


PARAM = ok.FusedAttnForward.Param(score_mod=learned, mask_mod=mask_mod)
TABLES = {
    "gain": np.array(0.75, np.float32),
    "relative": normal(41, HEADS, dtype=ok.bfloat16).T,
    "by_key": normal(2, KEYS, dtype=ok.float32) / 2,
    "frozen": normal(HEADS, dtype=ok.float32),
}
WANTED = {"gain": ok.float32, "relative": ok.bfloat16, "by_key": ok.float32}


@pytest.fixture(scope="module")
def arrays():
    inputs = qkv(queries=QUERIES, keys=KEYS, heads=HEADS, dtype=ok.bfloat16) | {"seqlens_k": ints(KEYS, 170)}
    results = CPU.create_operator("FusedAttnForward", PARAM)(**inputs, tables=TABLES)
    diff = normal(*inputs["q"].shape, dtype=ok.bfloat16, seed=5)
    arguments = backward_arguments(ok.FusedAttnBackward, inputs, results, diff)
    return {name: each.numpy() if isinstance(each, ok.Tensor) else each for name, each in arguments.items()}


def gradients(handle, algorithm, arrays):
    backward = handle.create_operator("FusedAttnBackward", PARAM)
    backward.execution_policy = algorithm
    results = backward(**on(handle, arrays), tables=on(handle, TABLES), dtables=WANTED)
    return {name: each.numpy().astype(np.float64) for name, each in results.dtables.items()}


@pytest.fixture(params=["fused", "proxy"])
def run(request, handle):
    fused = "naive" if handle.device == CPU.device else "mma"
    return lambda arrays: gradients(handle, fused if request.param == "fused" else "proxy", arrays)


def test_they_match_the_reference(run, arrays):
    found = run(arrays)
    # `out` is rounded to bfloat16, and each row's error from that has one sign along the row.
    for name, expected in gradients(CPU, "naive", arrays).items():
        np.testing.assert_allclose(found[name], expected, atol=0.02 * np.abs(expected).max(), equal_nan=False)
    assert not found["by_key"][1, 170:].any()


def test_their_bits_repeat(run, arrays):
    first = run(arrays)
    for _ in range(5):
        np.testing.assert_equal(run(arrays), first)


@pytest.mark.parametrize("factor", [0, 2.0**-60, 2.0**70])
def test_their_precision_does_not_depend_on_their_size(run, arrays, factor):
    diff = (arrays["diff"].astype(np.float32) * factor).astype(arrays["diff"].dtype)
    found = run(arrays | {"diff": diff})
    for name, usual in run(arrays).items():
        np.testing.assert_array_equal(found[name], usual * factor)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_term_that_is_not_finite_spoils_its_own_elements_only(run, arrays, value):
    diff = arrays["diff"].copy()
    diff[1, 40, 0, 0] = value
    usual, found = run(arrays), run(arrays | {"diff": diff})
    assert np.isnan(found["gain"])
    assert np.isnan(found["relative"][0]).all()
    assert np.isnan(found["by_key"][1, 40])
    np.testing.assert_allclose(found["relative"][1], usual["relative"][1], rtol=2**-7)
    np.testing.assert_allclose(found["by_key"][0], usual["by_key"][0], rtol=1e-6, atol=1e-7)


@pytest.mark.usefixtures("needs_nvrtc")
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_the_kernel_keeps_its_runs_in_registers(arrays, target):
    handle = OfflineHandle(target)
    backward = handle.create_operator("FusedAttnBackward", PARAM)
    backward.execution_policy = "mma"
    layouts, tables = ({name: each.layout for name, each in on(CPU, group).items()} for group in (arrays, TABLES))
    backward.plan(**layouts, tables=tables, dtables=WANTED)
    (kernel,) = (each for each in handle.kernels if each.entry == "attention_dtables")
    assert " 0 bytes stack frame" in kernel.log
