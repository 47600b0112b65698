"""ReduceSum."""

from collections.abc import Mapping

from ...handle.dtype import FLOATS, DType
from ...handle.errors import ArgumentTypeError
from ..core.operator import Deduced, Operator, register_operator
from ..core.param import Param
from ..core.rules import Layouts, require, require_dtype


@register_operator
class ReduceSum(Operator[Param]):
    """The gradient of broadcasting: sums `src`, in float32, along the axes on which `dst` would be broadcast to it.
    The two may have different float dtypes."""

    inputs = ("src",)
    outputs = ("dst",)

    @classmethod
    def deduce(cls, param: Param, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduced:
        if "dst" not in layouts:
            raise ArgumentTypeError("dst is missing; its shape says which axes ReduceSum sums")
        require_dtype(layouts, "src dst", *FLOATS)
        shape = layouts["src"].shape
        require(layouts["dst"].broadcasts_to(shape), layouts, "dst", f"it must broadcast to src's shape, {list(shape)}")
        return {"dst": layouts["dst"]}
