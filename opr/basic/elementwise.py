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
    """Copies a tensor to one with other strides. It has no params.

    Inputs:

    - `src`: any shape, dtype and strides.

    Outputs:

    - `dst`: the shape and dtype of `src`. It is contiguous, unless it is given with other strides.

    Raises:
        ArgumentError: `dst` has another shape, or overlaps itself or `src`.
        ArgumentTypeError: `dst` has another dtype.
    """

    inputs = ("src",)
    outputs = ("dst",)
    has_zero_points = True

    @classmethod
    def deduce(cls, param: Param, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduced:
        return {"dst": TensorLayout(layouts["src"].shape, layouts["src"].dtype)}


@register_operator
class TypeCvt(Operator[Param]):
    """Converts between dtypes: it quantises, dequantises, requantises or changes a float's precision.

    Quantising divides by the scale, rounds ties away from zero, adds the zero point and saturates. NaN becomes the zero
    point. It has no params.

    Inputs:

    - `src`: any shape; float32, float16, bfloat16, `QuantizedS8`, `Quantized8Asymm` or `QuantizedS32`.

    Outputs:

    - `dst` (must be given, at least as a dtype): the shape of `src`, in any of those dtypes. It may be the very same
      view as `src`, if their elements have one size.

    Raises:
        ArgumentError: `dst` has another shape.
        ArgumentTypeError: `dst` is missing, or a dtype is none of the above.
    """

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
    """Computes `dst = a + b`, in floats or quantised 8-bit integers. It has no params.

    Inputs:

    - `a`: any shape; float32, float16, bfloat16, `QuantizedS8` or `Quantized8Asymm`.
    - `b`: broadcasts to `a`. It has the dtype of a float `a`, or else either quantised dtype, with its own scale and
      zero point.

    Outputs:

    - `dst`: like `a`, which it may overwrite. A quantised one may be given either quantised dtype, with its own scale
      and zero point.

    Raises:
        ArgumentError: `b` does not broadcast to `a`.
        ArgumentTypeError: An argument is missing or unknown, or has the wrong dtype.
    """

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
    """Sets every element of a float tensor to one value. It has no inputs.

    Outputs:

    - `dst` (must be given): any shape; float32, float16 or bfloat16.

    Parameters of `create_operator`:

    - `value=0.0`: it may be infinite, but not NaN.

    Raises:
        ArgumentError: `value` is NaN, or finite and too large for float32.
        ArgumentTypeError: `dst` is missing, or is not float.
    """

    Param = FillParam
    inputs = ()
    outputs = ("dst",)

    @classmethod
    def deduce(cls, param: FillParam, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduced:
        if "dst" not in layouts:
            raise ArgumentTypeError("dst is missing; Fill has no input to deduce it from")
        require_dtype(layouts, "dst", *FLOATS)
        return {"dst": layouts["dst"]}
