"""The mma convolution: when it is chosen, with which tiles, and what it keeps of the algorithms that it displaced."""

import re
from functools import partial

import numpy as np
import pytest
from recording_gpu import RecordingGpu

import oprkit as ok
from oprkit.testing import Checker, OfflineHandle

INT8 = ok.QuantizedS8(1)


@pytest.fixture
def gpu(monkeypatch, cache):
    recording = RecordingGpu(monkeypatch)
    recording.gpu = OfflineHandle("sm_80").gpu
    return recording


def layer(handle, format="NHWC", batch=8, inputs=64, outputs=64, taps=3, groups=1, dtype=INT8, zero_point=0, **fields):
    shape, fields = ok.Format[format].shape, {"nonline_mode": "RELU", **fields}
    src = ok.TensorLayout(shape(batch, groups * inputs, 28, 28), ok.QuantizedS8(1, zero_point) if zero_point else dtype)
    filter = ok.TensorLayout((groups, *shape(outputs, inputs, taps, taps)), dtype)
    operator = handle.create_operator("ConvBias", format=format, sparse="GROUP", **fields)
    return operator, {"src": src, "filter": filter, "dst": dtype}


def placed(gpu, plan):
    return {name: gpu.place(layout) for name, layout in plan.layouts.items()}


@pytest.mark.parametrize(
    ("problem", "before"),
    [
        ({}, []),
        ({"inputs": 1}, []),
        ({"inputs": 1, "groups": 8}, ["depthwise"]),
        ({"dtype": ok.float16}, []),
        ({"dtype": ok.float16, "nonline_mode": "IDENTITY"}, ["depthwise", "cudnn"]),
        ({"dtype": ok.float16, "groups": 8, "inputs": 4, "outputs": 4}, ["depthwise", "cudnn"]),
    ],
    ids=str,
)
def test_it_comes_after_wgmma_and_what_is_faster_for_the_problem(problem, before):
    operator, layouts = layer(OfflineHandle("sm_80"), **problem)
    names = [finding.name for finding in operator.explain(**layouts) if not re.match("fallback|sliding", finding.name)]
    assert names[: names.index("mma")] == ["wgmma", *before]


@pytest.mark.parametrize(
    ("problem", "tiling"),
    [
        ({"batch": 64, "outputs": 256}, "128x128"),
        ({"batch": 64, "outputs": 192}, "256x64"),
        ({"batch": 64, "outputs": 192, "zero_point": 19, "pad_h": 1, "pad_w": 1}, "128x64"),
        ({"batch": 64, "outputs": 256, "taps": 1}, "128x64"),
        ({"batch": 64, "outputs": 24}, "128x32"),
        ({"batch": 64, "groups": 32, "inputs": 6, "outputs": 4}, "128x32"),
        ({"batch": 2, "outputs": 256}, "64x64"),
        ({"batch": 1, "outputs": 256}, "32x32"),
    ],
    ids=str,
)
def test_tiles_suit_the_layer_and_fill_the_gpu(gpu, problem, tiling):
    operator, layouts = layer(gpu, **problem)
    assert str(operator.plan(**layouts).config) == tiling


@pytest.mark.parametrize("attribute", [ok.Attribute.DEFAULT, ok.Attribute.EXACT], ids=str)
@pytest.mark.parametrize("format", ["NHWC", "NCHW4"])
def test_new_batch_sizes_and_scales_compile_nothing(gpu, format, attribute):
    gpu.positive_attr, counts, configs = attribute, set(), set()
    for batch in (1, 2, 7, 300):
        operator, layouts = layer(gpu, format, batch, outputs=256, dtype=ok.QuantizedS8(1 / batch))
        configs.add(operator.plan(**layouts).config)
        counts.add(len(gpu.kernels))
    assert len(counts) == 1 < len(configs)


@pytest.mark.parametrize("target", ["sm_80", "sm_86"])
def test_every_tiling_fits_in_shared_memory(gpu, target):
    gpu.gpu = OfflineHandle(target).gpu
    operator, layouts = layer(gpu, inputs=256, outputs=256)
    for config in operator.plan(**layouts).all_configs:
        operator.execution_policy = ok.ExecutionPolicy("mma", config=config)
        plan = operator.plan(**layouts)
        ((_, geometry, _),) = gpu.recorded(plan.bind(**placed(gpu, plan)))
        assert geometry[-1] <= gpu.gpu.shared_bytes


