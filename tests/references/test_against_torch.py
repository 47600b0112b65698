"""`naive` against PyTorch in float64, and the 16-bit kernels against PyTorch's own rounding."""

import numpy as np
import pytest
import torch
from helpers import (
    assert_close,
    each_algorithm,
    layer_inputs,
    layer_param,
    normal,
    on_keeping_views,
    qkv,
    reference,
    tensors_of,
)
from torch_attention import attention, to_torch
from torch_decode import append_to_slots, decode

import oprkit as ok
from oprkit.testing import load_specs

IN_TORCH = {ok.FusedAttnForward: attention, ok.DecodeAttn: decode}
CASES = [case for case in load_specs() if case.operator in IN_TORCH and not case.refused]
HALF_CASES = [case for case in CASES if case.tensors["q"].dtype != ok.float32]
SLOT_CASES = [case for case in load_specs() if case.tensors.get("slots") and not case.refused]


def out_dtype(case):
    return case.operator(ok.create_handle("cpu"), **case.param).deduce_layout(**case.layouts())["out"].dtype


@pytest.mark.parametrize("case", CASES, ids=str)
def test_naive_is_the_float64_result_rounded_once(case):
    param, inputs = case.operator.Param(**case.param), tensors_of(case)
    out, lse, caches = IN_TORCH[case.operator](param, inputs)
    result = reference(case.operator, param, **inputs, out=out_dtype(case))
    half_a_unit = {ok.float32: 2.0**-23, ok.float16: 2.0**-11, ok.bfloat16: 2.0**-8}[result.out.dtype]
    np.testing.assert_allclose(result.out.numpy().astype(np.float64), out, rtol=1.01 * half_a_unit, atol=1e-7)
    np.testing.assert_allclose(result.lse.numpy(), lse, rtol=1e-6, atol=1e-7)
    for name, cache in caches.items():
        np.testing.assert_array_equal(to_torch(inputs[name]), cache)


@pytest.mark.parametrize("case", HALF_CASES, ids=str)
def test_error_is_at_most_twice_that_of_unfused_pytorch(cuda_handle, case):
    operator, inputs = cuda_handle.create_operator(case.operator, **case.param), tensors_of(case)
    exact, *_ = IN_TORCH[case.operator](operator.param, inputs)
    unfused, *_ = IN_TORCH[case.operator](operator.param, inputs, getattr(torch, out_dtype(case).name))
    arguments = case.arguments() | on_keeping_views(operator, inputs)
    for name in each_algorithm(operator, **arguments):
        first_call = cuda_handle.create_operator(case.operator, operator.param)  # as dropout counts calls
        first_call.execution_policy = name
        errors = np.abs(first_call(**arguments).out.numpy().astype(np.float64) - exact)
        assert errors.max(initial=0) <= 2 * np.abs(unfused - exact).max(initial=0), name


@pytest.mark.parametrize("case", SLOT_CASES, ids=str)
def test_naive_fills_slots_as_pytorch_does(case):
    param, inputs = case.operator.Param(**case.param), tensors_of(case)
    out, caches = append_to_slots(param, inputs)
    result = reference(case.operator, param, **inputs)
    np.testing.assert_array_equal(result.out and to_torch(result.out), out)
    for name, cache in caches.items():
        np.testing.assert_array_equal(to_torch(inputs[name]), cache)


@pytest.mark.parametrize("cut", [0, 5, 13])
def test_naive_merges_two_parts_into_attention_over_all_keys(cut):
    arrays = qkv(queries=9, keys=13, size=8, dtype=ok.float32)
    q, k, v = (torch.tensor(arrays[name]).double().transpose(1, 2) for name in "qkv")
    a, b = (reference(q=arrays["q"], k=arrays["k"][:, keys], v=arrays["v"][:, keys]) for keys in np.s_[:cut, cut:])
    merged = reference("MergeAttn", out_a=a.out, lse_a=a.lse, out_b=b.out, lse_b=b.lse)
    assert_close(merged.out, torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2), 1e-6)
    assert_close(merged.lse, (q @ k.mT * 8**-0.5).logsumexp(-1), 1e-6)


@pytest.mark.parametrize("causal", [False, True])
def test_naive_matches_scaled_dot_product_attention(causal):
    arrays = qkv(queries=9, keys=13, heads=2, size=8, dtype=ok.float32) | {"q": normal(2, 9, 6, 8, dtype=ok.float32)}
    mask = None if causal else normal(6, 9, 13, dtype=ok.float32)
    q, k, v = (torch.tensor(arrays[name]).double().transpose(1, 2) for name in "qkv")
    expected = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, attn_mask=None if causal else torch.tensor(mask).double(), is_causal=causal, enable_gqa=True
    )
    param = ok.FusedAttnForward.Param(causal=causal, alignment="TOP_LEFT")
    assert_close(reference(param=param, **arrays, bias=mask).out, expected.transpose(1, 2), 1e-6)


@pytest.mark.parametrize("mask_type", ["NO_MASK", "DEFAULT_MASK", "CUDNN_STYLE_MASK"])
def test_naive_layer_matches_the_module_with_appended_keys(mask_type):
    param = layer_param(
        8, attn_mask_type=mask_type, tensor_combination_type="ALL", add_zero_attn=True, need_weights=True
    )
    arrays = layer_inputs(param) | {
        name: normal(1, 1, 8, dtype=ok.float32, seed=ord(name[-1])) for name in ("bias_k", "bias_v")
    }
    module = torch.nn.MultiheadAttention(8, 2, add_bias_kv=True, add_zero_attn=True, batch_first=True)
    matrices, biases = torch.tensor(arrays["qkvo_weight_bias"]).split([4 * 64, 4 * 8])
    matrices = matrices.view(4, 8, 8).mT
    state = {"in_proj_weight": matrices[:3].flatten(0, 1), "in_proj_bias": biases[:24], "out_proj.weight": matrices[3]}
    state |= {"out_proj.bias": biases[24:], **{name: torch.tensor(arrays[name]) for name in ("bias_k", "bias_v")}}
    module.load_state_dict(state)
    masks = {}
    if mask_type == "DEFAULT_MASK":
        masks["attn_mask"] = torch.ones(5, 7, dtype=torch.bool).triu(1)
    elif mask_type == "CUDNN_STYLE_MASK":
        masks["key_padding_mask"] = torch.arange(7) >= torch.tensor([[3], [7]])
        arrays["attn_mask"] = np.array([0] * 5 + [7] * 5 + [5, 5, 3, 7], np.int32)
    with torch.no_grad():
        data = (torch.tensor(arrays[name]) for name in ("queries", "keys", "values"))
        out, weights = module(*data, **masks, average_attn_weights=False)
    result = reference("MultiHeadAttnForward", param, **arrays)
    assert_close(result.out, out, 1e-5)
    assert_close(result.attn_weight, weights.flatten(0, 1), 1e-6)


def test_naive_softmax_and_matrix_product_match():
    x, w = normal(3, 4, 5, dtype=ok.float32), normal(5, 2, dtype=ok.float32)
    assert_close(reference("Softmax", ok.SoftmaxForward.Param(axis=1), src=x).dst, torch.tensor(x).softmax(1), 1e-6)
    expected = torch.nn.functional.linear(torch.tensor(x), torch.tensor(w).T, torch.tensor(w[0]))
    assert_close(reference("MatrixMul", a=x, b=w, bias=w[0]).c, expected, 1e-5)
