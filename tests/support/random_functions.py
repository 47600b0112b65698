"""Seeded random score and mask functions, each of which can be traced or run in torch.

Values stay moderate and inside each operation's domain. A jump is taken only on what float32 holds exactly, or on a
quotient of small integers, so that all precisions agree on its side.
"""

import operator
import random

import numpy as np
import torch
import torch.nn.functional as F

import oprkit as ok
from oprkit.opr.attention.functions import Recorder

GRID = (2, 3, 7, 9)
"""Batch entries, heads, queries and keys."""
_RNG = np.random.default_rng(0)
TABLES = {
    "gain": np.array(0.625, np.float32),
    "slopes": _RNG.normal(size=3).astype(np.float16),
    "bias": _RNG.normal(size=(11, 3)).astype(np.float32).T,
    "cube": _RNG.normal(size=(2, 3, 4, 5)).astype(ok.bfloat16.storage),
    "ids": _RNG.integers(-5, 6, (2, 9)).astype(np.int32),
    "offsets": _RNG.integers(-9, 10, 6),
    "bytes": _RNG.integers(0, 256, 7).astype(np.uint8),
    "kept": _RNG.random((3, 4, 5)) < 0.5,
}
FLOAT_TABLES = ("gain", "slopes", "bias", "cube")

_IN_TORCH = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "softplus": F.softplus,
    "logsigmoid": F.logsigmoid,
    "rint": torch.round,
    "trunc_divide": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "to_float32": torch.Tensor.double,
    "to_int32": torch.Tensor.int,
    "to_int64": torch.Tensor.long,
    "to_bool": torch.Tensor.bool,
}
_ANYWHERE = "tanh sigmoid erf gelu gelu_tanh silu softplus logsigmoid sin cos arctan absolute negative relu"
_NEAR_ZERO = "exp exp2 expm1 sinh cosh tan square"
_POSITIVE = "log log2 log10 log1p sqrt rsqrt reciprocal"
_COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
_BITWISE = (operator.and_, operator.or_, operator.xor)


def grid():
    return np.ix_(*(np.arange(length, dtype=np.int32) for length in GRID))


