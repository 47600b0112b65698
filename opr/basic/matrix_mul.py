"""MatrixMul."""

from collections.abc import Mapping
from types import MappingProxyType

import numpy as np

from ...handle.dtype import FLOATS, DType, float32
from ...handle.layout import TensorLayout
from ...handle.tensor import Tensor
from ..core.operator import Deduced, Operator, register_operator
from ..core.param import Param
from ..core.rules import Layouts, require, require_dtype


def transposed(tensor: Tensor) -> Tensor:
    """A view of `tensor` with its last two axes swapped."""
    *batch, rows, columns = range(tensor.ndim)
    return tensor.permute(*batch, columns, rows)


@register_operator
class MatrixMul(Operator[Param]):
    """Batched matrix multiplication, `c = a @ b + bias`, summed in float32.

    Leading axes are batches, and broadcast. It has no params: to transpose an operand, pass a transposed view.

    Inputs:

    - `a`: `[..., M, K]`; float32, float16 or bfloat16.
    - `b`: `[..., K, N]`, in the dtype of `a`.
    - `bias` (optional, by keyword): `[N]`, or `[..., 1, N]` for a row of its own in each batch, in the dtype of `c`.

    Outputs:

    - `c`: `[..., M, N]`, in the dtype of `a`, or float32 if it is given so.

    Raises:
        ArgumentError: The shapes disagree.
        ArgumentTypeError: An argument is missing or unknown, or has the wrong dtype.
    """

    aliases = ("MatrixMulForward", "BatchedMatrixMul")
    inputs = ("a", "b")
    keyword_inputs = ("bias",)
    outputs = ("c",)
    fixed_axes = MappingProxyType({"b": (-2, -1)})

    @classmethod
    def deduce(cls, param: Param, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduced:
        a, b = layouts["a"], layouts["b"]
        require_dtype(layouts, "a", *FLOATS)
        require_dtype(layouts, "b", a.dtype)
        require(a.ndim >= 2, layouts, "a", "it must be [..., M, K]")
        require(b.ndim >= 2 and b.shape[-2] == a.shape[-1], layouts, "b", f"it must be [..., {a.shape[-1]}, N]")
        pairs = zip(a.shape[-3::-1], b.shape[-3::-1], strict=False)
        require(all(x == y or 1 in (x, y) for x, y in pairs), layouts, "b", f"its batch axes must broadcast with {a}")
        dtype = float32 if output_dtypes.get("c") == float32 else a.dtype
        require_dtype(layouts, "bias", dtype)
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        if bias := layouts.get("bias"):
            rows = (*batch, 1, b.shape[-1])
            rule = f"it must be a value a column, [{rows[-1]}], or such rows that broadcast to {list(rows)}"
            require(bias.broadcasts_to(rows) and bias.shape[-1:] == rows[-1:], layouts, "bias", rule)
        return {"c": TensorLayout((*batch, a.shape[-2], b.shape[-1]), dtype)}
