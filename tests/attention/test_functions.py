"""Score and mask functions and their tables, as arguments of the attention operators."""

import pickle
import random
from functools import partial

import numpy as np
import pytest
from helpers import assert_close, backward_arguments, each_policy, floats, in_drawn_form, ints, on, qkv
from hypothesis import given, settings
from hypothesis import strategies as st
from recording_gpu import RecordingGpu
from torch_attention import attention, attention_gradients

import oprkit as ok
from oprkit import functional
from oprkit.handle.registry import registry
from oprkit.opr.core import dispatch
from oprkit.opr.core.tuning import trials
from oprkit.opr.core.tuning.key import problem_key
from oprkit.testing import Checker, OfflineHandle, SpecError, load_specs
from oprkit.testing.named_functions import capped_relative, distance, documents, prefix, stripes

CPU = ok.create_handle("cpu")
L = ok.TensorLayout
X = L((2, 256, 4, 64), ok.bfloat16)
FUNCTIONS = {"score_mod": capped_relative, "mask_mod": documents}


def tables_for(batch=2, heads=2):
    return {
        "gains": 1 + floats(batch, heads) / 4,
        "relative": floats(heads, 81),
        "sizes": ints(4, 30, 3)[:batch],
        "slopes": floats(heads) / 8,
        "prefixes": np.arange(heads) * 3,
    }


def own_tables(param, batch=2, heads=2):
    return {name: table for name, table in tables_for(batch, heads).items() if name in param.table_names}


@st.composite
def problems(draw):
    def some(*options):
        return draw(st.sampled_from(options))

    batch, queries, keys, kv_heads = some(1, 2, 3), some(1, 9, 35), some(1, 12, 50), some(1, 2)
    heads = kv_heads * some(1, 3)
    arrays = {"q": floats(batch, queries, heads, 4)}
    arrays |= {name: floats(batch, keys, kv_heads, 4, seed=ord(name)) for name in "kv"}
    arrays = in_drawn_form(draw, arrays)
    if bias := some(None, "float", "bool"):
        values = floats(batch, 1, queries, keys, seed=3)
        arrays["bias"] = values > -0.5 if bias == "bool" else values
    arrays |= {name: floats(heads, seed=len(name)) / 4 for name in ("sinks", "alibi_slopes") if draw(st.booleans())}
    by_token = [(2, batch * queries)] * (arrays["q"].ndim == 3)
    if shape := some(None, (2, batch, queries), *by_token):
        ends = np.random.default_rng(0).integers(-2, keys + 3, shape)
        arrays["key_windows"] = np.sort(ends, 0).astype(np.int32)
    param = ok.FusedAttnForward.Param(
        score_mod=some(capped_relative, distance, None),
        mask_mod=some(documents, prefix, stripes, None),
        causal=draw(st.booleans()),
        alignment=some(*ok.Alignment),
        window_left=some(-1, 6),
        softcap=some(0, 2),
        bias_type=some(*ok.BiasType),
        dropout_prob=some(0, 0.3),
        need_dbias=bias == "float",
    )
    tables = own_tables(param, batch, heads)
    arrays |= {f"table{index}": tables[name] for index, name in enumerate(param.table_names)}
    return param, arrays | {"rng_state": np.array([5, 6])}


@settings(max_examples=60)
@given(problems())
def test_naive_and_proxy_match_torch_in_values_and_gradients(problem):
    param, arrays = problem
    forward, backward = (CPU.create_operator(name, param) for name in ("FusedAttnForward", "FusedAttnBackward"))
    out, lse, _ = attention(param, on(CPU, arrays))
    for policy in each_policy(forward, **arrays):
        results = forward(**arrays)
        for found, expected in ((results.out, out), (results.lse, lse)):
            assert_close(found, expected, 2e-7 if policy.algo == "naive" else 2e-5)

    arrays = arrays | {"dlse": floats(*lse.shape, seed=4)}
    arguments = on(CPU, backward_arguments(backward, arrays, results, floats(*out.shape, seed=5)))
    learned, gradients = param.score_mod.tables if param.score_mod else (), attention_gradients(param, arguments)
    arguments["dtables"] = dict.fromkeys(learned, ok.float32)
    for policy in each_policy(backward, **arguments):
        results = backward(**arguments)
        found = results._asdict() | {f"dtable{index}": results.dtables[name] for index, name in enumerate(learned)}
        for name, expected in gradients.items():
            assert_close(found[name], expected, 2e-7 if policy.config == "recomputed" else 5e-5)


