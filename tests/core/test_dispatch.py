"""A replayed call launches the very bytes that a call bound in full does, and refuses what that refuses."""

import gc
import itertools
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
from helpers import is_interrupted, layer_param
from recording_gpu import RecordingGpu

import oprkit as ok
from oprkit.handle.registry import registry
from oprkit.opr.core import classes, dispatch, memos
from oprkit.opr.core.tuning.key import problem_key, versions_key
from oprkit.opr.core.tuning.rig import rig_of
from oprkit.opr.core.tuning.samples import make_views
from oprkit.testing import load_specs

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
L = ok.TensorLayout


@pytest.fixture
def gpu(monkeypatch, cache):
    return RecordingGpu(monkeypatch)


@pytest.fixture
def full_calls(monkeypatch):
    """Grows with each call that is bound in full."""
    seen, runner = [], dispatch.runner
    monkeypatch.setattr(dispatch, "runner", lambda *arguments: seen.append(1) or runner(*arguments))
    return seen


def placed(gpu, operator, layouts):
    plan = operator.plan(**layouts)
    tensors = {name: gpu.place(layout) for name, layout in plan.layouts.items()}
    tensors = make_views(type(operator), tensors)
    return plan, tensors | {"workspace": gpu.place(L((plan.workspace_in_bytes,), ok.uint8), offset=-256)}


def assert_exec_equals_the_plan(gpu, operator, plan, tensors):
    assert gpu.recorded(partial(operator.exec, **tensors)) == gpu.recorded(plan.bind(**tensors)), plan.layouts


def assert_exec_equals_a_fresh_bind(gpu, operator, layouts):
    assert_exec_equals_the_plan(gpu, operator, *placed(gpu, operator, layouts))


def length(draw):
    return draw.choice([draw.randint(1, 4), draw.randint(1, 300), draw.randint(1, 9000), 2 ** draw.randint(0, 13)])


def prefill(draw, heads_first=False):
    batch, queries, keys = draw.randint(1, 40), length(draw), length(draw)

    def tokens(count, heads):
        shape = (batch, heads, count, 64) if heads_first else (batch, count, heads, 64)
        return L(shape, ok.float16).permute(0, 2, 1, 3) if heads_first else L(shape, ok.float16)

    layouts = {"q": tokens(queries, 8), "k": tokens(keys, 2), "v": tokens(keys, 2)}
    return "FusedAttn", {"causal": True, "scale": draw.uniform(0.01, 1)}, layouts


def masked(draw):
    name, _, layouts = prefill(draw, heads_first=True)
    bias = L((layouts["q"].shape[0], 1, layouts["q"].shape[1], layouts["k"].shape[1]), ok.bool_)
    return name, {"softcap": draw.choice([0, draw.uniform(1, 50)])}, layouts | {"bias": bias}


def packed(draw):
    q, offsets = L((length(draw), 4, 128), ok.bfloat16), L((draw.randint(2, 60),), ok.int32)
    param = dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), length(draw)) | {"dropout_prob": draw.uniform(0.1, 0.5)}
    lengths = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "rng_state": L((2,), ok.int64)}
    return "FusedAttn", param, {"q": q, "k": q, "v": q, **lengths}


def backward(draw):
    _, param, layouts = prefill(draw)
    q = layouts["q"]
    return (
        "FusedAttnBackward",
        param,
        layouts | {"diff": q, "out": q, "lse": L((q.shape[0], 8, q.shape[1]), ok.float32)},
    )


def decode(draw):
    batch, pool = draw.randint(1, 300), L((500, 16, 8, 128), ok.QuantizedF8(draw.uniform(0.01, 2)))
    fresh, table = L((batch, 1, 8, 128), ok.bfloat16), L((batch, length(draw)), ok.int32)
    layouts = {"q": L((batch, 1, 32, 128), ok.bfloat16), "k_cache": pool, "v_cache": pool, "k": fresh, "v": fresh}
    return "DecodeAttn", {}, layouts | {"cache_seqlens": L((batch,), ok.int32), "page_table": table}


def wide_decode(draw):
    batch, pool = draw.randint(1, 300), L((500, 16, 1, 128), ok.bfloat16)
    fresh, table = L((batch, 1, 1, 128), ok.bfloat16), L((batch, length(draw)), ok.int32)
    layouts = {"q": L((batch, 1, 32, 128), ok.bfloat16), "k_cache": pool, "v_cache": pool, "k": fresh, "v": fresh}
    return "DecodeAttn", {}, layouts | {"cache_seqlens": L((batch,), ok.int32), "page_table": table}


