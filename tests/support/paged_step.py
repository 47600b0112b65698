"""A serving step as torch tensors, and its result in float64, a sequence at a time."""

from itertools import accumulate

import torch

FP8 = torch.float8_e4m3fn
HEADS, KV_HEADS, SIZE, PAGE = 4, 2, 64, 16


def exact(x):
    return x.detach().cpu().double() if torch.is_tensor(x) else x


def quantised(x, dtype):
    return x if dtype is None else (30 * x).clamp(-127, 127).to(dtype)


def offsets(make, counts):
    return make.ints(0, *accumulate(counts))


def step(make, queries=(1, 19, 0, 4), keys=(70, 33, 5, 20), dtype=None):
    """The keywords of `attention`."""
    width = -(-max(keys) // PAGE)
    pages = len(keys) * width + 1
    given = {name: quantised(make(pages, PAGE, KV_HEADS, SIZE, grad=False), dtype) for name in "kv"}
    given["page_table"] = torch.randperm(pages)[1:].view(-1, width).to(make.device, torch.int32)
    given |= {"cu_seqlens_q": offsets(make, queries), "seqlens_k": make.ints(*keys)}
    return {"q": make(sum(queries), HEADS, SIZE, grad=False), **given}


def scales(make, form, cache):
    shape = {"number": (), "tensor": (), "head": cache.shape[2:3], "token": cache.shape[:3]}[form]
    pair = [(1 + torch.rand(shape)) / 50 for _ in "kv"]
    return {f"{n}_scale": x.item() if form == "number" else x.to(make.device) for n, x in zip("kv", pair, strict=True)}


def descales(make, form, batch):
    """FlashAttention-3's three, expanded from as few values as `form` needs."""
    shape = {"scalar": (), "head": (KV_HEADS,), "sequence": (batch, KV_HEADS)}[form]
    return [((1 + torch.rand(shape)) / 50).to(make.device).expand(batch, KV_HEADS) for _ in "qkv"]


def real(cache, scale):
    return exact(cache) * (1 if scale is None else exact(scale)[..., None] if torch.is_tensor(scale) else scale)


def one_sequence(q, k, v, causal=False, window=(-1, -1), scale=None, softcap=0.0, sinks=None, draft=None):
    """`out` and `lse` for float64 [tokens, heads, size]."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[-1] ** -0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    left, right = window[0], 0 if causal or draft is not None else window[1]
    hidden = (left >= 0) & (ahead < -left) | (right >= 0) & (ahead > right)
    if draft is not None and 0 < len(q) <= len(draft):
        hidden[:, -len(q) :] = ~draft[: len(q), : len(q)].cpu()
    scores = scores.masked_fill(hidden, -torch.inf)
    lse = scores.logsumexp(-1) if sinks is None else scores.logsumexp(-1).logaddexp(exact(sinks)[:, None])
    return torch.einsum("hqk,khd->qhd", (scores - lse.nan_to_num(neginf=0)[..., None]).exp(), v), lse


def expected_step(q, k, v, page_table, cu_seqlens_q, seqlens_k, k_scale=None, v_scale=None, **rules):
    """`descales` are FlashAttention-3's three, and the other `rules` those of `one_sequence`."""
    masks, descales, results = rules.pop("draft_mask", None), rules.pop("descales", None), []
    pools, bounds = (real(k, k_scale), real(v, v_scale)), cu_seqlens_q.tolist()
    for item, length in enumerate(seqlens_k.tolist()):
        keys, values = (pool[page_table[item].cpu().long()].flatten(0, 1)[:length] for pool in pools)
        tensors = exact(q)[bounds[item] : bounds[item + 1]], keys, values
        if descales:
            tensors = [descaled(x, each[item]) for x, each in zip(tensors, descales, strict=True)]
        results.append(one_sequence(*tensors, **rules, draft=None if masks is None else masks[item]))
    return joined(results)


def descaled(x, row):
    return exact(x) * exact(row).repeat_interleave(x.shape[1] // len(row))[:, None]


def joined(results):
    return torch.cat([out for out, _ in results]), torch.cat([lse for _, lse in results], 1)


def assert_results(make, results, expected):
    """A bfloat16 result has three bits fewer than the float16 for which `make` has its tolerance."""
    (out, lse), (wanted_out, wanted_lse) = results, expected
    assert torch.equal(lse.isneginf().cpu(), wanted_lse.isneginf())
    for actual, wanted in ((out, wanted_out), (lse.nan_to_num(neginf=0), wanted_lse.nan_to_num(neginf=0))):
        if out.dtype == torch.bfloat16:
            torch.testing.assert_close(exact(actual), wanted, rtol=0, atol=2e-2 * max(wanted.abs().max(), 1))
        else:
            make.assert_close(actual, wanted)


def same_bytes(a, b):
    return torch.equal(*(x.contiguous().view(torch.uint8) for x in (a, b)))