def test_the_weights_are_those_that_the_forward_pass_applies():
    arrays, param = qkv(dtype=ok.float32), ok.FusedAttnForward.Param(**FUNCTIONS)
    tables = own_tables(param)
    weights = CPU.create_operator("AttnWeights", param)(arrays["q"], arrays["k"], tables=tables).weights.numpy()
    out = CPU.create_operator("FusedAttn", param)(**arrays, tables=tables).out
    assert_close(out, np.einsum("bhij,bjhd->bihd", weights, arrays["v"]), 1e-5)


def test_every_entry_point_takes_tables_by_name():
    arrays, operator = qkv(), CPU.create_operator("FusedAttn", **FUNCTIONS)
    tables = own_tables(operator.param)
    flat = {f"table{index}": tables[name] for index, name in enumerate(("gains", "relative", "sizes"))}
    expected = operator(**arrays, **flat).out.numpy()
    by_exec, by_plan = np.empty_like(expected), np.empty_like(expected)
    operator.exec(**arrays, tables=tables, out=by_exec)
    operator.plan(**arrays, tables=tables, out=by_plan, lse=None).bind(**arrays, tables=tables, out=by_plan)()
    found = [
        by_exec,
        by_plan,
        operator(**arrays, tables=dict(reversed(tables.items()))).out.numpy(),
        pickle.loads(pickle.dumps(operator))(**arrays, tables=tables).out.numpy(),
        functional.attention(**arrays, **FUNCTIONS, tables=tables),
        functional.run("FusedAttn", **arrays, **FUNCTIONS, tables=tables)["out"],
        Checker(CPU, "FusedAttn", **FUNCTIONS).check("naive", **arrays, tables=tables)["naive"]["out"],
    ]
    assert all(np.array_equal(each, expected) for each in found)
    assert operator.deduce_layout(**arrays, tables=tables) == operator.deduce_layout(**arrays, **flat)
    assert operator.explain(**arrays, tables=tables).chosen == "naive"


def test_a_gradient_is_produced_only_when_it_is_named():
    arrays, param = qkv(), ok.FusedAttnForward.Param(**FUNCTIONS)
    tables, backward = own_tables(param), CPU.create_operator("FusedAttnBackward", param)
    out, lse = functional.attention(**arrays, **FUNCTIONS, tables=tables, return_lse=True)
    arguments = arrays | {"diff": out, "out": out, "lse": lse, "tables": tables}
    assert backward(**arguments).dtables is None
    assert "dtable0" not in backward.deduce_layout(**arguments)
    results = backward(**arguments, dtables={"relative": ok.float32})
    assert (len(results), list(results.dtables)) == (5, ["relative"])
    expected, written = results.dtables["relative"].numpy(), np.full((2, 81), np.nan, np.float32)
    backward.exec(**arguments, dtables={"relative": written})
    by_function = functional.run("FusedAttnBackward", **arguments, **FUNCTIONS, dtables={"relative": ok.float32})
    assert expected.any()
    assert np.array_equal(written, expected)
    assert np.array_equal(by_function["dtables"]["relative"], expected)
    with pytest.raises(ok.ArgumentError, match="overlaps"):
        backward.exec(**arguments, dtables={"relative": tables["relative"]})


