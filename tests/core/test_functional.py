"""The operators as plain functions."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import assert_close, decode_inputs, layer_inputs, layer_param, normal, qkv, reference

import oprkit as ok
from oprkit import functional
from oprkit.testing.pytest_plugin import handle_for


@pytest.fixture(params=["numpy", "torch-cpu", "torch-cuda", "cupy-cuda"])
def convert(request):
    library, _, device = request.param.partition("-")
    handle = handle_for(device or "cpu")
    if library == "cupy":
        return pytest.importorskip("cupy").array
    return np.array if library == "numpy" else lambda x: torch.tensor(x, device=str(handle.device))


def converted(convert, arrays):
    return {name: convert(array) for name, array in arrays.items()}


def host(array, like):
    assert type(array) is type(like)
    if isinstance(array, torch.Tensor):
        return array.cpu().numpy()
    return array if isinstance(array, np.ndarray) else array.get()


def test_attention_returns_new_arrays_of_the_callers_kind(convert):
    problems = [{name: scale * x for name, x in qkv().items()} for scale in (1, 2, -1)]
    inputs = [converted(convert, each) for each in problems]
    results = [functional.attention(**each, causal=True, return_lse=True) for each in inputs]
    for arrays, (out, lse) in zip(problems, results, strict=True):
        expected = reference(param=ok.FusedAttnForward.Param(causal=True), **arrays)
        assert_close(host(out, inputs[0]["q"]), expected.out)
        assert_close(host(lse, inputs[0]["q"]), expected.lse)


def test_decoding_appends_to_a_quantised_cache(convert):
    arrays = decode_inputs([40, 7], page=16)
    arrays |= {name: (arrays[name] * 30).astype(np.int8) for name in ("k_cache", "v_cache")}
    given, cpu = converted(convert, arrays), ok.create_handle("cpu")
    out = functional.decode_attention(**given, k_scale=0.03, v_scale=0.03)
    caches = {name: cpu.tensor(arrays[name], ok.QuantizedS8(0.03)) for name in ("k_cache", "v_cache")}
    assert_close(host(out, given["q"]), reference("DecodeAttn", **arrays | caches).out)
    np.testing.assert_array_equal(host(given["k_cache"], given["q"]), arrays["k_cache"])


def test_the_layer_takes_a_param_or_its_fields(convert):
    param = layer_param(need_weights=True, attn_prob=0.5, training=False)
    arrays = layer_inputs(param)
    given, expected = converted(convert, arrays), reference("MultiHeadAttn", param, **arrays)
    out, weights = functional.multi_head_attention(**given, param=param)
    assert_close(host(weights, given["queries"]), expected.attn_weight, 1e-5)
    alone = functional.multi_head_attention(**given, **param.changed_fields() | {"need_weights": False})
    for each in (out, alone):
        assert_close(host(each, given["queries"]), expected.out, 1e-5)


def test_int8_convolution_and_relayout(convert):
    src, filter = ((30 * normal(*shape)).astype(np.int8) for shape in ((2, 6, 9, 9), (8, 6, 3, 3)))
    bias, scales = np.arange(8, dtype=np.int32).reshape(1, 8, 1, 1) * 900, np.linspace(0.01, 0.02, 8, dtype=np.float32)
    sums = torch.conv2d(*(torch.tensor(x).double() for x in (src, filter, bias.ravel())), (2, 1), 1).numpy()
    expected = np.maximum(sums * 0.02 * scales[:, None, None], 0)
    given = converted(convert, {"src": src, "filter": filter, "bias": bias, "filter_scale": scales})
    options = {"stride": (2, 1), "padding": 1, "nonline_mode": "relu", "src_scale": 0.02}
    real_bias = convert(bias.astype(np.float32) * 0.02 * scales[:, None, None])
    assert_close(host(functional.conv_bias(**given | {"bias": real_bias}, **options), given["src"]), expected, 1e-5)
    steps = host(functional.conv_bias(**given, **options, dst_scale=0.1), given["src"])
    assert steps.dtype == np.int8
    assert np.abs(steps - np.minimum(expected / 0.1, 127)).max() < 1
    blocked = functional.relayout(given["src"], "NCHW_NCHW4")
    np.testing.assert_array_equal(host(functional.relayout(blocked, "NCHW4_NCHW", oc=6), given["src"]), src)


def test_run_takes_any_operator(convert):
    a, b = convert(normal(3, 8)), convert(normal(8, 2))
    product = host(functional.run("MatrixMul", a, b, c=ok.float32)["c"], a)
    assert_close(product, normal(3, 8).astype(np.float64) @ normal(8, 2), 1e-6)
    assert_close(host(functional.run("Softmax", src=a, axis=0)["dst"], a).sum(0), np.ones(8))


def test_a_tensor_gives_a_tensor_that_keeps_its_scale(handle):
    src = handle.tensor(np.full((1, 4, 3, 3), 10, np.int8), ok.QuantizedS8(0.1))
    dst = functional.conv_bias(src, src, dst_scale=0.5)
    assert (dst.dtype, dst.numpy().item()) == (ok.QuantizedS8(0.5), 72)


def test_the_shared_handle_steers_the_functions(monkeypatch):
    arrays = qkv()
    expected = functional.attention(**arrays)
    monkeypatch.setattr(functional.shared_handle("cpu"), "negative_attr", ok.Attribute.NAIVE)
    with pytest.raises(ok.NoAlgorithmError):
        functional.attention(**arrays)
    monkeypatch.undo()
    with ThreadPoolExecutor(4) as pool:
        assert all(
            np.array_equal(out, expected) for out in pool.map(lambda _: functional.attention(**arrays), range(20))
        )


def test_mistakes_are_named():
    q = torch.ones(1, 2, 1, 8)
    with pytest.raises(ok.ArgumentError, match="k requires grad"):
        functional.attention(q, q.clone().requires_grad_(), q)
    with pytest.raises(ok.ArgumentTypeError, match="a list is not"):
        functional.attention([1], q, q)
    with pytest.raises(ok.ArgumentTypeError, match="float64 is not supported"):
        functional.attention(q.double(), q, q)
    with pytest.raises(ok.ArgumentError, match="src is int8, so it needs src_scale"):
        functional.conv_bias(q.char(), q.char())
    with pytest.raises(ok.ArgumentTypeError, match="did you mean 'axis'"):
        functional.run("Softmax", q, axes=1)
