"""Work counters and the dropout counter, under any graphs, streams and threads, and whatever has been freed."""

import gc
import threading
import time
from functools import partial

import numpy as np
import pytest
import torch
from helpers import each_algorithm, is_interrupted, normal, on_gpu, qkv

import oprkit as ok
import oprkit.torch as okt
from oprkit.handle.cuda import stream_state
from oprkit.handle.cuda.retention import retention_of
from oprkit.opr.core.call import site_of

# Long enough for the host to queue all that is to run at once.
SLEEP_CYCLES = 200_000_000


def two_problems(kind):
    """Functions of different sizes, whose kernels count their work."""
    torch.manual_seed(0)

    def problem(heads, keys):
        if kind == "latent":
            q, k = (torch.randn(1, *axes, 576).half().cuda() for axes in ((1, heads), (4 * keys, 1)))
            return lambda: okt.attention(q, k, k[..., :512])
        q, k, v = (torch.randn(1, n, heads, 128).half().cuda() for n in (1 if kind == "decode" else keys, keys, keys))
        if kind != "backward":
            return lambda: okt.attention(q, k, v, causal=True)
        out, lse = ok.functional.attention(q, k, v, causal=True, return_lse=True)
        return lambda: ok.functional.run("FusedAttnBackward", q, q, k, v, out=out, lse=lse, causal=True)["dk"]

    return problem(8 if kind == "decode" else 24, 2048), problem(8 if kind == "decode" else 48, 700)


def all_equal(results, expected):
    torch.cuda.synchronize()
    return all(torch.equal(each, expected) for each in results)


def gate():
    """An event that happens only after a while."""
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLEEP_CYCLES)
        return torch.cuda.current_stream().record_event()


@pytest.mark.parametrize("kind", ["prefill", "decode", "backward", "latent"])
def test_graphs_that_were_captured_on_one_stream_replay_at_once(cuda_handle, kind):
    problems = two_problems(kind)
    expected, graphs, results = [run() for run in problems], [torch.cuda.CUDAGraph() for _ in problems], []
    for run, graph in zip(problems, graphs, strict=True):
        with torch.cuda.graph(graph):
            results.append([run() for _ in range(16)])
    for _ in range(3):
        for each in (*results[0], *results[1]):
            each.fill_(torch.nan)
        torch.cuda.synchronize()
        opens = gate()
        for graph in graphs:
            with torch.cuda.stream(torch.cuda.Stream()):
                opens.wait()
                graph.replay()
        assert all(map(all_equal, results, expected))
    assert all(all_equal([run()], each) for run, each in zip(problems, expected, strict=True))


def bound_steps(handle, count):
    """Steps of causal prefill, their outputs, and what each should hold."""
    operator, inputs = handle.create_operator("FusedAttn", causal=True), on_gpu(qkv(1, 900, 900, heads=24))
    expected = torch.from_dlpack(operator(**inputs).out)
    outs = [torch.full_like(expected, torch.nan) for _ in range(count)]
    plan = operator.plan(**inputs, lse=None)
    steps = [plan.bind(**inputs, out=out) for out in outs]
    torch.cuda.synchronize()
    return steps, outs, expected


def test_each_threads_default_stream_has_its_own_counters_even_after_the_thread(cuda_handle):
    import cupy

    def queue(steps):
        with cuda_handle.activate():
            cupy.cuda.runtime.streamWaitEvent(cupy.cuda.Stream.ptds.ptr, opens.cuda_event)
            for step in steps:
                step(cupy.cuda.Stream.ptds.ptr)

    steps, outs, expected = bound_steps(cuda_handle, 60)
    opens = gate()
    for first in range(3):  # one after another, so that Python gives them one identity
        thread = threading.Thread(target=queue, args=(steps[first::3],))
        thread.start()
        thread.join()
    assert all_equal(outs, expected)


