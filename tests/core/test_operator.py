"""The calls that every operator has."""

import copy
import dataclasses
import gc
import pickle
import weakref

import numpy as np
import pytest
from helpers import assert_close, each_algorithm, ints, layer_inputs, layer_param, normal, on, qkv, reference

import oprkit as ok
from oprkit.handle.registry import registry


def test_exec_the_short_call_and_a_bound_plan_agree(handle):
    operator, inputs = handle.create_operator(ok.FusedAttnForward, causal=True), on(handle, qkv())
    operator.execution_policy = ok.ExecutionPolicy("proxy")
    layouts = operator.deduce_layout(**inputs)
    workspace = handle.alloc_workspace(operator.get_workspace_in_bytes(**layouts))
    by_exec, by_plan = ({name: handle.empty(layouts[name]) for name in operator.outputs} for _ in range(2))
    operator.exec(*inputs.values(), *[None] * 9, *by_exec.values(), workspace)
    operator.plan(**layouts).bind(**inputs, **by_plan, workspace=workspace)()
    short = operator(**inputs)
    assert_close(short.out, reference(param=operator.param, **qkv()).out)
    for name in ("out", "lse"):
        assert (
            by_exec[name].numpy().tobytes() == by_plan[name].numpy().tobytes() == getattr(short, name).numpy().tobytes()
        )


def test_an_output_is_deduced_unless_it_is_none(cpu_handle):
    operator = cpu_handle.create_operator("FusedAttn")
    assert operator.deduce_layout(**qkv())["lse"] == ok.TensorLayout((2, 2, 5), ok.float32)
    assert operator.deduce_layout(**qkv(), lse=None)["lse"] is None
    assert operator(**qkv(), lse=None).lse is None


def test_a_plan_is_immutable_and_ignores_later_changes(cpu_handle):
    operator, out = cpu_handle.create_operator("FusedAttn"), np.empty((2, 5, 2, 64), np.float16)
    plan = operator.plan(**qkv(), out=out, lse=None)
    operator.param = dataclasses.replace(operator.param, causal=True)
    with pytest.raises(AttributeError):
        plan.algorithm = "proxy"
    assert (plan.algorithm, plan.workspace_in_bytes) == ("naive", 0)
    assert operator.plan(**qkv()) != plan


def test_a_step_keeps_its_tensors_alive_and_reads_them_anew(cpu_handle):
    src, dst = np.ones(4, np.float32), np.zeros(4, np.float32)
    step = cpu_handle.create_operator("Relayout").plan(src, dst).bind(src, dst)
    alive = weakref.ref(src)
    del src
    gc.collect()
    alive()[...] = 3
    step()
    assert (dst == 3).all()


def test_bind_refuses_what_the_plan_was_not_made_for(cpu_handle):
    layout = ok.TensorLayout((4, 4), ok.float32)
    plan, dst = cpu_handle.create_operator("Relayout").plan(layout), cpu_handle.empty(layout)
    room = cpu_handle.alloc_workspace(256)
    others = [room.view(layout, 16), room.view(layout.permute(1, 0)), room.view(ok.TensorLayout((4, 4), ok.int32))]
    for src in others:
        with pytest.raises(ok.ArgumentError, match=r"the plan was made for float32\[4,4\]"):
            plan.bind(src, dst)
    with pytest.raises(TypeError, match="dst is missing"):
        plan.bind(room.view(layout))


BAD_CALLS = {
    "shape": ({"k": normal(2, 7, 2, 32)}, ValueError, r"k is float16\[2,7,2,32\].*head size must be q's, 64"),
    "dtype": ({"v": normal(2, 7, 2, 64, dtype=ok.float32)}, TypeError, "v is float32.*must be float16"),
    "missing": ({"k": None}, TypeError, "k is missing"),
    "unknown": ({"seqlen_k": ints(1, 2)}, TypeError, "did you mean 'seqlens_k'"),
    "lse": ({"lse": normal(2, 5, 2, dtype=ok.float32)}, ValueError, r"shape must be \[2, 2, 5\]"),
    "short workspace": ({"workspace": np.zeros(100, np.uint8)}, ValueError, "workspace has 100 bytes"),
    "no workspace": ({"workspace": None}, ValueError, "workspace is missing"),
}


