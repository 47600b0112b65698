"""The batch axes of a matrix product."""

from ...opr.rules import Layouts
from ..common.strided import Walk


def batch_walk(layouts: Layouts) -> Walk:
    """Over c, a and b, in that order."""
    batch = layouts["c"].shape[:-2]
    operands = (layouts[name] for name in "cab")
    return Walk.over(batch, [x.broadcast_to(batch + x.shape[-2:]).strides[:-2] for x in operands])
