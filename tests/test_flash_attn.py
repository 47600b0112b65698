"""FlashAttention-2's functions, against their definitions."""

from itertools import pairwise

import pytest
import torch
from torch_helpers import plain_attention

import oprkit as ok
from oprkit.torch import flash_attn as fa


def test_every_option_by_position(make):
    slopes = torch.tensor([0.5, 0.1, 0.02, 0.0])
    make.assert_same_function(
        lambda *qkv: fa.flash_attn_func(*qkv, 0.0, 0.3, False, (5, 2), 4.0, slopes.to(make.device), True),
        lambda *qkv: plain_attention(*qkv, window=(5, 2), scale=0.3, softcap=4.0, slopes=slopes),
        *(make(2, 6, 4, 16), make(2, 11, 2, 16), make(2, 11, 2, 16)),
    )


def test_the_packed_forms(make):
    def exact(qkv):
        return plain_attention(*qkv.unbind(2), causal=True)

    offsets = make.ints(0, 7, 14)
    for ours in (
        lambda x: fa.flash_attn_qkvpacked_func(x, causal=True),
        lambda x: fa.flash_attn_kvpacked_func(x[:, :, 0], x[:, :, 1:], causal=True),
        lambda x: fa.flash_attn_varlen_qkvpacked_func(x.flatten(0, 1), offsets, 7, causal=True).unflatten(0, (2, 7)),
        lambda x: fa.flash_attn_varlen_kvpacked_func(
            x[:, :, 0].flatten(0, 1), x[:, :, 1:].flatten(0, 1), offsets, offsets, 7, offsets[1], causal=True
        ).unflatten(0, (2, 7)),
    ):
        make.assert_same_function(ours, exact, make(2, 7, 3, 2, 16))


@pytest.mark.parametrize("paged", [False, True])
def test_varlen(make, paged):
    starts_q, starts_k, table = (0, 2, 7), (0, 8, 14), make.ints(2, 0, 3, 1).view(2, 2)

    def ours(q, k, v):
        if paged:
            k, v = (x.unflatten(0, (4, 4))[table.flatten().argsort()] for x in (k, v))
        lengths = (make.ints(*starts_q), make.ints(*starts_k), 5, 8)
        return fa.flash_attn_varlen_func(q, k, v, *lengths, causal=True, block_table=table if paged else None)

    def exact(q, k, v):
        spans = zip(pairwise(starts_q), pairwise(starts_k), strict=True)
        return torch.cat(
            [plain_attention(q[None, a:b], k[None, c:d], v[None, c:d], causal=True)[0] for (a, b), (c, d) in spans]
        )

    make.assert_same_function(ours, exact, make(7, 4, 16), make(16, 2, 16), make(16, 2, 16))


def test_lse_comes_back_and_dropout_drops(make):
    q, ones = make(1, 40, 2, 16, grad=False), torch.ones(1, 40, 2, 16, device=make.device, dtype=make.dtype)
    _, lse, probabilities = fa.flash_attn_func(q, q, q, return_attn_probs=True)
    make.assert_close(lse, (torch.einsum("bqhd,bkhd->bhqk", q.float(), q.float()) / 4).logsumexp(-1))
    assert probabilities is None
    assert 0.05 < fa.flash_attn_func(0 * q, q, ones, 0.5).std() < 0.4


@pytest.mark.parametrize("interleaved", [True, False])
def test_kvcache_rotates_appends_and_attends_in_the_rows_given(make, interleaved):
    def rotated(x, first):
        turns = torch.polar(torch.ones_like(angles), angles)[first : first + 2, None].cpu()
        x = x.cpu().float()
        if interleaved:
            return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(-2)
        turned = torch.complex(*x.chunk(2, -1)) * turns
        return torch.cat([turned.real, turned.imag], -1)

    q, k, v, k_cache, v_cache = (make(*shape, 2, 16, grad=False) for shape in [(2, 2)] * 3 + [(3, 12)] * 2)
    angles, rows, lengths, before = make(12, 8, grad=False).float(), (2, 0), (9, 4), k_cache.clone()
    out = fa.flash_attn_with_kvcache(
        q,
        k_cache,
        v_cache,
        k,
        v,
        angles.cos(),
        angles.sin(),
        make.ints(*lengths),
        make.ints(*rows),
        causal=True,
        window_size=(6, -1),
        rotary_interleaved=interleaved,
    )
    for item, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        make.assert_close(k_cache[row, length : length + 2], rotated(k[item], length))
        held = [cache[None, row, : length + 2].cpu().float() for cache in (k_cache, v_cache)]
        make.assert_close(
            out[item], plain_attention(rotated(q[item], length)[None], *held, causal=True, window=(6, -1))[0]
        )
    assert torch.equal(k_cache[1], before[1])


@pytest.mark.parametrize(("length", "window"), [(None, (-1, -1)), (7, (2, 0)), (7, (2, 5))])
def test_kvcache_without_new_tokens(make, length, window):
    make.assert_same_function(
        lambda *qkv: fa.flash_attn_with_kvcache(*qkv, cache_seqlens=length, window_size=window),
        lambda q, k, v: plain_attention(q, k[:, :length], v[:, :length], window=window),
        *(make(2, tokens, 2, 16, grad=False) for tokens in (3, 12, 12)),
    )


def test_what_is_not_supported_raises():
    x, table = torch.zeros(1, 3, 2, 16), torch.zeros(8, 8)
    rotary = {"k": x, "v": x, "cache_seqlens": 0, "rotary_cos": table, "rotary_sin": table}
    for options in ({"cache_leftpad": torch.zeros(1)}, {"num_splits": 2}, {"window_size": (-1, 1)}, rotary):
        with pytest.raises(ok.UnsupportedError, match="is not supported"):
            fa.flash_attn_with_kvcache(x, x.clone(), x.clone(), **options)
    with pytest.raises(NotImplementedError, match="return_attn_probs with dropout"):
        fa.flash_attn_func(x, x, x, 0.1, return_attn_probs=True)
    with pytest.raises(ok.ArgumentError, match=r"qkv is \[1, 1, 2, 2, 16\]"):
        fa.flash_attn_qkvpacked_func(x[None, :, :2])
