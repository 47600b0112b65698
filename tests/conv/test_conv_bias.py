"""Convolution: against PyTorch, its rounding, its fallbacks and its preprocessed filters."""

import numpy as np
import pytest
import torch
from helpers import assert_close, each_policy, normal, on, reference

import oprkit as ok
from oprkit.testing import Checker, OfflineHandle

CPU = ok.create_handle("cpu")
ONE = ok.QuantizedS8(1)


def int8(*shape, scale=1.0, seed=0):
    values = np.random.default_rng([seed, *shape]).integers(-128, 128, shape, dtype=np.int8)
    return CPU.tensor(values, ok.QuantizedS8(scale))


def full(shape, value):
    return CPU.tensor(np.full(shape, value, np.int8), ONE)


def layer(format="NCHW", batch=2, inputs=16, outputs=32, side=9):
    shape = ok.Format[format].shape
    bias = np.arange(-outputs, outputs, 2, dtype=np.int32).reshape(shape(1, outputs, 1, 1)) * 999
    constants = {"filter": int8(*shape(outputs, inputs, 3, 3)), "bias": CPU.tensor(bias, ok.QuantizedS32(1))}
    constants["filter_scale"] = np.linspace(0.5, 2, outputs, dtype=np.float32)
    return {"src": int8(*shape(batch, inputs, side, side))}, constants


@pytest.mark.parametrize("seed", range(40))
def test_naive_matches_pytorch_in_every_format(seed):
    rng = np.random.default_rng(seed)
    form = list(ok.Format)[seed % 5]
    groups, inputs, outputs = int(rng.integers(1, 4)), *(form.lanes * rng.integers(1, 3, 2)).tolist()
    taps, pad, stride, dilation = (rng.integers(low, 4, 2).tolist() for low in (1, 0, 1, 1))
    src, filter = (
        normal(2, groups * inputs, 8, 9, dtype=ok.float32),
        normal(groups, outputs, inputs, *taps, dtype=ok.float32),
    )
    bias, flips = normal(1, groups * outputs, 1, 1, dtype=ok.float32), seed % 2

    def in_format(x):
        blocks = x.reshape(len(x), -1, form.lanes, *x.shape[2:]).transpose(0, 1, 3, 4, 2)
        return blocks.transpose(*map("NCHW".index, form.name[:4]), 4).reshape(form.shape(*x.shape))

    weights = torch.tensor(filter).double().flatten(0, 1).flip([2, 3] * flips)
    expected = torch.conv2d(torch.tensor(src).double(), weights, None, stride, pad, dilation, groups) + torch.tensor(
        bias
    )
    param = ok.ConvBiasForward.Param("H_SWISH", flips, "GROUP", form, *pad, *stride, *dilation)
    result = reference(
        "ConvBias", param, src=in_format(src), filter=np.stack([in_format(x) for x in filter]), bias=in_format(bias)
    )
    assert_close(result.dst, in_format(torch.nn.functional.hardswish(expected).numpy()), 1e-6)


@pytest.mark.parametrize("format", ["NCHW", "NHWC", "NCHW4"])
@pytest.mark.parametrize(("value", "expected"), [(10, 100), (100, 127), (-100, -128)])
def test_the_wide_sum_is_rescaled_and_only_then_saturated(handle, format, value, expected):
    shape = ok.Format[format].shape
    arguments = {"src": full(shape(1, 4, 2, 2), value), "filter": full(shape(16, 4, 1, 1), 5), "dst": ok.QuantizedS8(2)}
    for result in Checker(handle, "ConvBias", format=format).check(**arguments).values():
        assert (result["dst"] == expected).all()


def test_exact_algorithms_round_ties_away_from_zero(handle):
    operator = handle.create_operator("ConvBias", format="NHWC")
    src = CPU.tensor(np.int8([1, 3, 5, -1, -5]).reshape(1, 1, 5, 1), ONE)
    arguments = on(handle, {"src": src, "filter": full((16, 1, 1, 1), 1)}) | {"dst": ok.QuantizedS8(2)}
    for policy in each_policy(operator, **arguments):
        folds = policy.algo in ("sliding", "wgmma", "mma") and "exact" not in str(policy.config)
        assert operator(**arguments).dst.numpy()[0, 0, :, 0].tolist() == (
            [0, 2, 2, 0, -2] if folds else [1, 2, 3, -1, -3]
        )
        assert not (folds and ok.Attribute.EXACT in operator.plan(**arguments).attribute)


