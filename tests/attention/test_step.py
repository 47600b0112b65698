"""`step` on steps long enough to be planned: both queues, split tiles, drafts, prefixes and quantised pages."""

import numpy as np
import pytest
from helpers import assert_close, each_policy, ints, normal, reference
from serving import bits, placed, quantised, step_inputs

import oprkit as ok
from oprkit.testing import OfflineHandle

CAUSAL = {"causal": True}
FP8, INT8 = ok.QuantizedF8(1 / 16), ok.QuantizedS8(1 / 32)
MIX = [(1, 2500), (70, 1400), (0, 300), (1, 1), (4, 900), (1, 0), (150, 150), (1, 129), (9, 2049), (3, 2), (16, 700)]
STEPS = {
    "mix": MIX,
    "one long decode": [(1, 30_000)],
    "one long draft": [(16, 12_000)],
    "many decodes": [(1, 37 * index % 700) for index in range(150)] + [(40, 600)],
    "more sequences than threads": [(index % 7 == 0, 140) for index in range(600)] + [(33, 900), (1, 2000)],
    "a chunk too long for L2": [(40, 20_000)],
}
TOLERANCE = 1.6e-2  # two bfloat16 roundings


def expect(arrays, param=CAUSAL):
    return reference(param=ok.FusedAttnForward.Param(**param), **arrays)


def check(handle, arrays, param=CAUSAL):
    expected = expect(arrays, param)
    for config in ("balanced", "batch-invariant", "unsplit"):
        operator = handle.create_operator("FusedAttn", **param)
        operator.execution_policy = ok.ExecutionPolicy("step", config=config)
        first, second = (operator(**placed(handle, arrays)) for _ in range(2))
        handle.synchronize()
        assert_close(first.out, expected.out, TOLERANCE if first.out.dtype == ok.bfloat16 else 2e-3)
        # Long rows are small, so each is also judged by its own size.
        got, wanted = (x.out.numpy().astype(np.float64) for x in (first, expected))
        assert (np.linalg.norm(got - wanted, axis=-1) <= TOLERANCE * np.linalg.norm(wanted, axis=-1)).all()
        assert_close(first.lse, expected.lse, 2e-3)
        np.testing.assert_array_equal(bits(first.out), bits(second.out))


@pytest.mark.parametrize("name", STEPS)
def test_every_mix_of_lengths(hopper, name):
    check(hopper, step_inputs(STEPS[name], spare_tokens=3))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "page"),
    [(2, 2, 64, 16), (7, 1, 128, 1), (40, 1, 96, 24), (6, 3, 256, 256), (4, 2, 192, 5), (12, 2, 72, 8)],
)
def test_groups_head_sizes_and_pages(hopper, heads, kv_heads, size, page):
    check(hopper, step_inputs(MIX, heads, kv_heads, size, page, ok.float16))


@pytest.mark.parametrize(
    ("stored", "scales", "size", "page", "dtype"),
    [
        (FP8, None, 128, 16, ok.bfloat16),
        (FP8, "head", 128, 16, ok.bfloat16),
        (FP8, "token", 128, 16, ok.bfloat16),
        (FP8, "tensor", 64, 3, ok.float16),
        (INT8, "token", 80, 1, ok.float16),
        (INT8, "head", 256, 32, ok.bfloat16),
    ],
    ids=str,
)
def test_quantised_pages(hopper, stored, scales, size, page, dtype):
    check(hopper, quantised(step_inputs(MIX, size=size, page=page, dtype=dtype), stored, scales))


def test_queries_in_fp8(hopper):
    arrays = quantised(step_inputs(MIX), FP8, "head")
    arrays["q"] = ok.create_handle("cpu").tensor((arrays["q"].astype(np.float32) * 16).astype(FP8.storage), FP8)
    check(hopper, arrays)


@pytest.mark.parametrize(
    "param",
    [{}, {"causal": True, "window_left": 600}, {"window_left": 90, "window_right": 5}, {"causal": True, "softcap": 3}],
    ids=str,
)
def test_score_rules(hopper, param):
    slopes = {"alibi_slopes": np.full(8, 2**-9, np.float32)} if "softcap" in param else {}
    check(hopper, step_inputs(MIX) | {"sinks": normal(8, dtype=ok.float32)} | slopes, param)


