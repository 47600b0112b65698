"""SoftmaxForward."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..handle.dtype import FLOATS, DType
from ..handle.layout import TensorLayout
from .operator import Deduced, Operator, register_operator
from .param import Param
from .rules import Layouts, require, require_dtype


@dataclass(frozen=True)
class SoftmaxParam(Param):
    axis: int = -1


@register_operator
class SoftmaxForward(Operator[SoftmaxParam]):
    """Softmax along one axis. A row that is all -inf gives zeros."""

    aliases = ("Softmax",)
    Param = SoftmaxParam
    inputs = ("src",)
    outputs = ("dst",)

    @classmethod
    def deduce(cls, param: SoftmaxParam, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduced:
        src = layouts["src"]
        require_dtype(layouts, "src", *FLOATS)
        require(-src.ndim <= param.axis < src.ndim, layouts, "src", f"it has no axis {param.axis}")
        return {"dst": TensorLayout(src.shape, src.dtype)}
