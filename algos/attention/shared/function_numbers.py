"""The forms in which a kernel takes a function's numbers: the host does all the work that depends on them alone."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ....handle.layout import ceil_div
from ....handle.symbols import lifted


class Form(NamedTuple):
    name: str
    cuda_type: str
    convert: Callable[[Any], object]


@lifted
def _rounded(number: float) -> float:
    """As far as packing needs it: that refuses a float beyond float32's range."""
    return float(number) if abs(number) < 2.0**128 - 2.0**103 else number * math.inf


@lifted
def _reciprocal(number: float) -> float:
    with np.errstate(all="ignore"):
        return float(1 / np.float32(number))


@lifted
def _shift(divisor: int) -> int:
    return max(abs(divisor) - 1, 0).bit_length()


@lifted
def _multiplier(divisor: int, dividend_bits: int) -> int:
    """Its product with a dividend, shifted by `dividend_bits + _shift(divisor)`, is the floor of their quotient."""
    return divisor and ceil_div(1 << (dividend_bits + _shift(divisor)), divisor)


def _position_divisor(divisor: int) -> dict[str, int]:
    return {"multiplier": _multiplier(divisor, 30), "shift": 30 + _shift(divisor)}


def _divisor(divisor: int, dividend_bits: int) -> dict[str, int]:
    multiplier = _multiplier(abs(divisor), dividend_bits)
    return {"multiplier": multiplier, "shift": _shift(divisor), "sign": divisor >> 63, "keep": -(divisor != 0)}


INT = Form("int", "int", lambda number: number)
LONG = Form("long", "long long", lambda number: number)
FLOAT = Form("float", "float", _rounded)
RECIPROCAL = Form("reciprocal", "float", _reciprocal)
POSITION_DIVISOR = Form("position_divisor", "PositionDivisor", _position_divisor)
INT_DIVISOR = Form("int_divisor", "IntDivisor", lambda number: _divisor(number, 31))
LONG_DIVISOR = Form("long_divisor", "LongDivisor", lambda number: _divisor(number, 63))
