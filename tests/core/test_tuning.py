"""Choosing by measurement."""

import contextlib
import gc
import logging
import warnings
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import assert_close, decode_inputs, ints, normal, on, on_gpu, qkv, reference
from timed_operator import Race, runs, timed, use_toy_clock
from toy_operator import define

import oprkit as ok
from oprkit.opr.core.tuning.key import problem_key
from oprkit.opr.core.tuning.rig import Rig, rig_of
from oprkit.testing import load_specs

pytestmark = [pytest.mark.usefixtures("cache"), pytest.mark.filterwarnings("error::RuntimeWarning")]
SRC = np.arange(1, 101, dtype=np.float32)


@pytest.fixture
def toy(cpu_handle, monkeypatch):
    use_toy_clock(monkeypatch)
    return cpu_handle


def profiling(device="cpu"):
    handle = ok.create_handle(device)
    handle.strategy = "profile"
    return handle


def test_the_fastest_wins_and_serves_later_handles_without_trials(toy):
    race = toy.create_operator(Race)
    race.exec(SRC, dst := np.empty_like(SRC), toy.alloc_workspace(8192))
    tuning = race.tune(SRC)
    assert [(each.label, each.microseconds) for each in tuning.trials] == [
        ("greedy", 30),
        ("steady", 60),
        ("preferred", 90),
    ]
    assert tuning.heuristic.label == race.get_algorithm_info_heuristic(SRC).name == "preferred"
    runs.clear()
    race.exec(SRC, dst, toy.alloc_workspace(8192))
    for handle in (ok.create_handle("cpu"), profiling()):
        handle.create_operator(Race)(SRC[:70])
    assert runs == {"greedy": 3}
    explanation = race.explain(SRC)
    assert (explanation.chosen, explanation.tuned, explanation["steady"].microseconds) == ("greedy", True, 60)
    race.execution_policy = "steady"
    assert race.plan(SRC).algorithm == "steady"


def test_long_finalists_are_timed_at_the_clocks_that_they_sustain(toy, monkeypatch):
    def microseconds(rig, launch):
        before = runs["hot"]
        launch(0)
        streak[:] = [streak[0] + 1 if runs["hot"] > before else 0]
        return 5200 if streak[0] == 0 else 5000 if streak[0] <= 12 else 5600

    streak, operator = [0], define("Throttled")
    timed(operator, "hot", 0, priority=9)
    timed(operator, "cool", 0)
    monkeypatch.setattr(Rig, "microseconds", microseconds)
    for settling, winner in ((0, "hot"), (150_000, "cool")):
        monkeypatch.setattr(Rig, "settling_microseconds", settling)
        assert toy.create_operator(operator).tune(SRC, remember=False).best.label == winner


def test_an_algorithm_that_sustains_its_clocks_beats_any_number_that_do_not(toy, monkeypatch):
    def microseconds(rig, launch):
        before = runs.copy()
        launch(0)
        (name,) = runs - before
        streak[:] = [*streak, name] if name in streak else [name]
        return 5200 if name == "cool" else 5000 if len(streak) <= 12 else 5600

    streak, operator = [], define("ManyThrottled")
    for index in range(5):
        timed(operator, f"hot{index}", 0, priority=9 - index)
    timed(operator, "cool", 0)
    monkeypatch.setattr(Rig, "microseconds", microseconds)
    monkeypatch.setattr(Rig, "settling_microseconds", 150_000)
    assert toy.create_operator(operator).tune(SRC, remember=False).best.label == "cool"


@pytest.mark.parametrize("cool_runs", range(0, 120, 10))
def test_clocks_that_fall_during_a_search_do_not_change_its_winner(toy, monkeypatch, cool_runs):
    """The slow one is no finalist, so it is timed only once, and early."""
    operator, at_full_speed = define(f"Falling{cool_runs}"), Rig.microseconds
    for priority, (name, time) in enumerate({"slow": 1070, "fast": 920, "as_fast": 920}.items()):
        timed(operator, name, time, priority=priority)
    monkeypatch.setattr(Rig, "microseconds", lambda *call: at_full_speed(*call) * (1 + (runs.total() > cool_runs) / 5))
    assert toy.create_operator(operator).tune(SRC, remember=False).best.label != "slow"


@pytest.mark.parametrize("disturbed", [3, 4, 5])
def test_one_disturbed_run_in_the_turns_does_not_change_the_winner(toy, monkeypatch, disturbed):
    def microseconds(rig, launch):
        time = undisturbed(rig, launch)
        return time + 10_000 * (time == 25_000 and runs["rival"] == disturbed)

    operator, undisturbed = define(f"Disturbed{disturbed}"), Rig.microseconds
    timed(operator, "preferred", 27_500, priority=9)
    timed(operator, "rival", 25_000)
    monkeypatch.setattr(Rig, "microseconds", microseconds)
    assert toy.create_operator(operator).tune(SRC, remember=False).best.label == "rival"
    assert runs["rival"] >= disturbed