def test_folded_scales_move_few_values(handle):
    inputs, constants = layer("NHWC", side=30)
    param = ok.ConvBiasForward.Param(format="NHWC")
    expected = reference("ConvBias", param, **inputs, **constants, dst=ok.QuantizedS8(1700.1)).dst.numpy()
    for result in Checker(handle, "ConvBias", param).check(**inputs, **constants, dst=ok.QuantizedS8(1700.1)).values():
        assert (result["dst"] != expected).mean() < 1e-3


def test_an_int32_sum_keeps_bits_that_float32_would_lose(handle):
    arguments = {"src": full((1, 1, 1, 2049), 127), "filter": full((3, 1, 1, 2049), 127)}
    for result in Checker(handle, "ConvBias", format="NHWC").check(**arguments).values():
        assert (result["dst"] == 2049 * 127 * 127).all()


def test_a_problem_that_nothing_takes_names_each_algorithms_reason(handle):
    operator, (inputs, constants) = handle.create_operator("ConvBias"), layer(inputs=3)
    handle.negative_attr = ok.Attribute.REPRODUCIBLE
    with pytest.raises(ok.NoAlgorithmError, match=r"src=qint8\(1.0\)\[2,3,9,9\]") as caught:
        operator(**on(handle, inputs | constants))
    findings = operator.explain(**on(handle, inputs | constants)).findings
    assert len(findings) >= 3
    assert all(f"{finding.name}: {finding.reason}" in str(caught.value) for finding in findings)


@pytest.mark.parametrize("format", ["NCHW", "NHWC"])
def test_dst_may_be_z_and_nothing_else(handle, format):
    inputs, constants = layer(format)
    operator, z = (
        handle.create_operator("ConvBias", format=format),
        int8(*ok.Format[format].shape(2, 32, 7, 7), scale=2000),
    )
    expected = reference("ConvBias", operator.param, **inputs, **constants, z=z, dst=z.dtype).dst.numpy()
    arguments = on(handle, inputs | constants)
    for _ in each_policy(operator, **arguments, z=z.layout, dst=z.layout):
        both = handle.tensor(z.numpy().copy(), z.dtype)
        steps = ok.Attribute.EXACT not in operator.plan(**arguments, z=both, dst=both).attribute
        assert np.abs(operator(**arguments, z=both, dst=both).dst.numpy().astype(int) - expected).max() <= steps
    with pytest.raises(ok.ArgumentError, match="dst overlaps z"):
        operator(**arguments, z=both[::-1], dst=both)


def test_the_fallback_has_six_chunks_and_its_inner_algorithm_can_be_pinned():
    operator = OfflineHandle().create_operator("ConvBias", sparse="GROUP", pad_h=1, pad_w=1)
    shapes = {"src": (2, 15, 7, 8), "filter": (3, 2, 5, 3, 3), "z": (2, 6, 7, 8), "dst": (2, 6, 7, 8)}
    layouts = {name: ok.TensorLayout(shape, ONE) for name, shape in shapes.items()}
    layouts["bias"] = ok.TensorLayout((1, 6, 1, 1), ok.QuantizedS32(1))
    info = operator.get_algorithm_info_heuristic(**layouts)
    assert (info.name, {role: part.name for role, part in info.parts.items()}) == ("fallback_nchw_qs8", {"conv": "mma"})
    operator.execution_policy = ok.ExecutionPolicy("fallback_nchw_qs8", ["dp4a"])
    chunks = ok.WorkspaceBundle(None, [2688, 864, 48, 1344, 1344, 0])
    assert operator.get_workspace_in_bytes(**layouts) == chunks.total_size_in_bytes()
    operator.execution_policy = ok.ExecutionPolicy("fallback_nchw_qs8", ["simt"])
    assert operator.explain(**layouts)["fallback_nchw_qs8"].info.parts["conv"].name == "simt"
    operator.execution_policy = ok.ExecutionPolicy("fallback_nchw_qs8", ["wgmma"])
    with pytest.raises(
        ok.NoAlgorithmError, match=r"its conv .* cannot run: .* takes qint8, quint8, float16 or bfloat16 in NHWC"
    ):
        operator.get_workspace_in_bytes(**layouts)


