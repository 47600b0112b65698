"""Whatever a function does with symbols, its replay gives the function's own answer or none."""

import contextvars
import math
import operator
import random

import numpy as np
import pytest

import oprkit as ok
from oprkit.handle.symbols import Trace, cheapest_first, current_trace, gcd, maximum, minimum
from oprkit.opr.core.replay import Replay

FUNCTIONS = {
    "arithmetic": (lambda a, b: (-a // 3 + b % 5 - (2 - a) * 0.5, 1 << (b * b).bit_length(), abs(a) / 4, a**2), True),
    "identities": (lambda a, b: (a * 1, 0 + a, 0 * a, a - a, 0 - b, a // 1, a == a, *divmod(a, 4)), True),
    "lifted": (lambda a, b: (maximum(a, b), gcd(a, b, 12), round(a * 0.3)), True),
    "branches": (lambda a, b: (a if a > b else -b, min(a, 3), (a, b) == (2, 2), a in (1, b), a and b), True),
    "several": (lambda a, b: (maximum(a, b, 1), minimum(3, 2, a, b), maximum((a, b))), True),
    "int or float": (lambda a, b: (bool(maximum(-a, 1.5) > 1), bool(maximum(-a, 1.5) >= 2), b), True),
    "rounded down": (lambda a, b: (maximum(-a, 1.5) // 1, b), True),
    "cheapest": (lambda a, b: (cheapest_first([1, 2, 3], lambda x: abs(a - x * b))[0],), True),
    "isinstance": (lambda a, b: (a if isinstance(a, int) else 0, b if isinstance(a / 2, float) else 0), True),
    "escapes": (lambda a, b: (len(range(a)), {2: 7}.get(b, 0), math.sqrt(abs(a)), float(np.float32(3) * b)), False),
    "sequences": (lambda a, b: (len([0] * a), "abcdefghijklmnop"[b] == "c", int(a / 2)), False),
}


PAIRS = [(a, b) for a in range(-4, 8) for b in range(-4, 8)]


def replay_of(function, pairs):
    replay = Replay()

    def record(numbers):
        current_trace.set(trace := Trace(replay.expressions, has_sizes=True))
        results = function(*(trace.number(index, each) for index, each in enumerate(numbers)))
        replay.add(trace, numbers, 0, (), print, results, False)

    for numbers in pairs:
        if replay.resize(numbers) is None:
            contextvars.copy_context().run(record, numbers)
    assert [replay.resize(numbers)[1] for numbers in pairs] == [function(*numbers) for numbers in pairs]
    return replay


@pytest.mark.parametrize(("function", "needs_few_traces"), FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_replay_agrees_with_its_function(function, needs_few_traces):
    assert (replay_of(function, PAIRS).paths < 30) == needs_few_traces


@pytest.mark.parametrize("seed", range(40))
def test_comparisons_that_earlier_guards_settle_change_no_answer(seed):
    def program(a, b):
        draw, values = random.Random(seed), [a, b]
        answers = [bool(each) for each in (a >= -2, a < 6, b > -3, b <= 5)]
        for _ in range(12):
            left, right = draw.choice(values), draw.choice([*values, -2, 0, 1, 3])
            step = draw.choice(
                [operator.add, operator.sub, operator.mul, minimum, maximum, lambda x, y: -x // (y or 2)]
            )
            values.append(step(left, right))
            compare = getattr(operator, draw.choice(["lt", "le", "gt", "ge", "eq", "ne"]))
            answers += bool(compare(draw.choice(values), draw.choice([*range(-6, 9), b]))), bool(values[-1])
        return (*answers, *values)

    assert replay_of(program, random.Random(seed).sample(PAIRS, len(PAIRS))).paths > 1


def test_a_comparison_that_earlier_guards_settle_leaves_none():
    trace = Trace(Replay().expressions, has_sizes=True)
    size = trace.number(0, 5)
    assert size > 1 and size < 100
    assert (size - 1) * 128 > 0 and size != 0 and -(-size // 16) < 8 and size
    assert len(trace.guards) == 2


@pytest.mark.parametrize(
    ("index", "traces"),
    [(np.s_[..., 8:36], 1), (np.s_[:, :, 3], 1), (np.s_[:], 1), (np.s_[:, ..., ::-2], 1), (np.s_[1:], 6), (-1, 6)],
    ids=str,
)
def test_slicing_fixes_only_the_lengths_that_it_cuts(index, traces):
    def sliced(a, b):
        view = ok.Tensor.from_pointer(1 << 20, ok.TensorLayout((a, b, 40), ok.float16), "cpu")[index]
        return view.ptr, *view.shape, *view.strides

    assert replay_of(sliced, [(a, b) for a in range(3, 9) for b in range(3, 9)]).paths == traces


def test_a_size_that_guards_leave_one_value_is_a_constant():
    trace = Trace(Replay().expressions, has_sizes=True)
    size = trace.number(0, 1)
    assert size >= 0 and size != 0 and not size > 1
    assert type(size * 7) is int and len(trace.guards) == 3


def test_terms_that_cancel_are_not_replayed():
    trace = Trace(Replay().expressions, has_sizes=True)
    rows, width = trace.number(0, 5), trace.number(1, 3)
    assert ((rows - 1) * width * 4 + (width - 1) * 4 + 4) is (4 * width * rows)
    assert rows - 1 + 1 is rows and type((rows + 2) - rows) is int


@pytest.mark.parametrize("seed", range(40))
def test_simplified_arithmetic_changes_no_answer(seed):
    def program(a, b):
        draw, values = random.Random(seed), [a, b]
        for _ in range(25):
            operands = draw.sample([draw.choice(values), draw.choice([*values[-4:], a, b, -1, 0, 1, 2])], 2)
            step = draw.choice([operator.add, operator.sub, operator.mul] * 3 + [minimum, maximum, operator.or_])
            values.append(step(*operands))
            if draw.random() < 0.2 and draw.choice(values) == draw.randint(-1, 1):
                values.append(-values[-1] << minimum(maximum(b, 0), 3))
        return (*values,)

    replay_of(program, random.Random(seed).sample(PAIRS, len(PAIRS)))
