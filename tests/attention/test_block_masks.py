"""Block masks: what their lists hold, and the kernels that skip by them."""

import numpy as np
import pytest
from helpers import assert_close, backward_arguments, in_form, ints, normal, on, reference
from recording_gpu import RecordingGpu

import oprkit as ok
from oprkit.opr.attention import block_mask
from oprkit.opr.attention.block_mask import BLOCK_WITHOUT_BITS, FULL_BLOCK, SIDE, WORDS_A_SLOT
from oprkit.testing import Checker

L = ok.TensorLayout
BATCH, HEADS, QUERIES, KEYS = 2, 4, 300, 700
ALGORITHMS = ("wgmma", "mma")


def by_table(b, h, i, j, blocks):
    """Each block of 128 is hidden (0), full (1) or speckled (2)."""
    kind = blocks[b, h, i // 128, j // 128]
    return (kind == 1) | ((kind == 2) & ((3 * i + 5 * j) % 7 < 3))


def shared_by_all(b, h, i, j):
    return (abs(2 * i - j) < 150) | (j < 3)


def block_kinds(batch=BATCH, seed=0):
    kinds = np.random.default_rng(seed).integers(0, 3, (batch, HEADS, 3, 6)).astype(np.int32)
    kinds[0, 0, 1] = kinds[0, :2, :, 2] = 0  # a tile of queries, and one of keys, with an empty list
    return kinds


def dense(function, **tables):
    return np.broadcast_to(
        function(*np.ogrid[:BATCH, :HEADS, :QUERIES, :KEYS], **tables), (BATCH, HEADS, QUERIES, KEYS)
    )


@pytest.fixture
def few_slots(monkeypatch):
    monkeypatch.setattr(block_mask, "MOST_SLOTS", 5)


def new_handle(handle):
    """One that remembers no plan from before the slots were limited."""
    return ok.create_handle(handle.device)


def assert_lists_describe(buffer, lists, first_tile, shown, longest_first):
    """Returns how many of the blocks lack their bits."""
    counts, lacking = [], 0
    for tile, first_row in enumerate(range(0, len(shown), SIDE), first_tile):
        rows = shown[first_row : first_row + SIDE]
        counts.append(buffer[lists.counts + tile])
        entries = buffer[lists.entries + 2 * tile * lists.capacity :][: 2 * counts[-1]].reshape(-1, 2)
        assert entries[:, 0].tolist() == sorted({*(np.flatnonzero(rows.any(0)) // SIDE)})
        for index, slot in entries:
            block = rows[:, index * SIDE :][:, :SIDE]
            assert (slot == FULL_BLOCK) == block.all()
            lacking += slot == BLOCK_WITHOUT_BITS
            if slot >= 0:
                words = buffer[lists.bits + slot * WORDS_A_SLOT :][:WORDS_A_SLOT]
                bits = np.unpackbits(words.view(np.uint8), bitorder="little").reshape(SIDE, 4, 16, 2)
                padded = np.pad(block, [(0, SIDE - count) for count in block.shape])
                np.testing.assert_array_equal(bits.swapaxes(1, 2).reshape(SIDE, SIDE), padded)
    order = buffer[lists.order + first_tile :][: len(counts)]
    assert sorted(order) == list(range(len(counts)))
    assert [counts[tile] for tile in order] == sorted(counts, reverse=longest_first)
    return lacking


def lacking_in_a_right_mask(handle, function, **tables):
    operator = handle.create_operator(
        "CreateBlockMask", mask_mod=function, batch=BATCH, heads=HEADS, queries=QUERIES, keys=KEYS
    )
    buffer, shown = operator(tables=on(handle, tables)).block_mask.numpy(), dense(function, **tables)
    layouts = {f"table{index}": L(table.shape, ok.int32) for index, table in enumerate(tables.values())}
    geometry, lacking = ok.CreateBlockMask.deduce(operator.param, layouts, {}).problem, 0
    for batch, head in np.ndindex(geometry.sequences, geometry.heads):
        for of_keys, lists in enumerate(geometry.lay_out()[0]):
            first = head * lists.tiles_a_head + batch * lists.tiles_a_sequence
            plane = shown[batch, head].T if of_keys else shown[batch, head]
            lacking += assert_lists_describe(buffer, lists, first, plane, longest_first=bool(of_keys))
    return lacking


def test_the_lists_have_exactly_the_blocks_that_show_anything(handle):
    assert lacking_in_a_right_mask(handle, by_table, blocks=block_kinds()) == 0
    assert lacking_in_a_right_mask(handle, shared_by_all) == 0


def test_blocks_beyond_the_slots_are_marked(handle, few_slots):
    kinds = block_kinds()
    assert lacking_in_a_right_mask(new_handle(handle), by_table, blocks=kinds) == 2 * ((kinds == 2).sum() - 5)


def test_a_mask_for_128k_tokens_takes_under_100_mb():
    sizes = {"queries": 1 << 17, "keys": 1 << 17, "batch": 8, "heads": 32}
    operator = ok.create_handle("cpu").create_operator("CreateBlockMask", mask_mod=shared_by_all, **sizes)
    assert operator.deduce_layout()["block_mask"].nbytes < 100e6


def test_a_mask_with_too_many_blocks_is_refused():
    operator = ok.create_handle("cpu").create_operator(
        "CreateBlockMask", mask_mod=shared_by_all, queries=1 << 22, keys=1 << 22
    )
    with pytest.raises(ok.ArgumentError, match="the limit is"):
        operator.deduce_layout()


def inputs(form="dense", size=128, queries=QUERIES, batch=BATCH):
    """Two KV heads."""
    shapes = {"q": (queries, HEADS), "k": (KEYS, 2), "v": (KEYS, 2)}
    arrays = {name: normal(batch, *shape, size, dtype=ok.bfloat16, seed=ord(name)) for name, shape in shapes.items()}
    lengths = {"q": ints(queries, 0, min(queries, 129)), "k": ints(KEYS - 130, 77, KEYS)}
    return in_form(form, arrays, lengths, ints(688, 1, 391))


def check_both_passes(handle, algorithm, fields, arrays, **keywords):
    param = ok.FusedAttnForward.Param(**fields)
    if algorithm == "wgmma" and handle.gpu.sm != 90:
        pytest.skip("wgmma needs sm_90")
    Checker(handle, "FusedAttnForward", param).check(algorithm, **arrays, **keywords)
    results = reference("FusedAttnForward", param, **arrays, **keywords)
    diff = normal(*results.out.shape, dtype=results.out.dtype, seed=9)
    given = backward_arguments(ok.FusedAttnBackward, arrays, results, diff)
    Checker(handle, "FusedAttnBackward", param).check(algorithm, **given, **keywords)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("form", ["dense", "padded", "packed", "paged"])
@pytest.mark.parametrize("queries", [QUERIES, 1])
def test_lists_for_each_sequence_and_head(cuda_handle, algorithm, form, queries):
    arrays, tables = inputs(form, queries=queries, batch=3), {"blocks": block_kinds(3)}
    check_both_passes(cuda_handle, algorithm, {"mask_mod": by_table}, arrays, tables=tables)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(("size", "queries"), [(128, QUERIES), (128, 70), (128, 1), (64, QUERIES), (256, QUERIES)])
def test_lists_that_the_heads_share_within_a_band(cuda_handle, algorithm, size, queries):
    param = {"mask_mod": shared_by_all, "window_left": 600, "window_right": 20}
    check_both_passes(cuda_handle, algorithm, param, inputs(size=size, queries=queries))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_blocks_without_bits_are_masked_as_they_are_met(cuda_handle, algorithm, few_slots):
    handle, tables = new_handle(cuda_handle), {"blocks": block_kinds()}
    check_both_passes(handle, algorithm, {"mask_mod": by_table}, inputs(), tables=tables)


def dense_masks(kind):
    rng = np.random.default_rng(1)
    if kind == "windows":
        begin = np.arange(QUERIES) + rng.integers(-40, 300, (BATCH, QUERIES))
        return {"key_windows": np.stack([begin, begin + rng.integers(-5, 200, begin.shape)]).astype(np.int32)}
    mask = dense(by_table, blocks=block_kinds())
    return {"bias": {"by head": mask, "padding": mask[:, :1, :1] | (np.arange(KEYS) < 200)}[kind].copy()}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("kind", ["by head", "padding", "windows"])
@pytest.mark.parametrize("slots", [5, block_mask.MOST_SLOTS])
def test_dense_masks_listed_and_not(cuda_handle, algorithm, kind, slots, monkeypatch):
    monkeypatch.setattr(block_mask, "MOST_SLOTS", slots)
    check_both_passes(new_handle(cuda_handle), algorithm, {}, inputs() | dense_masks(kind))


def run_both_passes(handle, algorithm, arrays, **keywords):
    forward, backward = (handle.create_operator(x, mask_mod=by_table) for x in ("FusedAttn", "FusedAttnBackward"))
    forward.execution_policy = backward.execution_policy = algorithm
    arrays = on(handle, arrays)
    results = forward(**arrays, **keywords)
    gradients = backward(**backward_arguments(backward, arrays, results, arrays["q"]), **keywords)
    return [each.numpy() for each in (results.out, *gradients[:3])]


def made_mask(handle, tables):
    sizes = {"batch": BATCH, "heads": HEADS, "queries": QUERIES, "keys": KEYS}
    return handle.create_operator("CreateBlockMask", mask_mod=by_table, **sizes)(tables=tables).block_mask


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_mask_made_beforehand_gives_the_same_bits_and_hidden_blocks_are_never_read(hopper, algorithm):
    kinds, arrays = block_kinds(), inputs()
    kinds[..., 3] = 0
    tables = on(hopper, {"blocks": kinds})
    expected = run_both_passes(hopper, algorithm, arrays, tables=tables)
    param = ok.FusedAttnForward.Param(mask_mod=by_table)
    assert_close(expected[0], reference("FusedAttn", param, **arrays, tables={"blocks": kinds}).out, 2e-2)
    arrays["k"][:, 384:512] = arrays["v"][:, 384:512] = np.nan
    found = run_both_passes(hopper, algorithm, arrays, tables=tables, block_mask=made_mask(hopper, tables))
    assert [each.tobytes() for each in found] == [each.tobytes() for each in expected]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_garbage_for_a_block_mask_leads_nowhere_out_of_bounds(hopper, algorithm):
    tables = on(hopper, {"blocks": block_kinds()})
    right = made_mask(hopper, tables)
    before = run_both_passes(hopper, algorithm, inputs(), tables=tables, block_mask=right)
    garbage = np.random.default_rng(0).integers(-(2**31), 2**31, right.shape).astype(np.int32)
    run_both_passes(hopper, algorithm, inputs(), tables=tables, block_mask=hopper.tensor(garbage))
    hopper.synchronize()
    after = run_both_passes(hopper, algorithm, inputs(), tables=tables, block_mask=right)
    assert [each.tobytes() for each in after] == [each.tobytes() for each in before]


def test_a_block_mask_for_other_sizes_is_refused():
    handle, tables = ok.create_handle("cpu"), {"blocks": block_kinds()}
    operator = handle.create_operator("FusedAttn", mask_mod=by_table)
    with pytest.raises(ok.ArgumentError, match="from CreateBlockMask with batch=2, heads=4, queries=100, keys=700"):
        operator(**inputs(queries=100), tables=tables, block_mask=made_mask(handle, tables))


@pytest.mark.parametrize("operator", ["FusedAttnForward", "FusedAttnBackward"])
def test_a_dense_mask_is_listed_only_where_that_pays(monkeypatch, operator):
    attention = RecordingGpu(monkeypatch).create_operator(operator)

    def is_listed(queries):
        q, k = L((8, queries, 16, 64), ok.float16), L((8, 2048, 16, 64), ok.float16)
        layouts = {"q": q, "k": k, "v": k, "bias": L((8, 1, queries, 2048), ok.bool_)}
        if operator == "FusedAttnBackward":
            layouts |= {"diff": q, "out": q, "lse": L((8, 16, queries), ok.float32)}
        return "listed" in str(attention.plan(**layouts).config)

    assert is_listed(2048) and not is_listed(16)


def test_an_empty_batch_builds_no_lists_from_its_empty_mask(monkeypatch):
    gpu, q = RecordingGpu(monkeypatch), L((0, QUERIES, HEADS, 64), ok.float16)
    layouts = dict.fromkeys(("diff", "q", "k", "v", "out"), q) | {"lse": L((0, HEADS, QUERIES), ok.float32)}
    layouts |= {"bias": L((0, HEADS, QUERIES, QUERIES), ok.bool_), "sinks": L((HEADS,), ok.float32)}
    backward = gpu.create_operator("FusedAttnBackward", mask_mod=shared_by_all)
    launches = gpu.recorded(lambda: backward(**{name: gpu.place(layout) for name, layout in layouts.items()}))
    launched = {function for function, _, _ in launches}
    entries = {kernel.entry for kernel in gpu.kernels if kernel._function in launched}
    assert entries == {"attention_deltas", "attention_dsinks"}


@pytest.mark.parametrize("operator", ["FusedAttnForward", "FusedAttnBackward"])
def test_the_policy_of_a_plan_without_lists_pins_that(monkeypatch, operator):
    gpu, q = RecordingGpu(monkeypatch), L((8, 2048, 16, 64), ok.float16)
    layouts = {"q": q, "k": q, "v": q, "bias": L((2048, 2048), ok.bool_)}
    if operator == "FusedAttnBackward":
        layouts |= {"diff": q, "out": q, "lse": L((8, 16, 2048), ok.float32)}
    attention = gpu.create_operator(operator)
    attention.execution_policy = "mma"
    depends = ok.Attribute.ACCURACY_DEPEND_ON_BATCH
    assert attention.plan(**layouts).attribute & depends
    gpu.negative_attr = depends
    attention.execution_policy = attention.plan(**layouts).policy
    gpu.negative_attr = ok.Attribute.DEFAULT
    assert not attention.plan(**layouts).attribute & depends
