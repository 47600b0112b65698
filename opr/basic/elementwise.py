"""Operators that touch each element once."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...handle.dtype import FLOAT_NAMES, FLOATS, QUANTIZED_BYTES, DType
from ...handle.errors import ArgumentTypeError
from ...handle.layout import TensorLayout
from ..core.operator import Deduced, Operator, register_operator
from ..core.param import Param
from ..core.rules import Layouts, require, require_dtype, require_kind

_CONVERTIBLE = (*FLOAT_NAMES, *QUANTIZED_BYTES, "qint32")


@register_operator
class Relayout(Operator[Param]):
    """Copies `src` to `dst`, which has the same shape and dtype and any strides."""

    inputs = ("src",)
    outputs = ("dst",)
    has_zero_points = True

    @classmethod
    def deduce(cls, param: Param, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduced:
        return {"dst": TensorLayout(layouts["src"].shape, layouts["src"].dtype)}


@register_operator
class TypeCvt(Operator[Param]):
    """Converts `src` to the dtype that is given for `dst`: it quantises, dequantises, requantises or changes a float's
    precision. `dst` may be the very same view as `src`, if their elements are of one size."""

    inputs = ("src",)
    outputs = ("dst",)
    in_place = (("dst", "src"),)
    has_zero_points = True

    @classmethod
    def deduce(cls, param: Param, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduced:
        if "dst" not in output_dtypes:
            raise ArgumentTypeError("dst is missing; TypeCvt needs it, or its dtype, as in dst=oprkit.float32")
        require_kind("src", layouts["src"], *_CONVERTIBLE)
        require_kind("dst", output_dtypes["dst"], *_CONVERTIBLE)
        return {"dst": TensorLayout(layouts["src"].shape, output_dtypes["dst"])}


@register_operator
class Add(Operator[Param]):
    """`dst = a + b`. `b` broadcasts to `a`, and `dst` may be `a`. Floats are of one dtype. Quantised bytes each have
    their own scale and zero point, and `dst` has those of `a` unless it is given."""

    inputs = ("a", "b")
    outputs = ("dst",)
    in_place = (("dst", "a"),)
    later_dtypes = (("a", "qint8"),)
    has_zero_points = True

    @classmethod
    def deduce(cls, param: Param, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduced:
        a, dtype = layouts["a"], layouts["a"].dtype
        require_kind("a", a, *FLOAT_NAMES, *QUANTIZED_BYTES)
        if dtype.is_quantized:
            require_kind("b", layouts["b"], *QUANTIZED_BYTES)
            require_kind("dst", dtype := output_dtypes.get("dst", dtype), *QUANTIZED_BYTES)
        else:
            require_dtype(layouts, "b", dtype)
        require(layouts["b"].broadcasts_to(a.shape), layouts, "b", f"it must broadcast to a's shape, {list(a.shape)}")
        return {"dst": TensorLayout(a.shape, dtype)}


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
