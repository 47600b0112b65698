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
    """The conversion that `RelayoutFormat` makes, named by its source and its target `Format`.

    Attributes:
        NCHW4_CHWN4: `[N, C / 4, H, W, 4]` to `[C / 4, H, W, N, 4]`.
        CHWN4_NCHW4: The reverse.
        NCHW_NCHW4: `[N, C, H, W]` to `[N, C / 4, H, W, 4]`, with each group's channels padded to a multiple of 4.
        NCHW4_NCHW: The reverse. The param `oc` drops the padding.
        NCHW_NCHW4_WEIGHT: A filter `[OC, IC, FH, FW]` to `[OC, IC / 4, FH, FW, 4]`, with both OC and IC padded to a
            multiple of 4. It may have a first axis of groups.
        NCHW_NHWC: `[N, C, H, W]` to `[N, H, W, C]`.
        NHWC_NCHW: The reverse.
    """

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
"""For each `RelayoutMode` that only reorders axes, the axes of `src` in the order of `dst`."""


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
    """Copies an image or a filter to another of convolution's formats.

    Inputs:

    - `src`: in the source format of `mode`, with any dtype.

    Outputs:

    - `dst`: in the target format, with real zeros in any padding. It has the dtype of `src`. A quantised integer one
      may be given another scale, and an 8-bit one another zero point and sign; the values are then requantised.

    Parameters of `create_operator`:

    - `mode` (required): a `RelayoutMode`, which gives the shapes.
    - `oc=0`: for `NCHW4_NCHW`, the channels to keep, over all groups; 0 keeps all.
    - `group=1`: for `NCHW_NCHW4` and `NCHW4_NCHW`, the groups of channels, each of which is padded by itself.

    Raises:
        ArgumentError: The shape of `src` does not match `mode`, `group` or `oc`.
        ArgumentTypeError: `mode` is missing, or `dst` has a dtype that the copy cannot give.
    """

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
