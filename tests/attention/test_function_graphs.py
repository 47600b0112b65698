"""Tracing of score and mask functions, and what a graph means in NumPy."""

import functools
import math
import pickle

import numpy as np
import pytest
import torch
from random_functions import FLOAT_TABLES, GRID, TABLES, grid, in_torch, traced

import oprkit as ok
from oprkit.opr.attention.functions import MAX_NUMBERS, MAX_OPERATIONS, Function, trace_mask, trace_score
from oprkit.opr.attention.functions.composites import COMPOSITES
from oprkit.opr.attention.functions.operations import OPERAND_COUNTS

SCORE_SEEDS, MASK_SEEDS = range(150), range(60)
CAPTURED = np.arange(4)
CPU = ok.create_handle("cpu")


def program_of(function, tables):
    return function.typed({name: CPU.tensor(table).layout for name, table in tables.items()})


def value_and_slope(function, score=0.0, i=0, j=0, **tables):
    function = trace_score(function)
    found = program_of(function, tables).differentiate(function.numbers, tables, 0, 0, i, j, score)
    return tuple(each.tolist() for each in found)


def torch_tables():
    def convert(name, table):
        if name in FLOAT_TABLES:
            return torch.tensor(table.astype(np.float64), requires_grad=True)
        return torch.tensor(table.astype(np.int32) if table.dtype == np.uint8 else table)

    return {name: convert(name, table) for name, table in TABLES.items()}


