"""Operators that touch each element once."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...handle.dtype import FLOATS, DType
from ...handle.errors import ArgumentTypeError
from ...handle.layout import TensorLayout
from ..core.operator import Deduced, Operator, register_operator
from ..core.param import Param
from ..core.rules import Layouts, require, require_dtype


@register_operator
class Relayout(Operator[Param]):
    """Copies `src` to `dst`, which has the same shape and dtype and any strides."""

    inputs = ("src",)
    outputs = ("dst",)

    @classmethod
    def deduce(cls, param: Param, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduced:
        return {"dst": TensorLayout(layouts["src"].shape, layouts["src"].dtype)}


@register_operator
class Add(Operator[Param]):
    """`dst = a + b`, in floats. `b` broadcasts to `a`, and `dst` may be `a`."""

    inputs = ("a", "b")
    outputs = ("dst",)
    in_place = (("dst", "a"),)

    @classmethod
    def deduce(cls, param: Param, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduced:
        a = layouts["a"]
        require_dtype(layouts, "a", *FLOATS)
        require_dtype(layouts, "b", a.dtype)
        require(layouts["b"].broadcasts_to(a.shape), layouts, "b", f"it must broadcast to a's shape, {list(a.shape)}")
        return {"dst": TensorLayout(a.shape, a.dtype)}


@dataclass(frozen=True)
class FillParam(Param):
    may_be_infinite = ("value",)

    value: float = 0.0


@register_operator
class Fill(Operator[FillParam]):
    """Sets every element of the float tensor `dst`."""

    Param = FillParam
    inputs = ()
    outputs = ("dst",)

    @classmethod
    def deduce(cls, param: FillParam, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduced:
        if "dst" not in layouts:
            raise ArgumentTypeError("dst is missing; Fill has no input to deduce it from")
        require_dtype(layouts, "dst", *FLOATS)
        return {"dst": layouts["dst"]}
