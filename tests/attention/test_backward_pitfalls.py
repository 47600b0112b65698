"""Inputs whose gradients other attention libraries have got wrong. Each runs on every algorithm that takes it."""

import numpy as np
import pytest
from helpers import assert_close, backward_arguments, ints, layer_inputs, layer_param, normal, on, qkv, reference

import oprkit as ok
from oprkit.testing import Checker


def gradients_by_algorithm(handle, param=None, diff=None, family="FusedAttn", tolerance=None, **arrays):
    """Each algorithm's gradients as float64, once the Checker has passed them."""
    backward = handle.create_operator(f"{family}Backward", **param or {})
    results = reference(f"{family}Forward", backward.param, **arrays)
    diff = normal(*results.out.shape, dtype=results.out.dtype, seed=9) if diff is None else diff
    checker = Checker(handle, type(backward), backward.param, tolerance=tolerance)
    found = checker.check(**backward_arguments(backward, arrays, results, diff))
    return {key: {name: values.astype(np.float64) for name, values in each.items()} for key, each in found.items()}


def differentiate(*arguments, **keywords):
    return list(gradients_by_algorithm(*arguments, **keywords).values())


def all_finite(gradients):
    return all(np.isfinite(values).all() for values in gradients.values())


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("dtype", [ok.float32, ok.float16], ids=str)
@pytest.mark.parametrize("hidden", [np.s_[:, 2], np.s_[1::2]], ids=["one-query", "one-head"])
def test_fully_masked_rows_leave_every_gradient_finite(handle, dtype, hidden, need_weights):
    param = layer_param(
        attn_mask_type="USER_DEFINED_MASK", tensor_combination_type="ONLY_MASK", need_weights=need_weights
    )
    arrays = layer_inputs(param, dtype=dtype) | {"attn_mask": np.zeros((4, 5, 7), dtype.storage)}
    arrays["attn_mask"][hidden] = -np.inf
    for gradients in differentiate(handle, vars(param), family="MultiHeadAttn", tolerance=8e-3, **arrays):
        assert all_finite(gradients)
        assert hidden != np.s_[:, 2] or not gradients["dqueries"][:, 2].any()


@pytest.mark.parametrize("mask", ["none", "all-true", "causal"])
@pytest.mark.parametrize(
    ("size", "queries", "keys"),
    [(64, 150, 192), (64, 64, 197), (64, 96, 224), (64, 64, 128), (128, 192, 192), (128, 192, 384), (256, 150, 160)],
)
def test_low_logits_keep_tile_padding_out_of_the_exponential(handle, size, queries, keys, mask):
    arrays = qkv(1, queries, keys, size=size, dtype=ok.bfloat16)
    # Half of the channels lower every logit by 120. The others still tell the keys apart.
    arrays["q"][..., ::2], arrays["k"][..., ::2] = 240 / size**0.5, -1
    if mask == "all-true":
        arrays["bias"] = np.ones((queries, keys), bool)
    assert (reference(**arrays).lse.numpy() < -110).all()
    for gradients in differentiate(handle, {"causal": mask == "causal"}, **arrays):
        assert all_finite(gradients)


@pytest.mark.parametrize("size", [64, 256])
def test_packed_tokens_without_partners_get_zero_gradients(handle, size):
    arrays = {name: array[0] for name, array in qkv(1, 9, 10, size=size).items()}
    for gradients in differentiate(handle, **arrays, cu_seqlens_q=ints(0, 0, 9, 9), cu_seqlens_k=ints(0, 6, 6, 10)):
        assert not any(values.any() for values in gradients.values())


def test_a_learned_bias_gets_its_gradient_summed_over_the_batch(handle):
    arrays, bias, param = qkv(3, 43, 43, heads=4), normal(1, 4, 43, 43), {"need_dbias": True}
    (by_sequence, *_) = differentiate(ok.create_handle("cpu"), param, **arrays, bias=bias.repeat(3, 0))
    for gradients in differentiate(handle, param, **arrays, bias=bias):
        assert_close(gradients["dbias"], by_sequence["dbias"].sum(0, keepdims=True), 6e-3)


@pytest.mark.parametrize("form", ["of-a-sum", "heads-outside", "transposed"])
def test_strides_of_diff_do_not_matter(handle, form):
    arrays, dense = qkv(2, 128, 256), normal(2, 128, 2, 64)
    diff = {
        "of-a-sum": np.broadcast_to(np.float16(1), dense.shape),
        "heads-outside": dense.swapaxes(1, 2).copy().swapaxes(1, 2),
        "transposed": np.asfortranarray(dense),
    }[form]
    from_copy = gradients_by_algorithm(handle, diff=np.ascontiguousarray(diff), **arrays)
    from_copy["padded"] = next(iter(from_copy.values()))  # which copies for the first
    for algorithm, gradients in gradients_by_algorithm(handle, diff=diff, **arrays).items():
        expected = from_copy[algorithm]
        for name in gradients:
            assert_close(gradients[name], expected[name], 1e-3)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("size", [64, 128])
def test_nan_in_padding_never_reaches_the_gradients(handle, size, causal):
    arrays, lengths = qkv(3, 200, 200, size=size) | {"diff": normal(3, 200, 2, size)}, ints(11, 200, 131)
    for array in arrays.values():
        array[np.arange(200) >= lengths[:, None]] = np.nan
    assert all(
        map(all_finite, differentiate(handle, {"causal": causal}, **arrays, seqlens_q=lengths, seqlens_k=lengths))
    )


