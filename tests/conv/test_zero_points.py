"""Zero points: in dtypes, in what operators and algorithms take, and as run-time values."""

from functools import partial

import numpy as np
import pytest
from helpers import on, reference
from recording_gpu import RecordingGpu

import oprkit as ok
from oprkit.handle.registry import registry
from oprkit.opr.core import dispatch
from oprkit.testing import Checker, OfflineHandle

CPU, L, S8, U8 = ok.create_handle("cpu"), ok.TensorLayout, ok.QuantizedS8, ok.Quantized8Asymm


def test_a_zero_point_is_part_of_the_dtype():
    assert S8(0.5) == S8(0.5, 0) != S8(0.5, np.int8(3)) == S8(0.5, np.array(3)) == S8(0.5, 3)
    assert [str(S8(0.5)), str(S8(0.5, -3)), str(U8(0.5, 0))] == ["qint8(0.5)", "qint8(0.5, -3)", "quint8(0.5, 0)"]


@pytest.mark.parametrize(("make", "zero_point"), [(S8, 128), (S8, -129), (U8, -1), (U8, 256), (S8, 1.0), (U8, True)])
def test_a_zero_point_must_be_a_stored_value(make, zero_point):
    with pytest.raises(ok.OprkitError, match="zero point of"):
        make(1, zero_point)


@pytest.mark.parametrize("stored", [S8(1, 3), U8(1, 0)], ids=str)
def test_an_operator_that_knows_no_zero_point_refuses_one(stored):
    q, cache = L((1, 1, 2, 64), ok.float16), L((1, 8, 2, 64), stored)
    with pytest.raises(ok.ArgumentTypeError, match=r"k_cache is .*DecodeAttn takes no dtype with a zero point"):
        CPU.create_operator("DecodeAttn").deduce_layout(q, cache, cache, L((1,), ok.int32))


@pytest.mark.parametrize(
    ("dtype", "fields"),
    [
        (S8(1, 3), {}),
        (U8(1, 0), {}),
        (S8(1), {"pad_right": 1}),
        (S8(1), {"nonline_mode": "SILU"}),
        (S8(1), {"inner_scale": 2}),
    ],
    ids=str,
)
def test_an_algorithm_that_declares_nothing_gets_none_of_it(monkeypatch, dtype, fields):
    (simt,) = (each for each in registry.algorithms(ok.ConvBiasForward, "cuda") if each.name == "simt")
    monkeypatch.setattr(type(simt), "takes", ok.Takes())
    operator, one = OfflineHandle().create_operator("ConvBias", **fields), L((1, 1, 1, 1), S8(1))
    assert "does not take" in operator.explain(L(one.shape, dtype), one, dst=S8(1))["simt"].reason


