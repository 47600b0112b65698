"""The backward operators against PyTorch's autograd, and after each forward algorithm."""

import re

import numpy as np
import pytest
import torch
from helpers import (
    assert_close,
    backward_arguments,
    each_algorithm,
    floats,
    in_drawn_form,
    ints,
    layer_inputs,
    layer_param,
    normal,
    on,
    qkv,
    reference,
)
from hypothesis import given
from hypothesis import strategies as st
from torch_attention import attention_gradients, to_torch
from torch_layer import layer

import oprkit as ok
from oprkit.testing import load_specs

CASES = [case for case in load_specs() if case.operator is ok.FusedAttnBackward and not case.refused]
# Under a softcap of 3e38 PyTorch's own gradients are NaN. The other names are for `proxy` and `padded` alone.
HALF_CASES = [
    case
    for case in CASES
    if case.tensors["q"].dtype != ok.float32
    and not re.search(r"3e\+38|odd-head|no-heads|misaligned|channels-out", case.name)
]
OWN_KERNELS = ("wgmma", "mma")
CPU = ok.create_handle("cpu")


def naive(name, param):
    operator = CPU.create_operator(name, param)
    operator.execution_policy = "naive"
    return operator


@st.composite
def attention_problems(draw):
    def some(*options):
        return draw(st.sampled_from(options))

    batch, queries, keys, kv_heads, size, value_size = (draw(st.integers(1, most)) for most in (3, 20, 20, 2, 5, 5))
    heads = kv_heads * some(1, 3)
    arrays = {
        "q": floats(batch, queries, heads, size),
        "k": floats(batch, keys, kv_heads, size, seed=1),
        "v": floats(batch, keys, kv_heads, value_size, seed=2),
    }
    arrays = in_drawn_form(draw, arrays)
    bias = some(None, "float", "bool")
    if bias:
        arrays["bias"] = floats(some(1, batch), some(1, heads), some(1, queries), some(1, keys), seed=3)
        arrays["bias"] = arrays["bias"] > -0.5 if bias == "bool" else arrays["bias"]
    for name in ("sinks", "alibi_slopes"):
        if draw(st.booleans()):
            arrays[name] = floats(heads, seed=len(name)) / 4
    param = ok.FusedAttnForward.Param(
        causal=some(False, True),
        alignment=some("BOTTOM_RIGHT", "TOP_LEFT"),
        window_left=some(-1, 0, 4),
        softcap=some(0, 1.5),
        scale=some(None, -0.7),
        bias_type=some("POST_SCALE_BIAS", "PRE_SCALE_BIAS"),
        dropout_prob=some(0, 0.3),
        need_dbias=bias == "float",
        max_seqlen_q=queries,
        max_seqlen_k=keys,
    )
    return param, arrays, draw(st.booleans())


@given(attention_problems())
def test_naive_attention_matches_autograd(problem):
    param, arrays, uses_lse = problem
    backward, results = naive("FusedAttnBackward", param), naive("FusedAttnForward", param)(**arrays)
    if uses_lse:
        arrays = arrays | {"dlse": floats(*results.lse.shape, seed=4)}
    arguments = on(CPU, backward_arguments(backward, arrays, results, floats(*results.out.shape, seed=5)))
    found = backward(**arguments)
    for name, expected in attention_gradients(param, arguments).items():
        assert_close(getattr(found, name), expected, 2e-7)


