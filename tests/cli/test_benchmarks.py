"""The benchmarks give each peer its best form, and draw their random cases fairly."""

from pathlib import Path

import pytest
import torch

import oprkit as ok


def test_torchs_module_is_timed_in_evaluation(cuda_handle, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import layer
    from lineup import cases_of

    call, modes = layer.workload(**cases_of("layer")["small"]).peers["module"]()[0], []
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda module, _: modes.append(module.training)):
        call()
    assert modes == [False]


@pytest.mark.parametrize("group", ["prefill", "backward", "decode"])
def test_random_cases_follow_their_seed_and_span_the_shapes_of_models(group, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from random_cases import draw_cases

    cases = draw_cases(group, 1000, seed=0)
    assert list(draw_cases(group, 20, seed=0).items()) == list(cases.items())[:20]
    assert not draw_cases(group, 20, seed=1).keys() & list(cases)[:20]
    spans = {"batch": (1, 256), "len": (100, 32768), "heads": (1, 64), "kv_heads": (1, 64), "head_size": (64, 256)}
    for name, (low, high) in spans.items():
        drawn = [case[name] for case in cases.values()]
        assert low <= min(drawn) <= 1.2 * low and 0.8 * high <= max(drawn) <= high
    assert all(case["heads"] % case["kv_heads"] == 0 for case in cases.values())
    assert any("min_len" in case for case in cases.values()) == (group != "backward")


def test_random_rules_are_the_same_in_both_directions_and_cover_every_function(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from lineup import cases_of
    from random_cases import draw_cases
    from rule_functions import RULES

    drawn = draw_cases("rules", 200, seed=0)
    assert drawn == draw_cases("rules-backward", 200, seed=0)
    fixed = cases_of("rules") | cases_of("more-rules-backward")
    assert {case["rule"] for case in drawn.values()} == {case["rule"] for case in fixed.values()} == set(RULES)


@pytest.mark.parametrize("group", ["sdpa", "sdpa-training"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("dtype", "wrong_by"), [("bfloat16", 0.05), ("float32", 1e-4)])
def test_a_row_of_the_drop_in_is_held_to_its_dtype(group, causal, dtype, wrong_by, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import drop_in
    from lineup import GROUPS, cases_of

    monkeypatch.setattr(drop_in, "random", torch.randn)
    monkeypatch.setattr(drop_in, "_REFERENCE_ROWS", 32)
    torch.manual_seed(0)
    case = cases_of(group)["fp32-4x16x1024x36"] | {"dtype": dtype, "causal": causal, "len": 70, "heads": 2}
    workload = GROUPS[group][0](**case)
    for calls in (workload.ours(ok.create_handle("cpu")).calls("heuristic"), workload.peers["sdpa"]()):
        results = calls[0]()
        assert len(results) == (1 if group == "sdpa" else 4) and workload.error(results) <= workload.max_error
        for spoilt in range(len(results)):
            wrong = [each.clone() for each in results]
            wrong[spoilt][-1, -1, 40] *= 1 + wrong_by
            assert workload.error(wrong) > workload.max_error