def one_query(draw):
    batch, keys = draw.randint(1, 9), length(draw)
    k = L((batch, 8, keys, 128), ok.bfloat16).permute(0, 2, 1, 3)
    return "FusedAttn", {}, {"q": L((batch, 1, 32, 128), ok.bfloat16), "k": k, "v": k}


def serving_step(draw):
    batch, pool = draw.randint(1, 300), L((500, 16, 8, 128), ok.QuantizedF8(draw.uniform(0.01, 2)))
    lengths = {"cu_seqlens_q": L((batch + 1,), ok.int32), "seqlens_k": L((batch,), ok.int32)}
    layouts = {"q": L((length(draw), 32, 128), ok.bfloat16), "k": pool, "v": pool, **lengths}
    layouts |= {"page_table": L((batch, length(draw)), ok.int32), "k_scale": L((8,), ok.float32)}
    return "FusedAttn", {"causal": True, "max_seqlen_q": length(draw)}, layouts


def shared_prefix(draw):
    name, param, layouts = serving_step(draw)
    return name, param, layouts | {"shared_prefix": L((1,), ok.int32)}


def latent_step(draw):
    batch, pool = draw.randint(1, 300), L((500, 64, 1, 576), ok.bfloat16)
    layouts = {
        "q": L((batch, 1, 128, 576), ok.bfloat16),
        "k": pool,
        "v": L((500, 64, 1, 512), pool.dtype, pool.strides),
    }
    return (
        "FusedAttn",
        {},
        layouts | {"seqlens_k": L((batch,), ok.int32), "page_table": L((batch, length(draw)), ok.int32)},
    )


def odd_heads(draw):
    q = L((draw.randint(1, 40), length(draw), 4, 36), ok.float16)
    return "FusedAttn", {}, {"q": q, "k": q, "v": q}


def append(draw):
    tokens, pool = length(draw), L((500, 16, 8, 128), ok.QuantizedF8(draw.uniform(0.01, 2)))
    fresh, scales = L((tokens, 8, 128), ok.bfloat16), L((500, 16, 8), ok.float32)
    layouts = {"k_cache": pool, "v_cache": pool, "k": fresh, "v": fresh, "k_scale": scales, "v_scale": scales}
    return "KVCacheAppend", {}, layouts | {"slots": L((tokens,), ok.int64)}


def merge(draw):
    out = L((length(draw), 8, 128), ok.bfloat16)
    lse = L((8, out.shape[0]), ok.float32)
    return "MergeAttn", {}, {"out_a": out, "lse_a": lse, "out_b": out, "lse_b": lse}


def convolution(draw):
    batch, (src, filter, dst) = draw.randint(1, 64), (ok.QuantizedS8(draw.uniform(0.01, 1)) for _ in range(3))
    layouts = {"src": L((batch, 14, 14, 64), src), "filter": L((128, 3, 3, 64), filter)}
    layouts["bias"] = L((1, 1, 1, 128), ok.QuantizedS32(src.scale * filter.scale))
    return "ConvBias", {"format": "NHWC", "pad_h": 1, "pad_w": 1}, layouts | {"dst": L((batch, 14, 14, 128), dst)}


def packed_convolution(draw):
    batch, (src, filter, dst) = draw.randint(1, 64), (ok.QuantizedS8(draw.uniform(0.01, 1)) for _ in range(3))
    layouts = {"src": L((batch, 16, 14, 14, 4), src), "filter": L((128, 16, 3, 3, 4), filter)}
    return "ConvBias", {"format": "NCHW4", "pad_h": 1, "pad_w": 1}, layouts | {"dst": L((batch, 32, 14, 14, 4), dst)}


def copy(draw):
    return "Relayout", {}, {"src": L((length(draw), length(draw), 3), ok.float32).permute(1, 0, 2)}


PROBLEMS = [prefill, masked, packed, backward, decode, wide_decode, one_query, serving_step, shared_prefix]
PROBLEMS += [latent_step, odd_heads, append, merge, convolution, packed_convolution, copy]


