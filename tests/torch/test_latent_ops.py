"""Latent heads and `key_slots` through `oprkit.torch`, its FlashMLA functions, and Transformers' `indices`."""

import pytest
import torch
from torch_helpers import plain_attention

import oprkit as ok
import oprkit.torch as okt
from oprkit.torch.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata
from oprkit.torch.transformers import attend_in_model, make_mask, sparse

WIDTH, VALUES, PAGE, HEADS, SCALE = 576, 512, 16, 4, 0.05
compiling = pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])


def compiled(function, backend):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend) if backend else function


def latent_step(make):
    return make(2, 2, HEADS, WIDTH, grad=False), make(6, PAGE, 1, WIDTH, grad=False), make.ints([4, 0, 2], [1, 5, 3])


def over_pages(q, pool, table, lengths):
    keys = [pool[row].flatten(0, 1)[None, :length].cpu().double() for row, length in zip(table, lengths, strict=True)]
    pairs = zip(q.cpu().double().split(1), keys, strict=True)
    return torch.cat([plain_attention(own, k, k[..., :VALUES], causal=True, scale=SCALE) for own, k in pairs])


def over_slots(q, pool, slots, sinks=None):
    """`out, max_logits, lse`, with heads last."""
    slots = slots.cpu()
    keys = pool.reshape(-1, WIDTH).cpu().double()[slots.clamp(0)]
    scores = (q.cpu().double() @ keys.mT * SCALE).masked_fill(slots[..., None, :] < 0, -torch.inf)
    total = lse = scores.logsumexp(-1)
    total = total if sinks is None else lse.logaddexp(sinks.cpu())
    return (scores - total[..., None]).exp().nan_to_num() @ keys[..., :VALUES], scores.amax(-1), lse


@compiling
@pytest.mark.parametrize("by_slots", [False, True])
def test_a_step_appends_k_alone(make, backend, by_slots):
    def step(q, pool, table, lengths, k, slots):
        values, rules = pool[..., :VALUES], {"page_table": table, "scale": SCALE, "causal": True}
        if not by_slots:
            return okt.decode_attention(q, pool, values, lengths, k=k, **rules)
        okt.append_kv(k.flatten(0, 1), None, pool, values, slots)
        return okt.attention(q, pool, values, seqlens_k=lengths + 2, **rules)

    (q, pool, table), k, slots = latent_step(make), make(2, 2, 1, WIDTH, grad=False), make.ints(15, 32, 16, 17)
    after = pool.flatten(0, 1).index_copy(0, slots.long(), k.flatten(0, 1)).view_as(pool)
    out = compiled(step, backend)(q, pool, table, make.ints(31, 0), k, slots)
    assert torch.equal(pool, after)
    make.assert_close(out, over_pages(q, after, table, (33, 2)))


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_k_alone_needs_values_that_are_a_view(make, backend, mode):
    with mode():
        (pool, other), k = make(2, 3, PAGE, 1, WIDTH, grad=False).clone(), make(1, 1, WIDTH, grad=False)
        for values in (pool.clone()[..., :VALUES], other[..., :VALUES], pool[..., -VALUES:]):
            with pytest.raises((ok.ArgumentError, RuntimeError), match=r"must be a view|is a view of k_cache"):
                compiled(okt.append_kv, backend)(k, None, pool, values, make.ints(0))
        compiled(okt.append_kv, backend)(k, None, pool, pool[..., :VALUES], make.ints(0))
        assert torch.equal(pool[0, :1], k)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("decodes", [False, True])
@pytest.mark.parametrize("is_stacked", [False, True])
def test_compiled_code_checks_the_view_at_every_call(make, backend, decodes, is_stacked):
    def step(pool, values):
        pool, values = (pool[0], values[0]) if is_stacked else (pool, values)
        if decodes:
            return okt.decode_attention(k, pool, values, zero, k, page_table=zero[None])
        return okt.append_kv(k[0], None, pool, values, zero)

    k, zero, step = make(1, 1, 1, WIDTH, grad=False), make.ints(0), compiled(step, backend)
    for layer, stance in ((0, "default"), (0, "fail_on_recompile"), (1, "default")):
        layers = k.new_zeros(2, *[1] * is_stacked, 3, PAGE, 1, WIDTH)
        with torch.compiler.set_stance(stance):
            step(pool := layers[layer], pool[..., :VALUES])
        assert torch.equal(pool.flatten()[:WIDTH], k.flatten()) and not layers[1 - layer].any()
    for values in (layers.clone()[1, ..., :VALUES], layers[0, ..., :VALUES], pool[..., -VALUES:]):
        with pytest.raises(RuntimeError, match="must be a view"):
            step(pool, values)


