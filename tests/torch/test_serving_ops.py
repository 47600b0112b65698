"""The serving step through `oprkit.torch` and `oprkit.functional`."""

import pytest
import torch
from paged_step import (
    FP8,
    HEADS,
    KV_HEADS,
    PAGE,
    SIZE,
    assert_results,
    exact,
    expected_step,
    quantised,
    real,
    same_bytes,
    scales,
    step,
)
from torch_helpers import Maker, Recorded, plain_attention

import oprkit as ok
import oprkit.torch as okt

FORMS = ["number", "tensor", "head", "token"]
SCALES = ("k_scale", "v_scale")
fronts = pytest.mark.parametrize("front", [okt, ok.functional], ids=["torch", "functional"])


def trees(make, batch, size):
    return ((torch.rand(batch, size, size) < 0.5).tril() | torch.eye(size, dtype=torch.bool)).to(make.device)


@fronts
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [FP8, torch.int8], ids=str)
def test_quantised_pages(make, front, dtype, form):
    given = step(make, dtype=dtype)
    given |= scales(make, form, given["k"]) | {"causal": True}
    assert_results(make, front.attention(**given, return_lse=True), expected_step(**given))


@fronts
@pytest.mark.parametrize("dtype", [None, torch.float16], ids=str)
def test_float8_queries_give_bfloat16_unless_out_says_otherwise(make, front, dtype):
    given = step(make, dtype=FP8)
    given |= scales(make, "head", given["k"]) | {"q": given["q"].to(FP8)}
    out = dtype and torch.empty_like(given["q"], dtype=dtype)
    results = front.attention(**given, out=out, return_lse=True)
    assert results[0].dtype == (dtype or torch.bfloat16)
    assert_results(make, (results[0].bfloat16(), results[1]), expected_step(**given))


@fronts
def test_a_draft_mask_and_a_shared_prefix(make, front):
    given = step(make, (5, 19, 1, 8), (70, 53, 33, 40)) | {"draft_mask": trees(make, 4, 8)}
    given["page_table"][:, :2] = given["page_table"][0, :2].clone()
    results = front.attention(**given, shared_prefix=make.ints(2 * PAGE), return_lse=True)
    assert_results(make, results, expected_step(**given))


def test_a_plain_function_returns_the_array_for_an_out_that_is_only_a_dtype(make):
    given = step(make)
    dtype = getattr(ok, str(make.dtype).removeprefix("torch."))
    assert torch.equal(ok.functional.attention(**given, out=dtype), ok.functional.attention(**given))


@fronts
def test_out_may_be_a_view_and_nothing_around_it_changes(make, front):
    given = step(make)
    room = given["q"].new_full((len(given["q"]) + 2, 2, HEADS, SIZE), 7)
    out = room[1:-1, 1]
    assert front.attention(**given, out=out) is out
    make.assert_close(out, expected_step(**given)[0])
    out.fill_(7)
    assert (room == 7).all()


def test_a_scale_of_one_element_may_have_any_form(make):
    given = step(make, dtype=FP8)
    expected = expected_step(**given, k_scale=1 / 32, v_scale=1)
    for scale in (torch.tensor([1 / 32], device=make.device), torch.tensor(1 / 32).double(), torch.tensor(1 / 32)):
        assert_results(make, okt.attention(**given, k_scale=scale, v_scale=1, return_lse=True), expected)


def appending(make, dtype, form, tokens=5):
    caches = {name: quantised(make(4, PAGE, KV_HEADS, SIZE, grad=False), dtype) for name in ("k_cache", "v_cache")}
    slots = torch.randperm(4 * PAGE)[:tokens].to(make.device)
    slots[1] = -1
    given = {name: make(tokens, KV_HEADS, SIZE, grad=False) for name in "kv"} | caches | {"slots": slots}
    return given | (scales(make, form, caches["k_cache"]) if dtype else {})


