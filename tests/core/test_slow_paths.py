"""Which calls stay on the fused kernels, and the warning for a large one that does not."""

import warnings

import pytest
from recording_gpu import RecordingGpu

import oprkit as ok

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
L = ok.TensorLayout


@pytest.fixture
def gpu(monkeypatch, cache):
    return RecordingGpu(monkeypatch)


def attend(gpu, layout, policy=None):
    operator = gpu.create_operator("FusedAttn")
    operator.execution_policy = policy or ok.ExecutionPolicy()
    operator(*(gpu.place(layout) for _ in range(3)))
    return operator.plan(layout, layout, layout).algorithm


@pytest.mark.parametrize(
    ("layout", "algorithm"),
    [
        (L((4, 2048, 8, 36), ok.float16), "padded"),
        (L((4, 2048, 8, 64), ok.float16, alignment=2), "padded"),
        (L((4, 64, 8, 2048), ok.float16).permute(0, 3, 2, 1), "padded"),
        (L((4, 2048, 1, 500), ok.bfloat16), "padded"),
        (L((4, 2048, 1, 512), ok.bfloat16), "latent"),
    ],
    ids=str,
)
def test_odd_and_wide_heads_stay_on_the_fused_kernels(gpu, layout, algorithm):
    assert attend(gpu, layout) == algorithm


@pytest.mark.parametrize("dtype", [ok.float32, ok.float16], ids=str)
def test_odd_heads_still_run_in_the_workspace_of_proxy(gpu, dtype):
    x, operator = L((16, 4096, 16, 38), dtype), gpu.create_operator("FusedAttn")
    needs = {info.name: info.workspace_in_bytes for info in operator.get_all_algorithms_info(x, x, x, lse=None)}
    assert needs["padded"] > needs["proxy"]
    tensors = {name: gpu.place(x) for name in ("q", "k", "v", "out")}
    with pytest.warns(UserWarning, match="runs proxy .* for want of workspace; padded is faster"):
        operator.exec(**tensors, workspace=gpu.place(L((needs["proxy"],), ok.uint8), offset=-256))


def test_a_large_problem_on_proxy_warns_once_and_says_why(gpu):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for tokens in (10, 2048, 2048, 3000):
            assert attend(gpu, L((4, tokens, 1, 1024), ok.float16)) == "proxy"
            assert len(caught) == (tokens > 10)
    assert "runs on proxy, which is slow" in str(caught[0].message)
    assert "wgmma: q's head size is 1024" in str(caught[0].message)


def test_a_pinned_proxy_does_not_warn(gpu):
    assert attend(gpu, L((4, 2048, 1, 1024), ok.float16), "proxy") == "proxy"


@pytest.mark.parametrize(("keys", "bias_heads", "copies"), [(1001, 1, True), (1000, 1, False), (1001, 16, False)])
def test_a_bias_is_copied_only_if_it_is_unaligned_and_shared(gpu, keys, bias_heads, copies):
    q, bias = L((2, keys, 16, 64), ok.float16), L((2, bias_heads, keys, keys), ok.float16)
    assert gpu.create_operator("FusedAttn").plan(q, q, q, bias).config.aligns_bias == copies