@pytest.mark.parametrize(
    ("format", "before"), [("NCHW4", "dp4a"), ("NCHW", ok.ExecutionPolicy("fallback_nchw_qs8", ["dp4a"]))]
)
def test_a_workspace_that_served_dp4a_still_serves_and_warns(gpu, format, before):
    (operator, layouts), (pinned, _) = (layer(gpu, format) for _ in range(2))
    pinned.execution_policy = before
    plan = pinned.plan(**layouts)
    tensors = placed(gpu, plan) | {"workspace": gpu.place(ok.TensorLayout((plan.workspace_in_bytes,), ok.uint8))}
    operator.execution_policy = getattr(before, "algo", None)
    with pytest.warns(UserWarning, match="for want of workspace"):
        assert gpu.recorded(partial(operator.exec, **tensors)) == gpu.recorded(plan.bind(**tensors))


@pytest.mark.parametrize(("format", "inputs"), [("NCHW4", 64), ("NHWC", 3)])
def test_a_preprocessed_filter_still_runs_without_a_workspace(gpu, format, inputs):
    operator, layouts = layer(gpu, format, inputs=inputs)
    tensors = placed(gpu, plan := operator.plan(**layouts))
    ready = plan.preprocess(filter=tensors.pop("filter"))
    with pytest.warns(UserWarning, match=r"mma \(64x64 gathering exact\) for want of workspace"):
        assert len(gpu.recorded(partial(operator.exec, **tensors, preprocessed_filter=ready))) == 1
    assert len(gpu.recorded(plan.bind(**tensors, preprocessed_filter=ready))) == 1


def test_operands_beyond_its_offsets_are_left_to_others():
    operator, layouts = layer(OfflineHandle("sm_80"), batch=50_000, inputs=1024)
    assert "words of 16 bytes" in operator.explain(**layouts)["mma"].reason
    small = {"src": ok.TensorLayout((2, 28, 28, 1024), INT8)}
    assert not operator.get_workspace_in_bytes(**layouts | small)
    far_apart = ok.TensorLayout(small["src"].shape, INT8, (1 << 36, *small["src"].strides[1:]))
    assert operator.get_workspace_in_bytes(**layouts | {"src": far_apart}) >= small["src"].nbytes


@pytest.mark.parametrize(
    ("groups", "inputs", "stride"), [(1, 3, 2), (4, 2, 1), (1, 24, 1), (4, 8, 1), (8, 1, 1), (3, 32, 1)]
)
def test_an_infinity_reaches_only_the_sums_that_hold_it(handle, groups, inputs, stride):
    """A filter of 3 taps at a stride of 2, narrow groups and a last step that is part empty all invite zero weights."""
    src, filter = np.ones((1, 9, 9, groups * inputs), np.float16), np.ones((groups, 8, 3, 3, inputs), np.float16)
    src[0, 3, 3, -inputs] = np.inf
    checker = Checker(handle, "ConvBias", format="NHWC", sparse="GROUP", stride_h=stride, stride_w=stride)
    operator = handle.create_operator("ConvBias", format="NHWC", sparse="GROUP", stride_h=stride, stride_w=stride)
    offered = operator.get_all_algorithms_info(handle.tensor(src), handle.tensor(filter))
    for name in (info.name for info in offered if info.name != "cudnn"):
        dst = checker.check(name, src=src, filter=filter)[name]["dst"]
        assert (~np.isfinite(dst)).sum() == np.isinf(dst).sum() == 8 * (9 if stride == 1 else 1), name


@pytest.mark.parametrize("place", [6, 7])
def test_an_infinity_just_past_seven_taps_stays_out_of_their_sum(hopper, place):
    """Two pixels share a word, so a row of 7 taps ends in the middle of one."""
    src, filter = np.ones((1, 21, 21, 3), np.float16), np.ones((8, 7, 7, 3), np.float16)
    src[0, place, place] = np.inf
    checker = Checker(hopper, "ConvBias", format="NHWC", stride_h=2, stride_w=2)
    dst = checker.check("wgmma", src=src, filter=filter)["wgmma"]["dst"]
    assert (~np.isfinite(dst)).sum() == np.isinf(dst).sum() == 8 * (4 if place == 6 else 3) ** 2


def test_a_bias_that_cancels_the_longest_sums_leaves_every_unit(handle):
    """Beyond 2^16 terms such a bias is too large to be added in int32."""
    cpu, terms = ok.create_handle("cpu"), 2**16 + 2**15
    src, filter = (cpu.tensor(np.full((rows, 1, 1, terms), -127, np.int8), INT8) for rows in (1, 16))
    bias = cpu.tensor((np.arange(16, dtype=np.int32) - terms * 127 * 127).reshape(1, 1, 1, 16), ok.QuantizedS32(1))
    algorithm = "mma" if handle.device.kind == "cuda" else "naive"
    found = Checker(handle, "ConvBias", format="NHWC").check(algorithm, src=src, filter=filter, bias=bias, dst=INT8)
    assert found[algorithm]["dst"].ravel().tolist() == list(range(16))