def cloned(given):
    return {name: x.clone() if torch.is_tensor(x) else x for name, x in given.items()}


@fronts
@pytest.mark.parametrize(("dtype", "form"), [(None, None), (torch.int8, "token"), *((FP8, x) for x in FORMS)], ids=str)
def test_append_kv_writes_its_slots_and_no_others(make, front, dtype, form):
    given = appending(make, dtype, form)
    before, slots = cloned(given), given["slots"].cpu()
    assert front.append_kv(**given) is None
    for name in "kv":
        held, wanted = (real(x[f"{name}_cache"], x.get(f"{name}_scale")).flatten(0, 1) for x in (given, before))
        wanted[slots[slots >= 0]] = exact(given[name])[slots >= 0]
        room, largest = torch.zeros_like(wanted), wanted.abs().amax(-1, keepdim=True)
        half_a_step = {None: 0 * wanted, FP8: wanted.abs() / 16 + 1e-4, torch.int8: largest / 253}[dtype]
        room[slots[slots >= 0]] = half_a_step[slots[slots >= 0]]
        assert ((held - wanted).abs() <= room).all()


def decoding(make, dtype, form, tokens=3):
    given = {name: quantised(make(2, 32, KV_HEADS, SIZE, grad=False), dtype) for name in ("k_cache", "v_cache")}
    given |= {name: make(2, tokens, KV_HEADS, SIZE, grad=False) for name in "kv"}
    given |= {"q": make(2, tokens, HEADS, SIZE, grad=False), "cache_seqlens": make.ints(20, 3)}
    return given | (scales(make, form, given["k_cache"]) if dtype else {})


@fronts
@pytest.mark.parametrize(("dtype", "form"), [(None, None), *((FP8, x) for x in FORMS)], ids=str)
def test_decoding_a_tree(make, front, dtype, form):
    given, mask, angles = decoding(make, dtype, form), trees(make, 2, 3), make(40, SIZE // 2, grad=False)
    positions = given["cache_seqlens"][:, None] + make.ints(0, 1, 1)
    rotary = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "positions": positions}
    out = torch.empty_like(given["q"])
    found, lse = front.decode_attention(**given, **rotary, draft_mask=mask, out=out, return_lse=True)
    assert found is out

    turn = torch.complex(exact(rotary["rotary_cos"]), exact(rotary["rotary_sin"]))[positions.cpu().long(), None]
    q, k = (torch.complex(*exact(given[name]).chunk(2, -1)) * turn for name in "qk")
    q, k = (torch.cat([x.real, x.imag], -1) for x in (q, k))
    stored = real(given["k_cache"], given.get("k_scale"))[0, 20:23]
    torch.testing.assert_close(stored, k[0], rtol=1 / 15 if dtype else 0, atol=make.tolerance * 4)
    pages = given["k_cache"], given["v_cache"], make.ints(0, 1)[:, None], make.ints(0, 3, 6), make.ints(23, 6)
    expected = expected_step(q.flatten(0, 1), *pages, given.get("k_scale"), given.get("v_scale"), draft_mask=mask)
    assert_results(make, (out.flatten(0, 1), lse.transpose(0, 1).flatten(1)), expected)


@fronts
def test_merging_two_halves_gives_the_whole(make, front):
    q, k, v = (make(2, n, 2, SIZE, grad=False) for n in (5, 12, 12))
    halves = [front.attention(q, k[:, part], v[:, part], return_lse=True) for part in (slice(7), slice(7, None))]
    out, lse = front.merge_attention(*halves[0], *halves[1])
    make.assert_close(out, plain_attention(exact(q), exact(k), exact(v)))
    make.assert_close(lse, (torch.einsum("bqhd,bkhd->bhqk", exact(q), exact(k)) * SIZE**-0.5).logsumexp(-1))


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_the_gradients_of_a_merge(make, batch, backend):
    def ours(out_a, lse_a, out_b, lse_b):
        return okt.merge_attention(out_a, 3 * lse_a.float(), out_b, 3 * lse_b.float())

    def theirs(out_a, lse_a, out_b, lse_b):
        both = 3 * torch.stack([lse_a, lse_b])
        return (torch.stack([out_a, out_b]) * both.softmax(0).mT[..., None]).sum(0), both.logsumexp(0)

    torch.compiler.reset()
    ours = torch.compile(ours, fullgraph=True, backend=backend) if backend else ours
    make.assert_same_function(ours, theirs, *(make(*batch, *shape) for shape in [(5, 3, 16), (3, 5)] * 2))


