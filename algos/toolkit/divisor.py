"""The host side of divisor.cuh."""

from ...handle.layout import ceil_div


def divisor_fields(value: int) -> dict[str, int]:
    """Exact for every dividend below 2^31."""
    shift = 31 + (value - 1).bit_length()
    return {"value": value, "multiplier": ceil_div(1 << shift, value), "shift": shift}