@pytest.mark.parametrize("own_counters", [1024, 0], ids=["own", "borrowed"])
def test_streams_that_are_destroyed_with_work_pending_share_nothing(cuda_handle, monkeypatch, own_counters):
    import cupy

    monkeypatch.setattr(stream_state, "_STREAMS_WITH_OWN_COUNTERS", own_counters)
    steps, outs, expected = bound_steps(cuda_handle, 60)
    opens = gate()
    for first in range(6):
        stream = cupy.cuda.Stream(non_blocking=True)
        cupy.cuda.runtime.streamWaitEvent(stream.ptr, opens.cuda_event)
        for step in steps[first::6]:
            step(stream)
        del stream
    assert all_equal(outs, expected)
    cuda_handle.poll()
    assert not retention_of(0).pending


def capture(stream, work):
    with stream:
        stream.begin_capture()
        work()
        return stream.end_capture()


def test_graphs_replay_on_streams_that_are_destroyed_with_work_pending(cuda_handle):
    import cupy

    steps, outs, expected = bound_steps(cuda_handle, 60)
    source = cupy.cuda.Stream(non_blocking=True)
    graphs = [capture(source, lambda own=steps[first::6]: [step(source) for step in own]) for first in range(6)]
    opens = gate()
    for graph in graphs:
        stream = cupy.cuda.Stream(non_blocking=True)
        cupy.cuda.runtime.streamWaitEvent(stream.ptr, opens.cuda_event)
        graph.launch(stream)
        del stream
    assert all_equal(outs, expected)


def fill_the_pool(stream):
    """Arrays in place of whatever has gone back to CuPy's pool."""
    import cupy

    gc.collect()
    arrays = []
    for each in (cupy.cuda.Stream.null, stream):
        with each:
            arrays += [cupy.full(1 << bits, 5000, cupy.int32) for bits in range(1, 22) for _ in range(4)]
    cupy.cuda.Device().synchronize()
    return arrays


def test_a_graph_outlives_its_operator_and_its_handle(cuda_handle):
    import cupy

    inputs = {name: cupy.asarray(x) for name, x in qkv(2, 900, 900, heads=16).items()}
    stream, out = cupy.cuda.Stream(non_blocking=True), cupy.zeros_like(inputs["q"])

    def build(algorithm):
        operator = ok.create_handle("cuda").create_operator("FusedAttn", causal=True)
        operator.execution_policy = algorithm
        operator(**inputs, out=out)
        cuda_handle.synchronize()
        return capture(stream, lambda: operator(**inputs, out=out))  # which allocates lse and a workspace

    for algorithm in each_algorithm(cuda_handle.create_operator("FusedAttn", causal=True), **inputs):
        graph, expected = build(algorithm), out.copy()
        out.fill(0)
        others = fill_the_pool(stream)
        graph.launch(stream)
        stream.synchronize()
        assert (out == expected).all(), algorithm
        assert all((each == 5000).all() for each in others), algorithm


def test_a_graph_of_a_plain_function_keeps_its_workspace(cuda_handle):
    import cupy

    q, k = (cupy.asarray(normal(1, n, 8, 128)) for n in (1, 4096))
    stream, lengths, results = cupy.cuda.Stream(non_blocking=True), cupy.array([4096], cupy.int32), []
    expected = ok.functional.decode_attention(q, k, k, lengths)
    cuda_handle.synchronize()
    graph = capture(stream, lambda: results.append(ok.functional.decode_attention(q, k, k, lengths)))
    others = fill_the_pool(stream)
    graph.launch(stream)
    stream.synchronize()
    assert (results[0] == expected).all()
    assert all((each == 5000).all() for each in others)


