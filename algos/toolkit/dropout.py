"""The dropout rule, in NumPy and as the fields of dropout.cuh. The guide to training states it."""

import math
from collections.abc import Sequence

import numpy as np

from ...handle.symbols import minimum
from ...handle.tensor import Array, Tensor
from ...opr.basic.dropout import DropoutParam

_LOW_WORD = 2**32 - 1
_ALL_BITS = 2**64 - 1


def _threshold(probability: float) -> int:
    """An element is kept if its 16 random bits are at least this."""
    return minimum(round(probability * 2**16), 2**16 - 1)


def dropout_fields(probability: float, state: Tensor | None) -> dict[str, object]:
    """Return the value of a kernel's dropout struct, as in dropout.cuh: `state`, `threshold` and `keep_scale`.

    `probability` is that of dropping, below 1. `state` is the int64 tensor `[seed, offset]`, or None without dropout.
    """
    return {"state": state, "threshold": _threshold(probability) << 16, "keep_scale": 1 / (1 - probability)}


def splitmix64(x: int) -> int:
    x = (x + 0x9E3779B97F4A7C15) & _ALL_BITS
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _ALL_BITS
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _ALL_BITS
    return x ^ x >> 31


def philox2x32(first: Array, second: Array) -> tuple[Array, Array]:
    """Ten rounds under the key 0, on 32-bit words held in uint64."""
    for index in range(10):
        product = first * np.uint64(0xD256D193)
        first, second = product >> 32 ^ second ^ (index * 0x9E3779B9 & _LOW_WORD), product & _LOW_WORD
    return first, second


def dropout_factors(
    probability: float, state: Tensor | None, planes: Sequence[int], rows: range, columns: int
) -> Array:
    """Compute in NumPy the dropout mask that the kernels draw, as factors to multiply by.

    Args:
        probability: The probability of dropping an element.
        state: The int64 tensor `[seed, offset]`.
        planes: The numbers of the matrices, such as one for each sequence and head. Each number has its own mask.
        rows: The rows wanted of each matrix.
        columns: The number of columns.

    Returns:
        float64 `[len(planes), len(rows), columns]`, with 0 for a dropped element and `1 / (1 - probability)` for a kept
        one. If `state` is None or `probability` is 0, a single 1 of shape `[1, 1, 1]`.
    """
    if state is None or not probability:
        return np.ones((1, 1, 1))
    seed, offset = (word & _ALL_BITS for word in state.numpy().tolist())
    call = splitmix64(splitmix64(seed) ^ offset)
    salts = np.array([splitmix64(call ^ plane) for plane in planes], np.uint64)[:, None, None]
    row, column = np.array(rows, np.uint64)[:, None], np.arange(columns, dtype=np.uint64)
    # Positions that differ only in bit 3 of the row or the column share a draw.
    first, second = philox2x32((salts & _LOW_WORD) ^ (row | 8), salts >> 32 ^ (column | 8))
    bits = np.where(row & 8, second, first) >> 2 * (column & 8) & 0xFFFF
    return np.asarray((bits >= _threshold(probability)) / (1 - probability))


def apply_dropout(param: DropoutParam, state: Tensor | None, values: Array) -> Array:
    """Return `values` after dropout, as `DropoutForward` computes it with this Param and the `[seed, offset]` state."""
    rows, columns = (1, 1, *values.shape)[-2:]
    planes = range(param.first_plane, param.first_plane + math.prod(values.shape[:-2]))
    factors = dropout_factors(param.drop_prob, state, planes, range(rows), columns)
    return np.where(factors, factors * values.reshape(len(planes), rows, columns), 0).reshape(values.shape)
