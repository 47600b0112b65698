"""The host side of divisor.cuh."""

from ...handle.layout import ceil_div


def divisor_fields(value: int) -> dict[str, int]:
    """Return a kernel's `ok::Divisor`, of `<oprkit/divisor.cuh>`, which divides by `value` with a multiply and shift.

    `value` must be positive. The quotient is exact for every dividend from 0 to 2^31 - 1.
    """
    shift = 31 + (value - 1).bit_length()
    return {"value": value, "multiplier": ceil_div(1 << shift, value), "shift": shift}
