"""Logits so large that float32 rounds them by more than a weight's precision."""

import numpy as np
import pytest
import torch
from helpers import assert_close, backward_arguments, decode_inputs, each_policy, normal, on, qkv, reference
from recording_gpu import RecordingGpu

import oprkit as ok
from oprkit.testing import Checker

OWN_KERNELS = ("wgmma", "mma", "split_kv")


def results_of(operator, arrays, algorithms=OWN_KERNELS):
    inputs = on(operator.handle, arrays)
    found = {str(each): operator(**inputs) for each in each_policy(operator, **inputs) if each.algo in algorithms}
    assert found
    return found


def gradients_of(handle, arrays, diff, **fields):
    """By backward algorithm, after the heuristic's forward pass, as float64."""
    forward = handle.create_operator("FusedAttn", **fields)(**on(handle, arrays))
    backward = handle.create_operator("FusedAttnBackward", **fields)
    found = results_of(backward, backward_arguments(backward, arrays, forward, diff))
    return {label: as_float64(result) for label, result in found.items()}


def as_float64(result):
    return [each.numpy().astype(np.float64) for each in result[:3]]


def exact_gradients(arrays, diff):
    wide = {name: array.astype(np.float32) for name, array in arrays.items()}
    forward = reference(**wide)
    return as_float64(
        reference("FusedAttnBackward", diff=diff.astype(np.float32), **wide, out=forward.out, lse=forward.lse)
    )


def torch_gradients(arrays, diff, dtype, causal, backend):
    def as_torch(array):
        return torch.tensor(array.astype(np.float32), device="cuda").to(dtype).transpose(1, 2)

    leaves = [as_torch(arrays[name]).requires_grad_() for name in "qkv"]
    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
        out = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=causal)
    return [each.transpose(1, 2).double().cpu().numpy() for each in torch.autograd.grad(out, leaves, as_torch(diff))]


@pytest.mark.parametrize("masked", [False, True], ids=["plain", "masked"])
@pytest.mark.parametrize(
    ("dtype", "value"), [(ok.bfloat16, 133120), (ok.bfloat16, 3e15), (ok.float16, 60000), (ok.float16, 250)], ids=str
)
@pytest.mark.parametrize(("keys", "size", "sign"), [(4, 64, 1), (300, 128, 1), (300, 128, -1)])
def test_huge_equal_logits_give_the_mean_of_v_and_share_its_gradient(
    cuda_handle, keys, size, sign, dtype, value, masked
):
    arrays, diff = qkv(1, 4, keys, 1, size, dtype), normal(1, 4, 1, size, dtype=dtype)
    arrays["q"][...], arrays["k"][...] = value, sign * value
    arrays |= {"bias": np.ones((4, keys), bool)} if masked else {}
    mean = arrays["v"].astype(np.float64).mean(1, keepdims=True)
    for result in results_of(cuda_handle.create_operator("FusedAttn"), arrays, (*OWN_KERNELS, "proxy")).values():
        assert_close(result.out, np.broadcast_to(mean, diff.shape), 8e-3)
    share = np.broadcast_to(diff.astype(np.float64).sum(1, keepdims=True), arrays["v"].shape)
    for _, _, dv in gradients_of(cuda_handle, arrays, diff).values():
        assert_close(dv * keys, share, 2e-2)


@pytest.mark.parametrize("value", [133120, 3e15])
def test_decoding_huge_equal_logits_gives_the_mean_of_v(cuda_handle, value):
    arrays = decode_inputs([700], appended=False, heads=2, size=128, dtype=ok.bfloat16)
    arrays["q"][...] = arrays["k_cache"][...] = value
    for result in results_of(cuda_handle.create_operator("DecodeAttn"), arrays, (*OWN_KERNELS, "proxy")).values():
        assert_close(result.out.numpy()[:, 0], arrays["v_cache"][:, :700].astype(np.float64).mean(1), 2e-3)