def dense(arrays, longest):
    new = np.diff(offsets := arrays["cu_seqlens_q"])
    q = arrays["q"][(offsets[:-1, None] + np.arange(longest)) % len(arrays["q"])]
    return {name: x for name, x in arrays.items() if name != "cu_seqlens_q"} | {"q": q, "seqlens_q": new}


def test_dense_queries_with_padding(hopper):
    check(hopper, dense(step_inputs(MIX), 150))


@pytest.mark.parametrize(("heads", "longest"), [(2, 16), (8, 9), (8, 64)])
def test_draft_masks(hopper, heads, longest):
    requests = [*MIX, (longest, 1024 + longest // 2), (longest, longest)]
    mask = np.random.default_rng(0).random((len(requests), longest, longest)) < 0.5
    check(hopper, step_inputs(requests, heads) | {"draft_mask": mask})


SHARING = [(1, 1100 + 97 * index) for index in range(20)] + [(0, 0), (5, 1104), (40, 2000)]


@pytest.mark.parametrize("prefix", [0, 100, 1024, 1100])
@pytest.mark.parametrize("form", ["packed", "dense", "fp8 with sinks"])
def test_a_shared_prefix_changes_no_result(hopper, form, prefix):
    arrays = step_inputs(SHARING[:20] if form == "dense" else SHARING, shared=1100) | {"shared_prefix": ints(prefix)}
    if form == "fp8 with sinks":
        arrays = quantised(arrays, FP8, "head") | {"sinks": normal(8, dtype=ok.float32) + 6}
    check(hopper, dense(arrays, 2) if form == "dense" else arrays)


@pytest.mark.parametrize("page", [16, 5])
@pytest.mark.parametrize("freed", ["unmapped", "reused"])
def test_pages_behind_a_window_may_be_freed(handle, page, freed):
    requests, param = [(1, 900), (70, 1000), (4, 333), (1, 50)], {"causal": True, "window_left": 200}
    arrays = step_inputs(requests, page=page)
    expected = expect(arrays, param)
    for row, (new, length) in zip(arrays["page_table"], requests, strict=True):
        behind = row[: max(length - new - 200, 0) // page]
        arrays["k"][behind] = arrays["v"][behind] = np.nan
        behind[:] = -1 if freed == "unmapped" else behind
    operator, tensors = handle.create_operator("FusedAttn", **param), placed(handle, arrays)
    for _ in each_policy(operator, **tensors):
        assert_close(operator(**tensors).out, expected.out, TOLERANCE)
        handle.synchronize()


def spoil(arrays, fault, sequence):
    row = arrays["page_table"][sequence]
    if fault == "page":
        row[68] = 10**6
    elif fault == "length":
        arrays["seqlens_k"][sequence] = -5
    elif fault == "scale":
        arrays["v_scale"][row[68], 0] = -1
    elif fault == "own page in the prefix":
        row[3] = row[68]
    else:
        arrays["seqlens_k"][sequence] = 1000


@pytest.mark.parametrize("sequence", [7, 22])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("page", "page number outside the pool"),
        ("length", "its length in seqlens"),
        ("scale", "k_scale or v_scale"),
        ("own page in the prefix", "shared_prefix"),
        ("shorter than the prefix", "shared_prefix"),
    ],
)
def test_a_bad_value_is_reported_and_spoils_only_its_sequence(hopper, fault, message, sequence):
    arrays = quantised(step_inputs(SHARING, shared=1088), FP8, "token") | {"shared_prefix": ints(1088)}
    expected = expect(arrays).out.numpy()
    spoil(arrays, fault, sequence)
    operator, tensors = hopper.create_operator("FusedAttn", causal=True), placed(hopper, arrays)
    out = hopper.empty(ok.TensorLayout(expected.shape, ok.bfloat16))
    operator(**tensors, out=out)
    with pytest.raises(ok.ArgumentError, match=f"sequence {sequence}: [^;]*{message}"):
        hopper.synchronize()
    own = np.zeros(len(expected), bool)
    own[slice(*arrays["cu_seqlens_q"][sequence : sequence + 2])] = True
    assert np.isnan(out.numpy()[own].astype(np.float32)).all()
    assert_close(out.numpy()[~own], expected[~own], TOLERANCE)


@pytest.mark.parametrize("prefix", [-1, 2**31 - 1])
def test_a_prefix_that_no_table_holds_is_reported(hopper, prefix):
    arrays = step_inputs(SHARING, shared=1088) | {"shared_prefix": ints(prefix)}
    hopper.create_operator("FusedAttn", causal=True)(**placed(hopper, arrays))
    with pytest.raises(ok.ArgumentError, match="shared_prefix"):
        hopper.synchronize()


def test_a_prefix_may_end_within_a_page_that_is_not_shared(hopper):
    check(hopper, step_inputs(SHARING, page=512, shared=1024) | {"shared_prefix": ints(1090)})


def test_a_token_scale_overflows_float16_only_if_the_real_value_does(hopper):
    arrays = quantised(step_inputs(MIX, dtype=ok.float16), ok.QuantizedF8(1 / 64), "token")
    arrays["v"] = ok.create_handle("cpu").tensor(arrays["v"].numpy(), ok.QuantizedF8(2**-16))
    check(hopper, arrays | {"v_scale": arrays["v_scale"] * 1024})


def test_bad_offsets_stay_in_bounds_and_leave_the_next_step_right(hopper):
    arrays = step_inputs(MIX)
    overlapping = arrays | {"cu_seqlens_q": ints(*[0, 250] * 6), "seqlens_k": np.full(len(MIX), 1, np.int32)}
    hopper.create_operator("FusedAttn", causal=True)(**placed(hopper, overlapping))
    with pytest.raises(ok.ArgumentError, match="its length in seqlens"):
        hopper.synchronize()
    check(hopper, arrays)


def test_one_graph_serves_every_step_up_to_its_bounds(hopper):
    import torch

    def padded(requests):
        arrays = step_inputs(requests + [(0, 0)] * (len(MIX) - len(requests)), dtype=ok.float16)
        return {name: torch.tensor(x, device="cuda") for name, x in arrays.items()}, arrays

    held, _ = padded(MIX)
    out, graph = torch.empty_like(held["q"]), torch.cuda.CUDAGraph()
    operator = hopper.create_operator("FusedAttn", causal=True)
    workspace = hopper.alloc_workspace(operator.get_workspace_in_bytes(**held, out=out))
    operator.exec(**held, out=out, workspace=workspace)
    with torch.cuda.graph(graph):
        operator.exec(**held, out=out, workspace=workspace)
    for requests in ([(1, 2400)], [(200, 2000), (1, 77)], MIX, [(1, 300)] * 11):
        fresh, arrays = padded(requests)
        for name, x in fresh.items():
            held[name][tuple(map(slice, x.shape))] = x
        graph.replay()
        assert_close(out[: len(arrays["q"])].cpu(), expect(arrays).out)
        assert not out[len(arrays["q"]) :].any()


def step_layouts(tokens, batch, pages):
    shapes = {"cu_seqlens_q": (batch + 1,), "seqlens_k": (batch,), "page_table": (batch, pages)}
    pool = ok.TensorLayout((1000, 16, 2, 64), ok.bfloat16)
    lengths = {name: ok.TensorLayout(shape, ok.int32) for name, shape in shapes.items()}
    return {"q": ok.TensorLayout((tokens, 8, 64), ok.bfloat16), "k": pool, "v": pool, **lengths}


def test_a_call_at_the_bounds_leaves_nothing_to_compile_and_sizes_the_workspace(needs_nvrtc):
    handle = OfflineHandle()
    largest = handle.create_operator("FusedAttn", causal=True).plan(**step_layouts(2048, 64, 512))
    compiled = len(handle.kernels)
    for tokens, batch, pages, longest in [(1, 1, 1, 1), (64, 64, 512, 1), (700, 3, 40, 698), (2048, 64, 31, None)]:
        operator = handle.create_operator("FusedAttn", causal=True, max_seqlen_q=longest)
        plan = operator.plan(**step_layouts(tokens, batch, pages))
        assert (plan.algorithm, plan.config, len(handle.kernels)) == ("step", "balanced", compiled)
        assert plan.workspace_in_bytes <= largest.workspace_in_bytes
