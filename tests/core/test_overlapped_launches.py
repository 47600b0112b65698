"""Hopper's kernels start while the previous one ends. None may act on what that one has yet to write."""

import pytest
import torch
from helpers import decode_inputs, on_gpu

import oprkit as ok

LINKS = 12


def run_chain(handle, operator, arguments, source, target, way):
    """Each call reads the last one's output, and overwrites its input."""
    first = handle.tensor(arguments[source])
    buffers, memory = [first, handle.empty(first.layout)], torch.from_dlpack(first)
    start = memory.clone()
    calls = [arguments | {source: buffers[i], target: buffers[1 - i]} for i in (0, 1)]
    plan = operator.plan(**calls[0])
    workspace = handle.alloc_workspace(plan.workspace_in_bytes)
    steps = [plan.bind(**each, workspace=workspace) for each in calls] * (LINKS // 2)
    if way == "graph":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for step in steps:
                step(stream=torch.cuda.current_stream())
        steps = [lambda stream: graph.replay()]
    torch.cuda.synchronize()
    torch.cuda._sleep(10_000_000)  # so that the launches queue up
    for step in steps:
        step(stream=torch.cuda.current_stream())
        if way == "one by one":
            handle.synchronize()
    handle.synchronize()
    result = memory.clone()
    memory.copy_(start)
    return result


def chain_of(handle, name):
    def normal(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.half)

    def quantised(*shape, scale):
        return handle.tensor(torch.randint(-127, 128, shape, device="cuda", dtype=torch.int8), ok.QuantizedS8(scale))

    torch.manual_seed(0)
    if name == "FusedAttn":
        q, k, v = (normal(1, 2000, 3, 64) for _ in range(3))
        return {"causal": True, "scale": 1}, {"q": q, "k": k, "v": v, "lse": None}, "q", "out"
    if name == "DecodeAttn":
        return {"scale": 8}, on_gpu(decode_inputs([3000, 40], page=16)) | {"lse": None}, "q", "out"
    if name == "MatrixMul":
        return {}, {"a": normal(200, 512), "b": normal(512, 512) / 23}, "a", "c"
    arguments = {"src": quantised(2, 30, 30, 64, scale=1), "filter": quantised(64, 3, 3, 64, scale=6e-4)}
    return {"format": "NHWC", "pad_h": 1, "pad_w": 1}, arguments, "src", "dst"


@pytest.mark.parametrize("name", ["FusedAttn", "DecodeAttn", "MatrixMul", "ConvBias"])
def test_a_chain_of_calls_gives_what_it_gives_one_by_one(cuda_handle, name):
    param, *chain = chain_of(cuda_handle, name)
    operator = cuda_handle.create_operator(name, **param)
    expected, *others = (run_chain(cuda_handle, operator, *chain, way) for way in ("one by one", "stream", "graph"))
    assert expected.float().std() > 0.05
    assert all(torch.equal(each, expected) for each in others)


def test_a_kernel_starts_early_only_where_its_stream_cannot_be_destroyed(cuda_handle):
    param, arguments, _, _ = chain_of(cuda_handle, "FusedAttn")
    plan = cuda_handle.create_operator("FusedAttn", **param).plan(**arguments)
    step = plan.bind(**arguments, out=torch.empty_like(arguments["q"]))

    def starts_early():
        step()
        return step._launch._config.attribute_count == 1

    assert starts_early()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert not starts_early()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert starts_early()


def test_decoding_reports_no_fault_for_lengths_and_pages_that_were_still_being_written(cuda_handle):
    inputs = on_gpu(decode_inputs([900, 40, 7, 300], page=16, heads=32, kv_heads=32, size=128, appended=False))
    decode, product = cuda_handle.create_operator("DecodeAttn"), cuda_handle.create_operator("MatrixMul")
    expected = torch.from_dlpack(decode(**inputs).out)
    workspace = cuda_handle.alloc_workspace(decode.get_workspace_in_bytes(**inputs, lse=None))
    # A product of small whole numbers writes them: the bits of float16's subnormals are those numbers.
    words = torch.zeros(8, 128, dtype=torch.int32, device="cuda")
    table = inputs["page_table"]
    words[:4, : table.shape[1]], words[4, :4] = table, inputs["cache_seqlens"]
    terms = torch.zeros(2048, 256, dtype=torch.half, device="cuda")
    terms[-8:] = words.view(torch.half)
    picks = torch.eye(2048, dtype=torch.half, device="cuda")[-8:]
    inputs |= {"page_table": words[:4, : table.shape[1]], "cache_seqlens": words[4, :4]}
    # So many heads make few teams, whose share follows the lengths. Some guesses have the true sum or maximum.
    for stale_lengths in ([500] * 4, [2**30] * 4, [900, 0, 0, 0], [580, 40, 7, 620], [7, 300, 900, 40]) * 2:
        out = torch.full_like(expected, torch.nan)
        words.fill_(2**30)
        words[4, :4] = torch.tensor(stale_lengths)
        torch.cuda._sleep(10_000_000)
        product.exec(a=picks, b=terms, c=words.view(torch.half))
        decode.exec(**inputs, out=out, lse=None, workspace=workspace)
        cuda_handle.synchronize()
        assert torch.equal(out, expected)