@pytest.mark.parametrize("fault", BAD_CALLS)
def test_bad_input_is_refused_with_the_outputs_untouched(handle, fault):
    changes, built_in, words = BAD_CALLS[fault]
    operator = handle.create_operator("FusedAttn")
    operator.execution_policy = "proxy"
    arrays = qkv() | {"out": np.full((2, 5, 2, 64), 7, np.float16), "workspace": np.zeros(1 << 23, np.uint8)} | changes
    tensors = on(handle, {name: array for name, array in arrays.items() if array is not None})
    with pytest.raises(ok.OprkitError, match=words) as raised:
        operator.exec(**tensors)
    assert isinstance(raised.value, built_in)
    assert (tensors["out"].numpy() == 7).all()


def test_bad_lengths_on_the_cpu_are_refused_before_anything_is_written(cpu_handle):
    arrays = {name: array[0] for name, array in qkv(1, 7, 7).items()} | {"cu_seqlens_q": ints(0, 3, 7)}
    operator, out = cpu_handle.create_operator("FusedAttn"), np.full((7, 2, 64), 7, np.float16)
    for _ in each_algorithm(operator, **arrays, cu_seqlens_k=ints(0, 3, 7)):
        for offsets, words in ((ints(0, 5, 3), "sequence 1 the length -2"), (ints(0, 4, 8), "has 7 tokens")):
            with pytest.raises(ok.ArgumentError, match=f"cu_seqlens_k .*{words}"):
                operator(**arrays, cu_seqlens_k=offsets, out=out)
    assert (out == 7).all()


def test_what_is_written_overlaps_nothing_but_may_interleave(handle):
    relayout, both = handle.create_operator("Relayout"), handle.tensor(np.arange(12, dtype=np.int32).reshape(6, 2))
    with pytest.raises(ok.ArgumentError, match="dst overlaps src"):
        relayout.exec(both[:3], both[2:5])
    relayout.exec(both[:, 0], both[:, 1])
    assert both.numpy()[:, 1].tolist() == [0, 2, 4, 6, 8, 10]

    attention, room = handle.create_operator("FusedAttn"), handle.alloc_workspace(1 << 23)
    attention.execution_policy = "proxy"
    with pytest.raises(ok.ArgumentError, match="out overlaps workspace"):
        attention.exec(**on(handle, qkv()), out=room.view(ok.TensorLayout((2, 5, 2, 64), ok.float16)), workspace=room)


def test_a_read_only_output_is_refused(cpu_handle):
    with pytest.raises(ok.ArgumentError, match="dst is read-only"):
        cpu_handle.create_operator("Relayout").exec(np.ones(2, np.uint8), np.frombuffer(b"ab", np.uint8))


def test_unknown_names_suggest_the_nearest(cpu_handle):
    with pytest.raises(ok.UnknownNameError, match="did you mean 'FusedAttnForward'"):
        cpu_handle.create_operator("FusedAttnForwrd")
    with pytest.raises(TypeError, match="unknown param 'casual'; did you mean 'causal'"):
        cpu_handle.create_operator("FusedAttn", casual=True)
    with pytest.raises(ok.UnknownNameError, match="did you mean 'TOP_LEFT'"):
        cpu_handle.create_operator("FusedAttn", alignment="topleft")
    with pytest.raises(ok.UnknownNameError, match="did you mean 'proxy'"):
        cpu_handle.create_operator("FusedAttn").execution_policy = ok.ExecutionPolicy("proxi")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"causal": "no"}, "type bool"),
        ({"window_left": 1.5}, "type int"),
        ({"window_left": -2}, "from -1"),
        ({"scale": float("nan")}, "finite"),
        ({"scale": "1"}, "type float"),
    ],
)
def test_param_values_are_checked(fields, words):
    with pytest.raises(ok.OprkitError, match=words):
        ok.FusedAttnForward.Param(**fields)


def test_a_whole_param_goes_by_position_or_keyword_and_its_fields_by_keyword(cpu_handle):
    param = ok.FusedAttnForward.Param(causal=True)
    assert cpu_handle.create_operator("FusedAttn", param=param).param == param
    with pytest.raises(ok.ArgumentTypeError, match="positional"):
        ok.FusedAttnForward.Param(1.0)


def test_equal_params_act_alike(handle):
    for value in (-0.0, 0.0):
        dst = handle.create_operator("Fill", value=value)(dst=ok.TensorLayout((1,), ok.float32)).dst
        assert not np.signbit(dst.numpy()).any()


