"""`flash_attn_with_kvcache` over the grid of its arguments, against a loop over sequences in float64."""

import random
from itertools import product

import pytest
import torch
from torch_helpers import Maker

import oprkit as ok
from oprkit.functional import calls
from oprkit.torch.flash_attn import flash_attn_with_kvcache

BATCH, CAPACITY, PAGE, HEADS, KV_HEADS, SIZE = 3, 48, 16, 4, 2, 32
MASKS = {
    "none": {},
    "causal": {"causal": True},
    "left": {"window_size": (5, -1)},
    "right": {"window_size": (-1, 1)},
    "both": {"window_size": torch.tensor([7, 2])},
    "causal-window": {"causal": True, "window_size": (3, 9)},
}
STORAGES = ("rows", "spare rows", "chosen rows", "pages", "heads first", "tokens first", "one buffer", "unlike")
# Queries and new keys.
COUNTS = ((1, 1), (1, None), (1, 3), (5, 5), (5, 2), (5, None), (5, 0), (20, 20), (20, 7), (60, None), (60, 4))


def rotated(x, positions, cos, sin, interleaved):
    width = 2 * cos.shape[1]
    pairs = x[..., :width].unflatten(-1, (-1, 2)).unbind(-1) if interleaved else x[..., :width].chunk(2, -1)
    turned = torch.complex(*pairs) * torch.complex(cos, sin)[positions, None]
    return torch.cat(
        [torch.stack([turned.real, turned.imag], -1 if interleaved else -2).flatten(-2), x[..., width:]], -1
    )


def expected_of(q, k_cache, v_cache, cache_seqlens, k=None, v=None, **options):
    """`out`, `lse` and both caches. Nothing is read outside a sequence's own tokens."""
    exact = {n: x.cpu().double() if torch.is_tensor(x) and x.is_floating_point() else x for n, x in options.items()}
    caches, rotary = [x.cpu().double() for x in (k_cache, v_cache)], None
    left, right = map(int, exact.get("window_size", (-1, -1)))
    right = 0 if exact.get("causal") else right
    if "rotary_cos" in exact:
        rotary = exact["rotary_cos"], exact["rotary_sin"], exact["rotary_interleaved"]
    outs, lses = [], []
    for item, (queries, before) in enumerate(zip(q.cpu().double(), cache_seqlens.tolist(), strict=True)):
        slots = torch.arange(before + (0 if k is None else k.shape[1]))
        if "block_table" in exact:
            rows, places = exact["block_table"][item].cpu()[slots // PAGE], slots % PAGE
        else:
            rows, places = torch.full_like(slots, int(exact.get("cache_batch_idx", range(BATCH))[item])), slots
        if k is not None:
            keys = k[item].cpu().double()
            caches[0][rows[before:], places[before:]] = rotated(keys, slots[before:], *rotary) if rotary else keys
            caches[1][rows[before:], places[before:]] = v[item].cpu().double()
        if rotary:
            queries = rotated(queries, before + torch.arange(len(queries)) * (max(left, right) >= 0), *rotary)
        first = int(exact.get("cache_leftpad", [0] * BATCH)[item])
        keys, values = (x[rows[first:], places[first:]].repeat_interleave(HEADS // KV_HEADS, 1) for x in caches)
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * exact.get("softmax_scale", q.shape[-1] ** -0.5)
        if exact.get("softcap", 0) > 0:
            scores = exact["softcap"] * (scores / exact["softcap"]).tanh()
        ahead = torch.arange(len(keys)) - torch.arange(len(keys) - len(queries), len(keys))[:, None]
        if "alibi_slopes" in exact:
            scores = scores - exact["alibi_slopes"].expand(BATCH, HEADS)[item, :, None, None] * ahead.abs()
        scores = scores.masked_fill((left >= 0) & (ahead < -left) | (right >= 0) & (ahead > right), -torch.inf)
        outs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1).nan_to_num(), values))
        lses.append(scores.logsumexp(-1))
    return torch.stack(outs), torch.stack(lses), *caches


def caches_for(make, storage, size):
    rows = {"spare rows": 5, "chosen rows": 5, "pages": 11}.get(storage, BATCH)
    shape = (rows, PAGE if storage == "pages" else CAPACITY, KV_HEADS, size)

    def in_order(*axes):
        return make(*(shape[axis] for axis in axes), grad=False).permute(*map(axes.index, range(4)))

    if storage == "one buffer":
        return make(*shape[:2], 2, *shape[2:], grad=False).unbind(2)
    order = {"heads first": (0, 2, 1, 3), "tokens first": (1, 0, 2, 3)}.get(storage, (0, 1, 2, 3))
    return in_order(*order), in_order(*((1, 0, 2, 3) if storage == "unlike" else order))


