"""A step at a new token count, with each layer's own scales, only packs numbers. It needs no GPU."""

import pytest
import torch
from recording_gpu import RecordingGpu

import oprkit.torch as okt
from oprkit.functional import calls, scales
from oprkit.handle import interop
from oprkit.opr.core import dispatch, signature

FP8 = torch.float8_e4m3fn


@pytest.fixture
def gpu(monkeypatch):
    """Torch's tensors on the CPU stand for its memory. They are aligned as a GPU's are, or are taken to be."""
    gpu, empty = RecordingGpu(monkeypatch), torch.empty_strided
    monkeypatch.setattr(interop, "_torch_device", lambda array: gpu.device)
    monkeypatch.setattr(interop, "alignment_of", lambda address: 256)
    monkeypatch.setattr(signature, "_LOW_BITS", 0)
    monkeypatch.setattr(scales, "_scaled", {})
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 1, raising=False)
    monkeypatch.setattr(calls, "_dispatchers", {torch.device("cpu"): dispatch.dispatcher_of(gpu)})

    def aligned(shape, strides, dtype):
        room = empty((max(map(int.__mul__, shape, strides)) + 256,), (1,), dtype=dtype)
        return room.as_strided(shape, strides, -room.data_ptr() % 256 // dtype.itemsize)

    monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", aligned)
    return gpu


@pytest.mark.parametrize("form", [float, torch.tensor], ids=["numbers", "arrays"])
def test_new_token_counts_and_scales_are_replayed(gpu, monkeypatch, form):
    q, out = torch.empty(2, 600, 32, 128, dtype=torch.bfloat16)
    caches, slots = torch.empty(2, 64, 16, 8, 128, dtype=FP8), torch.empty(600, dtype=torch.int64)
    shapes = {"cu_seqlens_q": (9,), "seqlens_k": (8,), "page_table": (8, 64)}
    lengths = {name: torch.empty(shape, dtype=torch.int32) for name, shape in shapes.items()}

    def layer(tokens):
        own = {"k_scale": form(1 / tokens), "v_scale": form(2 / tokens)}
        okt.append_kv(q[:tokens, :8], q[:tokens, 8:16], *caches, slots[:tokens], **own)
        okt.attention(q[:tokens], *caches, **lengths, **own, causal=True, out=out[:tokens])

    for tokens in range(520, 560, 3):
        layer(tokens)
    monkeypatch.setattr(dispatch, "Call", lambda *_: pytest.fail("a call was made in full"))
    launches = [gpu.recorded(lambda tokens=tokens: layer(tokens)) for tokens in (521, 534, 557)]
    assert all(len(each) >= 2 for each in launches) and len({tuple(each) for each in launches}) == 3
