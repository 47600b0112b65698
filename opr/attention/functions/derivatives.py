"""A program's derivatives, as more steps, so that NumPy and CUDA share them. At kinks they are PyTorch's."""

import math
from typing import NamedTuple

from .steps import Kind, Step, StepList


class _Slope(NamedTuple):
    """It is `value` where `guard` holds, and 0 elsewhere, even if `value` is NaN there."""

    value: int
    guard: int | None = None


def differentiate(steps: StepList, result: int) -> dict[int, int]:
    """The step of the result's derivative by the score and by each load, for those that have one."""
    slopes, found = {result: _Slope(steps.real(1))}, {}
    for position in range(result, -1, -1):
        step = steps.steps[position]
        if position not in slopes or step.kind is not Kind.FLOAT32:
            continue
        if step.operation in ("score", "load"):
            found[position] = _guarded(steps, slopes[position])
            continue
        for operand, local in zip(step.operands, _local_slopes(steps, step, position), strict=False):
            if local is not None:
                term = _product(steps, slopes[position], local)
                slopes[operand] = _sum(steps, slopes[operand], term) if operand in slopes else term
    return found


def _guarded(steps: StepList, slope: _Slope) -> int:
    return slope.value if slope.guard is None else steps.apply("where", slope.guard, slope.value, steps.real(0))


def _product(steps: StepList, a: _Slope, b: _Slope) -> _Slope:
    one = steps.real(1)
    value = b.value if a.value == one else a.value if b.value == one else steps.apply("multiply", a.value, b.value)
    if a.guard is None or b.guard is None:
        return _Slope(value, b.guard if a.guard is None else a.guard)
    return _Slope(value, steps.apply("bitwise_and", a.guard, b.guard))


def _sum(steps: StepList, a: _Slope, b: _Slope) -> _Slope:
    if a.guard == b.guard:
        return _Slope(steps.apply("add", a.value, b.value), a.guard)
    if a.guard is None or b.guard is None:
        return _Slope(steps.apply("add", _guarded(steps, a), _guarded(steps, b)))
    if steps.steps[b.guard] == Step("invert", Kind.BOOL, (a.guard,)):  # both branches of one `where`
        return _Slope(a.value if a.value == b.value else steps.apply("where", a.guard, a.value, b.value))
    if steps.steps[a.guard] == Step("invert", Kind.BOOL, (b.guard,)):
        return _sum(steps, b, a)
    value = steps.apply("add", _guarded(steps, a), _guarded(steps, b))
    return _Slope(value, steps.apply("bitwise_or", a.guard, b.guard))


def _local_slopes(steps: StepList, step: Step, out: int) -> list[_Slope | None]:
    """By each operand in turn. Those that are left out have none."""
    apply, one, zero = steps.apply, steps.real(1), steps.real(0)
    match (step.operation, *step.operands):
        case "where", int(condition), _, _:
            return [None, _Slope(one, condition), _Slope(one, apply("invert", condition))]
        case "clamp_min" | "clamp_max", int(x), int(bound):
            is_inside = apply("greater_equal" if step.operation == "clamp_min" else "less_equal", x, bound)
            return [_Slope(one, is_inside), _Slope(one, apply("invert", is_inside))]
        case "minimum" | "maximum", int(x), int(y):
            share = apply("where", apply("equal", x, y), steps.real(0.5), one)
            wins = "less_equal" if step.operation == "minimum" else "greater_equal"
            return [_Slope(share, apply(wins, x, y)), _Slope(share, apply(wins, y, x))]
        case "power", int(x), int(y):
            by_base = apply("multiply", y, apply("power", x, apply("subtract", y, one)))
            varies = apply("bitwise_or", apply("not_equal", x, zero), apply("less", y, zero))
            return [
                _Slope(by_base, apply("not_equal", y, zero)),
                _Slope(apply("multiply", out, apply("log", x)), varies),
            ]
    return [_Slope(each) for each in _smooth_slopes(steps, step, out)]


def _smooth_slopes(steps: StepList, step: Step, out: int) -> list[int]:
    apply, real, one = steps.apply, steps.real, steps.real(1)
    match (step.operation, *step.operands):
        case "add", _, _:
            return [one, one]
        case "subtract", _, _:
            return [one, real(-1)]
        case "negative", _:
            return [real(-1)]
        case "multiply", int(x), int(y):
            return [y, x]
        case "divide", _, int(y):
            return [apply("divide", one, y), apply("negative", apply("divide", out, y))]
        case "remainder", int(x), int(y):
            return [one, apply("negative", apply("floor_divide", x, y))]
        case "absolute", int(x):
            return [apply("sign", x)]
        case "exp", _:
            return [out]
        case "exp2", _:
            return [apply("multiply", out, real(math.log(2)))]
        case "expm1", int(x):
            return [apply("exp", x)]
        case "log" | "log2", int(x):
            return [apply("divide", one if step.operation == "log" else real(1 / math.log(2)), x)]
        case "log1p", int(x):
            return [apply("divide", one, apply("add", x, one))]
        case "sqrt", _:
            return [apply("divide", real(0.5), out)]
        case "rsqrt", _:
            return [apply("multiply", apply("multiply", out, out), apply("multiply", out, real(-0.5)))]
        case "tanh", _:
            return [apply("subtract", one, apply("multiply", out, out))]
        case "sigmoid", _:
            return [apply("subtract", out, apply("multiply", out, out))]
        case "erf", int(x):
            bell = apply("exp", apply("negative", apply("multiply", x, x)))
            return [apply("multiply", bell, real(2 / math.sqrt(math.pi)))]
        case "sin", int(x):
            return [apply("cos", x)]
        case "cos", int(x):
            return [apply("negative", apply("sin", x))]
        case "arctan", int(x):
            return [apply("divide", one, apply("add", apply("multiply", x, x), one))]
    return []