def arguments_for(make, queries, new, storage="rows", leftpad=False, rotary=False, seed=0, size=SIZE):
    """One sequence fills its cache and one starts empty. Every slot that holds no token is NaN."""
    draw, (k_cache, v_cache) = random.Random(seed), caches_for(make, storage, size)
    lengths = [CAPACITY - (new or 0), 0, draw.randint(1, CAPACITY - (new or 0))]
    pads = [draw.randint(0, length) * leftpad for length in lengths]
    given = {"q": make(BATCH, queries, HEADS, size, grad=False), "k_cache": k_cache, "v_cache": v_cache}
    given["cache_seqlens"], table = make.ints(*lengths), torch.arange(BATCH)[:, None]
    if storage in ("chosen rows", "pages"):
        table = torch.randperm(len(k_cache))[: BATCH * CAPACITY // k_cache.shape[1]].view(BATCH, -1)
        on_device = table.to(make.device, torch.int32)
        given |= {"block_table": on_device} if storage == "pages" else {"cache_batch_idx": on_device[:, 0]}
    is_unused = torch.ones(k_cache.shape[:2], dtype=torch.bool)
    for pages, first, end in zip(table, pads, lengths, strict=True):
        slots = torch.arange(first, end)
        is_unused[pages[slots // k_cache.shape[1]], slots % k_cache.shape[1]] = False
    for cache in (k_cache, v_cache):
        cache.masked_fill_(is_unused.to(make.device)[..., None, None], torch.nan)
    if leftpad:
        given["cache_leftpad"] = make.ints(*pads)
    if new is not None:
        given |= {name: make(BATCH, new, KV_HEADS, size, grad=False) for name in "kv"}
    if rotary:
        angles = 3 * make(CAPACITY + queries, draw.choice([8, size // 2]), grad=False)
        given |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "rotary_interleaved": draw.random() < 0.5}
    return given


def assert_as_expected(make, results, given, expected):
    for actual, wanted in zip((*results, given["k_cache"], given["v_cache"]), expected, strict=True):
        assert torch.equal(actual.isnan().cpu(), wanted.isnan())
        assert torch.equal(actual.isneginf().cpu(), wanted.isneginf())
        make.assert_close(*(x.nan_to_num(neginf=0) for x in (actual, wanted)))


def check(make, given, function=flash_attn_with_kvcache):
    expected = expected_of(**given)
    assert_as_expected(make, function(**given, return_softmax_lse=True), given, expected)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("queries", "new"), COUNTS)
def test_the_grid(make, queries, new, mask):
    draw = random.Random(f"{queries} {new} {mask}")
    for leftpad, rotary in product((False, True), (False,) if new is None else (False, True)):
        for storage in draw.sample(STORAGES, 3):
            given = arguments_for(make, queries, new, storage, leftpad, rotary, draw.random())
            extras = {"softmax_scale": 0.1, "softcap": draw.choice([-1.0, 3.0]), "num_splits": draw.choice([1, 4])}
            extras["alibi_slopes"] = torch.rand(draw.choice([(HEADS,), (BATCH, HEADS)])).to(make.device) / 4
            check(make, given | MASKS[mask] | {name: x for name, x in extras.items() if draw.random() < 0.5})


@pytest.mark.parametrize("mask", ["none", "both"])
def test_a_head_size_that_no_fused_kernel_takes(make, mask):
    check(make, arguments_for(make, 5, 2, "chosen rows", leftpad=True, rotary=True, size=59) | MASKS[mask])


@pytest.mark.parametrize("length", [None, 30])
def test_one_length_for_all(make, length):
    given = {"q": make(BATCH, 5, HEADS, SIZE, grad=False), "cache_leftpad": make.ints(0, 7, 60)}
    given["k_cache"], given["v_cache"] = caches_for(make, "spare rows", SIZE)
    expected = expected_of(**given, cache_seqlens=make.ints(*[length or CAPACITY] * BATCH))
    results = flash_attn_with_kvcache(**given, cache_seqlens=length, return_softmax_lse=True)
    assert_as_expected(make, results, given, expected)


@pytest.mark.parametrize("mask", ["none", "both"])
def test_an_idle_row_gives_zeros_and_appends_nothing(make, mask):
    given = arguments_for(make, 5, 3, leftpad=True, rotary=True) | MASKS[mask]
    given["cache_seqlens"][1] = -1
    assert not flash_attn_with_kvcache(**given)[1].any()
    assert given["k_cache"][1].isnan().all()


@pytest.mark.parametrize("storage", ["spare rows", "pages", "heads first"])
def test_it_compiles(make, storage):
    torch.compiler.reset()
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    check(make, arguments_for(make, 1, 1, storage, rotary=True), compiled)
    check(make, arguments_for(make, 5, 2, storage, leftpad=True, rotary=True) | {"window_size": (7, 2)}, compiled)


def test_the_usual_step_is_one_operator_and_no_step_copies_the_cache(make, monkeypatch):
    seen, run = [], calls.call_at
    monkeypatch.setattr(calls, "call_at", lambda *call: seen.append(call[-1]) or run(*call))
    for storage, leftpad in product(STORAGES[:-1], (False, True)):
        given = arguments_for(make, 1, 1, storage, leftpad, rotary=True)
        seen.clear()
        flash_attn_with_kvcache(**given, num_splits=2)
        assert leftpad or len(seen) == 1
        assert {inputs["k_cache"].data_ptr() for inputs in seen} == {given["k_cache"].data_ptr()}


@pytest.mark.parametrize(("queries", "new", "mask"), [(1, 1, "causal"), (5, 2, "none"), (20, 7, "both")])
def test_a_replayed_graph_follows_the_lengths_and_the_padding(cuda_handle, queries, new, mask):
    make = Maker(cuda_handle.device)
    given, later = (arguments_for(make, queries, new, "chosen rows", True, True, 1) | MASKS[mask] for _ in range(2))
    later["cache_seqlens"][0] -= 1
    later["cache_leftpad"][0] = later["cache_seqlens"][0]
    flash_attn_with_kvcache(**given)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = flash_attn_with_kvcache(**given, return_softmax_lse=True)
    for name, value in later.items():
        if torch.is_tensor(value):
            given[name].copy_(value)
    graph.replay()
    assert_as_expected(make, results, given, expected_of(**later))


@pytest.mark.parametrize(
    ("name", "values"), [("cache_leftpad", (-1, 0, 0)), ("cache_seqlens", (49, 0, 0)), ("cache_batch_idx", (3, 1, 2))]
)
def test_left_padding_never_leads_into_another_row(make, name, values):
    given = arguments_for(make, 1, None, "tokens first") | {
        "cache_leftpad": make.ints(4, 0, 0),
        name: make.ints(*values),
    }
    with pytest.raises(ok.ArgumentError):
        flash_attn_with_kvcache(**given)
        ok.functional.shared_handle(make.device).synchronize()
    ok.functional.shared_handle(make.device).synchronize()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": None}, "q is a NoneType"),
        ({"q": torch.zeros(3)}, r"q is \[3\]"),
        ({"cache_seqlens": [1, 2, 3]}, "cache_seqlens is"),
        ({"cache_leftpad": torch.zeros(3)}, "cache_leftpad is torch.float32"),
        ({"cache_leftpad": torch.zeros(2, dtype=torch.int32)}, r"cache_leftpad is \[2\]"),
        ({"cache_batch_idx": torch.tensor(0)}, r"cache_batch_idx is \[\]"),
        ({"block_table": torch.zeros(3)}, r"block_table is \[3\]"),
        ({"window_size": 4}, "window_size is 4"),
        ({"num_splits": "many"}, "num_splits is 'many'"),
        ({"v": None}, "v is absent"),
        ({"k": None, "rotary_cos": None, "rotary_sin": None}, "k is absent"),
        ({"rotary_sin": None}, "rotary_sin is absent"),
        ({"alibi_slopes": torch.zeros(7)}, "alibi_slopes is"),
        ({"softmax_scale": torch.ones((), requires_grad=True)}, "softmax_scale requires grad"),
    ],
)
def test_mistakes_are_named(cpu_handle, change, message):
    with pytest.raises(ok.OprkitError, match=message):
        flash_attn_with_kvcache(**arguments_for(Maker(cpu_handle.device), 5, 2, rotary=True) | change)