def test_without_remember_nothing_changes(toy, cache):
    race = toy.create_operator(Race)
    assert race.tune(SRC, remember=False, algorithms=["steady"]).best.label == "steady"
    assert (race.plan(SRC).algorithm, cache.records(), runs["greedy"]) == ("preferred", [], 0)


@pytest.mark.parametrize(
    "rule", [{"workspace_limit_in_bytes": 1024}, {"positive_attr": ok.Attribute.REPRODUCIBLE}], ids=str
)
def test_limits_and_attributes_hold_in_trials_and_in_stored_results(toy, rule):
    assert toy.create_operator(Race).tune(SRC, **rule).best.label == "steady"
    assert not runs["greedy"]
    assert profiling().create_operator(Race).plan(SRC).algorithm == "greedy"
    ok.TuningCache().clear()
    toy.create_operator(Race).tune(SRC)
    runs.clear()
    strict = profiling()
    vars(strict).update(rule)
    assert (strict.create_operator(Race).plan(SRC).algorithm, runs) == ("steady", {})


def test_sub_operators_are_tuned_at_every_depth(toy):
    def wrapper(name, inner):
        def compose(self, args, recipe):
            recipe.call("inner", inner, **recipe.arguments)

        outer = define(name)
        ok.register_algorithm(outer, device="cpu")(
            type(name, (ok.ComposedAlgorithm,), {"name": "wrap", "compose": compose})
        )
        return outer

    outer = wrapper("Outermost", wrapper("Middle", Race))
    assert toy.create_operator(outer).tune(SRC).best.label == "wrap [inner: wrap [inner: greedy]]"
    runs.clear()
    ok.create_handle("cpu").create_operator(outer)(SRC)
    assert runs == {"greedy": 1}


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (lambda src, dst: np.copyto(dst, src * 1.01), "dst disagrees with that of naive: a row is off by 0.01"),
        (lambda src, dst: np.copyto(dst[:-1], src[:-1]), "off by inf"),
        (lambda src, dst: 1 / 0, "it raised ZeroDivisionError"),
    ],
    ids=["wrong", "gap", "raises"],
)
def test_a_bad_candidate_is_rejected_even_if_it_is_preferred(toy, request, run, words):
    operator = define(request.node.callspec.id.title())
    timed(operator, "cheat", 1, run=run, priority=9)
    timed(operator, "naive", 50, attribute=ok.Attribute.NAIVE)
    with pytest.warns(RuntimeWarning, match=f"tuning rejects cheat .*{words}"):
        assert profiling().create_operator(operator)(SRC).dst.numpy().tolist() == SRC.tolist()
    assert toy.create_operator(operator).plan(SRC).algorithm == "naive"


def test_an_accumulation_happens_once_under_tuning(toy):
    operator = define("Accumulate")
    operator.updated_inputs = classmethod(lambda cls, layouts: ("src",))
    for name, time in (("slow", 9), ("fast", 1)):
        timed(operator, name, time, run=lambda src, dst: np.copyto(dst, np.add(src, 1, out=src)))
    total = np.zeros(3, np.float32)
    profiling().create_operator(operator)(total)
    assert total.tolist() == [1, 1, 1]
    assert runs["fast"] > 2


def test_trials_leave_the_callers_cache_alone_and_the_first_call_appends_once(handle):
    arrays, layout = decode_inputs([40, 7], page=16), ok.TensorLayout((2, 1, 4, 64), ok.float16)
    inputs, copies = (
        on(handle, {name: x.copy() for name, x in arrays.items()}),
        {name: x.copy() for name, x in arrays.items()},
    )
    assert len(handle.create_operator("DecodeAttn").tune(**inputs, remember=False).trials) > 1
    np.testing.assert_array_equal(inputs["k_cache"].numpy(), arrays["k_cache"])
    handle.strategy, out, operator = ok.Strategy.PROFILE, handle.empty(layout), handle.create_operator("DecodeAttn")
    operator.exec(**inputs, out=out, workspace=handle.alloc_workspace(1 << 26))
    assert_close(out, reference("DecodeAttn", **copies).out)
    np.testing.assert_array_equal(inputs["k_cache"].numpy(), copies["k_cache"])
    assert operator.explain(**inputs, lse=None).tuned


def test_tuning_does_not_advance_dropout(handle):
    handle.strategy, param = "PROFILE", ok.FusedAttnForward.Param(dropout_prob=0.5)
    assert_close(
        handle.create_operator("FusedAttn", param)(**on(handle, qkv())).out, reference(param=param, **qkv()).out
    )


