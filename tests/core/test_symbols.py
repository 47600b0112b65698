"""Whatever a function does with symbols, its replay gives the function's own answer or none."""

import contextvars
import math

import numpy as np
import pytest

from oprkit.handle.symbols import Trace, cheapest_first, current_trace, gcd, maximum
from oprkit.opr.core.replay import Replay

FUNCTIONS = {
    "arithmetic": (lambda a, b: (-a // 3 + b % 5 - (2 - a) * 0.5, 1 << (b * b).bit_length(), abs(a) / 4, a**2), True),
    "identities": (lambda a, b: (a * 1, 0 + a, 0 * a, a - a, 0 - b, a // 1, a == a, *divmod(a, 4)), True),
    "lifted": (lambda a, b: (maximum(a, b), gcd(a, b, 12), round(a * 0.3)), True),
    "branches": (lambda a, b: (a if a > b else -b, min(a, 3), (a, b) == (2, 2), a in (1, b), a and b), True),
    "cheapest": (lambda a, b: (cheapest_first([1, 2, 3], lambda x: abs(a - x * b))[0],), True),
    "isinstance": (lambda a, b: (a if isinstance(a, int) else 0, b if isinstance(a / 2, float) else 0), True),
    "escapes": (lambda a, b: (len(range(a)), {2: 7}.get(b, 0), math.sqrt(abs(a)), float(np.float32(3) * b)), False),
    "sequences": (lambda a, b: (len([0] * a), "abcdefghijklmnop"[b] == "c", int(a / 2)), False),
}


@pytest.mark.parametrize(("function", "needs_few_traces"), FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_replay_agrees_with_its_function(function, needs_few_traces):
    replay, pairs = Replay(), [(a, b) for a in range(-4, 8) for b in range(-4, 8)]

    def record(numbers):
        current_trace.set(trace := Trace(replay.expressions, has_sizes=True))
        results = function(*(trace.input(f"n{index}", each) for index, each in enumerate(numbers)))
        replay.add(trace, numbers, 0, (), print, results)

    for numbers in pairs:
        if replay.resize(numbers) is None:
            contextvars.copy_context().run(record, numbers)
    assert [replay.resize(numbers)[1] for numbers in pairs] == [function(*numbers) for numbers in pairs]
    assert (replay.paths < 30) == needs_few_traces
