"""ReduceSum."""

from collections.abc import Mapping

from ...handle.dtype import FLOATS, DType
from ...handle.errors import ArgumentTypeError
from ..core.operator import Deduced, Operator, register_operator
from ..core.param import Param
from ..core.rules import Layouts, require, require_dtype


@register_operator
class ReduceSum(Operator[Param]):
    """Sums a tensor down to a shape that broadcasts to it: the gradient of broadcasting.

    It sums in float32, and has no params.

    Inputs:

    - `src`: any shape; float32, float16 or bfloat16.

    Outputs:

    - `dst` (must be given): any shape that broadcasts to that of `src`, in any float dtype. The axes that it lacks, or
      in which it has the length 1, are summed.

    Raises:
        ArgumentError: `dst` does not broadcast to `src`.
        ArgumentTypeError: `dst` is missing, or a tensor is not float.
    """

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