def test_trials_have_the_callers_lengths_or_else_full_ones(cpu_handle, monkeypatch):
    seen = set()
    monkeypatch.setattr(
        ok.FusedAttnForward, "check_values", lambda param, tensors: seen.add(tuple(tensors["seqlens_k"].numpy()))
    )
    for lengths, expected in ((ints(3, 5), (3, 5)), (ok.TensorLayout((2,), ok.int32), (7, 7))):
        cpu_handle.create_operator("FusedAttn").tune(**qkv(), seqlens_k=lengths)
        assert seen.pop() == expected


FAMILIES = (
    "paged-packed-float16 packed-uneven key-windows dbias-paged everything-float16 beams-paged cyclic-50-4 mixed-caches"
)
FAMILIES += " mask-windows-appended-float32-0 mask-3d-float16-0.0078 dropout-bfloat16-0.0625 rgb-stem"


@pytest.mark.parametrize("case", [case for case in load_specs() if case.name in FAMILIES.split()], ids=str)
def test_layouts_alone_make_a_valid_problem_on_which_all_candidates_agree(handle, case):
    operator = handle.create_operator(case.operator, **case.param)
    tuning = operator.tune(**case.layouts())
    handle.synchronize()
    assert not any(trial.rejection for trial in tuning.trials)
    assert operator.plan(**case.layouts()).algorithm == tuning.best.policy.algo


def test_a_preprocessed_filter_is_tuned_within_its_algorithm(handle):
    conv = handle.create_operator("ConvBias", format="NHWC", pad_h=1, pad_w=1)
    src, filter = (
        handle.tensor((40 * normal(*shape)).clip(-127, 127).astype(np.int8), ok.QuantizedS8(0.02))
        for shape in ((2, 9, 9, 64), (64, 3, 3, 64))
    )
    ready = conv.plan(src, filter, dst=ok.QuantizedS8(1)).preprocess(filter)
    tuning = conv.tune(src, dst=ok.QuantizedS8(1), preprocessed_filter=ready)
    assert {trial.policy.algo for trial in tuning.trials} == {ready.algorithm}
    assert conv.explain(src, dst=ok.QuantizedS8(1), preprocessed_filter=ready).tuned


def test_200_new_lengths_need_few_trials_and_compiles(handle, cache, caplog):
    handle.strategy = ok.Strategy.PROFILE
    arrays = on(handle, qkv(1, 264, 264, 1, 32))
    with caplog.at_level(logging.INFO, "oprkit"):
        for length in range(65, 265):
            operator = handle.create_operator("FusedAttn", causal=True, max_seqlen_q=length, seed=length)
            operator(**{name: x[:, :length] for name, x in arrays.items()})
    words = [record.getMessage().split()[0] for record in caplog.records]
    assert (words.count("tuned"), words.count("chose"), len(cache.records())) == (3, 200, 3)
    assert words.count("compiled") < 25


def test_the_key_tells_apart_what_matters(cpu_handle):
    def key(shape=(8, 300, 12, 64), dtype=ok.float16, strides=None, alignment=256, **fields):
        layouts = dict.fromkeys("qkv", ok.TensorLayout(shape, dtype, strides, alignment))
        return problem_key(ok.FusedAttnForward.make_args(cpu_handle, ok.FusedAttnForward.Param(**fields), layouts))

    assert key() == key((7, 511, 12, 64)) == key(seed=3) == key(alignment=16)
    others = [key((8, 300, 16, 64)), key((8, 300, 12, 56)), key((8, 513, 12, 64)), key((1, 300, 12, 64))]
    others += [key(dtype=ok.bfloat16), key(causal=True), key(alignment=2), key(strides=(300 * 768, 64, 300 * 64, 1))]
    assert len({key(), *others}) == 9


def test_a_result_is_not_used_by_other_code_or_devices_or_once_it_stops_fitting(toy, cache):
    toy.create_operator(Race).tune(SRC)
    (record,) = cache.records()
    gone = replace(record.trials[0], policy=ok.ExecutionPolicy("greedy", config="gone"))
    changes = [({"versions": "older"}, "preferred"), ({"device": "another"}, "preferred")]
    for change, expected in [*changes, ({"trials": (gone, *record.trials[1:])}, "steady")]:
        cache.clear()
        cache._put([record._replace(**change)])
        assert ok.create_handle("cpu").create_operator(Race).plan(SRC).algorithm == expected