def test_an_empty_part_of_a_merge_gets_zero_gradients_whatever_it_holds(make):
    outs, lses = [make(3, 1, 16, grad=False) for _ in "ab"], [make(1, 3, grad=False).float() for _ in "ab"]
    for out, lse, empty in zip(outs, lses, ([0, 2], [1, 2]), strict=True):
        out[empty], lse[0, empty] = torch.nan, -torch.inf
    inputs = [x.requires_grad_() for x in (outs[0], lses[0], outs[1], lses[1])]
    diff, dlse = make(3, 1, 16, grad=False), make(1, 3, grad=False).float()
    gradients = torch.autograd.grad(okt.merge_attention(*inputs), inputs, (diff, dlse))
    for (dout, drow), kept in zip((gradients[:2], gradients[2:]), (1, 0), strict=True):
        is_kept = torch.arange(3, device=make.device) == kept
        assert torch.equal(dout, diff * is_kept[:, None, None]) and torch.equal(drow, dlse * is_kept)


def calls(make, name, dtype=torch.int8):
    """A function and its keywords."""
    kind, _, form = name.partition("-")
    if kind == "merge":
        parts = make(5, 2, 16), make(2, 5).float(), make(5, 2, 16), make(2, 5).float()
        return okt.merge_attention, dict(zip(("out_a", "lse_a", "out_b", "lse_b"), parts, strict=True))
    if kind == "append":
        return okt.append_kv, appending(make, dtype, form)
    if kind == "decode":
        given = decoding(make, dtype, form) | {"draft_mask": trees(make, 2, 3)}
        return okt.decode_attention, given | ({"out": torch.zeros_like(given["q"])} if form == "token" else {})
    given = step(make, dtype=dtype) | {"draft_mask": trees(make, 4, 4), "shared_prefix": make.ints(0)}
    given |= scales(make, form, given["k"]) | {"return_lse": True}
    return okt.attention, given | ({"out": torch.zeros_like(given["q"])} if form == "token" else {})


NAMES = ["merge", *(f"{kind}-{form}" for kind in ("attention", "append", "decode") for form in FORMS[:2] + FORMS[3:])]


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(make, name):
    function, given = calls(make, name)
    with Recorded() as recorded:
        function(**given)
    ((op, args),) = recorded.calls
    leaves = [x.detach().clone().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in args]
    torch.library.opcheck(op, leaves)


@pytest.mark.parametrize("name", NAMES)
def test_compiled_calls_give_and_write_the_same(make, name):
    (function, given), seen = calls(make, name, FP8), []
    torch.compiler.reset()
    for each in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
        results = each(**(own := cloned(given)))
        results = results if isinstance(results, tuple) else [results]
        seen.append([x.detach().reshape(-1) for x in (*results, *own.values()) if torch.is_tensor(x)])
    assert all(same_bytes(*pair) for pair in zip(*seen, strict=True))


def layer(q, k, v, new_k, new_v, slots, k_scale, v_scale, **lengths):
    okt.append_kv(new_k, new_v, k, v, slots, k_scale=k_scale, v_scale=v_scale)
    out = torch.empty_like(q)
    okt.attention(q * 2, k, v, k_scale=k_scale, v_scale=v_scale, causal=True, out=out, **lengths)
    return out + 1