@pytest.mark.parametrize("seed", SCORE_SEEDS)
def test_random_score_functions_match_torch_in_values_and_gradients(seed):
    scores, dlogits = np.random.default_rng(seed).normal(size=(2, *GRID))
    leaf, tables = torch.tensor(scores, requires_grad=True), torch_tables()
    expected = in_torch(seed, leaf, tables)
    leaves = [leaf, *(tables[name] for name in FLOAT_TABLES)]
    gradients = torch.autograd.grad(expected, leaves, torch.tensor(dlogits), materialize_grads=True)

    function = traced(seed, is_mask=False)
    program, arguments = program_of(function, TABLES), (function.numbers, TABLES, *grid(), scores)
    value, slope = program.differentiate(*arguments)
    sums = {name: np.zeros(TABLES[name].shape) for name in FLOAT_TABLES}
    program.add_table_gradients(*arguments, dlogits, sums)
    np.testing.assert_array_equal(program.evaluate(*arguments), value)
    # What leads to a jump is rounded to float32.
    for actual, wanted in zip((value, slope * dlogits, *sums.values()), (expected.detach(), *gradients), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("seed", MASK_SEEDS)
def test_random_masks_match_torch(seed):
    function = traced(seed, is_mask=True)
    actual = program_of(function, TABLES).evaluate(function.numbers, TABLES, *grid())
    np.testing.assert_array_equal(actual, in_torch(seed, None, torch_tables()), strict=True)


def test_the_random_functions_use_every_operation():
    used = {node[0] for seed in SCORE_SEEDS for node in traced(seed, is_mask=False).graph}
    assert set(OPERAND_COUNTS) <= used


@pytest.mark.parametrize("name", [name for name in (*OPERAND_COUNTS, *COMPOSITES) if hasattr(np, name)])
def test_numpys_functions_keep_their_meaning(name):
    call = getattr(np, name)
    x, y = np.array([[0.25], [1.5], [3]]), np.array([2, 3], np.int32)
    x = x.astype(np.int32) if "bitwise" in name or name.endswith(("shift", "invert")) else x.astype(np.float32)
    operands = {"where": lambda x, y: (x > 1, x, y), "clip": lambda x, y: (x, 1, y)}.get(
        name, lambda *both: both[: call.nin]
    )
    i, j = np.ix_(range(3), range(2))
    value, _ = value_and_slope(lambda s, b, h, i, j, x, y: call(*operands(x[i, 0], y[j])), i=i, j=j, x=x, y=y)
    np.testing.assert_allclose(value, np.broadcast_to(call(*operands(x, y)), (3, 2)), rtol=1e-6)


@pytest.mark.parametrize(
    ("ours", "torchs"),
    [
        (abs, abs),
        (lambda s: np.maximum(s, 0), lambda s: torch.maximum(s, torch.zeros(()))),
        (lambda s: np.minimum(s, s * s), lambda s: torch.minimum(s, s * s)),
        (lambda s: np.clip(s, 0, 1), lambda s: s.clamp(0, 1)),
        (lambda s: np.clip(s, max=0), lambda s: s.clamp(max=0)),
        (lambda s: s.relu(), torch.relu),
        (lambda s: np.sqrt(s.relu()), lambda s: s.relu().sqrt()),
        (lambda s: s.softplus(), torch.nn.functional.softplus),
        (lambda s: s**0, lambda s: s**0),
        (lambda s: s**5, lambda s: s**5),
        (lambda s: np.floor(s) + np.sign(s), lambda s: s.floor() + s.sign()),
    ],
)
def test_slopes_at_kinks_are_torchs(ours, torchs):
    scores = torch.tensor([-1.0, 0.0, 1.0], dtype=torch.float64, requires_grad=True)
    expected = torchs(scores)
    found = value_and_slope(lambda s, b, h, i, j: ours(s), scores.detach().numpy())
    np.testing.assert_allclose(found, (expected.detach(), torch.autograd.grad(expected.sum(), scores)[0]))


def test_where_leaks_nothing_from_the_branch_that_it_does_not_take():
    function = trace_score(lambda s, b, h, i, j, gain: np.where(s > 0, np.sqrt(s) * gain, s / (s + 2) * 0))
    tables, scores = {"gain": np.array(3, np.float32)}, np.array([-1.0, 0.0, 4.0])
    arguments, sums = (function.numbers, tables, 0, 0, 0, 0, scores), {"gain": np.zeros(())}
    program = program_of(function, tables)
    assert [each.tolist() for each in program.differentiate(*arguments)] == [[0, 0, 6], [0, 0, 0.75]]
    program.add_table_gradients(*arguments, np.ones(3), sums)
    assert sums["gain"] == 2


def test_a_hidden_score_adds_nothing_to_a_table():
    function, tables = trace_score(lambda s, b, h, i, j, gain: s * gain[j]), {"gain": np.ones(2, np.float32)}
    sums, scores = {"gain": np.zeros(2)}, np.array([np.nan, 3])
    program_of(function, tables).add_table_gradients((), tables, 0, 0, 0, np.arange(2), scores, np.arange(2.0), sums)
    assert sums["gain"].tolist() == [0, 3]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda s, b, h, i, j: (i - 7) // 2, -4),
        (lambda s, b, h, i, j: (i - 7) % 3, 2),
        (lambda s, b, h, i, j: (i + 7) % -3, -2),
        (lambda s, b, h, i, j: (i + 7) // j, 0),
        (lambda s, b, h, i, j: (i + 7) % 0, 7),
        (lambda s, b, h, i, j: (i + 7) / j, math.inf),
        (lambda s, b, h, i, j: (i + 2**30) * 2, -(2**31)),
        (lambda s, b, h, i, j: (i + 2**30).astype(int) * 2, 2**31),
        (lambda s, b, h, i, j: i + 2**40, 2**40),
        (lambda s, b, h, i, j: np.floor((i + 90) * 0.7), 63),
        (lambda s, b, h, i, j: np.float32(2) * (i + np.int64(3)) + (np.float64(1) > i), 7),
        (lambda s, b, h, i, j: np.where(i > j, s, -np.inf), -math.inf),
        (lambda s, b, h, i, j: 1.5, 1.5),
        (lambda s, b, h, i, j: True, 1),
    ],
)
def test_arithmetic(function, expected):
    assert value_and_slope(function) == (expected, 0)