def test_param_is_frozen_assignable_and_answers_to_megdnns_spelling(cpu_handle):
    operator = cpu_handle.create_operator("MultiHeadAttn", embeding_size=6, attn_mask_type="default_mask")
    assert operator.param.embedding_size == operator.param.embeding_size == 6
    assert operator.param.attn_mask_type is ok.AttnMaskType.DEFAULT_MASK
    with pytest.raises(dataclasses.FrozenInstanceError):
        operator.param.num_heads = 2
    operator.param = dataclasses.replace(operator.param, embeding_size=8)
    assert operator.param.embedding_size == 8
    with pytest.raises(TypeError, match=r"must be a MultiHeadAttnForward\.Param"):
        operator.param = ok.FusedAttnForward.Param()


def test_reserve_space_is_empty_in_inference_and_for_most_operators(cpu_handle):
    inputs = layer_inputs(layer_param())
    training = cpu_handle.create_operator("MultiHeadAttn", layer_param())
    kept = training.get_othr_reservespace_in_bytes(**inputs)
    assert kept == 4 * 64 * 2 * (5 + 7 + 7 + 5) + 256
    assert training.get_reservespace(**inputs) == {"mask_reservespace": 0, "othr_reservespace": kept}
    inference = cpu_handle.create_operator("MultiHeadAttn", layer_param(training=False, attn_prob=0.5))
    assert inference.get_othr_reservespace_in_bytes(**inputs) == inference.get_mask_reservespace_in_bytes(**inputs) == 0
    assert cpu_handle.create_operator("Relayout").get_reservespace(inputs["keys"]) == {}
    with pytest.raises(TypeError, match="othr_reservespace is missing"):
        training.exec(**inputs, out=np.empty_like(inputs["queries"]))


@pytest.mark.parametrize("changes", [{}, {"add_zero_attn": True, "kproj_size": 0, "kbias": False, "k_size": 32}])
def test_every_algorithm_writes_the_same_reserve_space(handle, changes):
    from oprkit.opr.attention.layer import split_reserve

    param = layer_param(**changes)
    arrays = layer_inputs(param, dtype=ok.float16)
    operator, inputs = handle.create_operator("MultiHeadAttn", param), on(handle, arrays)
    expected = split_reserve(param, inputs | {"othr_reservespace": reference("MultiHeadAttn", param, **arrays)[3]})
    assert list(expected) == ["q", "k", "v", "context", "lse"]
    for _ in each_algorithm(operator, **inputs):
        for name, piece in split_reserve(param, inputs | {"othr_reservespace": operator(**inputs)[3]}).items():
            assert_close(piece, expected[name], 8e-3)


@pytest.mark.parametrize("order", [3, 4, 5])
def test_a_time_major_input_order_reads_and_writes_memory_that_way(handle, order):
    arrays = layer_inputs(layer_param())
    expected = reference("MultiHeadAttn", layer_param(), **arrays).out.numpy()
    for name in ("queries", "keys", "values"):
        arrays[name] = arrays[name].swapaxes(0, 1).copy().reshape(arrays[name].shape)
    out = handle.create_operator("MultiHeadAttn", layer_param(input_order=order))(**on(handle, arrays)).out
    assert_close(out.numpy().reshape(5, 2, 64).swapaxes(0, 1), expected, 1e-5)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_an_operator_can_be_copied(duplicate):
    operator, x = ok.create_handle("cpu").create_operator("Softmax", axis=0), np.eye(3, 2, dtype=np.float32)
    expected = operator(x).dst.numpy()
    assert np.array_equal(duplicate(operator)(x).dst.numpy(), expected)


def test_a_plugins_param_and_dtype_reach_its_algorithm_as_they_are(monkeypatch):
    monkeypatch.setattr(registry, "_operators", dict(registry._operators))
    monkeypatch.setattr(registry, "_algorithms", dict(registry._algorithms))
    handle, float64, seen = ok.create_handle("cpu"), ok.DType("float64", np.dtype(np.float64)), []

    @dataclasses.dataclass(frozen=True)
    class Percent(ok.Param):
        share: float = 100.0

        def __post_init__(self):
            object.__setattr__(self, "share", self.share / 100)

    @ok.register_operator
    class Share(ok.Operator):
        Param, inputs, outputs = Percent, ("src",), ("dst",)
        deduce = classmethod(lambda cls, param, layouts, dtypes: {"dst": layouts["src"]})

    @ok.register_algorithm(Share, device="cpu")
    class Watch(ok.Algorithm):
        name = "watch"

        def prepare(self, args, config):
            return lambda tensors, bundle: lambda stream: seen.append((args.param.share, tensors["src"].dtype))

    handle.create_operator(Share, share=50)(handle.tensor(np.ones(2), float64))
    assert seen == [(0.5, float64)]
