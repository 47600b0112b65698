"""Mask functions that amount to a causal mask or a window, and run as one."""

import operator
import random
from functools import partial

import numpy as np
import pytest
from recording_gpu import RecordingGpu

import oprkit as ok
from oprkit.opr.attention.functions import trace_mask

QUERIES, KEYS = np.arange(40)[:, None], np.arange(50)


@pytest.mark.parametrize(
    ("mask_mod", "band"),
    [
        (lambda b, h, i, j: j < i + 1, (-1, 0)),
        (lambda b, h, i, j: ~(j > i), (-1, 0)),
        (lambda b, h, i, j: i - j >= 0, (-1, 0)),
        (lambda b, h, i, j: j <= i + 20, (-1, 20)),
        (lambda b, h, i, j: (j <= i) & (i - j < 1024) & (j >= i - 7), (7, 0)),
        (lambda b, h, i, j: abs(i - j + 2) <= 5, (3, 7)),
        (lambda b, h, i, j: ~((j > i) | (j < i - 3)), (3, 0)),
        (lambda b, h, i, j: j < i, None),
        (lambda b, h, i, j: abs(i - j) > 5, None),
        (lambda b, h, i, j: j <= i + h, None),
        (lambda b, h, i, j: j <= i + i, None),
        (lambda b, h, i, j: j <= i + 0.5, None),
        (lambda b, h, i, j: j <= i + (2**31 - 1), None),  # the sum wraps
    ],
)
def test_the_spellings_of_a_band(mask_mod, band):
    assert trace_mask(mask_mod).band == band


def random_mask(seed):
    def mask_mod(b, h, i, j):
        draw = random.Random(seed)

        def comparison():
            first, second = draw.sample([i, j], 2)
            left, right = draw.choice(
                [(first, second), (first - second, 0), (abs(first - second), 0), (-first, second)]
            )
            compare = draw.choice([operator.lt, operator.le, operator.gt, operator.ge, operator.ne])
            return compare(left - draw.randint(-3, 9), right + draw.randint(-3, 9))

        def claim(depth):
            if not depth:
                return comparison()
            found = draw.choice([operator.and_, operator.or_])(claim(depth - 1), claim(draw.randrange(depth)))
            return ~found if draw.random() < 0.4 else found

        return claim(draw.randrange(3))

    return mask_mod


def test_a_band_shows_exactly_what_its_function_does():
    bands = {seed: band for seed in range(1500) if (band := trace_mask(random_mask(seed)).band)}
    assert len(set(bands.values())) > 40
    for seed, band in bands.items():
        before, after = (np.inf if side < 0 else side for side in band)
        shown = (before >= QUERIES - KEYS) & (after >= KEYS - QUERIES)
        assert np.array_equal(random_mask(seed)(0, 0, QUERIES, KEYS), shown), seed


@pytest.mark.parametrize(
    "fields",
    [{}, {"alignment": "TOP_LEFT"}, {"window_left": 12}, {"causal": True}, {"window_right": 1}],
    ids=str,
)
@pytest.mark.parametrize("has_alibi", [False, True])
def test_a_band_leaves_the_other_rules_as_they_were(handle, fields, has_alibi):
    rng = np.random.default_rng(0)
    q, k, v = (handle.tensor(rng.normal(size=(2, n, 2, 8)).astype(np.float32)) for n in (40, 50, 50))
    slopes = {"alibi_slopes": handle.tensor(np.float32([0.5, 0.1]))} if has_alibi else {}

    def mask_mod(b, h, i, j):
        return (j <= i + 4) & (i - j < 20)

    actual = handle.create_operator("FusedAttn", mask_mod=mask_mod, **fields)(q, k, v, **slopes)
    dense = handle.tensor(mask_mod(0, 0, QUERIES, KEYS))
    expected = handle.create_operator("FusedAttn", **fields)(q, k, v, dense, **slopes)
    np.testing.assert_allclose(actual.out.numpy(), expected.out.numpy(), atol=1e-5)


def window_of(width):
    return lambda b, h, i, j: (j <= i) & (i - j < width)


def test_a_band_is_launched_as_the_window_with_or_without_its_block_mask(monkeypatch, cache, recwarn):
    gpu = RecordingGpu(monkeypatch)
    tensors = {name: gpu.place(ok.TensorLayout((8, 2048, 16, 64), ok.float16)) for name in ("q", "k", "v", "out")}
    for width in (700, 100, 1, 333, 512, 90):
        mask = {"mask_mod": window_of(width)}
        listing = gpu.create_operator("CreateBlockMask", batch=8, heads=16, queries=2048, keys=2048, **mask)
        given = tensors | {"block_mask": listing().block_mask}
        by_function = gpu.create_operator("FusedAttn", **mask)
        built_in = gpu.create_operator("FusedAttn", causal=True, window_left=width - 1, alignment="TOP_LEFT")
        expected = gpu.recorded(built_in.plan(**tensors, lse=None).bind(**tensors))
        assert gpu.recorded(partial(by_function.exec, **tensors)) == expected
        assert gpu.recorded(partial(by_function.exec, **given)) == expected
        assert gpu.recorded(by_function.plan(**given, lse=None).bind(**given)) == expected
    assert not recwarn