def test_a_negative_index_counts_from_the_end_and_others_outside_are_clamped():
    table, i = np.array([10, 20, 30], np.int32), np.arange(11)
    value, _ = value_and_slope(lambda s, b, h, i, j, table: table[i - 5], i=i, table=table)
    assert value == [10, 10, 10, 20, 30, 10, 20, 30, 30, 30, 30]


def test_a_tables_lengths_are_values():
    function = lambda s, b, h, i, j, table: table.shape[0] * 100 + table[0].shape[0] * 10 + table.shape[-1]  # noqa: E731
    assert value_and_slope(function, table=np.zeros((2, 3, 4), bool))[0] == 234


def test_numbers_are_not_part_of_the_graph():
    def window(before, after):
        return trace_mask(lambda b, h, i, j: (i - j < before) & (j - i < after))

    assert window(4, 4).graph == window(0, 1).graph
    assert str(window(4, 4)) == str(window(0, 1)) != str(window(4.0, 4))
    assert window(4, 4) != window(0, 1)
    assert {window(4, 4)} == {window(4, 4)} == {pickle.loads(pickle.dumps(window(4, 4)))}


def test_what_the_result_does_not_need_is_left_out():
    function = trace_mask(lambda b, h, i, j: [b + h * 5, j < i + 3][1])
    assert function == trace_mask(lambda b, h, i, j: j < i + 3)
    assert [function.reads(name) for name in ("batch", "head", "query", "key")] == [False, False, True, True]


def test_the_longest_conjunction_needs_no_deep_stack():
    def chain(b, h, i, j):
        kept = j <= i
        for _ in range(MAX_OPERATIONS - 1):
            kept = kept & kept
        return kept

    def from_depth(depth):
        return from_depth(depth - 1) if depth else trace_mask(chain).band

    assert from_depth(600) == (-1, 0)


def test_only_a_sum_with_the_score_counts_as_adding():
    def only_adds(function):
        return trace_score(function).typed({}).only_adds

    assert only_adds(lambda s, b, h, i, j: s - 0.5 * (i - j))
    assert only_adds(lambda s, b, h, i, j: np.where(i > j, s + 1, s))
    assert not any(map(only_adds, (lambda s, *_: s + s, lambda s, *_: 1 - s, lambda s, *_: s * 1.0, lambda *_: 0)))


def test_tables_are_the_later_parameters_without_a_default():
    def function(b, h, i, j, ids, width=3, *, starts, **others):
        return ids[i] > starts[j] + width

    assert trace_mask(function).tables == ("ids", "starts")
    assert trace_mask(functools.partial(function, width=5)).numbers == (5,)
    assert trace_mask(lambda b, h, i, j, ids, width=3: ids[i] > width).tables == ("ids",)


@pytest.mark.parametrize("is_mask", [False, True])
def test_a_function_survives_encoding(is_mask):
    for function in (traced(seed, is_mask) for seed in range(20)):
        assert Function.decode(function.encode(), map(float, function.numbers), function.tables) == function


@pytest.mark.parametrize(
    "text",
    ["", "score", "mask score", "score key add,0", "score key add,0,1", "score key abort,0", "score int,1",
     "score load,0", "score load,-1", "score key negative,-1", "score key,x", "other key"],
)  # fmt: skip
def test_decoding_refuses_what_encoding_does_not_give(text):
    with pytest.raises(ok.ArgumentError):
        Function.decode(text)