@pytest.mark.parametrize("factor", [1e3, 1e5, 1e6, 1e10])
@pytest.mark.parametrize(("tokens", "size"), [(96, 64), (96, 128), (400, 128), (96, 256)])
def test_gradients_under_large_keys_are_no_worse_than_torchs_fused_ones(cuda_handle, tokens, size, factor):
    arrays, diff = qkv(2, tokens, tokens, 4, size, ok.bfloat16), normal(2, tokens, 4, size, dtype=ok.bfloat16)
    arrays["k"] = (arrays["k"].astype(np.float32) * factor).astype(ok.bfloat16.storage)
    exact = torch_gradients(arrays, diff, torch.float64, True, "MATH")

    def errors(gradients):
        """Without the four worst rows: a single near tie of two keys can outweigh all the rest, in any kernel."""
        by_row = (np.sort(np.linalg.norm(a - b, axis=-1), None) for a, b in zip(gradients, exact, strict=True))
        return np.nan_to_num([np.linalg.norm(each[:-4]) for each in by_row], nan=np.inf)

    backends = ("FLASH_ATTENTION", "EFFICIENT_ATTENTION")
    of_torch = np.min([errors(torch_gradients(arrays, diff, torch.bfloat16, True, each)) for each in backends], 0)
    for label, gradients in gradients_of(cuda_handle, arrays, diff, causal=True).items():
        assert all(np.isfinite(each).all() for each in gradients), label
        # dq and dk are then rounding noise times the keys, so that of two equally good kernels differs by chance.
        assert (errors(gradients) <= of_torch * [2, 2, 1.05]).all(), (label, errors(gradients), of_torch)
        assert_close(gradients[2], exact[2], 2e-2)


@pytest.mark.parametrize("size", [64, 128])
def test_rows_of_large_logits_change_no_bit_of_the_others(cuda_handle, size):
    arrays, diff = qkv(1, 300, 700, 2, size, ok.bfloat16), normal(1, 300, 2, size, dtype=ok.bfloat16)
    mixed = arrays | {"q": arrays["q"].copy()}
    mixed["q"][:, ::7] *= 2.0**20
    others, operator = np.arange(300) % 7 != 0, cuda_handle.create_operator("FusedAttn")
    plain = results_of(operator, arrays)
    for label, result in results_of(operator, mixed).items():
        assert result.out.numpy()[:, others].tobytes() == plain[label].out.numpy()[:, others].tobytes(), label
        assert_close(result.out, reference(**mixed).out, 1e-2)
    plain = gradients_of(cuda_handle, arrays, diff)
    expected = exact_gradients(mixed, diff)
    for label, (dq, _, dv) in gradients_of(cuda_handle, mixed, diff).items():
        assert label == "wgmma (unordered)" or (dq[:, others] == plain[label][0][:, others]).all(), label
        assert_close(dv, expected[2], 2e-2)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("shift", [-3000, -515, 505, 3000])
def test_a_large_term_that_all_keys_share_changes_nothing(cuda_handle, size, shift):
    """As a bias on the keys gives in some models' first layer. Near 512, rows and blocks fall on both sides of it."""
    arrays, diff = qkv(1, 200, 500, 2, size), normal(1, 200, 2, size)
    arrays["q"][..., 0], arrays["k"][..., 0] = 8, 0
    arrays["q"][..., 1:] *= 3
    shifted = arrays | {"k": arrays["k"].copy()}
    shifted["k"][..., 0] = shift * size**0.5 / 8
    for result in results_of(cuda_handle.create_operator("FusedAttn"), shifted).values():
        assert_close(result.out, reference(**arrays).out, 8e-3)
    expected = exact_gradients(arrays, diff)
    for _, dk, dv in gradients_of(cuda_handle, shifted, diff).values():
        assert_close(dk, expected[1], 3e-2)
        assert_close(dv, expected[2], 1e-2)


