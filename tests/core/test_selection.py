import numpy as np
import pytest
from helpers import layer_inputs, layer_param, qkv
from toy_operator import add_algorithm, define

import oprkit as ok
from oprkit import Attribute, ExecutionPolicy

SRC = np.arange(4, dtype=np.float32)
Pick = define("Pick")
add_algorithm(Pick, "last", workspace=512, attribute=Attribute.REPRODUCIBLE | Attribute.NAIVE)
add_algorithm(Pick, "fussy", priority=30, declines="it is Tuesday")
add_algorithm(Pick, "greedy", priority=20, workspace=10_240)
add_algorithm(Pick, "steady", priority=10, workspace=2048, attribute=Attribute.REPRODUCIBLE)

Stuck = define("Stuck")
add_algorithm(Stuck, "fussy", declines="it is Tuesday")

Outer = define("Outer")


@ok.register_algorithm(Outer, device="cpu")
class Twice(ok.ComposedAlgorithm):
    name = "twice"

    def compose(self, args, recipe):
        between = recipe.scratch(args.layouts["src"].shape, args.layouts["src"].dtype)
        recipe.call("first", Pick, src=recipe.arguments["src"], dst=between)
        recipe.call("second", Pick, src=between, dst=recipe.arguments["dst"])


def test_a_call_without_a_role_keeps_the_algorithm_that_it_names(cpu_handle):
    named = define("NamesItsPart")

    @ok.register_algorithm(named, device="cpu")
    class Once(ok.ComposedAlgorithm):
        name = "once"

        def compose(self, args, recipe):
            recipe.call(None, Pick, None, "fussy", **recipe.arguments)

    with pytest.raises(ok.NoAlgorithmError, match="it is Tuesday"):
        cpu_handle.create_operator(named)(SRC)


@pytest.fixture
def pick(cpu_handle):
    return cpu_handle.create_operator(Pick)


def test_enumeration_lists_the_available_in_order_of_priority(pick):
    infos = pick.get_all_algorithms_info(SRC)
    assert [(i.name, i.workspace_in_bytes) for i in infos] == [("greedy", 10752), ("steady", 2560), ("last", 1024)]


@pytest.mark.parametrize(
    ("constraints", "expected"),
    [
        ({}, "greedy"),
        ({"workspace_limit_in_bytes": 2560}, "steady"),
        ({"workspace_limit_in_bytes": 2559}, "last"),
        ({"positive_attr": Attribute.REPRODUCIBLE}, "steady"),
        ({"positive_attr": Attribute.REPRODUCIBLE | Attribute.NAIVE}, "last"),
        ({"negative_attr": Attribute.REPRODUCIBLE | Attribute.EXACT}, "greedy"),
    ],
)
def test_the_heuristic_follows_the_calls_or_the_handles_constraints(pick, constraints, expected):
    assert pick.get_algorithm_info_heuristic(SRC, **constraints).name == expected
    for name, value in constraints.items():
        setattr(pick.handle, name, value)
    assert pick.plan(SRC).algorithm == pick.explain(SRC).chosen == expected


def test_an_algorithm_goes_after_the_one_that_it_names_wherever_that_goes(cpu_handle):
    chain = define("Chain")
    for priority, name, faster in ((5, "a", "b"), (4, "b", "d"), (3, "c", "d"), (2, "d", "a"), (1, "e", None)):
        add_algorithm(chain, name, priority=priority, goes_after=lambda self, args, faster=faster: faster)
    assert [info.name for info in cpu_handle.create_operator(chain).get_all_algorithms_info(SRC)] == list("dbace")


def test_an_algorithm_goes_before_the_one_that_it_names_unless_the_attributes_exclude_it(cpu_handle):
    queue = define("Queue")
    for priority, name, slower in ((5, "a", "c"), (4, "b", None), (3, "c", "absent"), (2, "d", "b")):
        attribute = Attribute.NAIVE if name == "d" else Attribute.DEFAULT
        add_algorithm(queue, name, priority=priority, attribute=attribute, goes_before=lambda *_, slower=slower: slower)
    assert [finding.name for finding in cpu_handle.create_operator(queue).explain(SRC)] == list("adbc")
    cpu_handle.negative_attr = Attribute.NAIVE
    assert [finding.name for finding in cpu_handle.create_operator(queue).explain(SRC)] == list("abcd")


