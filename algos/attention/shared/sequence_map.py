"""Tensor maps whose bounds follow each sequence, for sequence_map.cuh.

TMA clips a box only at the edge of its tensor. So the row axis is given 2^30 rows, and a sequence is placed at its
far end: row r is at `2^30 - length + r`. A second axis adds the offset of the sequence's end. A third, always at
2^30, takes the 2^30 rows off again, as its stride is `2^34 - row stride` and addresses wrap at 2^64. So the map's base
is the tensor's own pointer.
"""

from collections.abc import Iterable

from ....handle.cuda.tensor_map import encode_tiled
from ....handle.layout import TensorLayout
from ....handle.symbols import gcd
from ....handle.tensor import Tensor
from ....opr.core.algorithm import Availability, Unavailable
from ....opr.core.rules import Layouts

_ROWS = 1 << 30
_WRAP_BYTES = (1 << 64) // _ROWS
_MAX_OFFSET = 2**31 - 1


def _byte_steps(layout: TensorLayout) -> tuple[int, int, int]:
    """Between sequences, rows and heads."""
    steps = [step * layout.dtype.itemsize if n > 1 else 0 for n, step in zip(layout.shape, layout.strides, strict=True)]
    batch, row, head = (0, *steps)[-4:-1]
    return batch, row, head


def _offset_unit(layout: TensorLayout) -> int:
    return gcd(*_byte_steps(layout), 1 << 20)


def fit_sequence_maps(layouts: Layouts, names: Iterable[str]) -> Availability:
    """For [batch, tokens, heads, channels] or [tokens, heads, channels], with rows aligned to 16 bytes."""
    for name in names:
        layout = layouts[name]
        if any(step < 0 for step in layout.strides):
            return Unavailable(f"{name} is {layout}; TMA takes no negative stride")
        row_step = _byte_steps(layout)[1]
        if row_step >= _WRAP_BYTES or layout.nbytes + row_step > _MAX_OFFSET * _offset_unit(layout):
            return Unavailable(f"{name} is {layout}; it spans more than a tensor map can address")
    return True


def sequence_map_fields(tensor: Tensor | None, box_bytes: int, box_rows: int) -> dict[str, object] | None:
    """An absent or empty tensor has no map, and needs none."""
    if tensor is None or tensor.layout.size == 0:
        return None
    (batch, row, head), unit, itemsize = _byte_steps(tensor.layout), _offset_unit(tensor.layout), tensor.dtype.itemsize
    tensor_map = encode_tiled(
        tensor.ptr,
        itemsize,
        sizes=(tensor.shape[-1], _ROWS, _MAX_OFFSET + 1, _ROWS + 1),
        byte_strides=(row, unit, _WRAP_BYTES - row),
        box=(box_bytes // itemsize, box_rows, 1, 1),
    )
    return {"map": tensor_map, "batch_step": batch // unit, "row_step": row // unit, "head_step": head // unit}
