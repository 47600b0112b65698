"""How split_kv cuts a batch into pieces and merges them, and when DecodeAttn leaves a step to it."""

import numpy as np
import pytest
import torch
from helpers import assert_close, decode_inputs, ints, normal, on, on_gpu, reference
from recording_gpu import RecordingGpu

import oprkit as ok
from oprkit.testing import Checker


def split_kv(handle):
    operator = handle.create_operator("DecodeAttn")
    operator.execution_policy = "split_kv"
    return operator


def step(batch, capacity, heads, kv_heads, size=128):
    q, cache = (ok.TensorLayout((batch, *each, size), ok.bfloat16) for each in ((1, heads), (capacity, kv_heads)))
    return q, cache, cache, ok.TensorLayout((batch,), ok.int32)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"), [(3, 1, 128), (16, 1, 24), (30, 1, 24), (32, 1, 64), (8, 2, 64)], ids=str
)
def test_any_number_of_pieces_is_merged_and_leaves_the_counters_clean(cuda_handle, heads, kv_heads, size):
    """One sequence, then long neighbours, whose runs of pieces count on adjacent counters."""
    operator, arrays = (
        split_kv(cuda_handle),
        decode_inputs([0] * 3, 20_000, None, heads, kv_heads, size, appended=False),
    )
    alone = [[length] for length in (384, 385, 1100, 2100, 6300, 8330, 12_420, 16_520, 20_000)]
    for lengths in (*alone, [20_000] * 3, [20_000, 1, 19_000], [9000, 20_000, -1], [17_000, 0, 0]):
        given = {name: x[: len(lengths)] for name, x in arrays.items()} | {"cache_seqlens": ints(*lengths)}
        inputs, expected = on(cuda_handle, given), reference("DecodeAttn", **given)
        first, second = operator(**inputs), operator(**inputs)
        assert_close(first.out, expected.out, 1e-3)
        assert_close(first.lse, expected.lse, 1e-4)
        assert np.array_equal(first.out.numpy(), second.out.numpy())


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("batch", [7, 66, 67, 133, 400])
def test_even_batches_are_dealt_whole_whatever_their_size(cuda_handle, batch, size):
    arrays = decode_inputs([100 + index % 3 for index in range(batch)], page=48, size=size)
    assert Checker(cuda_handle, "DecodeAttn").check("split_kv", **arrays)


def test_queries_and_outputs_may_have_any_strides(cuda_handle):
    arrays = decode_inputs([700, 3], heads=24, size=64, appended=False)
    inputs, wide = on_gpu(arrays), torch.zeros(2, 2, 1, 24, 129, dtype=torch.float16, device="cuda")
    q, out = wide[..., 1::2]
    split_kv(cuda_handle)(**inputs | {"q": q.copy_(inputs["q"])}, out=out)
    assert_close(out.cpu(), reference("DecodeAttn", **arrays).out)
    assert not wide[..., ::2].any()


def test_a_guess_from_lengths_that_the_previous_kernel_writes_is_not_kept(hopper):
    """KVCacheAppend lets the next kernel start early, and writes the lengths that it reads."""
    arrays = decode_inputs([40] * 8, 4096, heads=8, kv_heads=8, appended=False)
    inputs, new = on_gpu(arrays), on_gpu({name: normal(8, 3000, 8, 64, seed=ord(name)) for name in "kv"})
    append, decode = hopper.create_operator("KVCacheAppend"), split_kv(hopper)
    caches, lengths = {name: inputs[name] for name in ("k_cache", "v_cache")}, inputs["cache_seqlens"].clone()
    after = {"q": inputs["q"], **caches, "cache_seqlens": lengths, "out": torch.empty_like(inputs["q"])}
    workspace = hopper.alloc_workspace(decode.get_workspace_in_bytes(**after))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        append.exec(**new, **caches, cache_seqlens=inputs["cache_seqlens"], seqlens_k=lengths)
        decode.exec(**after, workspace=workspace)
    graph.replay()
    assert lengths.tolist() == [3040] * 8
    given = {name: x.cpu().numpy() for name, x in after.items() if name != "out"}
    assert_close(after["out"].cpu(), reference("DecodeAttn", **given).out)


@pytest.mark.parametrize(
    ("sizes", "algorithm"),
    [
        ((256, 4096, 16, 1), "split_kv"),
        ((24, 4096, 32, 1), "split_kv"),
        ((128, 512, 64, 2), "wgmma"),
        ((1, 4096, 64, 1), "split_kv"),
        ((64, 2048, 64, 1), "wgmma"),
        ((1, 256, 128, 1), "wgmma"),
    ],
    ids=str,
)
def test_many_rows_go_to_wgmma_unless_the_step_is_small(monkeypatch, sizes, algorithm):
    decode = RecordingGpu(monkeypatch).create_operator("DecodeAttn")
    assert decode.plan(*step(*sizes)).algorithm == decode.explain(*step(*sizes)).chosen == algorithm


def test_what_was_pinned_at_a_large_batch_serves_a_small_one(monkeypatch):
    decode = RecordingGpu(monkeypatch).create_operator("DecodeAttn")
    decode.execution_policy = decode.plan(*step(128, 4096, 32, 1)).policy
    assert decode.plan(*step(1, 4096, 32, 1)).algorithm == "wgmma"


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(32, 8, 64), (32, 2, 128), (32, 1, 128), (48, 1, 128)])
def test_after_the_largest_step_a_smaller_one_compiles_nothing(monkeypatch, heads, kv_heads, size):
    gpu = RecordingGpu(monkeypatch)
    decode = gpu.create_operator("DecodeAttn")
    decode.plan(*step(256, 8192, heads, kv_heads, size))
    compiled = set(gpu.kernels)
    for batch, capacity in [(1, 16), (1, 8192), (5, 1000), (100, 100), (255, 8192)]:
        decode.plan(*step(batch, capacity, heads, kv_heads, size))
    assert set(gpu.kernels) == compiled != set()
