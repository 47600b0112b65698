"""Operations that are recorded as several simpler ones. Each takes the recorder's `apply`, then its operands."""

import math
from collections.abc import Callable
from typing import Any

Apply = Callable[..., Any]


def _clip(apply: Apply, x: Any, low: Any = None, high: Any = None) -> Any:
    x = x if low is None else apply("clamp_min", x, low)
    return x if high is None else apply("clamp_max", x, high)


def _fmod(apply: Apply, x: Any, y: Any) -> Any:
    return apply("where", x < 0, -(-x % abs(y)), x % abs(y))


def _logaddexp(apply: Apply, x: Any, y: Any) -> Any:
    gap = apply("where", apply("isinf", x) & (x == y), 0.0, abs(x - y))
    return apply("maximum", x, y) + apply("log1p", apply("exp", -gap))


def _logical(name: str) -> Apply:
    return lambda apply, x, y: apply(name, apply("to_bool", x), apply("to_bool", y))


COMPOSITES: dict[str, Apply] = {
    "clip": _clip,
    "fmod": _fmod,
    "logaddexp": _logaddexp,
    "logical_and": _logical("bitwise_and"),
    "logical_or": _logical("bitwise_or"),
    "logical_xor": _logical("bitwise_xor"),
    "logical_not": lambda apply, x: ~apply("to_bool", x),
    "positive": lambda apply, x: x,
    "square": lambda apply, x: x * x,
    "reciprocal": lambda apply, x: 1.0 / x,
    "trunc_divide": lambda apply, x, y: apply("where", (x < 0) != (y < 0), -(-x // y), x // y),
    "hypot": lambda apply, x, y: apply("sqrt", apply("to_float32", x) * x + apply("to_float32", y) * y),
    "log10": lambda apply, x: apply("log", x) / math.log(10),
    "tan": lambda apply, x: apply("sin", x) / apply("cos", x),
    "sinh": lambda apply, x: (apply("expm1", x) - apply("expm1", -x)) * 0.5,
    "cosh": lambda apply, x: (apply("exp", x) + apply("exp", -x)) * 0.5,
    "isnan": lambda apply, x: x != x,
    "isinf": lambda apply, x: abs(x) == math.inf,
    "isfinite": lambda apply, x: abs(x) < math.inf,
    "relu": lambda apply, x: apply("where", x <= 0, 0, x),
    "silu": lambda apply, x: x * apply("sigmoid", x),
    "softplus": lambda apply, x: apply("maximum", x, 0.0) + apply("log1p", apply("exp", -abs(x))),
    "logsigmoid": lambda apply, x: -apply("softplus", -x),
    "gelu": lambda apply, x: 0.5 * x * (1.0 + apply("erf", x * math.sqrt(0.5))),
    "gelu_tanh": lambda apply, x: x * apply("sigmoid", math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)),
}

SMALL_POWERS: dict[float, Apply] = {
    1: lambda apply, x: x,
    2: lambda apply, x: x * x,
    3: lambda apply, x: x * x * x,
    4: lambda apply, x: (x * x) * (x * x),
    0.5: lambda apply, x: apply("sqrt", x),
    -0.5: lambda apply, x: apply("rsqrt", x),
    -1: lambda apply, x: 1.0 / x,
    -2: lambda apply, x: 1.0 / (x * x),
}
"""By exponent. These are nearly always literals, and far cheaper than a general power."""

ALIASES = {"abs": "absolute", "fabs": "absolute", "round": "rint", "around": "rint", "fix": "trunc", "clamp": "clip",
           "expit": "sigmoid", "atan": "arctan", "pow": "power", "true_divide": "divide"}  # fmt: skip
