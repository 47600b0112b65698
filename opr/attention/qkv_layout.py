"""Views of queries, keys and values that share a buffer."""

import math
from enum import Enum
from typing import NamedTuple

from ...handle.enums import as_enum
from ...handle.errors import ArgumentError
from ...handle.interop import as_tensor
from ...handle.layout import as_integers
from ...handle.tensor import Tensor


class MHALayout(Enum):
    """How queries, keys and values share one buffer, for `split_qkv`.

    Attributes:
        NOT_INTERLEAVED: `[3, batch, seqlen, heads, head_size]`: q, k and v one after another.
        QKV_INTERLEAVED: `[batch, seqlen, 3, heads, head_size]`.
        KV_INTERLEAVED: `[batch, seqlen, 2, heads, head_size]`: k and v, with q elsewhere.
        SBH_INTERLEAVED: `[seqlen, batch, heads, 3, head_size]`.
    """

    NOT_INTERLEAVED = 0
    QKV_INTERLEAVED = 1
    KV_INTERLEAVED = 2
    SBH_INTERLEAVED = 3


class QKV(NamedTuple):
    q: Tensor | None
    k: Tensor
    v: Tensor


# The buffer's axes, outermost first. "P" picks q, k or v.
_AXES = {
    MHALayout.NOT_INTERLEAVED: "PBSHD",
    MHALayout.QKV_INTERLEAVED: "BSPHD",
    MHALayout.KV_INTERLEAVED: "BSPHD",
    MHALayout.SBH_INTERLEAVED: "SBHPD",
}


def split_qkv(
    buffer: object,
    layout: MHALayout | str,
    batch: int | None = None,
    seqlen: int | None = None,
    heads: int | None = None,
    head_size: int | None = None,
) -> QKV:
    """Views of the queries, keys and values in one buffer. Nothing is copied.

    The four sizes may be left out if the buffer has the layout's five axes.

    Args:
        buffer: A `Tensor` or another array, with the layout's five axes, or any shape of as many elements.
        layout: An `MHALayout`, or its name.
        batch: The number of sequences.
        seqlen: The tokens of each sequence.
        heads: The number of heads.
        head_size: The channels of a head.

    Returns:
        A named tuple `(q, k, v)` of `Tensor` views, each `[batch, seqlen, heads, head_size]`. With `KV_INTERLEAVED`,
            `q` is None.

    Raises:
        ArgumentError: The buffer does not match the layout and the sizes.
        UnknownNameError: `layout` names no `MHALayout`.
    """
    tensor, kind = as_tensor(buffer), as_enum("layout", layout, MHALayout)
    axes, parts = _AXES[kind], 2 if kind is MHALayout.KV_INTERLEAVED else 3
    given = dict(zip("BSHDP", (batch, seqlen, heads, head_size, parts), strict=True))
    fallback = tensor.shape if tensor.ndim == len(axes) else (-1,) * len(axes)
    shape = [own if (size := given[axis]) is None else size for axis, own in zip(axes, fallback, strict=True)]
    if -1 in as_integers("the buffer's shape", shape) or math.prod(shape) != tensor.layout.size:
        wanted = ", ".join(axis if given[axis] is None else str(given[axis]) for axis in axes)
        raise ArgumentError(
            f"buffer is {tensor.layout}; {kind.name} needs [{wanted}], or as many elements with batch, seqlen, heads "
            "and head_size all given"
        )
    stacked = tensor.reshape(*shape).permute(*map(axes.index, "PBSHD"))
    return QKV(stacked[0] if parts == 3 else None, stacked[-2], stacked[-1])