def test_a_graph_keeps_the_filter_that_a_convolution_reordered(cuda_handle):
    import cupy

    src, filter = cupy.asarray(normal(1, 9, 9, 16)).transpose(0, 3, 1, 2), cupy.asarray(normal(16, 16, 3, 3))
    expected, stream, results = ok.functional.conv_bias(src, filter), cupy.cuda.Stream(non_blocking=True), []
    cuda_handle.synchronize()
    graph = capture(stream, lambda: results.append(ok.functional.conv_bias(src, filter)))
    with stream:
        others = [cupy.full_like(filter, 7) for _ in range(50)]
    graph.launch(stream)
    stream.synchronize()
    assert (results[0] == expected).all()
    assert all((each == 7).all() for each in others)


def test_a_graph_goes_on_counting_dropout_calls_without_its_operator(cuda_handle):
    import cupy

    stream, ones = cupy.cuda.Stream(non_blocking=True), cupy.ones((64, 64), cupy.float32)
    dropped, state = cupy.zeros_like(ones), cupy.zeros(16, cupy.uint8)

    def build():
        operator = ok.create_handle("cuda").create_operator("DropoutForward", drop_prob=0.5, seed=7)
        operator.exec(ones, dropped, state)
        cuda_handle.synchronize()
        return capture(stream, lambda: operator.exec(ones, dropped, state))

    graph, others = build(), fill_the_pool(stream)
    for offset in (1, 2, 3):
        graph.launch(stream)
        stream.synchronize()
        assert state.view(cupy.int64).tolist() == [7, offset]
    assert all((each == 5000).all() for each in others)


def test_a_dead_graphs_counters_are_used_again_and_a_live_ones_are_not(cuda_handle):
    import cupy

    (step,), _, _ = bound_steps(cuda_handle, 1)
    stream, (launch,) = cupy.cuda.Stream(non_blocking=True), [step._launch]

    def counters_of_a_new_graph():
        graph = capture(stream, lambda: step(stream))
        graph.launch(stream)
        stream.synchronize()
        return graph, launch.words[launch._state_word + 1]

    kept, its_counters = counters_of_a_new_graph()
    seen = set()
    for _ in range(60):
        seen.add(counters_of_a_new_graph()[1])
        time.sleep(0.005)  # the driver lets go of a graph on a thread of its own
    assert its_counters not in seen
    assert len(seen) < 30
    del kept


@pytest.mark.parametrize("front", ["exec", "function"])
def test_a_call_is_right_after_one_that_was_interrupted_anywhere(handle, front):
    torch.manual_seed(0)
    operator = handle.create_operator("FusedAttn", causal=True)
    problems = [[torch.randn(1, 16, 2, 8).half().to(str(handle.device)) for _ in range(4)] for _ in range(2)]

    def attend(q, k, v, out):
        if front == "function":
            return ok.functional.attention(q, k, v, causal=True)
        operator.exec(q, k, v, out=out.zero_())
        return out

    expected = [attend(*each).clone() for each in problems * 2]
    for lines in range(0, 10_000, 1 if handle.device.kind == "cuda" else 7):
        attend(*problems[0])
        if not is_interrupted(partial(attend, *problems[1]), lines):
            break
        assert torch.equal(attend(*problems[lines % 2]), expected[lines % 2]), lines
        assert torch.equal(attend(*problems[0]), expected[0]), lines
    assert 20 < lines < 9_000


def test_a_plain_function_never_draws_a_mask_again(handle):
    x = torch.tensor(normal(1, 16, 1, 8, dtype=ok.float32), device=str(handle.device))
    seed = 40_404 + (handle.device.kind == "cuda")

    def drop(**options):
        return ok.functional.attention(x, x, x, dropout_prob=0.5, seed=seed, **options).cpu().numpy().tobytes()

    drawn = [drop(), drop(), drop(max_seqlen_q=16), drop(return_lse=False, window_left=99)]
    site_of.cache_clear()
    drawn.append(drop())
    assert len(set(drawn)) == len(drawn)
    operator = handle.create_operator("FusedAttn", dropout_prob=0.5, seed=seed)
    assert [np.asarray(operator(x, x, x).out.numpy()).tobytes() for _ in range(2)] == drawn[:2]
