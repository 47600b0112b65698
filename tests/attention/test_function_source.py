"""The CUDA that is generated from a function, against the function's meaning in NumPy."""

import operator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import random_functions
from helpers import assert_close, backward_arguments, normal, on, qkv
from random_functions import FLOAT_TABLES, GRID, TABLES, grid, traced

import oprkit as ok
from oprkit.algos.attention.shared.function_source import function_fields, written_for
from oprkit.handle.cuda.nvrtc import GeneratedSource
from oprkit.opr.attention.functions import trace_score
from oprkit.opr.attention.functions.operations import OPERAND_COUNTS, REAL_FUNCTIONS, ROUNDINGS
from oprkit.testing import OfflineHandle

PROBE = Path(random_functions.__file__).with_name("function_probe.cuh")
EDGES = [0, 1, -1, 2, -2, 3, -3, 7, 31, 32, -33, 63, 64, 1000, -1000, 2**29, 2**31 - 1, 1 - 2**31]
EDGE_TABLES = {
    "ints": np.array(EDGES, np.int32),
    "longs": np.array([*EDGES[:-4], 2**40 + 5, -(2**53) - 3, 2**63 - 1, 1 - 2**63]),
    "floats": np.array(
        [0, 1, -1, 2, -2, 3, 0.5, -0.5, 2.5, -7.25, 0.1, 1e-3, -1e-6, 21, -60, np.inf, -np.inf, np.nan], np.float32
    ),
}


def layouts_of(tables):
    return {name: ok.create_handle("cpu").tensor(table).layout for name, table in tables.items()}


def random_scores():
    masks = [replace(traced(seed, is_mask=True), is_mask=False) for seed in range(6)]
    return [traced(seed, is_mask=False) for seed in range(24)] + masks


