"""Streams, graphs, contexts and faults."""

import gc
import threading

import numpy as np
import pytest
import torch
from helpers import assert_close, each_algorithm, ints, layer_inputs, layer_param, on, on_gpu, qkv, reference

import oprkit as ok
from oprkit.testing import Checker

SLEEP_CYCLES = 100_000_000


def late_copy(tensor):
    """A tensor that holds NaN until the current stream gets round to filling it."""
    late = torch.full_like(tensor, torch.nan)
    torch.cuda.synchronize()
    torch.cuda._sleep(SLEEP_CYCLES)
    return late.copy_(tensor)


def test_a_call_follows_torchs_current_stream(cuda_handle):
    operator, inputs, side = cuda_handle.create_operator("FusedAttn"), on_gpu(qkv()), torch.cuda.Stream()
    for _ in each_algorithm(operator, **inputs):
        operator(**inputs)
        with torch.cuda.stream(side):
            result = operator(**inputs | {"v": late_copy(inputs["v"])})
            assert not side.query(), "the call waited for the device"
        assert_close(torch.from_dlpack(result.out).cpu(), reference(**qkv()).out)


def test_a_call_follows_cupys_current_stream(cuda_handle):
    import cupy

    relayout, side = cuda_handle.create_operator("Relayout"), torch.cuda.Stream()
    relayout(cupy.ones(4, cupy.float32))
    with torch.cuda.stream(side), cupy.cuda.Stream.from_external(side):
        result = relayout(cupy.from_dlpack(late_copy(torch.ones(4, device="cuda"))))
    assert (result.dst.numpy() == 1).all()


@pytest.mark.parametrize("where", ["call", "handle", "bind", "step"])
def test_a_stream_that_is_given_is_used(cuda_handle, where):
    side = torch.cuda.Stream()
    relayout = ok.create_handle("cuda", stream=side if where == "handle" else None).create_operator("Relayout")
    ones, dst = torch.ones(4, device="cuda"), torch.zeros(4, device="cuda")
    plan = relayout.plan(ones, dst)
    plan.bind(ones, dst)()
    with torch.cuda.stream(side):
        src = late_copy(2 * ones)
    if where in ("call", "handle"):
        relayout.exec(src, dst, stream=side.cuda_stream if where == "call" else None)
    else:
        plan.bind(src, dst, stream=side if where == "bind" else None)(side if where == "step" else None)
    torch.cuda.synchronize()
    assert (dst == 2).all()


def test_a_thread_without_a_context_is_left_without_one(cuda_handle):
    from cuda.bindings import driver

    operator, inputs, seen = cuda_handle.create_operator("FusedAttn"), on(cuda_handle, qkv()), []

    def work():
        seen.extend([operator(**inputs).out.numpy(), int(driver.cuCtxGetCurrent()[1])])

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert_close(seen[0], reference(**qkv()).out)
    assert seen[1] == 0


def test_arrays_and_devices_that_are_not_the_handles_are_refused(cuda_handle):
    with pytest.raises(ok.DeviceMismatchError, match=r"q is on cpu, but the handle is on cuda:0"):
        cuda_handle.create_operator("FusedAttn")(**qkv())
    with pytest.raises(ok.DeviceError, match="there is no cuda:99"):
        ok.create_handle("cuda:99")


@pytest.mark.parametrize("name", ["FusedAttn", "ConvBias", "MatrixMul"])
def test_collecting_a_dropped_handle_does_not_break_a_capture(cuda_handle, name):
    def use_and_drop_a_handle():
        operator = ok.create_handle("cuda").create_operator(name)
        inputs = [ones] * (3 if name == "FusedAttn" else 2)
        operator.tune(*inputs, remember=False)
        for _ in each_algorithm(operator, *inputs):
            operator(*inputs)

    ones = torch.ones(8, 8, 8, 8, dtype=torch.half, device="cuda")
    gc.collect()
    gc.disable()
    try:
        use_and_drop_a_handle()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            ones += 1
            assert gc.collect()
            gc.collect()
            ones += 1
    finally:
        gc.enable()
    graph.replay()
    assert (ones == 3).all()