@pytest.mark.parametrize("unwanted", [("dq",), ("dq", "dk")], ids="-".join)
def test_huge_logits_share_the_gradient_of_v_when_dq_is_not_wanted(cuda_handle, unwanted):
    arrays, diff = qkv(1, 4, 4, 1, 64, ok.bfloat16), normal(1, 4, 1, 64, dtype=ok.bfloat16)
    arrays["q"][...] = arrays["k"][...] = 133120
    forward = cuda_handle.create_operator("FusedAttn")(**on(cuda_handle, arrays))
    backward = cuda_handle.create_operator("FusedAttnBackward")
    inputs = on(cuda_handle, backward_arguments(backward, arrays, forward, diff)) | dict.fromkeys(unwanted)
    for backward.execution_policy in ("wgmma", "mma") if cuda_handle.gpu.sm == 90 else ("mma",):
        share = np.broadcast_to(diff.astype(np.float64).mean(1, keepdims=True), diff.shape)
        assert_close(backward(**inputs).dv, share, 2e-2)


def test_a_large_lse_that_spans_other_keys_too_is_left_as_it_is(cuda_handle):
    """As in ring attention, where each call has some of the keys."""
    arrays, diff = qkv(1, 200, 400, 2, 64), normal(1, 200, 2, 64)
    arrays["q"][..., 0], arrays["k"][..., 0] = 8, 3000
    forward = cuda_handle.create_operator("FusedAttn")(**on(cuda_handle, arrays))
    half = arrays | {name: arrays[name][:, :200].copy() for name in "kv"}
    backward = cuda_handle.create_operator("FusedAttnBackward")
    for result in results_of(backward, backward_arguments(backward, half, forward, diff)).values():
        assert_close(result.dv, exact_gradients(arrays, diff)[2][:, :200], 1e-2)


@pytest.mark.parametrize("dtype", [ok.float16, ok.bfloat16], ids=str)
def test_hugely_negative_logits_beside_ordinary_ones_weigh_nothing(cuda_handle, dtype):
    arrays = qkv(1, 100, 600, 2, 64, dtype)
    arrays["q"][..., 0], arrays["k"][..., 0] = 60000 - 300 * np.arange(100)[:, None], 0
    arrays["k"][:, 300:, :, 0] = -60000
    seen = {name: x[:, :300] for name, x in arrays.items()}
    for result in results_of(cuda_handle.create_operator("FusedAttn"), arrays).values():
        assert_close(result.out, reference(**seen).out, 1e-2)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("every", [1, 3, 97])
def test_large_rows_among_more_tiles_than_the_gpu_has_blocks(cuda_handle, every, causal):
    arrays = qkv(1, 600, 600, 200, 64, ok.bfloat16)
    arrays["q"][:, ::50, ::every] *= 2.0**30
    operator = cuda_handle.create_operator("FusedAttn", causal=causal)
    q, k, v = (torch.tensor(x.astype(np.float32), device="cuda").double().transpose(1, 2) for x in arrays.values())
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2)
    for result in results_of(operator, arrays).values():
        assert (torch.from_dlpack(result.out) - expected).abs().max() < 2e-2


@pytest.mark.parametrize("algorithm", ["wgmma", "mma"])
@pytest.mark.parametrize("outlier", [0, -300, 300, -6e4])
def test_a_softcap_bends_a_few_far_scores_among_near_ones(hopper, algorithm, outlier):
    arrays = qkv(1, 300, 500, 2, 128)
    arrays["q"][..., 0], arrays["k"][:, 7::90, :, 0] = 2, outlier
    arrays["v"][:, 7::90] *= 20
    Checker(hopper, "FusedAttn", softcap=3, scale=0.01, causal=True).check(algorithm, **arrays)


@pytest.mark.parametrize(("size", "tiling"), [(64, "192x96"), (128, "192x64"), (256, "128x64")])
def test_the_released_tilings_for_a_softcap_can_be_pinned(monkeypatch, size, tiling):
    operator, layout = (
        RecordingGpu(monkeypatch).create_operator("FusedAttn", softcap=50),
        ok.TensorLayout((1, 99, 2, size), ok.float16),
    )
    operator.execution_policy = ok.ExecutionPolicy("wgmma", config=tiling)
    assert str(operator.plan(layout, layout, layout).config) == tiling