def integer_edges():
    """A result is folded into the bits that a float holds."""

    def folded(make):
        def function(s, b, h, i, j, ints, longs):
            result = make(i, j, ints, longs)
            return (result ^ result >> 20 ^ result >> 40) & 0xFFFFF

        return trace_score(function)

    divisions = (operator.floordiv, operator.mod)
    for op in (*divisions, operator.lshift, operator.rshift, operator.mul, operator.sub, operator.pow):
        yield folded(lambda i, j, ints, longs, op=op: op(ints[i], ints[j]))
        yield folded(lambda i, j, ints, longs, op=op: op(longs[i], longs[j]))
    for op, by in ((op, by) for op in divisions for by in (0, 1, -1, 7, -7, 128, 2**31 - 1, -(2**31))):
        yield folded(lambda i, j, ints, longs, op=op, by=by: op(ints[i], by) + 3 * op(longs[j], by) + op(i, by) * 5)
    yield folded(lambda i, j, ints, longs: longs[i] // (2**40 + 1) + ints[j] % -(2**33))
    yield folded(lambda i, j, ints, longs: ints[ints[i]] + longs[longs[j]] + ints[i - j] * ints.shape[0])


def float_edges():
    def of(name):
        return trace_score(
            lambda s, b, h, i, j, floats: getattr(floats[i], name)(*[floats[j]][: OPERAND_COUNTS[name] - 1])
        )

    binary = ("divide", "power", "minimum", "maximum", "less", "not_equal")
    yield from map(of, (*REAL_FUNCTIONS, *ROUNDINGS, *binary, "sign", "to_int32", "to_int64", "to_bool"))
    yield trace_score(lambda s, b, h, i, j, floats: floats[i] % floats[np.clip(j, 1, 11)])
    yield trace_score(lambda s, b, h, i, j, floats: floats[np.minimum(i, 14)] // floats[np.clip(j, 1, 11)])
    yield trace_score(
        lambda s, b, h, i, j: np.floor((i * 18 + j) / 7) + np.floor(i * 18 / (j + 1)) + np.ceil(np.sqrt(i * j))
    )
    yield trace_score(lambda s, b, h, i, j: np.floor(np.log2(i + 1)) + np.where(i > j, s, -1e300))
    yield trace_score(lambda s, b, h, i, j: 1e30 * np.tanh(s / 1e30))


def load_probe(handle, functions, layouts):
    texts = [written_for(each, layouts).source.text for each in functions]
    numbers = range(len(functions))
    lines = [
        f"namespace f{n} {{\n{texts[n].replace('ScoreInputs', f'Inputs{n}')}\n}}\nusing f{n}::Inputs{n};"
        for n in numbers
    ]
    lines += ["struct Inputs {", *(f"Inputs{n} f{n};" for n in numbers), "};"]
    lines += ["__forceinline__ void probe_all(const Inputs& in, const Points& points) {"]
    lines += [*(f"probe(in.f{n}, points, {n});" for n in numbers), "}"]
    return handle.load_kernel(PROBE, "probe_functions", PROBES=GeneratedSource("\n".join(lines)))


def run_probe(handle, functions, tables, positions, scores):
    """For each function and score, a row of Points.results."""
    tensors = {name: handle.tensor(table) for name, table in tables.items()}
    layouts = {name: tensor.layout for name, tensor in tensors.items()}
    width = 3 + 3 * max(len(each.typed(layouts).load_slopes) for each in functions)
    places = np.stack([np.broadcast_to(each, scores.shape) for each in positions], -1).astype(np.int32)
    arrays = {"positions": places, "scores": scores, "results": np.zeros((len(functions), *scores.shape, width), "f")}
    points = {name: handle.tensor(np.ascontiguousarray(array)) for name, array in arrays.items()}
    inputs = {f"f{n}": function_fields(each, tensors) for n, each in enumerate(functions)}
    kernel = load_probe(handle, functions, layouts)
    with handle.activate():
        kernel.bind(-(-scores.size // 128), 128, points=points | {"count": scores.size, "width": width}, inputs=inputs)(
            0
        )
    handle.synchronize()
    return points["results"].numpy()


def test_random_functions_match_numpy(cuda_handle):
    functions, scores = random_scores(), np.random.default_rng(1).normal(size=GRID).astype(np.float32)
    for function, result in zip(functions, run_probe(cuda_handle, functions, TABLES, grid(), scores), strict=True):
        program, arguments = function.typed(layouts_of(TABLES)), (function.numbers, TABLES, *grid())
        value, slope = program.differentiate(*arguments, scores)
        # Beside a kink, rounding decides which side's slope counts.
        nearby = [program.differentiate(*arguments, scores + step)[1] for step in (-1e-4, 1e-4)]
        is_smooth = np.isclose(*nearby, rtol=0.02, atol=0.02)
        assert is_smooth.mean() > 0.95
        close = {"rtol": 1e-4, "atol": 1e-4, "err_msg": function.encode()}
        np.testing.assert_array_equal(result[..., 0], result[..., 1])
        np.testing.assert_allclose(result[..., 0], value, **close)
        np.testing.assert_allclose(result[..., 2][is_smooth], slope[is_smooth], **close)

        expected = {name: np.zeros(TABLES[name].shape) for name in FLOAT_TABLES}
        program.add_table_gradients(*arguments, scores, is_smooth / is_smooth.size**0.5, expected)
        tables, elements, slopes = result[is_smooth][:, 3:].reshape(-1, 3).T
        for name, gradient in expected.items():
            own = tables == function.tables.index(name)
            actual = np.bincount(elements[own].astype(int), slopes[own], gradient.size) / is_smooth.size**0.5
            np.testing.assert_allclose(actual, gradient.ravel(), **close)


@pytest.mark.parametrize(("edges", "tolerance"), [(integer_edges, 0), (float_edges, 1e-5)])
def test_edge_values_match_numpy(cuda_handle, edges, tolerance):
    functions, count = list(edges()), len(EDGES)
    i, j = np.ix_([*range(count), 2**29 + 77, 2**30 - 1] if edges is integer_edges else range(count), range(count))
    scores = np.random.default_rng(2).normal(size=(i.size, count)).astype(np.float32)
    results = run_probe(cuda_handle, functions, EDGE_TABLES, (0, 0, i, j), scores)
    for function, result in zip(functions, results, strict=True):
        value = function.typed(layouts_of(EDGE_TABLES)).evaluate(function.numbers, EDGE_TABLES, 0, 0, i, j, scores)
        with np.errstate(over="ignore"):
            expected = value.astype(np.float32)
        message = f"{function.encode()} with {function.numbers}"
        np.testing.assert_allclose(result[..., 0], expected, rtol=tolerance, atol=tolerance / 5, err_msg=message)


@pytest.mark.usefixtures("needs_nvrtc")
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_every_operation_compiles_with_no_call_and_no_stack(target):
    kernel = load_probe(OfflineHandle(target), [*integer_edges(), *float_edges()], layouts_of(EDGE_TABLES))
    assert kernel.log.count("Function properties") == 1
    assert " 0 bytes stack frame" in kernel.log


def long_function(s, b, h, i, j, gains):
    for power in (1.1, 1.3, 1.7):
        s = s * gains[h] + np.sin(s + (i - j) % 5) * (abs(s) + 1) ** -power
    return s


def test_only_a_long_function_is_called_rather_than_inlined():
    def is_called(function):
        return (
            "__noinline__"
            in written_for(trace_score(function), {"gains": ok.TensorLayout((2,), ok.float32)}).source.text
        )

    assert is_called(long_function)
    assert not is_called(lambda s, b, h, i, j, gains: 50 * np.tanh(s / 50) + gains[(i - j) // 3] * 2 ** (h**1.5) ** 0.3)


def test_a_long_function_gives_the_references_results(cuda_handle):
    def run(handle):
        arrays = qkv(queries=200, keys=300) | {"table0": np.array([0.9, 1.1], np.float32)}
        forward, backward = (
            handle.create_operator(name, score_mod=long_function) for name in ("FusedAttnForward", "FusedAttnBackward")
        )
        results = forward(**on(handle, arrays))
        arguments = backward_arguments(backward, arrays, results, normal(*arrays["q"].shape, seed=5))
        return results.out, results.lse, *backward(**on(handle, arguments))[:3]

    for found, expected in zip(run(cuda_handle), run(ok.create_handle("cpu")), strict=True):
        assert_close(found, expected, 1e-2)


def test_the_source_has_no_name_and_no_number_of_the_users():
    def source(cap, layout):
        def secret(s, b, h, i, j, secret_table):
            return cap * np.tanh(s / cap) + secret_table[i // int(cap), j % int(cap)]

        return written_for(trace_score(secret), {"secret_table": layout}).source

    usual = source(4321.0, ok.TensorLayout((5, 6), ok.float32))
    assert "secret" not in usual.text
    assert "4321" not in usual.text
    assert source(-8.0, ok.TensorLayout((1, 600), ok.float32, (7, -3))) == usual
    assert source(4321.0, ok.TensorLayout((5, 2**29), ok.float32)) != usual  # its rows are 2 GiB apart