def test_an_empty_batch_takes_k_alone(make):
    q, cache, k = (make(0, *shape, WIDTH, grad=False) for shape in ((1, HEADS), (PAGE, 1), (1, 1)))
    assert okt.decode_attention(q, cache, cache[..., :VALUES], make.ints(), k).shape == (0, 1, HEADS, VALUES)


@compiling
def test_key_slots(make, backend):
    def both(q, pool, slots, lengths):
        given, rules = (q, pool, pool[..., :VALUES]), {"key_slots": slots, "scale": SCALE}
        return okt.attention(*given, **rules), okt.decode_attention(*given, lengths, **rules)

    (q, pool, _), slots = latent_step(make), torch.randint(-1, 6 * PAGE, (2, 2, 40)).int().to(make.device)
    for out in compiled(both, backend)(q, pool, slots, make.ints(2, 2)):
        make.assert_close(out, over_slots(q, pool, slots)[0])


def test_flash_mla_decodes_a_dense_cache(make):
    q, pool, table = latent_step(make)
    metadata = get_mla_metadata(make.ints(40, 3), 2 * HEADS, 1)
    out, lse = flash_mla_with_kvcache(q, pool, table, make.ints(40, 3), VALUES, *metadata, SCALE, causal=True)
    make.assert_close(out, over_pages(q, pool, table, (40, 3)))
    make.assert_close(lse[1, :, 1], over_slots(q[1, 1], pool, make.ints(16, 17, 18))[2])


@pytest.mark.parametrize("has_sink", [False, True])
def test_flash_mla_skips_indices_outside_the_cache_or_past_their_length(make, has_sink):
    (q, pool, _), sink = latent_step(make), torch.randn(HEADS, device=make.device) if has_sink else None
    indices, lengths = make.ints([[3, 96, 50, 7], [-9, 95, 0, 7]], [[-1, 200, 5, 6]] * 2), make.ints(3, 2)
    out, largest, lse = over_slots(q, pool, make.ints([[3, 50], [95, 0]], [[-1, -1]] * 2), sink)
    options = {"indices": indices, "attn_sink": sink, "topk_length": lengths}
    decoded = flash_mla_with_kvcache(q, pool, None, None, VALUES, softmax_scale=SCALE, **options)
    flat = q.flatten(0, 1), pool.flatten(0, 1), indices.view(4, 1, 4)
    prefilled = flash_mla_sparse_fwd(*flat, SCALE, VALUES, sink, lengths.repeat_interleave(2))
    make.assert_close(decoded[0], out)
    make.assert_close(prefilled[0], out.flatten(0, 1))
    for actual, expected in ((decoded[1][0].T, lse), (prefilled[1][:2], largest), (prefilled[2][:2], lse)):
        make.assert_close(actual, expected[0])
    assert prefilled[1][2:].isneginf().all() and prefilled[2][2:].isposinf().all()


@pytest.mark.parametrize("option", ["is_fp8_kvcache", "extra_k_cache"])
def test_flash_mla_names_what_it_lacks(make, option):
    q, pool, table = latent_step(make)
    with pytest.raises(ok.UnsupportedError, match=option):
        flash_mla_with_kvcache(q, pool, table, make.ints(1, 1), VALUES, **{option: pool if "extra" in option else True})


@pytest.mark.parametrize("name", ["indices", "topk_length", "attn_sink"])
def test_flash_mla_names_a_bad_argument(make, name):
    (q, pool, _), given = latent_step(make), {"indices": make.ints([[0]], [[1]]), name: make(3, 1, 1)[:2]}
    with pytest.raises(ok.ArgumentError, match=f"{name} is"):
        flash_mla_sparse_fwd(q[0], pool[0], sm_scale=SCALE, **given)


@pytest.mark.parametrize("queries", [1, 2])
def test_transformers_indices_become_slots_when_few_are_chosen(make, monkeypatch, queries):
    q, k, v = (make(2, HEADS, tokens, 16, grad=False) for tokens in (queries, 40, 40))
    indices = make.ints([[0, 7, 7, -1, 39], [40, 3, 2, 2, 39]], [[9, 8, 30, 1, 0]] * 2)[:, :queries]
    padding = torch.arange(40) >= torch.tensor([[0], [2]])
    visible = sparse.as_mask(indices.cpu(), 40) & padding[:, None, None] & torch.ones(40, 40).tril()[-queries:].bool()
    mask = make_mask(2, queries, 40, 40 - queries, attention_mask=padding.to(make.device), device=make.device)
    monkeypatch.delattr(sparse, "as_mask")
    out, _ = attend_in_model(None, q, k, v, mask, indices=indices)
    tokens_first = (x.transpose(1, 2).cpu().double() for x in (q, k, v))
    make.assert_close(out, plain_attention(*tokens_first, torch.where(visible, 0.0, -torch.inf)))
