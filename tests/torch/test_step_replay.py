"""What the host does for a step: it only packs numbers, and allocates little. These need no GPU."""

import pytest
import torch
from recording_gpu import RecordingGpu

import oprkit as ok
import oprkit.torch as okt
from oprkit.functional import arrays, calls, scales
from oprkit.handle import interop
from oprkit.opr.core import dispatch, signature

FP8 = torch.float8_e4m3fn
SHARED_WORKSPACE = 0x5A5A << 32


@pytest.fixture
def gpu(monkeypatch):
    """Torch's tensors on the CPU stand for its memory. They are aligned as a GPU's are, or are taken to be."""
    gpu, empty = RecordingGpu(monkeypatch), torch.empty_strided
    gpu.torch_stream = 0
    monkeypatch.setattr(interop, "_torch_device", lambda array: gpu.device)
    monkeypatch.setattr(interop, "alignment_of", lambda address: 256)
    monkeypatch.setattr(signature, "_LOW_BITS", 0)
    monkeypatch.setattr(scales, "_scaled", {})
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 1, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda ordinal: gpu.torch_stream, raising=False)
    monkeypatch.setattr(arrays, "_shared_workspace", lambda ordinal: SHARED_WORKSPACE)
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
        okt.attention(q[:tokens], *caches, **lengths, **own, causal=True, max_seqlen_q=tokens, out=out[:tokens])

    for tokens in range(520, 560, 3):
        layer(tokens)
    monkeypatch.setattr(dispatch, "Call", lambda *_: pytest.fail("a call was made in full"))
    launches = [gpu.recorded(lambda tokens=tokens: layer(tokens)) for tokens in (521, 534, 557)]
    assert all(len(each) >= 2 for each in launches) and len({tuple(each) for each in launches}) == 3


def test_a_workspace_is_shared_only_on_the_default_stream(gpu):
    q, k = (torch.empty(1, tokens, 2, 64, dtype=torch.bfloat16) for tokens in (1, 4096))

    def is_shared():
        launches = gpu.recorded(lambda: okt.attention(q, k, k))
        return any(SHARED_WORKSPACE.to_bytes(8, "little") in packed for *_, packed in launches)

    for _ in range(4):  # in full at first, and then replayed
        gpu.torch_stream, gpu.stream = 0, None
        assert is_shared()
        gpu.torch_stream = 0x7000
        assert not is_shared()
        gpu.torch_stream, gpu.stream = 0, 0x7000
        assert not is_shared()


def test_a_workspace_that_the_shared_one_cannot_hold_is_allocated(gpu):
    take, most = arrays.allocate_torch_workspace(gpu, ok.uint8), arrays._SHARED_WORKSPACE_BYTES
    assert take(((most,), (1,), None), None, ()) == (None, SHARED_WORKSPACE)
    for size, stream in ((most + 1, None), (most, 0x7000)):
        array, address = take(((size,), (1,), None), stream, ())
        assert (len(array), array.data_ptr()) == (size, address)


def test_one_split_runs_what_the_handles_attribute_would_and_leaves_other_calls_alone(gpu):
    q, pages = (torch.empty(shape, dtype=torch.bfloat16) for shape in ((1, 8, 64), (256, 16, 2, 64)))
    shapes = {"cu_seqlens_q": (2,), "seqused_k": (1,), "block_table": (1, 256)}
    given = {name: torch.empty(shape, dtype=torch.int32) for name, shape in shapes.items()}
    given |= {"q": q, "k": pages, "v": pages, "max_seqlen_q": 1, "max_seqlen_k": 4096}

    def kernels(**more):
        launches = gpu.recorded(lambda: okt.vllm_flash_attn.flash_attn_varlen_func(**given, **more))
        return [(function, grid) for function, grid, _ in launches]

    usual, invariant = kernels(), kernels(num_splits=1)
    assert usual != invariant and kernels() == usual
    gpu.negative_attr = ok.Attribute.ACCURACY_DEPEND_ON_BATCH
    assert kernels() == invariant


def test_slices_of_one_tensor_differ_only_by_their_alignment():
    scales = torch.ones(256)

    def forms(views):
        return {signature._reader_for(view)(view)[1] for view in views}

    assert len(forms(scales.unbind())) == 1
    assert len(forms(scales.split(4))) == len((16, 32, 64, 128, 256))
