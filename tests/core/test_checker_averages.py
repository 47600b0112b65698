"""The Checker's bounds on the mean and the biased error: they catch small faults, and pass honest rounding."""

import itertools

import numpy as np
import pytest
from helpers import normal, qkv
from toy_operator import add_algorithm, define

import oprkit as ok
from oprkit.testing import Checker, CheckError
from oprkit.testing.drift import float_drifts, step_drifts

names = (f"AveragedCopy{index}" for index in itertools.count())
BF16_TOLERANCE = 4 * 2.0**-7


def check(change, src):
    """An algorithm that gives `change` of the right result."""
    operator, cpu = define(next(names)), ok.create_handle("cpu")
    add_algorithm(operator, "naive")

    def run(handle, src, dst, bundle):
        dst.numpy()[...] = change(src.numpy().astype(np.float64))

    add_algorithm(operator, "changed", run)
    return Checker(cpu, operator).check("changed", src=src)


def signs(x):
    return np.random.default_rng(0).choice([-1, 1], x.shape)


@pytest.mark.parametrize(
    ("dtype", "shape", "change", "words"),
    [
        (ok.bfloat16, (100,), lambda x: x * 1.02, "scale error"),
        (ok.bfloat16, (80, 64), lambda x: x * 0.99, "scale error of -0.0"),
        (ok.float16, (80, 64), lambda x: x * 1.0015, "scale error"),
        (ok.float32, (80, 64), lambda x: x * 1.000015, "scale error"),
        (ok.bfloat16, (80, 64), lambda x: x + 0.012, "mean signed error"),
        (ok.bfloat16, (80, 64), lambda x: x + 0.015 * signs(x), "mean error"),
    ],
)
def test_a_fault_within_the_tolerance_is_caught(dtype, shape, change, words):
    with pytest.raises(CheckError, match=rf"changed: dst has a {words}.*; the bound is .* samples.*largest error"):
        check(change, normal(*shape, dtype=dtype))


def test_padding_does_not_hide_a_fault():
    src = normal(400, 64, dtype=ok.bfloat16)
    src[10:200], src[200:] = 0, -np.inf
    with pytest.raises(CheckError, match="scale error"):
        check(lambda x: x * 1.02, src)


def test_int8_that_is_always_a_step_off_is_caught():
    src = ok.create_handle("cpu").tensor(np.arange(-100, 100, dtype=np.int8), ok.QuantizedS8(1))
    with pytest.raises(CheckError, match="in steps, of 1;"):
        check(lambda x: x + 1, src)


@pytest.mark.parametrize(("scale", "rounding", "passes"), [(0.5, np.rint, True), (0.013, np.trunc, False)])
def test_int8_may_round_ties_to_even_but_not_truncate(scale, rounding, passes):
    steps = np.random.default_rng(0).integers(-100 / scale, 100 / scale, 5000) * scale
    assert (not any(step_drifts(rounding(steps), np.trunc(steps + np.copysign(0.5, steps))))) == passes


def test_equal_values_may_all_be_a_unit_off():
    result = check(lambda x: x * (1 + 2.0**-7), np.ones((300, 64), ok.bfloat16.storage))
    assert (result["changed"]["dst"] > 1).all()


def test_a_gradient_that_cancels_may_be_all_noise():
    expected, noise = 1e-9 * normal(300, 64, dtype=ok.float32), 1e-5 * normal(300, 64, dtype=ok.float32, seed=1)
    assert not any(float_drifts(noise, expected, ok.bfloat16, BF16_TOLERANCE, floor=1 / 64))


@pytest.mark.parametrize("keys", [1, 2, 127, 255, 511])
@pytest.mark.parametrize("queries", [1, 100])
@pytest.mark.parametrize("spread", [0, 1, 4])
def test_weights_rounded_before_the_second_product_pass(cpu_handle, spread, queries, keys):
    """Without a spread the weights are equal, and 1/255 rounds by nearly half a unit."""
    arrays = qkv(1, queries, keys, heads=1, dtype=ok.bfloat16)
    arrays["q"] *= spread
    assert "proxy" in Checker(cpu_handle, "FusedAttn").check(**arrays)