@pytest.mark.parametrize("call", [functional.attention, lambda **given: functional.run("FusedAttn", **given)["out"]])
def test_the_functions_see_a_captured_number_change(call):
    arrays, reach = qkv(dtype=ok.float32), [0]

    def near(b, h, i, j):
        return abs(i - j) <= reach[0]

    for reach[0] in (1, 3, 1):
        expected = functional.attention(**arrays, window_left=reach[0], window_right=reach[0], alignment="TOP_LEFT")
        assert np.array_equal(call(**arrays, mask_mod=near), expected)


SLOPES = floats(2)


@pytest.mark.parametrize(
    ("fields", "arguments", "error", "words"),
    [
        ({"score_mod": distance}, {}, TypeError, "tables lacks 'slopes', which score_mod names"),
        ({"score_mod": distance}, {"tables": {"slopes": None}}, TypeError, "tables lacks 'slopes'"),
        ({"score_mod": distance}, {"tables": {"slope": SLOPES}}, TypeError, "did you mean 'slopes'"),
        ({"score_mod": distance}, {"tables": [SLOPES]}, TypeError, "must be a mapping"),
        ({"score_mod": distance}, {"tables": {"slopes": SLOPES}, "table0": SLOPES}, TypeError, "given twice"),
        ({"score_mod": distance}, {"table0": SLOPES, "table1": SLOPES}, TypeError, "the tables are only: slopes"),
        ({"score_mod": distance}, {"tables": {"slopes": floats(2, 2)}}, ValueError, "'slopes' has 2 axes"),
        ({"score_mod": distance}, {"tables": {"slopes": floats(0)}}, ValueError, "'slopes' has the shape"),
        ({"score_mod": distance}, {"tables": {"slopes": np.zeros(2)}}, TypeError, r"tables\['slopes'\].*float64"),
        ({"score_mod": distance}, {"tables": {"slopes": 0.5}}, TypeError, r"tables\['slopes'\]"),
        ({}, {"tables": {"slopes": SLOPES}}, TypeError, "this Param names none"),
        ({}, {"dtables": {}}, TypeError, "unknown argument of FusedAttnForward 'dtables'"),
        ({}, {"block_mask": ints(0)}, ValueError, "needs the mask_mod"),
        ({"score_mod": "distance"}, {}, TypeError, "must be a function"),
        ({"mask_mod": lambda b, h, i, j: i - j}, {}, ValueError, "must return a bool"),
        (
            {"score_mod": lambda s, b, h, i, j, t, u, v, w, x: s, "mask_mod": lambda b, h, i, j, k, m, n, o: i < j},
            {},
            ValueError,
            "9 tables; the limit is 8",
        ),
    ],
)
def test_bad_functions_and_tables_are_refused(fields, arguments, error, words):
    with pytest.raises(error, match=words) as caught:
        CPU.create_operator("FusedAttn", **fields)(**qkv(), **arguments)
    assert isinstance(caught.value, ok.OprkitError)


@pytest.mark.parametrize(
    ("dtables", "words"),
    [
        ({"sizes": ok.int32}, "only mask_mod reads"),
        ({"gains": ok.int32}, "only a float table has a gradient"),
        ({"relative": ok.float16}, "its dtype must be float32"),
        ({"relative": L((2, 80), ok.float32)}, r"its shape must be \[2, 81\]"),
        ({"bias": ok.float32}, "unknown name in dtables 'bias'"),
    ],
)
def test_bad_gradients_of_tables_are_refused(dtables, words):
    backward, arrays = CPU.create_operator("FusedAttnBackward", **FUNCTIONS), qkv()
    tables = own_tables(backward.param) | {"gains": np.ones((2, 2), np.int32)}
    with pytest.raises(ok.OprkitError, match=words):
        backward(arrays["q"], **arrays, out=arrays["q"], lse=floats(2, 2, 5), tables=tables, dtables=dtables)


PACKED = dict.fromkeys("qkv", L((300, 4, 64), ok.bfloat16)) | {f"cu_seqlens_{x}": L((3,), ok.int32) for x in "qk"}


