"""SoftmaxForward and SoftmaxBackward."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...handle.dtype import FLOATS, DType
from ...handle.layout import TensorLayout
from ..core.operator import Deduced, Operator, register_operator
from ..core.param import Param
from ..core.rules import Layouts, require, require_dtype, require_like


@dataclass(frozen=True)
class SoftmaxParam(Param):
    axis: int = -1


def _same_shape(param: SoftmaxParam, layouts: Layouts, name: str) -> TensorLayout:
    source = layouts[name]
    require_dtype(layouts, name, *FLOATS)
    require(-source.ndim <= param.axis < source.ndim, layouts, name, f"it has no axis {param.axis}")
    return TensorLayout(source.shape, source.dtype)


@register_operator
class SoftmaxForward(Operator[SoftmaxParam]):
    """Softmax along one axis. A row that is all -inf gives zeros.

    Inputs:

    - `src`: at least one axis; float32, float16 or bfloat16.

    Outputs:

    - `dst`: like `src`.

    Parameters of `create_operator`:

    - `axis=-1`: a negative one counts from the end.

    Raises:
        ArgumentError: `src` has no such axis.
        ArgumentTypeError: An argument is missing or unknown, or has the wrong dtype.
    """

    aliases = ("Softmax",)
    Param = SoftmaxParam
    inputs = ("src",)
    outputs = ("dst",)

    @classmethod
    def deduce(cls, param: SoftmaxParam, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduced:
        return {"dst": _same_shape(param, layouts, "src")}


@register_operator
class SoftmaxBackward(Operator[SoftmaxParam]):
    """The gradient of `SoftmaxForward`: `grad = dst * (diff - sum(dst * diff, axis))`.

    Inputs:

    - `dst`: the forward pass's output; float32, float16 or bfloat16.
    - `diff`: its gradient, with the same shape and dtype.

    Outputs:

    - `grad`: the gradient of the forward pass's `src`, like `dst`.

    Parameters of `create_operator`:

    - `axis=-1`: that of the forward pass.

    Raises:
        ArgumentError: The shapes differ, or have no such axis.
        ArgumentTypeError: An argument is missing or unknown, or has the wrong dtype.
    """

    Param = SoftmaxParam
    forward = SoftmaxForward
    inputs = ("dst", "diff")
    outputs = ("grad",)

    @classmethod
    def deduce(cls, param: SoftmaxParam, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduced:
        grad = _same_shape(param, layouts, "dst")
        require_like(layouts, "diff", grad, "that of dst")
        return {"grad": grad}