class _Expression:
    """Makes the same choices for the same seed, whatever its operands are."""

    def __init__(self, seed, apply, element, score, positions):
        self.rng, self.apply, self.element = random.Random(seed), apply, element
        self.score, self.positions = score, positions

    def pick(self, *options):
        return self.rng.choice(options)()

    def one_of(self, names, *operands):
        return self.apply(self.rng.choice(names.split()), *operands)

    def load(self, depth, *names):
        name = self.rng.choice(names)
        return self.element(name, [self.integer(depth - 1) for _ in range(TABLES[name].ndim)])

    def nonzero(self, depth):
        if self.rng.random() < 0.6:
            return self.rng.choice((-7, -2, -1, 1, 2, 3, 5, 8))
        return self.integer(depth) | 1

    def integer(self, depth):
        if depth <= 0:
            return self.rng.choice(self.positions + self.positions[2:])
        rng, x = self.rng, lambda: self.integer(depth - 1)
        return self.pick(
            lambda: x() - x(),
            lambda: x() + rng.randint(-5, 5),
            lambda: x() * self.integer(0) % 13,
            lambda: rng.choice((operator.floordiv, operator.mod))(x(), self.nonzero(depth - 1)),
            lambda: self.one_of("fmod trunc_divide", x(), self.nonzero(depth - 1)),
            lambda: rng.choice(_BITWISE)(x(), ~x()),
            lambda: rng.choice((operator.lshift, operator.rshift))(x(), self.integer(0) & 1),
            lambda: self.one_of("absolute negative sign to_int64", x()),
            lambda: self.one_of("minimum maximum", x(), x()),
            lambda: self.apply("clip", x(), -2, rng.randint(0, 4)),
            lambda: (x() % 4 - 1) ** rng.choice((2, 3, 5, self.integer(0) & 3)) % 11,
            lambda: self.apply("where", self.boolean(depth - 1), x(), x()),
            lambda: self.apply("to_int32", self.one_of("floor ceil trunc rint", self.fraction(depth - 1))),
            lambda: self.apply("to_int32", self.boolean(depth - 1)),
            lambda: self.load(depth, "ids", "offsets", "bytes") % 17 - 8,
        )

    def fraction(self, depth):
        return self.apply("to_float32", self.integer(depth)) / self.rng.choice((-3, 2, 3, 7))

    def boolean(self, depth):
        rng, x, compare = self.rng, lambda: self.boolean(depth - 1), self.rng.choice(_COMPARISONS)
        if depth <= 0:
            return compare(self.integer(0), self.integer(0))
        return self.pick(
            lambda: compare(self.integer(depth - 1), self.integer(depth - 1)),
            lambda: compare(self.real(0), rng.randint(-4, 4) / 4),
            lambda: rng.choice(_BITWISE)(x(), x()),
            lambda: self.one_of("logical_and logical_or logical_xor", x(), self.integer(depth - 1)),
            lambda: ~x(),
            lambda: self.load(depth, "kept"),
        )

    def positive(self, depth):
        return abs(self.real(depth)) + 0.5

    def real(self, depth):
        if depth <= 0:
            return self.load(1, *FLOAT_TABLES) if self.score is None or self.rng.random() < 0.4 else self.score
        rng, x = self.rng, lambda: self.real(depth - 1)
        return self.pick(
            lambda: rng.choice((operator.add, operator.sub, operator.mul))(x(), x()),
            lambda: x() + self.load(min(depth, 3), *FLOAT_TABLES) * self.fraction(1),
            lambda: rng.uniform(-2, 2) - x() * rng.uniform(-2, 2),
            lambda: x() / rng.choice((rng.uniform(1, 3), 2)) + x() / self.positive(depth - 1),
            lambda: self.one_of(_ANYWHERE, x()),
            lambda: self.one_of(_ANYWHERE, x()),
            lambda: self.one_of(_NEAR_ZERO, self.apply("sin", x())),
            lambda: self.one_of(_POSITIVE, self.positive(depth - 1)),
            lambda: self.one_of("minimum maximum logaddexp hypot", x(), self.positive(depth - 1)),
            lambda: self.apply("clip", x(), -self.positive(0), self.positive(0)),
            lambda: (
                self.positive(depth - 1) ** rng.choice((0.5, -0.5, -1, -2, 2, 1.3, self.apply("cos", self.real(0))))
            ),
            lambda: rng.uniform(0.5, 2) ** self.apply("arctan", x()) + self.real(0) % self.positive(0) * 0.25,
            lambda: self.apply("where", self.boolean(min(depth - 1, 2)), x(), x()),
        )

    def result(self):
        if self.score is None:
            return self.boolean(3) ^ self.boolean(3)
        return self.real(3) + self.real(2) * self.fraction(2)


def traced(seed, is_mask):
    recorder = Recorder()
    tables = {name: recorder.table(name) for name in TABLES}
    *score, b, h, i, j = recorder.arguments(is_mask)

    def element(name, indices):
        return tables[name][tuple(indices[:1])][tuple(indices[1:])]

    expression = _Expression(seed, recorder.apply, element, None if is_mask else score[0], [b, h, i, j])
    return recorder.finish(expression.result(), is_mask)


def in_torch(seed, score, tables):
    """Without a score, it is the mask function. Floats are float64."""

    def apply(name, *operands):
        return (_IN_TORCH.get(name) or getattr(torch, name))(*operands)

    def element(name, indices):
        shape = tables[name].shape
        inside = tuple(index.long().clamp(-n, n - 1) for index, n in zip(indices, shape, strict=True))
        return tables[name][inside].expand(GRID)

    positions = [torch.tensor(each).expand(GRID) for each in grid()]
    return _Expression(seed, apply, element, score, positions).result()