@st.composite
def layer_problems(draw):
    def some(*options):
        return draw(st.sampled_from(options))

    def flag():
        return draw(st.booleans())

    batch, length, heads, size, is_self = some(1, 3), some(1, 4, 11), some(1, 2, 3), some(2, 3), flag()
    keys, projected = length if is_self else some(1, 5, 10), {part: some(True, True, False) for part in "qkvo"}
    widths = {part: some(4, 5) if projected[part] else size for part in "qkv"}
    if is_self:
        widths = dict.fromkeys("qkv", min(widths.values()))
    sizes = {"q": heads * size, "k": heads * size, "v": heads * some(size, 4), "o": widths["q"]}
    mask, has_bias_kv, add_zero_attn = some(*ok.AttnMaskType), flag(), flag()
    has_mask = mask.name in ("USER_DEFINED_MASK", "CUDNN_STYLE_MASK")
    param = ok.MultiHeadAttnForward.Param(
        num_heads=heads,
        embedding_size=widths["q"],
        k_size=widths["k"],
        v_size=widths["v"],
        **{f"{part}proj_size": sizes[part] * projected[part] for part in "qkvo"},
        **{f"{part}bias": projected[part] and flag() for part in "qkvo"},
        sm_scaler=0.6,
        attn_mask_type=mask,
        tensor_combination_type=ok.TensorCombinationType(has_mask + 2 * has_bias_kv),
        add_zero_attn=add_zero_attn,
        need_weights=flag(),
        reslink=projected["o"] and flag(),
        attn_prob=some(0, 0.3),
        out_prob=some(0, 0.2),
        seed=some(0, 11),
    )
    arrays = layer_inputs(param, batch, length, keys)
    unused = ["keys", "values"] * is_self + ["qkvo_weight_bias"] * (not any(projected.values()))
    arrays = {name: array for name, array in arrays.items() if name not in unused}
    if has_bias_kv:
        arrays |= {f"bias_{part}": floats(1, 1, param.width(part), seed=ord(part)) for part in "kv"}
    if mask.name == "USER_DEFINED_MASK":
        values = floats(*some((), (batch * heads,)), length, keys + has_bias_kv + add_zero_attn)
        arrays["attn_mask"] = np.where(values < -0.8, -np.inf, values)
    elif mask.name == "CUDNN_STYLE_MASK":
        limits = [keys // 2] * length + [keys] * length + [length] * batch + [keys] * batch
        arrays["attn_mask"] = ints(*(some(most, most // 2, 0) for most in limits))
    return param, arrays


@given(layer_problems())
def test_naive_layer_matches_autograd(problem):
    param, arrays = problem
    backward, results = naive("MultiHeadAttnBackward", param), naive("MultiHeadAttnForward", param)(**arrays)
    diff, tensors = floats(*results.out.shape, seed=5), {name: to_torch(x) for name, x in on(CPU, arrays).items()}
    leaves = {name: tensor.requires_grad_() for name, tensor in tensors.items() if name != "attn_mask"}
    out = layer(param, tensors)
    assert_close(results.out, out.detach(), 2e-7)
    arguments = backward_arguments(backward, arrays, results, diff)
    expected = torch.autograd.grad(out, list(leaves.values()), torch.tensor(diff).double())
    for algorithm in each_algorithm(backward, **arguments):
        found = backward(**arguments)
        for name, gradient in zip(leaves, expected, strict=True):
            assert_close(getattr(found, f"d{name}"), gradient, 2e-7 if algorithm == "naive" else 2e-5)


def largest_errors(handle, case, diff):
    """Against float64, by gradient and by algorithm, with "torch" for unfused PyTorch."""
    operator, arguments = handle.create_operator(case.operator, **case.param), case.arguments() | diff
    inputs = {name: value for name, value in arguments.items() if isinstance(value, ok.Tensor)}
    exact = attention_gradients(operator.param, inputs)
    found = {"torch": attention_gradients(operator.param, inputs, getattr(torch, inputs["q"].dtype.name))}
    arguments |= on(handle, inputs)
    for algorithm in (name for name in each_algorithm(operator, **arguments) if name in (*OWN_KERNELS, "padded")):
        results, names = operator(**arguments), operator.param.table_names
        of_tables = {f"dtable{names.index(name)}": x for name, x in (results.dtables or {}).items()}
        found[algorithm] = {name: to_torch(x).numpy() for name, x in (results._asdict() | of_tables).items() if x}
    return {
        (name, algorithm): np.abs(gradient - exact[name]).max(initial=0)
        for algorithm, gradients in found.items()
        for name, gradient in gradients.items()
    }


@pytest.mark.parametrize("case", HALF_CASES, ids=str)
def test_error_is_at_most_twice_that_of_unfused_pytorch(cuda_handle, case):
    # The largest error of a handful of rows is mostly chance, so small cases get more draws.
    like = case.layouts()["diff"]
    others = [
        on(CPU, {"diff": normal(*like.shape, dtype=like.dtype, seed=seed)}) for seed in range(8 * (like.size < 2000))
    ]
    draws = [largest_errors(cuda_handle, case, diff) for diff in [{}, *others]]
    errors = {key: max(draw[key] for draw in draws) for key in draws[0]}
    assert any(algorithm in ("mma", "padded") for _, algorithm in errors)
    for (name, algorithm), error in errors.items():
        # A lone key's gradient is exactly zero in PyTorch, and a difference of two float32 sums here.
        assert error <= max(2 * errors[name, "torch"], 1e-4), (name, algorithm)


def assert_any_pair_agrees(handle, family, param, arrays, tolerance):
    """Returns the pairs that ran."""
    forward, backward = (handle.create_operator(f"{family}{way}", param) for way in ("Forward", "Backward"))
    exact = reference(type(forward), param, **arrays)
    diff = normal(*exact.out.shape, dtype=exact.out.dtype, seed=9)
    expected = reference(type(backward), param, **backward_arguments(backward, arrays, exact, diff))._asdict()
    inputs, pairs = on(handle, arrays), set()
    for first in each_algorithm(forward, **inputs):
        arguments = backward_arguments(backward, inputs, forward(**inputs), handle.tensor(diff))
        for second in each_algorithm(backward, **arguments):
            pairs.add((first, second))
            for name, found in backward(**arguments)._asdict().items():
                if found:
                    actual, wanted = to_torch(found), to_torch(expected[name])
                    assert (actual - wanted).abs().max() <= tolerance * wanted.abs().max(), (first, second, name)
    return pairs


@pytest.mark.parametrize("dropout", [0, 0.25])
def test_any_attention_backward_follows_any_forward(handle, dropout):
    param = ok.FusedAttnForward.Param(causal=True, dropout_prob=dropout)
    arrays = qkv(2, 130, 256) | ({"rng_state": np.array([3, 8])} if dropout else {})
    pairs = assert_any_pair_agrees(handle, "FusedAttn", param, arrays, 2e-3)
    assert len(pairs) == len({first for first, _ in pairs}) * len({second for _, second in pairs}) >= 4


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"attn_prob": 0.2, "out_prob": 0.1, "reslink": True},
        {"need_weights": True, "attn_mask_type": "DEFAULT_MASK"},
    ],
    ids=["plain", "dropout", "weights"],
)
def test_any_layer_backward_follows_any_forward(handle, changes):
    param = layer_param(128, **changes)
    arrays = layer_inputs(param, 2, 70, 128, ok.float16)
    arrays |= {"rng_state": np.array([3, 8])} if param.has_dropout else {}
    assert {("proxy", "fused"), ("proxy", "proxy")} <= assert_any_pair_agrees(
        handle, "MultiHeadAttn", param, arrays, 3e-3
    )