def test_nan_in_one_packed_sequence_stays_in_its_gradients(handle):
    arrays, offsets = {name: array[0] for name, array in qkv(1, 300, 300).items()}, ints(0, 70, 160, 290)
    arrays |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    for name in "qkv":
        arrays[name][70:160] = arrays[name][290:] = np.nan
    for gradients in differentiate(handle, **arrays):
        assert all(np.isfinite(np.delete(values, np.s_[70:160], 0)).all() for values in gradients.values())


def test_nan_in_the_layers_padding_never_reaches_the_gradients(handle):
    param = layer_param(attn_mask_type="CUDNN_STYLE_MASK", tensor_combination_type="ONLY_MASK", reslink=True)
    arrays = layer_inputs(param, dtype=ok.float16) | {"attn_mask": ints(*[0] * 5, *[7] * 5, 5, 2, 7, 3)}
    arrays["diff"] = normal(2, 5, 64)
    arrays["diff"][1, 2:] = arrays["queries"][1, 2:] = arrays["keys"][1, 3:] = arrays["values"][1, 3:] = np.nan
    assert all(map(all_finite, differentiate(handle, vars(param), family="MultiHeadAttn", tolerance=8e-3, **arrays)))


def test_a_reproducible_backward_repeats_its_bits_over_many_tiles(cuda_handle):
    inputs = on(cuda_handle, qkv(3, 1500, 1500, heads=6))
    backward = cuda_handle.create_operator("FusedAttnBackward", causal=True)
    results = cuda_handle.create_operator("FusedAttnForward", backward.param)(**inputs)
    arguments = backward_arguments(backward, inputs, results, inputs["q"])
    chosen = backward.get_algorithm_info_heuristic(**arguments, positive_attr=ok.Attribute.REPRODUCIBLE)
    assert chosen.name in ("wgmma", "mma")
    backward.execution_policy = chosen.policy
    assert len({b"".join(x.numpy().tobytes() for x in backward(**arguments)[:3]) for _ in range(5)}) == 1


@pytest.mark.parametrize("param", [{}, {"need_dbias": True, "dropout_prob": 0.1}], ids=["plain", "dbias-dropout"])
def test_backward_workspace_is_linear_in_length_on_every_algorithm(handle, param):
    def workspaces(length):
        data = ok.TensorLayout((1, length, 8, 128), ok.bfloat16)
        layouts = dict.fromkeys("qkv", data) | {"bias": ok.TensorLayout((8, 1, length), ok.float32) if param else None}
        layouts = handle.create_operator("FusedAttnForward", **param).deduce_layout(**layouts)
        backward, layouts = handle.create_operator("FusedAttnBackward", **param), layouts | {"diff": data}
        found = {}
        for info in backward.get_all_algorithms_info(**layouts):
            # The length decides among wgmma's schemes, so each is compared with itself.
            backward.execution_policy = info.name
            for config in backward.plan(**layouts).all_configs if info.name == "wgmma" else [None]:
                backward.execution_policy = ok.ExecutionPolicy(info.name, config=config)
                found[str(backward.execution_policy)] = backward.get_workspace_in_bytes(**layouts)
        return found

    short, long = workspaces(1536), workspaces(4 * 1536)
    assert "proxy" in short
    assert all(long[name] <= 4 * short[name] for name in short)


def test_a_layer_that_ran_without_training_cannot_be_differentiated(handle):
    param = layer_param()
    inputs, backward = on(handle, layer_inputs(param)), handle.create_operator("MultiHeadAttnBackward", param)
    results = handle.create_operator("MultiHeadAttnForward", param, training=False)(**inputs)
    with pytest.raises(ok.ArgumentError, match=r"othr_reservespace.*with training"):
        backward(**backward_arguments(backward, inputs, results, results.out))


@pytest.mark.parametrize("family", ["FusedAttn", "MultiHeadAttn"])
def test_cudnn_takes_a_plain_problem_unless_its_frontend_cannot_build_it(cuda_handle, family):
    cudnn = pytest.importorskip("cudnn")
    param = layer_param(128) if family == "MultiHeadAttn" else None
    inputs = on(cuda_handle, layer_inputs(param, 2, 256, 256, ok.float16) if param else qkv(2, 256, 256))
    backward = cuda_handle.create_operator(f"{family}Backward", param)
    results = cuda_handle.create_operator(f"{family}Forward", param)(**inputs)
    finding = backward.explain(**backward_arguments(backward, inputs, results, results.out))["cudnn"]
    if cudnn.__version__.startswith("1.26") and cudnn.backend_version() < 92200:
        assert "frontend 1.27 or cuDNN 9.22" in finding.reason
    else:
        assert finding.info


@pytest.mark.parametrize("are_views", [False, True], ids=["relabelled", "views"])
def test_strides_of_diff_do_not_matter_in_time_major_order(handle, are_views):
    def time_major(array):
        return array.swapaxes(0, 1).copy().swapaxes(0, 1)

    param, diff = layer_param(input_order=3, reslink=True), normal(2, 5, 64, dtype=ok.float32)
    arrays = layer_inputs(param)
    arrays["queries"] = time_major(arrays["queries"]) if are_views else arrays["queries"]
    forms = (diff, time_major(diff), diff.repeat(2, 2)[..., ::2])
    first, *others = (
        each for form in forms for each in differentiate(handle, vars(param), form, "MultiHeadAttn", **arrays)
    )
    for gradients in others:
        assert_close(gradients["dqkvo_weight_bias"], first["dqkvo_weight_bias"], 1e-4)