@pytest.mark.parametrize(("target", "inner"), [("sm_90", "wgmma"), ("sm_80", "mma")])
def test_nchw_reaches_the_tensor_cores(target, inner):
    layouts = (ok.TensorLayout(shape, ONE) for shape in ((8, 3, 224, 224), (64, 3, 7, 7)))
    info = OfflineHandle(target).create_operator("ConvBias").get_algorithm_info_heuristic(*layouts)
    assert (info.name, info.parts["conv"].name) == ("fallback_nhwc_qs8", inner)


@pytest.mark.parametrize("format", ["NCHW", "NHWC"])
def test_a_preprocessed_filter_owns_its_values_and_serves_other_batches_and_scales(handle, format):
    operator, (first, constants) = handle.create_operator("ConvBias", format=format), layer(format)
    later = layer(format, batch=5, side=20)[0] | {"z": int8(*ok.Format[format].shape(5, 32, 18, 18), scale=500)}
    expected = reference("ConvBias", operator.param, **later, **constants, dst=ok.QuantizedS8(3000)).dst.numpy()
    for info in operator.get_all_algorithms_info(**on(handle, first | constants), dst=ONE):
        operator.execution_policy, originals = info.name, on(handle, layer(format)[1])
        plan = operator.plan(**on(handle, first), **originals, dst=ok.QuantizedS8(2500))
        ready = plan.preprocess(**originals)
        handle.create_operator("Relayout").exec(handle.tensor(full(originals["filter"].shape, 0)), originals["filter"])
        operator.execution_policy, inputs = None, on(handle, later)
        layouts = operator.deduce_layout(**inputs, dst=ok.QuantizedS8(3000), preprocessed_filter=ready)
        assert operator.explain(**layouts).chosen == ready.algorithm == info.name
        assert [each.name for each in operator.get_all_algorithms_info(**layouts)] == [info.name]
        dst, workspace = (
            handle.empty(layouts["dst"]),
            handle.alloc_workspace(operator.get_workspace_in_bytes(**layouts)),
        )
        operator.exec(inputs["src"], None, None, inputs["z"], dst, ready, workspace)
        assert np.abs(dst.numpy().astype(int) - expected).max() <= (ok.Attribute.EXACT not in info.attribute)

        own, workspace = handle.empty(plan.layouts["dst"]), handle.alloc_workspace(plan.workspace_in_bytes)
        plan.bind(**on(handle, first), dst=own, preprocessed_filter=ready, workspace=workspace)()
        wanted = reference("ConvBias", operator.param, **first, **constants, dst=own.dtype).dst.numpy()
        assert np.abs(own.numpy().astype(int) - wanted).max() <= (ok.Attribute.EXACT not in plan.attribute)
        assert set(operator.plan(**layouts).layouts) == {"src", "z", "dst"}


@pytest.mark.parametrize("format", ["NCHW", "NHWC"])
def test_a_preprocessed_filter_leaves_the_limit_and_attributes_in_force(handle, format):
    operator, (inputs, constants) = handle.create_operator("ConvBias", format=format), layer(format, inputs=3)
    if format == "NCHW":
        operator.execution_policy, handle.negative_attr = "fallback_nhwc_qs8", ok.Attribute.NAIVE
    weights = on(handle, constants)
    ready = operator.plan(**on(handle, inputs), **weights).preprocess(*weights.values())
    operator.execution_policy, handle.negative_attr = None, ok.Attribute.DEFAULT
    handle.positive_attr = ok.Attribute.EXACT
    arguments = on(handle, inputs) | {"preprocessed_filter": ready, "dst": ok.QuantizedS8(512)}
    assert ok.Attribute.EXACT in operator.plan(**arguments).attribute
    expected = reference("ConvBias", operator.param, **inputs, **constants, dst=arguments["dst"]).dst
    assert_close(operator(**arguments).dst, expected, 0)
    if ready.algorithm == "mma":
        assert not operator.get_algorithm_info_heuristic(**arguments, workspace_limit_in_bytes=0).workspace_in_bytes
    elif operator.get_workspace_in_bytes(**arguments):
        with pytest.raises(ok.NoAlgorithmError, match="limit of 0 bytes is too low"):
            operator.get_algorithm_info_heuristic(**arguments, workspace_limit_in_bytes=0)


