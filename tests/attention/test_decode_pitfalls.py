"""What goes wrong in serving: used pools, full caches, replayed graphs and changing batches."""

import numpy as np
import pytest
import torch
from helpers import assert_close, decode_inputs, each_algorithm, each_policy, ints, normal, on, on_gpu, reference

import oprkit as ok
from oprkit.testing import Checker, OfflineHandle


def decode(handle, param=None, **arrays):
    """Each algorithm's outputs and caches, once the Checker has passed them."""
    return list(Checker(handle, "DecodeAttn", **param or {}).check(**arrays).values())


def expected_out(param=None, **arrays):
    return reference("DecodeAttn", param, **{name: array.copy() for name, array in arrays.items()}).out.numpy()


@pytest.mark.parametrize("logit", [-60000, -120, 60000])
def test_extreme_equal_logits_give_the_mean_of_v(handle, logit):
    arrays = decode_inputs([700], appended=False, heads=2, dtype=ok.bfloat16)
    arrays["q"][...], arrays["k_cache"][...] = 30, logit / 30 / 64
    for result in decode(handle, {"scale": 1}, **arrays):
        assert_close(result["out"][:, 0], arrays["v_cache"][:, :700].astype(np.float64).mean(1), 1e-3)
        assert_close(result["lse"], np.full((1, 2, 1), logit + np.log(700)), 1e-5)


