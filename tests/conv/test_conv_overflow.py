"""int8 convolution at the ends of int32, against Python's integers."""

import numpy as np
import pytest
from helpers import each_policy, on

import oprkit as ok
from oprkit.testing import Checker, OfflineHandle

CPU, LARGEST = ok.create_handle("cpu"), 2**31 - 1
ONE, UNIT = ok.QuantizedS8(1), ok.QuantizedS32(1)
BIASES = [LARGEST, -LARGEST, -LARGEST - 1, LARGEST - 5000, 2**30, -(2**30), 7, 0]
# The format, the groups, and the input channels of one.
SHAPES = [("NHWC", 1, 64), ("NCHW", 1, 5), ("NCHW4", 1, 8), ("NHWC", 32, 1)]


def by_channel(format, values, dtype):
    return CPU.tensor(np.array(values, dtype.storage).reshape(ok.Format[format].shape(1, len(values), 1, 1)), dtype)


def one_pixel(format, groups, inputs, biases):
    """32 channels, whose sums are of both signs under each bias. Returns the arguments, and each sum plus its bias."""
    weights, shape = np.repeat(np.int8([127, -128, 1, -1]), 8), ok.Format[format].shape
    filter = np.repeat(weights, inputs).reshape(groups, *shape(32 // groups, inputs, 1, 1))
    arguments = {"src": by_channel(format, [127] * groups * inputs, ONE), "filter": CPU.tensor(filter, ONE)}
    totals = 127 * inputs * weights.astype(np.int64) + biases * 4
    return arguments | {"bias": by_channel(format, biases * 4, UNIT)}, totals


def results(handle, format, arguments, **fields):
    """By algorithm. The Checker holds each of its configurations to `naive`."""
    found = Checker(handle, "ConvBias", format=format, sparse="GROUP", **fields).check(**arguments)
    return {name: result["dst"].ravel() for name, result in found.items()}


@pytest.mark.parametrize("scale", [1, 2**25 + 2**21])
@pytest.mark.parametrize(("format", "groups", "inputs"), SHAPES)
def test_an_extreme_bias_keeps_its_sign_and_size_in_int8(handle, format, groups, inputs, scale):
    arguments, totals = one_pixel(format, groups, inputs, BIASES)
    for name, dst in results(handle, format, arguments | {"dst": ok.QuantizedS8(scale)}).items():
        assert dst.tolist() == np.round(totals / scale).clip(-128, 127).tolist(), name


def test_an_extreme_bias_leaves_its_neighbours_every_unit(handle):
    """Their biases cancel sums that float32 cannot hold."""
    arguments, totals = one_pixel("NHWC", 1, 2049, [LARGEST, *range(-2049 * 127 * 127 - 3, -2049 * 127 * 127 + 4)])
    operator, given = handle.create_operator("ConvBias", format="NHWC", sparse="GROUP"), on(handle, arguments)
    for policy in each_policy(operator, **given, dst=ONE):
        errors = np.abs(operator(**given, dst=ONE).dst.numpy().ravel() - totals.clip(-128, 127))
        assert errors.max() <= (policy.algo == "cudnn"), policy  # cuDNN rounds its sums to float32


@pytest.mark.parametrize("mode", ["IDENTITY", "RELU"])
@pytest.mark.parametrize("z", [0, LARGEST, -LARGEST - 1])
@pytest.mark.parametrize(("format", "groups", "inputs"), SHAPES)
def test_an_int32_result_is_the_whole_total_saturated(handle, format, groups, inputs, z, mode):
    arguments, totals = one_pixel(format, groups, inputs, BIASES)
    for name, dst in results(
        handle, format, arguments | {"z": by_channel(format, [z] * 32, UNIT)}, nonline_mode=mode
    ).items():
        assert dst.tolist() == (totals + z).clip(0 if mode == "RELU" else -LARGEST - 1, LARGEST).tolist(), name


@pytest.mark.parametrize("scale", [0.25, 1024])
def test_a_rescaled_int32_result_saturates(handle, scale):
    arguments, totals = one_pixel("NHWC", 1, 64, BIASES)
    expected = (totals / scale).clip(-LARGEST - 1, LARGEST)
    for dst in results(handle, "NHWC", arguments | {"dst": ok.QuantizedS32(scale)}).values():
        np.testing.assert_allclose(dst, expected, rtol=2**-23, atol=0.625)


def deep(format, inputs, height, width, outputs=4):
    shape = ok.Format[format].shape
    weights = np.int8([-128, 127] * (outputs // 2)).reshape(shape(outputs, 1, 1, 1))
    filter = np.broadcast_to(weights, shape(outputs, inputs, height, width))[None].copy()
    src = np.full(shape(1, inputs, height, width), -128, np.int8)
    totals = -128 * inputs * height * width * weights.ravel().astype(np.int64)
    return {"src": CPU.tensor(src, ONE), "filter": CPU.tensor(filter, ONE)}, totals


@pytest.mark.parametrize("dst", [ok.QuantizedS8(2**25), UNIT, ok.float32], ids=str)
@pytest.mark.parametrize(("format", "inputs"), [("NHWC", 2**17), ("NHWC", 3 << 16), ("NCHW", 3 << 16)])
def test_a_sum_may_outgrow_int32(handle, format, inputs, dst):
    arguments, totals = deep(format, inputs, 1, 1)
    expected = totals if dst == ok.float32 else np.floor(np.abs(totals) / dst.scale + 0.5) * np.sign(totals)
    for name, found in results(handle, format, arguments | {"dst": dst}).items():
        assert found.tolist() == (expected.clip(-LARGEST - 1, LARGEST) if dst == UNIT else expected).tolist(), name


def test_a_depthwise_sum_may_outgrow_int32(cuda_handle):
    arguments, totals = deep("NHWC", 1, 384, 384)
    operator = cuda_handle.create_operator("ConvBias", format="NHWC", sparse="GROUP")
    operator.execution_policy = "depthwise"
    dst = operator(**on(cuda_handle, arguments), dst=ok.float32).dst
    assert dst.numpy().ravel().tolist() == totals.tolist()


@pytest.mark.usefixtures("needs_nvrtc")
@pytest.mark.parametrize(("sizes", "chosen"), [((2**17, 1, 1), "dp4a"), ((1, 384, 384), "depthwise")])
def test_deep_sums_go_to_kernels_that_widen_them(sizes, chosen):
    handle, layouts = OfflineHandle(), {name: x.layout for name, x in deep("NHWC", *sizes)[0].items()}
    operator = handle.create_operator("ConvBias", format="NHWC", sparse="GROUP")
    assert "could overflow its int32" in operator.explain(**layouts)["wgmma"].reason
    assert operator.plan(**layouts).algorithm == chosen
    assert [constants["IS_DEEP"] for constants in handle.kernels.values()] == [True]