def test_an_algorithm_is_asked_for_its_place_only_on_problems_that_it_takes(cpu_handle):
    picky, asked = define("Picky"), []
    add_algorithm(picky, "any")
    takes = ok.Takes(dtypes=("float32",))
    add_algorithm(picky, "floats", takes=takes, goes_after=lambda self, args: asked.append(args.layouts["src"]))
    for src in (SRC.astype(np.int32), SRC[:0], SRC):
        cpu_handle.create_operator(picky).plan(src)
    assert {(layout.shape, layout.dtype) for layout in asked} == {((4,), ok.float32)}


def test_the_three_ways_to_find_nothing_are_told_apart(pick):
    with pytest.raises(ok.NoAlgorithmError, match="too low; the least that would do is 2560"):
        pick.get_algorithm_info_heuristic(SRC, workspace_limit_in_bytes=9, negative_attr=Attribute.NAIVE)
    with pytest.raises(ok.NoAlgorithmError, match="no algorithm has the attributes EXACT"):
        pick.get_algorithm_info_heuristic(SRC, positive_attr=Attribute.EXACT)
    with pytest.raises(ok.NoAlgorithmError, match=r"(?s)no algorithm is available.*src=float32.*fussy: it is Tuesday"):
        pick.handle.create_operator(Stuck).plan(SRC)


def test_a_pin_beats_the_heuristic_and_sizes_the_workspace(pick):
    pick.handle.workspace_limit_in_bytes = 2000
    assert pick.get_workspace_in_bytes(SRC) == 1024
    pick.execution_policy = ExecutionPolicy("steady")
    assert pick.get_workspace_in_bytes(SRC) == 2560
    pick.execution_policy = None
    assert pick.get_workspace_in_bytes(SRC) == 1024


def test_a_pinned_algorithm_that_is_unavailable_raises_with_its_reason(pick):
    pick.execution_policy, dst = "fussy", np.zeros(4, np.float32)
    with pytest.raises(ok.NoAlgorithmError, match=r"(?s)pinned algorithm fussy is unavailable.*it is Tuesday"):
        pick.exec(SRC, dst)
    assert not dst.any()
    assert pick.explain(SRC).chosen is None


def test_explain_gives_every_algorithm_a_status_and_a_reason(pick):
    pick.handle.workspace_limit_in_bytes = 4096
    explanation = pick.explain(SRC)
    assert [finding.status for finding in explanation] == ["unavailable", "excluded", "chosen", "available"]
    assert explanation["fussy"].reason == "it is Tuesday"
    assert "needs 10752 bytes of workspace, over the limit of 4096" in str(explanation)


def test_sub_policies_pin_the_parts_which_set_workspace_and_attributes(cpu_handle):
    outer = cpu_handle.create_operator(Outer)
    assert outer.plan(SRC).attribute == Attribute.DEFAULT
    outer.execution_policy = ExecutionPolicy("twice", sub_policy=[ExecutionPolicy("last"), "steady"])
    plan = outer.plan(SRC)
    assert [sub.algo for sub in plan.policy.sub_policy] == ["last", "steady"]
    assert (plan.workspace_in_bytes, plan.attribute) == (512 + 2560 + 512, Attribute.REPRODUCIBLE | Attribute.NAIVE)
    np.testing.assert_array_equal(outer(SRC).dst.numpy(), SRC)

    outer.execution_policy = ExecutionPolicy("twice", ["last"])
    with pytest.raises(ok.ArgumentError, match="has 2 sub-operators here: first, second"):
        outer.plan(SRC)
    outer.execution_policy = ExecutionPolicy("twice", [None, "fussy"])
    with pytest.raises(ok.NoAlgorithmError, match=r"its second \(Pick\) cannot run: it is Tuesday"):
        outer.plan(SRC)


def test_limits_and_attributes_reach_the_parts(cpu_handle):
    def parts(**constraints):
        info = cpu_handle.create_operator(Outer).get_algorithm_info_heuristic(SRC, **constraints)
        return {part.name for part in info.parts.values()}

    assert parts(positive_attr=Attribute.REPRODUCIBLE) == parts(workspace_limit_in_bytes=3584) == {"steady"}
    assert parts(workspace_limit_in_bytes=3583) == {"last"}
    with pytest.raises(ok.NoAlgorithmError, match="the least that would do is 2048"):
        parts(workspace_limit_in_bytes=2047)


