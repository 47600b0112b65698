"""MergeAttn: attention over the union of two disjoint sets of keys, from attention over each."""

from collections.abc import Mapping

from ...handle.dtype import FLOATS, DType, float32
from ...handle.layout import TensorLayout
from ..core.operator import Deduced, Operator, register_operator
from ..core.param import Param
from ..core.rules import Layouts, require, require_dtype, require_like
from .sequences import Storage


@register_operator
class MergeAttn(Operator[Param]):
    """Merges attention over two disjoint sets of keys into attention over their union.

    Each part is the `out` and `lse` (log-sum-exp) of a `FusedAttnForward` or `DecodeAttn` with the same queries. Where
    an `lse` is -inf, that part is empty and its `out` has no effect. Two empty parts give zeros and -inf. It has no
    params.

    Inputs, in the positional order `out_a`, `lse_a`, `out_b`, `lse_b`:

    - `out_a`, `out_b`: `[batch, queries, heads, value_size]` or `[tokens, heads, value_size]`, in one of float32,
      float16 and bfloat16.
    - `lse_a`, `lse_b`: float32 `[batch, heads, queries]` or `[heads, tokens]`.

    Outputs:

    - `out`: like `out_a`, which it may overwrite.
    - `lse` (optional): like `lse_a`, which it may overwrite.

    Raises:
        ArgumentError: The shapes disagree.
        ArgumentTypeError: An argument is missing or unknown, or has the wrong dtype.
    """

    inputs = ("out_a", "lse_a", "out_b", "lse_b")
    outputs = ("out", "lse")
    optional = incidental_outputs = ("lse",)
    in_place = (("out", "out_a"), ("lse", "lse_a"))
    fixed_axes = dict.fromkeys(("out_a", "out_b"), (-2, -1))

    @classmethod
    def deduce(cls, param: Param, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduced:
        first = layouts["out_a"]
        require_dtype(layouts, "out_a", *FLOATS)
        require(first.ndim in (3, 4), layouts, "out_a", f"it must be {Storage.DENSE.value} or {Storage.PACKED.value}")
        *batch, tokens, heads, _ = first.shape
        out, lse = TensorLayout(first.shape, first.dtype), TensorLayout((*batch, heads, tokens), float32)
        require_like(layouts, "out_b", out, "that of out_a")
        for name in ("lse_a", "lse_b"):
            require_like(layouts, name, lse, "heads come before tokens")
        return {"out": out, "lse": lse}
