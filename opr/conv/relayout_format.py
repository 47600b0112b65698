"""RelayoutFormat: between the tensor formats of convolution."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

from ...handle.dtype import QUANTIZED_BYTES, DType
from ...handle.errors import ArgumentError
from ...handle.layout import Shape, TensorLayout, ceil_div, round_up
from ..core.operator import Deduced, Operator, register_operator
from ..core.param import Param
from ..core.rules import Layouts, require


class RelayoutMode(Enum):
    NCHW4_CHWN4 = 15
    CHWN4_NCHW4 = 16
    NCHW_NCHW4 = 24
    NCHW4_NCHW = 25
    NCHW_NCHW4_WEIGHT = 26
    NCHW_NHWC = 29
    NHWC_NCHW = 30


PERMUTATIONS = {
    RelayoutMode.NCHW4_CHWN4: (1, 2, 3, 0, 4),
    RelayoutMode.CHWN4_NCHW4: (3, 0, 1, 2, 4),
    RelayoutMode.NCHW_NHWC: (0, 2, 3, 1),
    RelayoutMode.NHWC_NCHW: (0, 3, 1, 2),
}
"""The modes that only reorder axes."""


@dataclass(frozen=True)
class RelayoutFormatParam(Param):
    mode: RelayoutMode
    oc: int = 0
    """For NCHW4_NCHW, the channels to keep; 0 keeps all."""
    group: int = 1
    """For NCHW_NCHW4 and NCHW4_NCHW, the groups of channels, each of which is padded by itself."""

    def check(self) -> None:
        self.require_range("oc", 0)
        self.require_range("group", 1)


def _converted_shape(param: RelayoutFormatParam, layouts: Layouts) -> Shape:
    shape, source = layouts["src"].shape, param.mode.name.split("_")[0]
    if param.mode is RelayoutMode.NCHW_NCHW4_WEIGHT:
        require(len(shape) in (4, 5), layouts, "src", "it must be [OC, IC, FH, FW], with or without groups before")
        *groups, outputs, inputs, height, width = shape
        return (*groups, round_up(outputs, 4), ceil_div(inputs, 4), height, width, 4)
    fits = len(shape) == len(source) and (len(shape) == 4 or shape[4] == 4)
    require(fits, layouts, "src", f"{param.mode.name} needs it as [{', '.join(source)}]")
    if param.mode in PERMUTATIONS:
        return tuple(shape[axis] for axis in PERMUTATIONS[param.mode])

    batch, depth, height, width = shape[:4]
    require(depth % param.group == 0, layouts, "src", f"its second axis must be a multiple of group, {param.group}")
    if param.mode is RelayoutMode.NCHW_NCHW4:
        return batch, param.group * ceil_div(depth // param.group, 4), height, width, 4
    if param.oc > 4 * depth or param.oc % param.group:
        raise ArgumentError(f"oc is {param.oc}; it must be a multiple of group, {param.group}, up to src's {4 * depth}")
    return batch, param.oc or 4 * depth, height, width


@register_operator
class RelayoutFormat(Operator[RelayoutFormatParam]):
    """Copies `src` to another format, with real zeros in any padding. A quantised integer `dst` may have another
    scale, and one of bytes another zero point and sign."""

    Param = RelayoutFormatParam
    inputs = ("src",)
    outputs = ("dst",)
    has_zero_points = True

    @classmethod
    def deduce(cls, param: RelayoutFormatParam, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduced:
        dtype = layouts["src"].dtype
        wanted = output_dtypes.get("dst", dtype)
        is_rescaled = {wanted.name, dtype.name} <= {*QUANTIZED_BYTES} or wanted.name == dtype.name == "qint32"
        return {"dst": TensorLayout(_converted_shape(param, layouts), wanted if is_rescaled else dtype)}
