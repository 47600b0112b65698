"""The fused kernels in float32, and on wide heads, against PyTorch's fused kernel and float64."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

import oprkit as ok
from oprkit.testing import OfflineHandle
from oprkit.torch import scaled_dot_product_attention as our_sdpa


def both_passes(attend, diff, *qkv, causal):
    leaves = [each.detach().requires_grad_() for each in qkv]
    out = attend(*leaves, is_causal=causal)
    return [out.detach(), *torch.autograd.grad(out, leaves, diff)]


def errors(attend, inputs, causal):
    """Of out, dq, dk and dv."""
    exact = both_passes(torch_sdpa, *(each.double() for each in inputs), causal=causal)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        found = both_passes(attend, *inputs, causal=causal)
    return torch.stack([(x - y).norm() / y.norm() for x, y in zip(found, exact, strict=True)])


def random_inputs(tokens, size, dtype=torch.float32):
    """diff, q, k and v."""
    generator = torch.Generator("cuda").manual_seed(0)
    return torch.randn(4, 1, 2, tokens, size, device="cuda", generator=generator).to(dtype).unbind()


@pytest.mark.parametrize(("sharpness", "offset"), [(1, 0), (4, 0), (1, 3)], ids=["flat", "sharp", "positive-values"])
@pytest.mark.parametrize(("tokens", "size", "causal"), [(512, 64, True), (8192, 64, False), (700, 256, True)])
def test_float32_is_as_accurate_as_torchs(cuda_handle, tokens, size, causal, sharpness, offset):
    """Values of one sign would show a sum that is rounded towards zero."""
    diff, q, k, v = random_inputs(tokens, size)
    inputs = diff, sharpness * q, k, v + offset
    ours, of_torch = errors(our_sdpa, inputs, causal), errors(torch_sdpa, inputs, causal)
    assert (ours <= of_torch).all(), (ours, of_torch)


@pytest.mark.parametrize("factor", [2.0**-80, 2.0**80])
def test_float32_keeps_its_whole_range(cuda_handle, factor):
    _, q, k, v = random_inputs(100, 64)
    assert torch.equal(our_sdpa(q * factor, k / factor, v * factor), our_sdpa(q, k, v) * factor)


def test_a_nan_in_float32_reaches_only_the_rows_that_read_it(cuda_handle):
    _, q, k, v = random_inputs(100, 64)
    q[0, 0, 5, 3] = k[0, 1, 90, 3] = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    spoiled = our_sdpa(q, k, v, is_causal=True).isnan().any(-1).nonzero()[:, 1:].tolist()
    assert spoiled == [[0, 5], *([1, row] for row in range(90, 100))]


@pytest.mark.parametrize(
    ("dtype", "size", "factor"),
    [(torch.float32, 64, 1e10), (torch.float32, 256, 1e10), (torch.float32, 512, 1e10), (torch.bfloat16, 512, 1e6)],
    ids=str,
)
def test_the_passes_agree_on_huge_logits(cuda_handle, dtype, size, factor):
    diff, q, k, v = random_inputs(96, size, dtype)
    out, _, _, dv = errors(our_sdpa, (diff, q, k * factor, v), causal=True)
    assert max(out, dv) < 2 * torch.finfo(dtype).eps + 1e-5


@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_90"])
@pytest.mark.parametrize(("dtype", "size"), [(ok.float32, 4), (ok.float32, 256), (ok.float32, 512), (ok.float16, 512)])
def test_both_passes_are_fused_wherever_a_tile_fits(target, dtype, size):
    x, handle = ok.TensorLayout((1, 64, 2, size), dtype), OfflineHandle(target)
    kept = {"out": x, "diff": x, "lse": ok.TensorLayout((1, 2, 64), ok.float32)}
    reason = handle.create_operator("FusedAttnBackward").explain(q=x, k=x, v=x, **kept)["mma"].reason
    if (target, dtype, size) == ("sm_86", ok.float32, 512):
        assert "shared memory" in reason
    else:
        assert reason is None
        chosen = handle.create_operator("FusedAttn").explain(x, x, x).chosen
        assert chosen == "mma" if dtype == ok.float32 else chosen.startswith("latent")