def test_a_bias_that_was_not_preprocessed_stays_an_argument_at_any_batch(handle):
    operator, filter = handle.create_operator("ConvBias"), layer()[1]["filter"]
    biases = {n: CPU.tensor(np.arange(32 * n, dtype=np.int32).reshape(n, 32, 1, 1), ok.QuantizedS32(1)) for n in (2, 1)}
    two, one = ({"src": int8(n, 16, 3, 3), "bias": bias} for n, bias in biases.items())
    for info in operator.get_all_algorithms_info(**on(handle, two | {"filter": filter})):
        operator.execution_policy, weights = info.name, handle.tensor(filter)
        ready = operator.plan(**on(handle, two), filter=weights).preprocess(filter=weights)
        result = operator(**on(handle, one), preprocessed_filter=ready)
        assert_close(result.dst, reference("ConvBias", **one, filter=filter).dst, 0)


def test_a_preprocessed_filter_is_refused_where_it_does_not_belong(cpu_handle):
    operator, (inputs, constants) = cpu_handle.create_operator("ConvBias"), layer()
    plan = operator.plan(**inputs, filter=constants["filter"])
    ready = plan.preprocess(filter=constants["filter"])
    with pytest.raises(ok.ArgumentTypeError, match="filter is given twice"):
        operator(**inputs, filter=constants["filter"], preprocessed_filter=ready)
    with pytest.raises(ok.ArgumentTypeError, match="bias is not a constant of this plan"):
        plan.preprocess(**{name: constants[name] for name in ("filter", "bias")})
    with pytest.raises(ok.ArgumentTypeError, match=r"must come from plan\.preprocess"):
        operator(**inputs, preprocessed_filter=constants["filter"])
    with pytest.raises(ok.ArgumentError, match="was made for"):
        cpu_handle.create_operator("ConvBias", mode="CONVOLUTION")(**inputs, preprocessed_filter=ready)
    operator.execution_policy = "fallback_nchw_qs8"
    with pytest.raises(ok.NoAlgorithmError, match="preprocessed for naive"):
        operator(**inputs, preprocessed_filter=ready)


def test_a_bad_filter_scale_is_reported_by_every_algorithm_and_by_preprocess(handle):
    operator, (inputs, constants) = handle.create_operator("ConvBias", format="NHWC"), layer("NHWC")
    constants["filter_scale"][7] = -2
    arguments = on(handle, inputs | constants) | {"dst": ONE}
    for _ in each_policy(operator, **arguments):
        with pytest.raises(ok.ArgumentError, match=r"filter_scale\[7\]|channel 7: its filter_scale"):
            operator(**arguments)
            handle.synchronize()
        with pytest.raises(ok.ArgumentError, match=r"filter_scale\[7\] is -2"):
            operator.plan(**arguments).preprocess(**on(handle, constants))


def test_images_past_two_to_the_31_bytes(cuda_handle):
    (inputs, constants), scale = layer("NHWC", batch=1, inputs=32, side=256), ok.QuantizedS8(3000)
    operator = cuda_handle.create_operator("ConvBias", format="NHWC", pad_h=1, pad_w=1)
    expected = reference("ConvBias", operator.param, **inputs, **constants, dst=scale).dst.numpy()
    src = torch.zeros((1026, 256, 256, 32), dtype=torch.int8, device="cuda")
    src[-1] = torch.tensor(inputs["src"].numpy()[0])
    for name in ("wgmma", "mma", "dp4a"):
        operator.execution_policy = name
        dst = operator(cuda_handle.tensor(src, ONE), **on(cuda_handle, constants), dst=scale).dst
        assert np.abs(dst[-1:].numpy().astype(int) - expected).max() <= 1
