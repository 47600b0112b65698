"""`naive` of the quantised operators, against ONNX Runtime. They round ties differently, so a step may lie between."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import reference

import oprkit as ok

CPU, SEEDS = ok.create_handle("cpu"), pytest.mark.parametrize("seed", range(12))


def run_node(op_type, inputs, domain="", **attributes):
    constants = [onnx.numpy_helper.from_array(np.asarray(x), f"x{i}") for i, x in enumerate(inputs)]
    node = onnx.helper.make_node(op_type, [each.name for each in constants], ["y"], domain=domain, **attributes)
    graph = onnx.helper.make_graph([node], "node", [], [onnx.ValueInfoProto(name="y")], constants)
    opsets = [onnx.helper.make_opsetid("", 19), onnx.helper.make_opsetid("com.microsoft", 1)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {})[0]


def draw_dtype(rng, seed, scale):
    shift = int(rng.integers(-60, 60))
    return ok.Quantized8Asymm(scale, 128 + shift) if seed % 2 else ok.QuantizedS8(scale, shift)


def draw(rng, dtype, *shape):
    return CPU.tensor(rng.integers(0, 256, shape, np.uint8).view(dtype.storage), dtype)


def numbers(dtype):
    return np.float32(dtype.scale), dtype.storage.type(dtype.zero_point)


def assert_within_a_step(ours, theirs):
    errors = np.abs(ours.numpy().astype(int) - theirs)
    assert ours.shape == theirs.shape and errors.max() <= 1 and errors.mean() < 0.02 and len(np.unique(theirs)) > 9


@SEEDS
def test_convolution(seed):
    rng = np.random.default_rng(seed)
    groups, (taps, stride, dilation), pads = (
        1 + seed % 3,
        rng.integers(1, 4, (3, 2)).tolist(),
        rng.integers(0, 4, 4).tolist(),
    )
    src, dst = draw(rng, draw_dtype(rng, seed, 0.02), 2, 5 * groups, 9, 10), draw_dtype(rng, seed, 0.11)
    # Without VNNI, the runtime adds pairs of products in 16 bits.
    filter = rng.integers(-63, 64, (4 * groups, 5, *taps), np.int8)
    scales, bias = (
        rng.uniform(0.005, 0.02, len(filter)).astype(np.float32),
        rng.integers(-9999, 9999, len(filter), np.int32),
    )
    inputs = [src.numpy(), *numbers(src.dtype), filter, scales, np.zeros(len(filter), np.int8), *numbers(dst), bias]
    theirs = run_node("QLinearConv", inputs, group=groups, pads=pads, strides=stride, dilations=dilation)
    param = ok.ConvBiasForward.Param(
        0, 0, "GROUP", "NCHW", *pads[:2], *stride, *dilation, pad_bottom=pads[2], pad_right=pads[3]
    )
    constants = {
        "filter": CPU.tensor(filter.reshape(groups, 4, *filter.shape[1:]), ok.QuantizedS8(1)),
        "bias": CPU.tensor(bias.reshape(1, -1, 1, 1), ok.QuantizedS32(0.02)),
    }
    assert_within_a_step(reference("ConvBias", param, src=src, **constants, filter_scale=scales, dst=dst).dst, theirs)


@SEEDS
def test_add(seed):
    rng = np.random.default_rng(seed)
    a, b = (draw(rng, draw_dtype(rng, seed, rng.uniform(0.02, 0.1)), *shape) for shape in ((9, 70), (70,)))
    dst = draw_dtype(rng, seed, 0.13)
    theirs = run_node(
        "QLinearAdd", [a.numpy(), *numbers(a.dtype), b.numpy(), *numbers(b.dtype), *numbers(dst)], "com.microsoft"
    )
    assert_within_a_step(reference("Add", a=a, b=b, dst=dst).dst, theirs)


@SEEDS
def test_quantising_and_dequantising(seed):
    rng = np.random.default_rng(seed)
    values, dtype = rng.normal(0, 3, 999).astype(np.float32), draw_dtype(rng, seed, 0.037)
    stored = reference("TypeCvt", src=values, dst=dtype).dst
    assert_within_a_step(stored, run_node("QuantizeLinear", [values, *numbers(dtype)]))
    real = reference("TypeCvt", src=stored, dst=ok.float32).dst.numpy()
    np.testing.assert_array_equal(real, run_node("DequantizeLinear", [stored.numpy(), *numbers(dtype)]))


@SEEDS
@pytest.mark.parametrize("mode", ok.PoolingMode)
def test_pooling(seed, mode):
    rng = np.random.default_rng(seed)
    window, stride = rng.integers(2, 5, 2).tolist(), rng.integers(1, 4, 2).tolist()
    pads, src = rng.integers(0, window * 2).tolist(), draw(rng, draw_dtype(rng, seed, 0.1), 2, 6, 11, 12)
    geometry, dst = {"kernel_shape": window, "strides": stride, "pads": pads}, src.dtype
    if mode is ok.PoolingMode.MAX:
        theirs = run_node("MaxPool", [src.numpy()], **geometry)
    else:
        real, dst = (
            run_node("DequantizeLinear", [src.numpy(), *numbers(src.dtype)]),
            draw_dtype(rng, seed + seed // 6, 0.0713),
        )
        means = run_node("AveragePool", [real], **geometry, count_include_pad=mode is ok.PoolingMode.AVERAGE)
        theirs = run_node("QuantizeLinear", [means, *numbers(dst)])
    param = ok.PoolingForward.Param(mode, *pads[:2], *stride, *window, pad_bottom=pads[2], pad_right=pads[3])
    assert_within_a_step(reference("Pooling", param, src=src, dst=dst).dst, theirs)


def test_an_average_in_one_dtype_rounds_stored_values_away_from_zero():
    src = CPU.tensor(np.uint8([[[[1, 2, 200, 201]]]]), ok.Quantized8Asymm(0.3, 128))
    assert reference(
        "Pooling", ok.PoolingForward.Param("AVERAGE", window_h=1), src=src
    ).dst.numpy().ravel().tolist() == [2, 201]


@pytest.mark.parametrize("name", ["relu6", "silu", "gelu"])
def test_nonlinearities_match_pytorch(name):
    values, param = np.linspace(-9, 9, 999, dtype=np.float32), ok.ConvBiasForward.Param(name.upper())
    ours = reference("ConvBias", param, src=values.reshape(1, 1, 1, -1), filter=np.ones((1, 1, 1, 1), np.float32)).dst
    theirs = getattr(torch.nn.functional, name)(torch.tensor(values).double())
    np.testing.assert_allclose(ours.numpy().ravel(), theirs, rtol=1e-6, atol=1e-12)