@pytest.mark.parametrize("name", ["FusedAttn", "MultiHeadAttn"])
def test_exec_in_a_graph_follows_new_values_and_lengths(cuda_handle, name):
    if name == "FusedAttn":
        param = ok.FusedAttnForward.Param(causal=True)
        arrays = {name: x[0] for name, x in qkv(1, 900, 900, heads=32).items()}
        arrays |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), ints(0, 899, 900))
        changed = {"v": -arrays["v"], "cu_seqlens_q": ints(0, 5, 705), "cu_seqlens_k": ints(0, 5, 705)}
    else:
        param = layer_param(training=False)
        arrays = layer_inputs(param, dtype=ok.float16)
        changed = {"values": -arrays["values"]}
    operator, expected = cuda_handle.create_operator(name, param), reference(name, param, **arrays | changed).out
    for _ in each_algorithm(operator, **on_gpu(arrays)):
        inputs, out = on_gpu(arrays), torch.empty(expected.shape, dtype=torch.float16, device="cuda")
        unwanted = dict.fromkeys(operator.outputs[1:])
        workspace = cuda_handle.alloc_workspace(operator.plan(**inputs, **unwanted).workspace_in_bytes)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            operator.exec(**inputs, out=out, workspace=workspace)
        graph.replay()
        for key, value in on_gpu(changed).items():
            inputs[key].copy_(value)
        out.fill_(torch.nan)
        graph.replay()
        assert_close(out.cpu(), expected, 8e-3)


def test_launches_on_two_streams_do_not_share_a_tile_counter(cuda_handle):
    operator, inputs = cuda_handle.create_operator("FusedAttn", causal=True), on_gpu(qkv(4, 700, 700, heads=16))
    expected, streams = torch.from_dlpack(operator(**inputs).out), [torch.cuda.Stream() for _ in range(2)]
    outs = [torch.full_like(expected, torch.nan) for _ in range(40)]
    steps = [operator.plan(**inputs, lse=None).bind(**inputs, out=out) for out in outs]
    torch.cuda.synchronize()
    for index, step in enumerate(steps):
        step(streams[index % 2])
    torch.cuda.synchronize()
    assert all(torch.equal(out, expected) for out in outs)


PACKED = {name: array[0] for name, array in qkv(1, 300, 300).items()}
GOOD = ints(0, 100, 200, 300)
BAD_VALUES = {
    "negative": (qkv(), {"seqlens_k": ints(-5, 7)}, {}),
    "too long": (qkv(), {"seqlens_q": ints(2**31 - 1, 5)}, {}),
    "falling offsets": (PACKED, {"cu_seqlens_q": ints(0, 250, 20, 300), "cu_seqlens_k": GOOD}, {}),
    "wild offsets": (PACKED, {"cu_seqlens_q": GOOD, "cu_seqlens_k": ints(-(2**31), 2**31 - 1, 10**6, 10**6 + 9)}, {}),
    "wild query offsets": (PACKED, {"cu_seqlens_q": ints(2**31 - 1, -9, 290, 400), "cu_seqlens_k": GOOD}, {}),
    "small hint": (PACKED, {"cu_seqlens_q": GOOD, "cu_seqlens_k": GOOD}, {"max_seqlen_q": 99}),
    "page": (qkv(), {"seqlens_k": ints(7, 7), "page_table": ints(2**30, -1)[:, None]}, {}),
}


@pytest.mark.parametrize("fault", BAD_VALUES)
def test_bad_values_on_the_device_raise_once_at_synchronize(cuda_handle, fault):
    arrays, bad, param = BAD_VALUES[fault]
    operator, inputs = cuda_handle.create_operator("FusedAttn", **param), on(cuda_handle, arrays | bad)
    for _ in each_algorithm(operator, **inputs):
        operator(**inputs)
        with pytest.raises(ok.ArgumentError, match="page_table" if fault == "page" else "seqlens"):
            cuda_handle.synchronize()
        cuda_handle.synchronize()
    Checker(cuda_handle, "FusedAttn", causal=True).check(**PACKED, cu_seqlens_q=GOOD, cu_seqlens_k=GOOD)


def test_offsets_past_two_to_the_31_elements(cuda_handle):
    arrays, step = qkv(2, 70, 70), 2**31 + 2**20
    buffer = torch.empty(step + 4 * 70 * 128, dtype=torch.float16, device="cuda")
    q, k, v, out = (buffer.as_strided((2, 70, 2, 64), (step, 128, 64, 1), index * 70 * 128) for index in range(4))
    for view, array in zip((q, k, v), arrays.values(), strict=True):
        view.copy_(torch.tensor(array))
    operator = cuda_handle.create_operator("FusedAttn")
    for _ in each_algorithm(operator, q, k, v, out=out):
        operator(q, k, v, out=out.fill_(np.nan))
        assert_close(out.cpu(), reference(**arrays).out)
