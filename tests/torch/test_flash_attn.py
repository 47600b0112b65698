"""FlashAttention-2's functions, against their definitions."""

from itertools import pairwise

import pytest
import torch
from torch_helpers import plain_attention, plain_weights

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


def test_numbers_may_be_tensors_and_a_negative_softcap_is_none(make):
    numbers = {"window_size": torch.tensor([2, 1]), "softmax_scale": torch.tensor(0.25), "softcap": -1.0}
    make.assert_same_function(
        lambda *qkv: fa.flash_attn_func(*qkv, **numbers, dropout_p=torch.tensor(0.0)),
        lambda *qkv: plain_attention(*qkv, window=(2, 1), scale=0.25),
        *(make(2, 6, 2, 16) for _ in range(3)),
    )


@pytest.mark.parametrize("storage", ["dense", "packed", "paged"])
def test_the_returned_weights_carry_the_dropout_mask_as_their_sign(make, storage):
    q, k, v, slopes = make(2, 6, 4, 16), make(2, 8, 2, 16), make(2, 8, 2, 16), torch.tensor([0.5, 0.1, 0.02, 0.0])
    options = {"dropout_p": 0.3, "window_size": (4, 1), "alibi_slopes": slopes.to(make.device), "softcap": 5.0}
    if storage == "dense":
        lengths, (out, _, signed) = [(6, 8)] * 2, fa.flash_attn_func(q, k, v, **options, return_attn_probs=True)
        out = out.flatten(0, 1)
    else:
        lengths, offsets = [(6, 8), (3, 5)], (make.ints(0, 6, 9), make.ints(0, 8, 13), 6, 8)
        options["block_table"] = make.ints(0, 1, 2, 3).view(2, 2) if storage == "paged" else None
        keys = (x.view(4, 4, 2, 16).detach() if storage == "paged" else x.flatten(0, 1) for x in (k, v))
        out, _, signed = fa.flash_attn_varlen_func(q.flatten(0, 1), *keys, *offsets, **options, return_attn_probs=True)
    assert (signed.shape, signed.requires_grad) == ((2, 4, 128, 128), False)
    assert 0.15 < (signed < 0).sum() / signed.count_nonzero() < 0.45
    for item, (queries, keys) in enumerate(lengths):
        own_q, own_k, own_v = (x[item, :n].detach().cpu().double() for x, n in ((q, queries), (k, keys), (v, keys)))
        weights = plain_weights(own_q[None], own_k[None], window=(4, 1), softcap=5.0, slopes=slopes)[0]
        make.assert_close(signed[item].abs(), torch.nn.functional.pad(weights, (0, 128 - keys, 0, 128 - queries)))
        kept = weights * (signed[item, :, :queries, :keys].cpu() >= 0) / 0.7
        make.assert_close(out[6 * item :][:queries], torch.einsum("hqk,khd->qhd", kept, own_v.repeat_interleave(2, 1)))


def test_it_compiles_with_the_weights_returned(make):
    def ours(q):
        return fa.flash_attn_func(q, q, q, 0.2, causal=True, softcap=-1, return_attn_probs=True)

    q, results = make(2, 6, 2, 16), []
    torch.compiler.reset()
    for each in (ours, torch.compile(ours, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(1)
        results.append(each(q))
    assert all(map(torch.equal, *results))


def test_mistakes_are_named():
    x, offsets = torch.zeros(1, 3, 2, 16), torch.tensor([0, 3], dtype=torch.int32)
    for message, call in {
        r"qkv is \[1, 1, 2, 2, 16\]": lambda: fa.flash_attn_qkvpacked_func(x[None, :, :2]),
        "kv is a ndarray": lambda: fa.flash_attn_kvpacked_func(x, x.numpy()),
        "v is a NoneType": lambda: fa.flash_attn_func(x, x, None),
        r"window_size is \(1, 2, 3\)": lambda: fa.flash_attn_func(x, x, x, window_size=(1, 2, 3)),
        "window_size is 1.5": lambda: fa.flash_attn_func(x, x, x, window_size=(1.5, 2)),
        "softcap is None": lambda: fa.flash_attn_func(x, x, x, softcap=None),
        "causal is 'yes'": lambda: fa.flash_attn_func(x, x, x, causal="yes"),
        "softcap requires grad": lambda: fa.flash_attn_func(x, x, x, softcap=torch.ones((), requires_grad=True)),
        "cu_seqlens_k is a list": lambda: fa.flash_attn_varlen_func(x[0], x[0], x[0], offsets, [0, 3], 3, 3),
        "max_seqlen_q is None": lambda: fa.flash_attn_varlen_func(x[0], x[0], x[0], offsets, offsets, None, 3),
    }.items():
        with pytest.raises(ok.OprkitError, match=message):
            call()