def test_a_configuration_can_be_pinned_or_forced_by_a_limit(cpu_handle):
    attention, arrays = cpu_handle.create_operator("FusedAttn"), qkv(4, 300, 300)
    attention.execution_policy = "proxy"
    roomy = attention.plan(**arrays)
    attention.execution_policy = ExecutionPolicy("proxy", config=str(roomy.all_configs[-1]))
    tight = attention.plan(**arrays)
    assert tight.workspace_in_bytes < roomy.workspace_in_bytes / 4
    attention.execution_policy, cpu_handle.workspace_limit_in_bytes = "proxy", tight.workspace_in_bytes
    assert attention.plan(**arrays).policy == tight.policy
    attention.execution_policy = ExecutionPolicy("proxy", config="huge")
    with pytest.raises(ok.UnknownNameError, match="config of proxy"):
        attention.plan(**arrays)


def test_duplicate_names_are_refused():
    with pytest.raises(ValueError, match="already has a cpu algorithm named 'last'"):
        add_algorithm(Pick, "last")
    with pytest.raises(ValueError, match="already registered"):
        define("Pick")


@pytest.mark.parametrize(
    ("changes", "words", "chosen"),
    [
        ({"attn_mask_type": "USER_DEFINED_MASK", "tensor_combination_type": "ONLY_MASK"}, "USER_DEFINED", "fused"),
        ({"attn_prob": 0.1}, "dropout", "fused"),
    ],
)
def test_the_layer_records_why_cudnn_declines_a_param(cuda_handle, changes, words, chosen):
    operator = cuda_handle.create_operator("MultiHeadAttn", layer_param(**changes))
    arrays = layer_inputs(operator.param, dtype=ok.float16) | {"attn_mask": np.zeros((5, 7), np.float16)}
    explanation = operator.explain(**{name: cuda_handle.tensor(array) for name, array in arrays.items()})
    if "install" in explanation["cudnn"].reason:
        pytest.skip(explanation["cudnn"].reason)
    assert words in explanation["cudnn"].reason
    assert explanation.chosen == chosen


@pytest.mark.parametrize(
    ("backend", "version", "words"), [(91001, "1.26.0", "cuDNN is 9.10.1"), (91900, "1.9.0", "frontend is 1.9.0")]
)
def test_an_old_cudnn_says_so(monkeypatch, backend, version, words):
    from types import SimpleNamespace

    from oprkit.algos.toolkit import cudnn_library

    monkeypatch.setattr(
        cudnn_library, "frontend", lambda: SimpleNamespace(backend_version=lambda: backend, __version__=version)
    )
    assert words in cudnn_library.check_installation.__wrapped__().reason


def test_an_algorithm_registered_later_takes_part(cpu_handle):
    late = define("Late")
    add_algorithm(late, "first")
    assert cpu_handle.create_operator(late).plan(SRC).algorithm == "first"
    add_algorithm(late, "better", priority=1)
    assert cpu_handle.create_operator(late).plan(SRC).algorithm == "better"


def test_the_parts_of_one_problem_evict_no_other_choice(monkeypatch):
    monkeypatch.setattr("oprkit.opr.core.memos._KEPT", 8)
    handle = ok.create_handle("cpu")
    pick, attention = handle.create_operator(Pick), handle.create_operator("FusedAttn")
    before = pick.plan(SRC)
    attention.execution_policy = ExecutionPolicy("proxy", config="16 queries, 0 MiB")
    attention.plan(**qkv(1, 400, 7))
    assert pick.plan(SRC) == before


def test_dropping_an_output_never_needs_more_workspace(cpu_handle):
    """A size that was queried with every output must do for an exec without `lse`."""
    attention = cpu_handle.create_operator("FusedAttn")
    attention.execution_policy = ExecutionPolicy("proxy", config="64 queries, 16 MiB")
    offsets = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), ok.TensorLayout((65,), ok.int32))
    for tokens in range(100, 140, 3):
        layouts = dict.fromkeys("qkv", ok.TensorLayout((tokens, 8, 8), ok.float32)) | offsets
        assert attention.get_workspace_in_bytes(**layouts, lse=None) <= attention.get_workspace_in_bytes(**layouts)


@pytest.mark.parametrize("fields", [{"sub_policy": 3}, {"sub_policy": "last"}, {"config": [1]}])
def test_a_malformed_policy_is_refused(fields):
    assert ExecutionPolicy("twice", sub_policy=None) == ExecutionPolicy("twice")
    with pytest.raises(ok.ArgumentTypeError, match=f"{next(iter(fields))} is"):
        ExecutionPolicy("twice", **fields)