def layer_inputs(make, queries, keys=(70, 33, 20)):
    given = step(make, queries, keys, FP8)
    places = [(row, at) for row, (n, end) in enumerate(zip(queries, keys, strict=True)) for at in range(end - n, end)]
    rows, at = torch.tensor(places, device=make.device).unbind(1)
    given |= {f"new_{name}": make(sum(queries), KV_HEADS, SIZE, grad=False) for name in "kv"}
    return (
        given | {"slots": given["page_table"][rows, at // PAGE] * PAGE + at % PAGE} | scales(make, "token", given["k"])
    )


def assert_layer(make, out, given, inputs):
    """`given` is as the call left it, and `inputs` as it was before."""
    okt.append_kv(*(inputs[x] for x in ("new_k", "new_v", "k", "v", "slots")), **{x: inputs[x] for x in SCALES})
    assert all(same_bytes(given[name], inputs[name]) for name in ("k", "v", *SCALES))
    inputs = {name: x for name, x in inputs.items() if name not in ("new_k", "new_v", "slots")}
    make.assert_close(out, expected_step(**inputs | {"q": inputs["q"] * 2}, causal=True)[0] + 1)


def test_inductor_compiles_a_layer_once_for_any_token_count(make):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for queries in ((1, 19, 3), (7, 1, 1), (30, 2, 9)):
        given = layer_inputs(make, queries)
        inputs = cloned(given)
        with torch.compiler.set_stance("default" if queries[0] == 1 else "fail_on_recompile"):
            assert_layer(make, compiled(**given), given, inputs)


def test_inductor_writes_to_the_right_part_of_a_buffer(make):
    def call(pools, outs, q, new, slots, **lengths):
        k_cache, v_cache, out = pools[0, 1], pools[1, 1], outs[1]
        okt.append_kv(new, -new, k_cache, v_cache, slots)
        okt.attention(q, k_cache, v_cache, **lengths, out=out)

    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, dynamic=True)
    for tokens in (23, 27):
        given, seen = step(make, (1, tokens - 4, 3), (70, 33, 20)), []
        pools = torch.stack([given.pop("k"), given.pop("v")] * 2).unflatten(0, (2, 2))
        given |= {"new": make(tokens, KV_HEADS, SIZE, grad=False), "slots": torch.arange(tokens, device=make.device)}
        for function in (call, compiled):
            seen.append(buffers := (pools.clone(), given["q"].new_zeros(2, tokens, HEADS, SIZE)))
            with torch.inference_mode(), torch.compiler.set_stance("default" if tokens == 23 else "fail_on_recompile"):
                function(*buffers, **given)
        torch.testing.assert_close(*seen, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("module", "table_name", "new_tokens"),
    [(okt.flash_attn, "block_table", 1), (okt.flash_attn, "block_table", 2), (okt.flash_attn_3, "page_table", 2)],
    ids=["decode_attention", "flash_attn", "flash_attn_3"],
)
def test_inductor_decodes_into_the_right_part_of_a_pool(make, module, table_name, new_tokens):
    def call(pools, q, new, lengths, table):
        given = {"cache_seqlens": lengths, table_name: table, "num_splits": 1}
        return module.flash_attn_with_kvcache(q, pools[0, 1], pools[1, 1], new, -new, **given)

    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, dynamic=True)
    pools, q = make(2, 2, 6, PAGE, KV_HEADS, SIZE, grad=False), make(3, 1, HEADS, SIZE, grad=False)
    given = q, make(3, new_tokens, KV_HEADS, SIZE, grad=False), make.ints(3, 20, 9), make.ints(*range(6)).view(3, 2)
    with torch.inference_mode():
        seen = [(function(own := pools.clone(), *given), own) for function in (call, compiled)]
    torch.testing.assert_close(*seen, rtol=0, atol=0)