@pytest.mark.parametrize("problem", PROBLEMS, ids=lambda problem: problem.__name__)
def test_new_sizes_and_scales_are_replayed_exactly(gpu, full_calls, problem):
    draw = random.Random(0)
    operator = gpu.create_operator(problem(draw)[0])
    for index in range(300):
        if index == 200:
            full_calls.clear()
        _, param, layouts = problem(draw)
        operator.param = operator.Param(**param)
        assert_exec_equals_a_fresh_bind(gpu, operator, layouts)
    assert len(full_calls) <= 20


@pytest.mark.parametrize("operator", sorted({case.operator.name for case in load_specs()}))
def test_spec_cases_are_replayed_exactly_at_new_addresses(gpu, full_calls, operator):
    cases = [case for case in load_specs() if case.operator.name == operator and not case.refused]
    for case in cases[:: len(cases) // 25 + 1]:
        instance = gpu.create_operator(case.operator, **case.param)
        for _ in range(3):
            full_calls.clear()
            assert_exec_equals_a_fresh_bind(gpu, instance, case.layouts())
        assert not full_calls or len(gpu.launches) > 256, case


def test_the_short_call_allocates_for_each_size_and_launches_on_that(gpu, full_calls):
    draw = random.Random(1)
    for _ in range(100):
        name, param, layouts = prefill(draw)
        operator, inputs = gpu.create_operator(name, **param), {n: gpu.place(x) for n, x in layouts.items()}
        gpu.launches.clear()
        out, lse, _ = operator(**inputs)
        launched, plan = list(gpu.launches), operator.plan(**layouts)
        assert (out.layout, lse.layout) == (plan.layouts["out"], plan.layouts["lse"])
        if not plan.workspace_in_bytes:
            assert launched == gpu.recorded(plan.bind(**inputs, out=out, lse=lse))
    assert len(full_calls) < 50


def warmed(gpu, operator):
    """Gives the arguments for a length. Calls at many have been made."""

    def arguments(tokens, **changes):
        return {name: gpu.place(L((2, tokens, 4, 64), ok.float16)) for name in ("q", "k", "v", "out")} | changes

    for tokens in range(70, 90):
        operator.exec(**arguments(tokens))
    return arguments


def test_a_replay_refuses_what_a_full_call_does(gpu, full_calls):
    operator = gpu.create_operator("FusedAttn", scale=0.5)
    arguments = warmed(gpu, operator)
    assert len(full_calls) == 2
    given = arguments(95)
    with pytest.raises(ok.ArgumentError, match="out overlaps k"):
        operator.exec(**given | {"out": replace(given["out"], ptr=given["k"].ptr + 2 * 95 * 512 - 256)})
    operator.exec(**given | {"out": replace(given["out"], ptr=given["k"].ptr + 2 * 95 * 512)})
    with pytest.raises(ok.ArgumentError, match="all but its head size must match k"):
        operator.exec(**arguments(96, v=arguments(97)["v"]))
    with pytest.raises(ok.ArgumentError, match="read-only"):
        operator.exec(**given | {"out": replace(given["out"], readonly=True)})
    with pytest.raises(ok.ArgumentError, match="over the limit"):
        operator.exec(**arguments(2**29 + 1))


def test_a_replay_checks_the_workspace_of_each_size(gpu):
    operator, draw = gpu.create_operator("DecodeAttn"), random.Random(0)
    for _ in range(20):
        plan, tensors = placed(gpu, operator, decode(draw)[2])
        with pytest.raises(ok.WorkspaceError, match=f"{plan.workspace_in_bytes} are needed"):
            operator.exec(**tensors | {"workspace": tensors["workspace"][:-1]})
        operator.exec(**tensors)


def test_one_query_without_a_workspace_runs_as_it_always_could_and_warns_once(gpu):
    operator, draw = gpu.create_operator("FusedAttn"), random.Random(0)
    pinned = gpu.create_operator("FusedAttn")
    pinned.execution_policy = ok.ExecutionPolicy("wgmma", config="128x128")
    with pytest.warns(UserWarning, match=r"runs wgmma \(.*\) for want of workspace; split_kv is faster") as caught:
        for _ in range(20):
            plan, tensors = placed(gpu, pinned, one_query(draw)[2])
            assert gpu.recorded(partial(operator.exec, **tensors | {"workspace": None})) == gpu.recorded(
                plan.bind(**tensors)
            )
    assert len(caught) == 1
    pinned.execution_policy = "split_kv"
    with pytest.raises(ok.WorkspaceError, match="split_kv needs"):
        pinned.exec(**tensors | {"workspace": None})


def test_a_launch_is_right_after_a_call_that_was_interrupted_anywhere(gpu):
    operator, draw = gpu.create_operator("FusedAttn"), random.Random(0)
    arguments = warmed(gpu, operator)
    for lines in itertools.count():
        given = [arguments(draw.randint(65, 127)) for _ in range(2)]
        if not is_interrupted(partial(operator.exec, **given[0]), lines):
            break
        for each in given:
            assert_exec_equals_the_plan(gpu, operator, operator.plan(**each, lse=None), each)
    assert lines > 40
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(operator._dispatcher._lock.acquire, timeout=1).result()


def add_and_compare(gpu, operator, a, b, dst):
    assert gpu.recorded(partial(operator.exec, a, b, dst)) == gpu.recorded(operator.plan(a, b).bind(a, b, dst))


def test_in_place_and_apart_both_stay_replayed(gpu, full_calls):
    operator, layout = gpu.create_operator("Add"), L((64,), ok.float32)
    for index in range(20):
        a, b, dst = (gpu.place(layout) for _ in range(3))
        dst = a if index % 2 else dst
        add_and_compare(gpu, operator, a, b, dst)
    assert len(full_calls) == 3


def store_result(gpu, cache, layout):
    args = ok.FusedAttnForward.make_args(gpu, ok.FusedAttnForward.Param(), dict.fromkeys("qkv", layout))
    where, trial = (
        (rig_of(gpu).device_name(), args.operator.name),
        ok.Trial("mma", ok.ExecutionPolicy("mma"), 0, 1.0, None),
    )
    cache._put([ok.TuningRecord(*where, problem_key(args), "", versions_key(args), (trial,))])


def test_a_stored_result_serves_its_lengths_within_a_warm_class(gpu, cache):
    store_result(gpu, cache, L((2, 200, 4, 64), ok.float16))
    operator = gpu.create_operator("FusedAttn")
    warmed(gpu, operator)
    for tokens, algorithm in ((120, "wgmma"), (200, "mma"), (210, "mma"), (230, "mma"), (300, "wgmma")):
        layouts = dict.fromkeys("qkv", L((2, tokens, 4, 64), ok.float16)) | {"lse": None}
        given = {name: gpu.place(layouts["q"]) for name in ("q", "k", "v", "out")}
        launches, plan = gpu.recorded(partial(operator.exec, **given)), operator.plan(**layouts)
        assert (plan.algorithm, launches) == (algorithm, gpu.recorded(plan.bind(**given)))


def test_an_algorithm_that_has_not_opted_in_sees_only_real_numbers(gpu, monkeypatch):
    (wgmma,) = (each for each in registry.algorithms(ok.FusedAttnForward, "cuda") if each.name == "wgmma")
    seen, prepare = set(), wgmma.prepare

    def watched(args, config):
        bind = prepare(args, config)
        seen.add(type(args.layouts["q"].shape[1]))
        return lambda tensors, bundle: seen.add(type(tensors["q"].ptr)) or bind(tensors, bundle)

    monkeypatch.setattr(type(wgmma), "traceable", False)
    monkeypatch.setattr(wgmma, "prepare", watched)
    arguments = warmed(gpu, operator := gpu.create_operator("FusedAttn"))
    for _ in range(3):
        operator.exec(**arguments(70))
    assert seen == {int}


@pytest.fixture
def scratch_registry(monkeypatch):
    monkeypatch.setattr(registry, "_algorithms", {key: list(each) for key, each in registry._algorithms.items()})


def test_a_plugin_with_a_tensor_map_and_two_kernels_is_replayed(gpu, full_calls, scratch_registry, tmp_path):
    source = "struct Params { ok::TensorMap src; float* dst; int rows; };\nvoid pass_over(const Params p) {}"
    (tmp_path / "passes.cuh").write_text(source)

    @ok.register_algorithm("Softmax", device="cuda", priority=200)
    class TwoPasses(ok.Algorithm):
        name, traceable = "two_passes", True

        def prepare(self, args, config):
            kernel, rows = args.cuda.load_kernel(tmp_path / "passes.cuh", "pass_over"), args.layouts["src"].shape[0]

            def bind(tensors, bundle):
                src = ok.extend.encode_tiled(tensors["src"].ptr, 4, (32, rows), (128,), (32, 8))
                grids = (ok.extend.minimum(rows, 132), ok.extend.ceil_div(rows, 8))
                return ok.extend.in_sequence(
                    *(kernel.bind(n, 32, src=src, dst=tensors["dst"], rows=rows) for n in grids)
                )

            return bind

    operator = gpu.create_operator("Softmax")
    for rows in range(100, 200, 7):
        assert_exec_equals_a_fresh_bind(gpu, operator, {"src": L((rows, 32), ok.float32)})
    assert (len(full_calls), [grid[0] for _, grid, _ in gpu.launches]) == (2, [132, 25])


def test_a_layer_of_own_kernels_is_replayed_at_new_addresses(gpu, full_calls):
    operator = gpu.create_operator("MultiHeadAttn", param := layer_param(128))
    layouts = {"queries": L((2, 50, 128), ok.float16), "qkvo_weight_bias": L((param.weight_count(),), ok.float16)}
    for _ in range(5):
        assert_exec_equals_a_fresh_bind(gpu, operator, layouts)
    assert len(full_calls) == 2


def test_a_class_learns_outputs_in_place_after_outputs_apart(gpu, full_calls):
    operator = gpu.create_operator("Add")
    for size in range(100, 160):
        if size == 140:
            full_calls.clear()
        a, b, dst = (gpu.place(L((size,), ok.float32)) for _ in range(3))
        dst = a if size >= 120 else dst
        add_and_compare(gpu, operator, a, b, dst)
    assert not full_calls


def test_interleaved_outputs_are_replayed_at_new_lengths(gpu, full_calls):
    operator = gpu.create_operator("FusedAttnBackward")
    for tokens in range(70, 90):
        given = {name: gpu.place(L((2, tokens, 4, 64), ok.float16)) for name in ("diff", "q", "k", "v", "out")}
        given["lse"], packed = gpu.place(L((2, 4, tokens), ok.float32)), gpu.place(L((2, tokens, 3, 4, 64), ok.float16))
        given |= {"dq": packed[:, :, 0], "dk": packed[:, :, 1], "dv": packed[:, :, 2]}
        plan, workspace = operator.plan(**given), gpu.place(L((1 << 20,), ok.uint8))
        assert_exec_equals_the_plan(gpu, operator, plan, given | {"workspace": workspace})
    assert len(full_calls) == 2
    with pytest.raises(ok.ArgumentError, match="dq overlaps dk"):
        operator.exec(**given | {"dk": given["dq"]}, workspace=workspace)


def test_a_result_for_another_problem_does_not_split_a_class(gpu, cache, full_calls, monkeypatch):
    def count_full_calls(handle):
        operator, draw = handle.create_operator("FusedAttn"), random.Random(0)
        full_calls.clear()
        for _ in range(150):
            _, param, layouts = prefill(draw)
            operator.param = operator.Param(**param)
            assert_exec_equals_a_fresh_bind(handle, operator, layouts)
        return len(full_calls)

    without = count_full_calls(RecordingGpu(monkeypatch))
    store_result(gpu, cache, L((1, 64, 2, 32), ok.float16))
    assert count_full_calls(gpu) == without


def test_an_imported_result_reaches_a_warm_class(gpu, cache, tmp_path):
    store_result(gpu, cache, x := L((2, 250, 4, 64), ok.float16))
    cache.export_to(tmp_path / "results.json")
    cache.clear()
    arguments = warmed(gpu, operator := gpu.create_operator("FusedAttn"))
    cache.import_from(tmp_path / "results.json")
    launches = gpu.recorded(partial(operator.exec, **(given := arguments(250))))
    plan = operator.plan(x, x, x, lse=None)
    assert (plan.algorithm, launches) == ("mma", gpu.recorded(plan.bind(**given)))


def test_a_class_that_cannot_be_replayed_stops_tracing_and_says_so_once(gpu, monkeypatch, caplog):
    traces, trace = [], classes.Example.trace
    monkeypatch.setattr(classes.Example, "trace", lambda *arguments: traces.append(1) or trace(*arguments))
    monkeypatch.setattr(classes, "_MISSES_TO_WARN", 30)
    operator = gpu.create_operator("MultiHeadAttn", param := layer_param(128))
    weights = gpu.place(L((param.weight_count(),), ok.float16))
    for tokens in range(2, 42):
        operator(gpu.place(L((1, tokens, 128), ok.float16)), qkvo_weight_bias=weights)
    assert len(traces) == 16
    assert [each.getMessage()[:58] for each in caplog.records] == [
        "MultiHeadAttnForward on fused has met 30 new shapes that i"
    ]


def test_a_stream_of_new_shapes_evicts_no_other_class(gpu, full_calls, monkeypatch):
    monkeypatch.setattr(dispatch, "_KEPT", 8)
    first, second = (gpu.create_operator("FusedAttn", causal=causal) for causal in (False, True))
    arguments = warmed(gpu, first)
    warmed(gpu, second)
    full_calls.clear()
    first.exec(**arguments(99))
    assert not full_calls


def test_a_replayed_signature_is_kept_once_it_has_returned(gpu, monkeypatch):
    arguments = warmed(gpu, operator := gpu.create_operator("FusedAttn"))
    replays, resize = [], classes.SizeClasses.resize
    monkeypatch.setattr(classes.SizeClasses, "resize", lambda *given: replays.append(1) or resize(*given))
    for tokens in (95, 95, 96, 96) * 4:
        given = arguments(tokens)
        assert_exec_equals_the_plan(gpu, operator, operator.plan(**given, lse=None), given)
    assert len(replays) == 4


def test_calls_that_take_turns_launch_their_own_parameters_and_pack_none_again(gpu):
    draw, turns = random.Random(0), []
    for problem in (prefill, backward):
        name, param, layouts = problem(draw)
        operator = gpu.create_operator(name, **param)
        for _ in range(3):  # until its addresses are traced
            plan, tensors = placed(gpu, operator, layouts)
            operator.exec(**tensors)
        turns.append((operator, plan, tensors))
    for _, entry, *_ in operator._dispatcher._latest.values():
        entry.move = lambda *_: pytest.fail("it was packed again")
    for turn in turns * 2:
        assert_exec_equals_the_plan(gpu, *turn)


def test_a_replay_names_a_number_that_its_field_cannot_hold(gpu, full_calls, scratch_registry, tmp_path):
    (tmp_path / "count.cuh").write_text("struct Params { float* dst; int rows; };\nvoid count(const Params p) {}")

    @ok.register_algorithm("Softmax", device="cuda", priority=200)
    class Count(ok.Algorithm):
        name, traceable = "count", True

        def prepare(self, args, config):
            kernel, rows = args.cuda.load_kernel(tmp_path / "count.cuh", "count"), args.layouts["src"].shape[0]
            return lambda tensors, bundle: kernel.bind(1, 32, dst=tensors["dst"], rows=rows << 20)

    operator = gpu.create_operator("Softmax")
    for rows in (100, 101, 102):
        plan, tensors = placed(gpu, operator, {"src": L((rows, 32), ok.float32)})
        assert_exec_equals_the_plan(gpu, operator, plan, tensors)
    with pytest.raises(ok.ArgumentError, match=r"Params\.rows cannot hold"):
        operator.exec(**placed(gpu, operator, {"src": L((2048, 32), ok.float32)})[1])
    assert_exec_equals_the_plan(gpu, operator, plan, tensors)
    assert len(full_calls) == 2


def test_memory_stays_flat_over_new_shapes(gpu, monkeypatch):
    monkeypatch.setattr(dispatch, "_KEPT", 200)
    monkeypatch.setattr(memos, "_KEPT", 200)
    operator, blocks = gpu.create_operator("FusedAttn", causal=True), []
    for half in (range(1000, 3000), range(3000, 5000)):
        for tokens in half:
            operator.exec(**{name: gpu.place(L((40, tokens, 4, 64), ok.float16)) for name in ("q", "k", "v", "out")})
            gpu.launches.clear()
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 2000


@pytest.mark.parametrize("returns", [False, True])
def test_new_shapes_do_not_keep_pythons_collector_busy(gpu, returns):
    operator = gpu.create_operator("FusedAttn", causal=True)

    def collections_over(token_counts):
        before = sum(each["collections"] for each in gc.get_stats())
        for tokens in (count - back for count in token_counts for back in range(1 + 2 * returns)):
            operator.exec(**{name: gpu.place(L((40, tokens, 4, 64), ok.float16)) for name in ("q", "k", "v", "out")})
            gpu.launches.clear()
        return sum(each["collections"] for each in gc.get_stats()) - before

    collections_over(range(1000, 1600))
    assert collections_over(range(1600, 3600)) <= 3