@pytest.mark.parametrize(
    ("fields", "layouts", "refused"),
    [
        ({"mask_mod": stripes}, {}, "mask_mod"),
        ({"score_mod": distance}, {"tables": {"slopes": L((4,), ok.float32)}}, "tables, score_mod"),
        ({}, {"key_windows": L((2, 2, 256), ok.int32)}, "key_windows by sequence"),
        ({}, PACKED | {"key_windows": L((2, 300), ok.int32)}, "key_windows by token"),
        ({}, PACKED | {"key_windows": L((2, 200), ok.int32)}, None),
        ({}, {"key_windows": L((2, 256), ok.int32), "tables": {}}, None),
    ],
)
def test_an_algorithm_that_declares_nothing_is_given_nothing_new(monkeypatch, fields, layouts, refused):
    (proxy,) = (each for each in registry.algorithms(ok.FusedAttnForward, "cpu") if each.name == "proxy")
    monkeypatch.setattr(type(proxy), "takes", ok.Takes())
    operator = ok.create_handle("cpu").create_operator("FusedAttn", **fields)
    reason = operator.explain(**dict.fromkeys("qkv", X) | layouts)["proxy"].reason
    assert reason == (refused and f"it does not take {refused}")


def test_an_algorithm_must_declare_the_gradients_of_tables(monkeypatch):
    (proxy,) = (each for each in registry.algorithms(ok.FusedAttnBackward, "cpu") if each.name == "proxy")
    monkeypatch.setattr(type(proxy), "takes", ok.Takes(inputs=(..., "table0"), params=("score_mod",)))
    backward = ok.create_handle("cpu").create_operator("FusedAttnBackward", score_mod=distance)
    explain = partial(backward.explain, X, X, X, X, out=X, lse=L((2, 4, 256), ok.float32), table0=L((4,), ok.float32))
    assert explain()["proxy"].reason is None
    assert explain(dtables={"slopes": ok.float32})["proxy"].reason == "it does not take dtables"


def drawn_problem(draw, dtype=ok.bfloat16):
    """The same operations each time, on other numbers and tables."""
    cap, reach, period = draw.uniform(5, 50), draw.randint(1, 999), draw.randint(2, 99)
    fields = {
        "score_mod": lambda s, b, h, i, j, relative: cap * np.tanh(s / cap) + relative[h, i - j],
        "mask_mod": lambda b, h, i, j, ids: (ids[b, i] == ids[b, j]) & (abs(i - j) < reach) & (j % period != 1),
    }
    tables = {"relative": L((4, draw.randint(2, 600)), ok.float32), "ids": L((2, draw.randint(2, 600)), ok.int64)}
    return ok.FusedAttnForward.Param(**fields), dict.fromkeys("qkv", L(X.shape, dtype)) | {"tables": tables}


@pytest.mark.parametrize("algorithm", ["wgmma", "mma", "proxy"])
def test_new_numbers_and_tables_compile_nothing(monkeypatch, cache, algorithm):
    gpu, draw, counts = RecordingGpu(monkeypatch), random.Random(0), set()
    for _ in range(6):
        param, layouts = drawn_problem(draw)
        operator = gpu.create_operator("FusedAttn", param)
        operator.execution_policy = algorithm
        operator.plan(**layouts)
        counts.add(len(gpu.kernels))
    assert len(counts) == 1


@pytest.mark.parametrize("dtype", [ok.bfloat16, ok.float32])
def test_new_numbers_and_tables_are_replayed_exactly(monkeypatch, cache, recwarn, dtype):
    gpu, draw, full_calls, runner = RecordingGpu(monkeypatch), random.Random(0), [], dispatch.runner
    monkeypatch.setattr(dispatch, "runner", lambda *arguments: full_calls.append(1) or runner(*arguments))
    for _ in range(40):
        param, layouts = drawn_problem(draw, dtype)
        operator = gpu.create_operator("FusedAttn", param)
        plan = operator.plan(**layouts)
        tensors = {name: gpu.place(layout) for name, layout in plan.layouts.items()}
        tensors["workspace"] = gpu.place(L((plan.workspace_in_bytes,), ok.uint8), offset=-256)
        assert gpu.recorded(partial(operator.exec, **tensors)) == gpu.recorded(plan.bind(**tensors))
    assert len(full_calls) <= 10
    assert not recwarn.list