def test_a_captured_layer_follows_new_lengths_slots_and_scales(cuda_handle):
    make = Maker(cuda_handle.device)
    given, later = layer_inputs(make, (1, 19, 3)), layer_inputs(make, (11, 2, 10), (40, 66, 10))
    layer(**given)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer(**given)
    for name, value in later.items():
        given[name].copy_(value)
    graph.replay()
    assert_layer(make, out, given, later)


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize("name", [name for name in NAMES if name.endswith(("tensor", "token"))])
def test_what_is_written_gets_a_new_version_and_nothing_else(make, name, watched):
    function, given = calls(make, name)
    versions = {key: x._version for key, x in given.items() if torch.is_tensor(x)}
    with Recorded() if watched else torch.enable_grad():
        function(**given)
    written = {"out", "k_cache", "v_cache", *(SCALES if name in ("append-token", "decode-token") else ())}
    assert {key for key, version in versions.items() if given[key]._version != version} == written & given.keys()


@pytest.mark.parametrize("name", NAMES)
def test_inference_mode(make, name):
    function, given = calls(make, name)
    expected = function(**(outside := cloned(given)))
    with torch.inference_mode():
        torch.testing.assert_close((function(**(inside := cloned(given))), inside), (expected, outside), rtol=0, atol=0)


def test_autocast_leaves_quantised_pages_as_they_are(make):
    given = step(make, dtype=FP8)
    given |= scales(make, "head", given["k"]) | {"q": given["q"].float()}
    with torch.autocast(given["q"].device.type, torch.bfloat16):
        out = okt.attention(**given)
    assert torch.equal(out, okt.attention(**given | {"q": given["q"].bfloat16()}))


@pytest.mark.parametrize("source", ["q", "k_scale"])
@pytest.mark.parametrize("name", ["attention-tensor", "decode-tensor"])
def test_a_backward_pass_through_inference_raises(make, name, source):
    function, given = calls(make, name)
    expected = function(**cloned(given) | {"return_lse": False})
    given[source].requires_grad_()
    out = function(**given | {"return_lse": False})
    assert torch.equal(out, expected)
    with pytest.raises(ok.UnsupportedError, match="has no gradient"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("name", "source"),
    [("attention-token", "q"), ("attention-token", "out"), ("decode-token", "v"), ("append-token", "k")],
)
def test_writing_where_a_gradient_is_needed_raises_at_once(make, name, source):
    function, given = calls(make, name)
    given[source].requires_grad_()
    with pytest.raises(ok.UnsupportedError, match=f"{source} requires grad, but .* has no gradient"):
        function(**given)
    with torch.no_grad():
        function(**given)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("attention-number", {"k_scale": None}, "k is int8, so it needs a scale; pass k_scale"),
        ("attention-number", {"v_scale": "one"}, "v_scale is 'one'"),
        ("attention-number", {"v_scale": -1.0}, "must be positive"),
        ("attention-number", {"k_scale": torch.ones(3)}, "k_scale is"),
        ("attention-number", {"shared_prefix": 16}, "shared_prefix is a int"),
        ("attention-number", {"out": torch.ones(3)}, "out is"),
        ("attention-number", {"page_table": None}, "without page_table, its dtype must be float32"),
        ("append-number", {"k_cache": torch.ones(1)}, "but k_cache is float32; only int8 and float8_e4m3fn"),
        ("append-number", {"v_cache": torch.ones(1).to(torch.float8_e5m2)}, "but v_cache is float8_e5m2"),
        ("append-number", {"slots": [1]}, "slots is a list"),
        ("append-number", {"v_scale": None}, "pass v_scale"),
        ("decode-number", {"positions": 3}, "positions is a int"),
        ("merge", {"lse_b": None}, "lse_b is a NoneType"),
    ],
)
def test_mistakes_are_named(cpu_handle, name, change, message):
    function, given = calls(Maker(cpu_handle.device), name)
    with pytest.raises(ok.OprkitError, match=message):
        function(**given | change)