@pytest.mark.parametrize("groups", [1, 8, 64])
def test_new_zero_points_only_set_numbers(monkeypatch, cache, groups):
    gpu, full_calls, runner = RecordingGpu(monkeypatch), [], dispatch.runner
    operator = gpu.create_operator("ConvBias", format="NHWC", sparse="GROUP", pad_h=1, pad_w=1)
    filter, workspace = (
        gpu.place(L((groups, 64 // groups, 3, 3, 64 // groups), S8(1))),
        gpu.place(L((1 << 20,), ok.uint8)),
    )
    monkeypatch.setattr(dispatch, "runner", lambda *given: full_calls.append(given) or runner(*given))
    for step in range(1, 40):
        src, dst = (gpu.place(L((2, 9, 9, 64), dtype)) for dtype in (S8(step / 7, step), U8(step / 3, 255 - 2 * step)))
        tensors = {"src": src, "filter": filter, "dst": dst, "workspace": workspace}
        replayed = gpu.recorded(partial(operator.exec, **tensors))
        assert replayed == gpu.recorded(operator.plan(src, filter, dst=dst).bind(**tensors))
    assert len(full_calls) <= 3


def test_a_result_has_the_zero_point_that_was_asked_for(handle):
    convert, src = handle.create_operator("TypeCvt"), handle.tensor(np.float32([-1, 0, 1]))
    for zero_point in range(10, 16):
        dst = convert(src, dst=U8(0.5, zero_point)).dst
        assert (dst.dtype, dst.numpy().tolist()) == (U8(0.5, zero_point), [zero_point - 2, zero_point, zero_point + 2])


@pytest.mark.parametrize(("format", "groups"), [("NHWC", 1), ("NHWC", 4), ("NHWC", 32), ("NCHW", 1)])
def test_a_preprocessed_filter_serves_any_zero_point(handle, format, groups):
    rng, shape = np.random.default_rng(0), ok.Format[format].shape
    operator = handle.create_operator("ConvBias", format=format, sparse="GROUP", pad_h=1, pad_w=2, pad_right=0)
    filter = CPU.tensor(rng.integers(-127, 128, (groups, *shape(32 // groups, 32 // groups, 3, 3)), np.int8), S8(1))
    stored, weights = rng.integers(0, 256, shape(2, 32, 6, 7), np.uint8), handle.tensor(filter)
    for info in operator.get_all_algorithms_info(L(stored.shape, S8(1)), weights, dst=S8(999)):
        operator.execution_policy = info.name
        ready = operator.plan(L(stored.shape, S8(1)), weights, dst=S8(999)).preprocess(filter=weights)
        for src in (CPU.tensor(stored.view(np.int8), S8(1, -128)), CPU.tensor(stored, U8(1, 77))):
            expected = reference("ConvBias", operator.param, src=src, filter=filter, dst=U8(4000, 128)).dst.numpy()
            found = operator(**on(handle, {"src": src}), preprocessed_filter=ready, dst=U8(4000, 128)).dst.numpy()
            assert np.abs(found.astype(int) - expected).max() <= 1, info.name


@pytest.mark.parametrize("terms", [2**16 + 256, 2**16 + 272, 2**17])
def test_sums_from_the_far_end_of_a_byte_do_not_wrap(handle, terms):
    """The first is the longest whose sum int32 holds."""
    src, filter = np.full((1, 1, 1, terms), 127, np.int8), np.full((16, 1, 1, terms), -128, np.int8)
    arguments = {"src": CPU.tensor(src, S8(1, -128)), "filter": CPU.tensor(filter, S8(1)), "dst": S8(2**26)}
    for name, result in Checker(handle, "ConvBias", format="NHWC").check(**arguments).items():
        assert set(result["dst"].ravel()) == {round(-255 * 128 * terms / 2**26)}, name


@pytest.mark.parametrize(
    ("format", "groups", "dtype", "chosen"),
    [
        ("NHWC", 1, U8(1, 3), "wgmma"),
        ("NHWC", 1, ok.bfloat16, "wgmma"),
        ("NHWC", 64, S8(1, 3), "sliding"),
        ("NCHW", 64, ok.float32, "sliding"),
        ("NHWC", 8, ok.float16, "sliding_mma"),
        ("NCHW", 8, S8(1, 3), "fallback_nhwc_qs8"),
    ],
    ids=str,
)
def test_usual_layers_get_the_fast_kernels(format, groups, dtype, chosen):
    shape, operator = (
        ok.Format[format].shape,
        OfflineHandle().create_operator("ConvBias", format=format, sparse="GROUP"),
    )
    filter = L((groups, *shape(64 // groups, 64 // groups, 3, 3)), S8(1) if dtype.is_quantized else dtype)
    assert operator.explain(L(shape(8, 64, 28, 28), dtype), filter, dst=dtype).chosen == chosen


@pytest.mark.parametrize("outputs", [24, 255])
def test_any_number_of_outputs_has_the_quick_epilogue(outputs):
    operator = OfflineHandle().create_operator("ConvBias", format="NHWC")
    info = operator.get_algorithm_info_heuristic(L((8, 28, 28, 96), S8(1)), L((outputs, 1, 1, 96), S8(1)), dst=S8(1))
    assert info.name == "wgmma" and ok.Attribute.EXACT not in info.attribute