@pytest.mark.parametrize(
    ("function", "operation"),
    [
        (lambda b, h, i, j: i > 0 and j > 0, "a branch on a value"),
        (lambda b, h, i, j: max(i, j) > 0, "a branch on a value"),
        (lambda b, h, i, j: 0 < i < j, "a branch on a value"),
        (lambda b, h, i, j: math.sqrt(i) > j, "float"),
        (lambda b, h, i, j: [True, False][i], "the index of a list"),
        (lambda b, h, i, j: CAPTURED[i] > 0, "a captured array.*`tables`"),
        (lambda b, h, i, j: i > CAPTURED, "a captured ndarray.*`tables`"),
        (lambda b, h, i, j: i > "3", "a captured str"),
        (lambda b, h, i, j: np.gcd(i, j) > 1, "gcd"),
        (lambda b, h, i, j: np.isin(i, j), "isin"),
        (lambda b, h, i, j: np.where(i > j), "where with 1 arguments"),
        (lambda b, h, i, j: np.hypot(i, j, dtype=float) > 1, "hypot with dtype"),
        (lambda b, h, i, j: i.relu(j) > 1, "relu with 2 arguments"),
        (lambda b, h, i, j: i.clamp(min=j) > i.sigmoid(out=j), "sigmoid with out"),
        (lambda b, h, i, j: i.astype(np.int8) > 1, "a cast to int8"),
        (lambda b, h, i, j: i[0] > 1, "indexing of a value"),
        (lambda b, h, i, j: i > 2**63, "the number"),
        (lambda b, h, i, j, top: (top[i] == j).any(), r"\.any"),
        (lambda b, h, i, j, top: top[i, :] == j, "a slice of a table"),
        (lambda b, h, i, j, top: j in top[i], "a loop over a table"),
        (lambda b, h, i, j, x: x[i] @ x[j] > 0, "matmul"),
        (lambda b, h, i, j: sum([i] * MAX_OPERATIONS) > j, f"greater.*at most {MAX_OPERATIONS} operations"),
        (lambda b, h, i, j: sum(range(MAX_NUMBERS), i) > 7, f"the number 7.*at most {MAX_NUMBERS}"),
    ],
)
def test_an_error_names_the_operation_and_its_line(function, operation):
    with pytest.raises(ok.ArgumentError, match=f"cannot trace .*{operation}") as error:
        trace_mask(function)
    assert f"{__file__}, line {function.__code__.co_firstlineno}:" in str(error.value)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda b, h, i, j, ids: ids[i] > 0, "'ids' has 2 axes, but gets 1 indices"),
        (lambda b, h, i, j, ids: ids[b, i / 2] > 0, "an index of float32"),
        (lambda b, h, i, j, ids: ids[b, i > j] > 0, "an index of bool"),
        (lambda b, h, i, j, ids: ids.shape[2] > 0, r"no shape\[2\]"),
        (lambda b, h, i, j, ids: ids[b, i], "returns int32, but must return a bool"),
        (lambda b, h, i, j, gain: i & gain > 0, "bitwise_and got a float"),
        (lambda b, h, i, j, other: other > 0, "'other', which is not in `tables`"),
        (lambda b, h, i, j, empty: empty[i], r"'empty' has the shape \[0\]"),
    ],
)
def test_a_function_that_does_not_suit_its_tables_is_refused(function, message):
    with pytest.raises(ok.ArgumentError, match=message) as error:
        program_of(trace_mask(function), TABLES | {"empty": np.zeros(0, bool)})
    assert f"{__file__}, line {function.__code__.co_firstlineno}" in str(error.value)


def float_index(b, h, i, j, ids):
    half = i / 2
    mine = ids[b, half]
    return mine > 0


def row_in_arithmetic(b, h, i, j, ids):
    gap = i - j
    total = ids + gap
    return total > 0


def bits_of_a_float(b, h, i, j, gain):
    scaled = gain * j
    low = scaled & 1
    return low > 0


@pytest.mark.parametrize("function", [float_index, row_in_arithmetic, bits_of_a_float])
def test_a_typing_error_names_the_line_of_its_operation(function):
    with pytest.raises(ok.ArgumentError, match=rf"graphs.py, line {function.__code__.co_firstlineno + 2}\)"):
        program_of(trace_mask(function), TABLES)


@pytest.mark.parametrize("function", [3, lambda i, j: i > j, lambda b, h, i, j: None, trace_score(lambda s, *_: s)])
def test_what_is_no_mask_function_is_refused(function):
    with pytest.raises(ok.ArgumentTypeError, match="mask_mod"):
        trace_mask(function)