@pytest.mark.parametrize("dtype", [ok.float32, ok.float16], ids=str)
@pytest.mark.parametrize("page", [None, 8])
@pytest.mark.parametrize(("length", "window"), [(10, -1), (333, -1), (333, 40)])
def test_nan_in_slots_that_no_query_sees_never_reaches_the_result(handle, dtype, page, length, window):
    arrays, param = decode_inputs([length, -1], page=page, dtype=dtype), {"window_left": window}
    expected, seen = expected_out(ok.DecodeAttn.Param(**param), **arrays), np.arange(length)[-window * (window > 0) :]
    places = (arrays["page_table"][0, seen // page], seen % page) if page else (0, seen)
    for name in ("k_cache", "v_cache"):
        clean, arrays[name] = arrays[name], np.full_like(arrays[name], np.nan)
        arrays[name][places] = clean[places]
    for name in "qkv":
        arrays[name][1] = np.nan
    if page:
        arrays["page_table"][0, length // page + 1 :] = arrays["page_table"][1] = -(2**31)
    for result in decode(handle, param, **arrays):
        assert_close(result["out"], expected)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("queries", [1, 4])
def test_new_tokens_are_read_after_they_are_written_whichever_tiles_hold_them(cuda_handle, size, queries):
    lengths = [16 * tile + offset for offset in (0, 14, 15) for tile in range(20)] * 2
    arrays = decode_inputs(lengths, heads=8, kv_heads=8, size=size)
    arrays |= {name: normal(len(lengths), queries, 8, size, seed=ord(name)) for name in "qkv"}
    for sequence, length in enumerate(lengths):
        arrays["k_cache"][sequence, length:] = arrays["v_cache"][sequence, length:] = np.nan
    expected, arguments = expected_out(**arrays), on(cuda_handle, arrays)
    operator = cuda_handle.create_operator("DecodeAttn")
    operator.execution_policy = "split_kv"
    assert_close(operator(**arguments).out, expected)


def test_nan_bytes_in_unused_fp8_slots_never_reach_the_result(handle):
    arrays, dtype = decode_inputs([11, 300]), ok.QuantizedF8(1.0)
    for name in ("k_cache", "v_cache"):
        arrays[name][0, 11:] = arrays[name][1, 300:] = np.nan
        arrays[name] = ok.create_handle("cpu").tensor(arrays[name].astype(dtype.storage), dtype)
    assert all(np.isfinite(result["out"]).all() for result in decode(handle, **arrays))


@pytest.mark.parametrize(("size", "page"), [(72, 48), (20, 1), (128, 16)])
def test_workspace_is_at_most_linear_in_the_capacity(handle, size, page):
    def workspaces(capacity):
        pool = ok.TensorLayout((capacity // page, page, 2, size), ok.bfloat16)
        q, lengths = ok.TensorLayout((1, 1, 14, size), ok.bfloat16), ok.TensorLayout((1,), ok.int32)
        table = ok.TensorLayout((1, capacity // page), ok.int32)
        infos = handle.create_operator("DecodeAttn").get_all_algorithms_info(q, pool, pool, lengths, page_table=table)
        return {info.name: info.workspace_in_bytes for info in infos}

    short, long = workspaces(1536), workspaces(4 * 1536)
    assert "proxy" in short
    assert all(long[name] <= 4 * short[name] for name in short)


@pytest.mark.parametrize("paged", [False, True], ids=["linear", "paged"])
def test_the_end_of_a_cache_past_two_to_the_31_elements(cuda_handle, paged):
    arrays, rows = decode_inputs([100], capacity=1024, heads=8, kv_heads=8, size=128), 2**11 + 2
    inputs, expected = on_gpu(arrays), expected_out(**arrays)
    if paged:
        inputs["page_table"] = torch.arange(64 * rows, dtype=torch.int32, device="cuda")[None, -64:].clone()
    else:
        inputs |= {name: inputs[name].repeat(rows, 1, 1, 1) for name in "qkv"}
        inputs["cache_seqlens"] = torch.tensor(ints(*[-1] * (rows - 1), 100), device="cuda")
    pools = {name: torch.empty((rows, 1024, 8, 128), dtype=torch.float16, device="cuda") for name in "kv"}
    inputs |= {f"{name}_cache": pool.view(-1, 16, 8, 128) if paged else pool for name, pool in pools.items()}
    operator = cuda_handle.create_operator("DecodeAttn")
    for algorithm in each_algorithm(operator, **inputs):
        for name, pool in pools.items():
            pool.zero_()[-1, :100] = torch.tensor(arrays[f"{name}_cache"][0, :100])
        assert_close(operator(**inputs).out[-1].numpy(), expected[0])
        for name, pool in pools.items():
            assert torch.equal(pool[-1, 100], inputs[name][-1, 0]), algorithm
            assert not pool[:-1].any(), algorithm


@pytest.mark.parametrize("page", [None, 16])
def test_a_replayed_graph_follows_the_lengths(cuda_handle, page):
    arrays, operator = decode_inputs([900, 1], page=page), cuda_handle.create_operator("DecodeAttn")
    for policy in each_policy(operator, **on_gpu(arrays), lse=None):
        inputs, out = on_gpu(arrays), torch.tensor(arrays["q"], device="cuda")
        plan = operator.plan(**inputs, lse=None)
        workspace = cuda_handle.alloc_workspace(plan.workspace_in_bytes)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            operator.exec(**inputs, out=out, workspace=workspace)
        for lengths in (ints(900, 1), ints(5, 700), ints(-1, 0), ints(901, 901)):
            changed = arrays | {"cache_seqlens": lengths}
            for name, value in on_gpu(changed).items():
                inputs[name].copy_(value)
            out.fill_(torch.nan)
            graph.replay()
            assert_close(out.cpu(), expected_out(**changed))
            if ok.Attribute.REPRODUCIBLE in plan.attribute:
                assert torch.equal(out, torch.from_dlpack(operator(**on_gpu(changed), lse=None).out)), policy


@pytest.mark.parametrize(
    ("place", "window", "sizes"),
    [
        (0, -1, {"dtype": ok.float32, "kv_heads": 1, "size": 32}),
        (17, -1, {"dtype": ok.bfloat16, "kv_heads": 4, "size": 16}),
        (40, 1999, {"kv_heads": 1, "heads": 20, "size": 32}),
        (29, -1, {"kv_heads": 9, "heads": 9, "size": 8}),
    ],
)
def test_a_request_gives_the_same_bits_alone_and_in_a_batch(handle, place, window, sizes):
    lengths = np.random.default_rng(0).integers(-1, 600, 41)
    lengths[place] = 3000
    together = decode_inputs(lengths, page=16, **sizes)
    alone = {name: array if name.endswith("_cache") else array[place : place + 1] for name, array in together.items()}
    alone["page_table"] = np.pad(alone["page_table"], [(0, 0), (0, 999)])
    handle.negative_attr = ok.Attribute.ACCURACY_DEPEND_ON_BATCH
    operator = handle.create_operator("DecodeAttn", window_left=window)
    pinned = [ok.ExecutionPolicy("split_kv", config="batch-invariant")] if handle.device.kind == "cuda" else []
    for operator.execution_policy in (None, *pinned):
        for one, many in zip(operator(**on(handle, alone)), operator(**on(handle, together)), strict=True):
            assert one[0].numpy().tobytes() == many[place].numpy().tobytes()


def test_the_batch_invariant_workspace_stops_growing_with_the_batch():
    operator = OfflineHandle().create_operator("DecodeAttn")
    operator.execution_policy = ok.ExecutionPolicy("split_kv", config="batch-invariant")
    for batch in (64, 4096):
        q, cache = (ok.TensorLayout((batch, *shape, 128), ok.bfloat16) for shape in ((1, 64), (8192, 8)))
        assert operator.get_workspace_in_bytes(q, cache, cache, ok.TensorLayout((batch,), ok.int32)) < 40 << 20


def test_seeded_ragged_batches(cuda_handle):
    """The lengths decide where sequences are cut, and which block merges them."""
    rng = np.random.default_rng(0)
    for batch, longest, kv_heads in [
        (1, 9000, 1),
        (5, 3000, 8),
        (33, 700, 2),
        (70, 600, 16),
        (60, 900, 15),
        (300, 400, 1),
    ]:
        for lengths in (rng.integers(-1, longest, batch), (longest * rng.random(batch) ** 8).astype(int)):
            arrays = decode_inputs(lengths, heads=2 * kv_heads, kv_heads=kv_heads, size=8)
            Checker(cuda_handle, "DecodeAttn").check("split_kv", **arrays)


BAD_VALUES = {
    "full": ({"cache_seqlens": ints(40, 320)}, "cache_seqlens"),
    "wild length": ({"cache_seqlens": ints(2**31 - 1, 300)}, "cache_seqlens"),
    "past the rotary tables": (dict.fromkeys(("rotary_cos", "rotary_sin"), normal(300, 4)), "rotary tables"),
    "page that is read": ({"page_table": ints(2**30, *range(1, 40)).reshape(2, 20)}, "page_table"),
    "page that is written": ({"page_table": ints(*range(38), -1, 39).reshape(2, 20)}, "page_table"),
    "value page": ({"v_page_table": ints(*range(38), 40, 39).reshape(2, 20)}, "v_page_table"),
    "beam": ({"cache_indirection": np.full((1, 2, 320), 2**30, np.int32)}, "cache_indirection"),
}


@pytest.mark.parametrize("fault", BAD_VALUES)
def test_a_bad_value_is_reported_and_nothing_strays(handle, fault):
    good, (bad, message) = decode_inputs([40, 300], capacity=320, page=16), BAD_VALUES[fault]
    good["page_table"] = ints(*range(40)).reshape(2, 20)
    operator = handle.create_operator("DecodeAttn")
    for policy in each_policy(operator, **on(handle, good | bad)):
        margined = {name: np.pad(good[name], [(1, 1), (0, 0), (0, 0), (0, 0)]) for name in ("k_cache", "v_cache")}
        pools = {name: handle.tensor(pool.copy()) for name, pool in margined.items()}
        with pytest.raises(ok.ArgumentError, match=message):
            operator(**on(handle, good | bad) | {name: pool[1:-1] for name, pool in pools.items()})
            handle.synchronize()
        handle.synchronize()
        for name, pool in pools.items():
            changed = np.argwhere((pool.numpy() != margined[name]).any((2, 3))).tolist()
            allowed = [[1 + 2, 8], [1 + 38, 12]] if handle.device.kind == "cuda" else []
            assert all(slot in allowed for slot in changed), policy
            assert not allowed or allowed[fault == "wild length"] in changed, "the good sequence was not appended to"
    decode(handle, **good)
