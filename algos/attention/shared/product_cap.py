"""The host side of product_cap.cuh."""

import math

_REACH, _CUBIC, _QUINTIC = 0.3, -0.33312107, 0.1264064
"""x + cubic x³ + quintic x⁵ is within 3e-7 of tanh(x) up to that reach."""
_SOFTCAPS = 2**-8, 2**9
"""Larger logits need the care that plain ones get."""
_WIDEST = 1e6
"""A cap in units of the products. Its fifth power, and that of its reciprocal, fit a float."""


def fits_product_cap(softcap: float, scale: float) -> bool:
    return bool(_SOFTCAPS[0] <= softcap <= _SOFTCAPS[1] and softcap / _WIDEST < scale < softcap * _WIDEST)


def product_cap_fields(softcap: float, scale: float) -> dict[str, float] | None:
    if not fits_product_cap(softcap, scale):
        return None
    to_unit, linear = scale / softcap, scale * math.log2(math.e)
    square = to_unit * to_unit
    return {
        "linear": linear,
        "cubic": linear * _CUBIC * square,
        "quintic": linear * _QUINTIC * square * square,
        "reach": _REACH / to_unit,
        "to_power": 2 * math.log2(math.e) * to_unit,
        "limit": softcap * math.log2(math.e),
    }