def test_bad_requests_are_refused(toy):
    with pytest.raises(ok.UnknownNameError, match="did you mean 'PROFILE'"):
        toy.strategy = "profil"
    with pytest.raises(ok.UnknownNameError, match="did you mean 'steady'"):
        toy.create_operator(Race).tune(SRC, algorithms=["stedy"])
    with pytest.raises(ok.NoAlgorithmError, match="no candidate fits"):
        toy.create_operator(Race).tune(SRC, algorithms=["greedy"], workspace_limit_in_bytes=0)
    with pytest.raises(ok.ArgumentError, match="nothing to time"):
        toy.create_operator(Race).tune(SRC[:0])
    with pytest.raises(ok.ArgumentError, match="seqlens_k gives sequence 1 the length 99"):
        profiling().create_operator("FusedAttn")(**qkv(), seqlens_k=ints(1, 99))


def test_nothing_is_tuned_during_graph_capture(cuda_handle, cache):
    inputs, graph = on_gpu(qkv()), torch.cuda.CUDAGraph()
    operator, out = cuda_handle.create_operator("FusedAttn"), torch.empty_like(inputs["q"])
    operator.exec(**inputs, out=out)
    cuda_handle.strategy = ok.Strategy.PROFILE
    with warnings.catch_warnings(action="error"), torch.cuda.graph(graph):
        operator.exec(**inputs, out=out.zero_())
    graph.replay()
    assert_close(out.cpu(), reference(**qkv()).out)
    assert cache.records() == []


def test_a_size_query_that_deduces_lse_agrees_with_an_exec_that_leaves_it_out(cpu_handle):
    operator, arrays = cpu_handle.create_operator("FusedAttn"), qkv() | {"out": np.empty((2, 5, 2, 64), np.float16)}
    operator.tune(**arrays, lse=None, algorithms="proxy")
    assert operator.get_workspace_in_bytes(**arrays) == operator.get_workspace_in_bytes(**arrays, lse=None) > 0


def test_a_tuned_convolution_keeps_its_configuration_when_preprocessed(handle):
    conv, dtype = handle.create_operator("ConvBias", format="NHWC"), ok.QuantizedS8(0.1)
    src, filter = (handle.tensor(np.ones(shape, np.int8), dtype) for shape in ((2, 9, 9, 64), (64, 1, 1, 64)))
    best = conv.tune(src, filter, dst=dtype).best
    ready = conv.plan(src, filter, dst=dtype).preprocess(filter)
    explanation = conv.explain(src, dst=dtype, preprocessed_filter=ready)
    assert (explanation.tuned, str(explanation[ready.algorithm].info.config)) == (True, str(best.policy.config))


def test_unfilled_tensors_reject_nothing(cpu_handle):
    arrays = {
        name: np.random.default_rng(0).integers(0, 2**16, x.shape, np.uint16).view(np.float16)
        for name, x in qkv().items()
    }
    assert not any(trial.rejection for trial in cpu_handle.create_operator("FusedAttn").tune(**arrays).trials)


@pytest.mark.parametrize(
    ("most", "chosen", "words"), [(4000, "steady", "no memory"), (0, "preferred", "left to the heuristic")]
)
def test_a_lack_of_memory_warns_once_and_stores_nothing(toy, cache, monkeypatch, most, chosen, words):
    def allocate(size):
        if size > most:
            raise MemoryError
        return toy.alloc_workspace(size)

    monkeypatch.setattr(rig_of(toy), "_allocate", allocate)
    toy.strategy = "PROFILE"
    with pytest.warns(RuntimeWarning, match=words) as caught:
        assert {toy.create_operator(Race).plan(SRC[:length]).algorithm for length in range(80, 90)} == {chosen}
    assert (len(caught), cache.records()) == (1, [])


@pytest.mark.parametrize("kind", ["backward", "rejected", "refused"])
def test_scratch_memory_is_freed_at_once(toy, monkeypatch, kind):
    """On a GPU, a free that waited for the garbage collector could fall inside a graph capture and break it."""

    def allocate(size):
        blocks.append(weakref.ref((tensor := toy.alloc_workspace(size)).owner))
        return tensor

    blocks, data = [], ok.TensorLayout((1, 9, 2, 8), ok.float32)
    monkeypatch.setattr(rig_of(toy), "_allocate", allocate)
    gc.disable()
    try:
        if kind == "backward":
            toy.create_operator("FusedAttnBackward").tune(
                *[data] * 4, out=data, lse=ok.TensorLayout((1, 2, 9), ok.float32)
            )
        elif kind == "rejected":
            timed(operator := define("Faulty"), "naive", 5, attribute=ok.Attribute.NAIVE)
            timed(operator, "raises", 1, run=lambda src, dst: 1 / 0)
            with warnings.catch_warnings(action="ignore"):
                toy.create_operator(operator).tune(SRC)
        else:
            with contextlib.suppress(ok.NoAlgorithmError):
                toy.create_operator(Race).tune(SRC, algorithms=["greedy"], workspace_limit_in_bytes=0)
        assert blocks
        assert not any(block() is not None for block in blocks)
    finally:
        gc.enable()