def test_a_tuned_result_is_kept_by_the_operations_and_not_the_numbers():
    def key(mask_mod):
        param = ok.FusedAttnForward.Param(mask_mod=mask_mod)
        return problem_key(ok.FusedAttnForward.make_args(CPU, param, dict.fromkeys("qkv", X)))

    assert key(lambda b, h, i, j: i & j < 5) == key(lambda b, h, i, j: i & j < 9) != key(lambda b, h, i, j: i & j > 5)
    assert key(None) == ", ".join(f"{name}=bfloat16[~2,~256,4,64]" for name in "qkv") + ", out=bfloat16"


def test_tuning_makes_up_tables_and_leaves_out_the_block_mask(monkeypatch, cache):
    handle, x, seen, complete = ok.create_handle("cpu"), L((2, 20, 2, 8), ok.float32), [], trials.complete_inputs
    monkeypatch.setattr(
        trials, "complete_inputs", lambda args, given: seen.extend(args.layouts) or complete(args, given)
    )
    backward = handle.create_operator("FusedAttnBackward", **FUNCTIONS)
    tables = {name: handle.tensor(table).layout for name, table in own_tables(backward.param).items()}
    creation = handle.create_operator("CreateBlockMask", mask_mod=documents, batch=2, heads=2, queries=20, keys=20)
    hint = {"block_mask": creation.deduce_layout(tables={"sizes": tables["sizes"]})["block_mask"]}
    layouts = dict.fromkeys(("diff", *"qkv", "out"), x) | {"lse": L((2, 2, 20), ok.float32), "tables": tables}
    layouts |= {"key_windows": L((2, 2, 20), ok.int32), "dtables": {"gains": ok.float32}}
    assert not any(trial.rejection for trial in backward.tune(**layouts, **hint).trials)
    assert "dtable0" in seen
    assert "block_mask" not in seen
    assert backward.explain(**layouts).tuned
    assert backward.explain(**layouts, **hint).tuned


def test_a_block_mask_changes_no_result(handle):
    arrays = on(handle, qkv(queries=300, keys=400, heads=4, dtype=ok.bfloat16))
    tables = on(handle, own_tables(ok.FusedAttnForward.Param(**FUNCTIONS), heads=4) | {"sizes": ints(260, 70)})
    creation = handle.create_operator(ok.CreateBlockMask, mask_mod=documents, batch=2, heads=4, queries=300, keys=400)
    (block_mask,) = creation(tables={"sizes": tables["sizes"]})
    fields = creation.param.changed_fields()
    assert (
        functional.run("CreateBlockMask", **fields, tables={"sizes": tables["sizes"]})["block_mask"].shape
        == block_mask.shape
    )
    call = partial(functional.attention, **arrays, **FUNCTIONS, tables=tables)
    assert np.array_equal(call(block_mask=block_mask).numpy(), call().numpy())


def test_a_spec_file_names_its_functions_and_holds_no_code(tmp_path):
    path = tmp_path / "my.yaml"
    path.write_text('version: 1\nFusedAttnForward: {cases: {a: {param: {mask_mod: "lambda b, h, i, j: i < j"}}}}')
    with pytest.raises(SpecError, match=r"unknown mask_mod .* Known: documents"):
        load_specs(path)


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_proxy_compiles_with_the_gradients_of_tables(needs_nvrtc, target):
    (case,) = (each for each in load_specs() if str(each) == "AttnSoftmaxBackward-function")
    handle = OfflineHandle(target)
    handle.create_operator(case.operator, **case.param).plan(**case.layouts())
    assert "attn_softmax_backward_warp" in {kernel.entry for kernel in handle.kernels}
