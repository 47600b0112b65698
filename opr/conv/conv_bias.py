"""ConvBiasForward: `dst = nonlinearity(conv(src, filter) + bias + z)`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

from ...handle.dtype import FLOAT_NAMES, FLOATS, QUANTIZED_BYTES, DType, QuantizedS32, float32, to_float32
from ...handle.errors import ArgumentError
from ...handle.layout import MAX_NDIM, Shape, TensorLayout
from ...handle.symbols import example, maximum
from ..core.algorithm import Tensors
from ..core.operator import Deduced, Deduction, Operator, register_operator
from ..core.param import INT32_MAX
from ..core.rules import Layouts, require, require_dtype, require_kind, require_shape
from .conv_bias_param import MAX_EXTENT, ConvBiasParam, NonlineMode, Sparse

# A few roundings of float32, so that a product taken in float64 also passes.
_SCALE_TOLERANCE = 1e-6
_STEEPEST = 1.5  # slope of a nonlinearity


@dataclass(frozen=True)
class ConvShape:
    """The sizes of a checked convolution, in any format: `args.problem` of `ConvBiasForward`.

    Attributes:
        batch: The number of images.
        groups: The number of groups; 1 for a dense convolution.
        inputs: The input channels of one group.
        outputs: The output channels of one group.
        image: The height and width of `src`, without padding.
        taps: The height and width of the filter, without dilation.
        result: The height and width of `dst`.
    """

    batch: int
    groups: int
    inputs: int
    outputs: int
    image: Shape
    taps: Shape
    result: Shape

    @property
    def channels(self) -> int:
        """The output channels of all groups together."""
        return self.groups * self.outputs

    @property
    def terms(self) -> int:
        """The number of products that are summed for one element of `dst`."""
        return self.inputs * math.prod(self.taps)

    @property
    def pixels(self) -> int:
        """The number of pixels of `dst`, over the whole batch."""
        return self.batch * math.prod(self.result)


def conv_shape(param: ConvBiasParam, layouts: Layouts) -> ConvShape:
    """Check and measure `src` and `filter`."""
    form, is_grouped = param.format, param.sparse is Sparse.GROUP
    filter_axes = f"G, {form.axes('OC/G', 'IC/G', 'FH', 'FW')}" if is_grouped else form.axes("OC", "IC", "FH", "FW")
    for name, ndim, rule in (
        ("src", form.ndim, f"in {form} it must be [{form.axes(*'NCHW')}]"),
        ("filter", form.ndim + is_grouped, f"in {form}, with sparse={param.sparse.name}, it must be [{filter_axes}]"),
    ):
        shape = layouts[name].shape
        require(len(shape) == ndim and form.lanes in (1, shape[-1]), layouts, name, rule)
    require(0 < layouts["filter"].size <= INT32_MAX, layouts, "filter", f"it must have from 1 to {INT32_MAX} elements")
    batch, blocks, *image, lanes = form.in_blocks(layouts["src"]).shape
    groups, outputs, filter_blocks, *taps, _ = param.filter_in_blocks(layouts["filter"]).shape
    inputs = filter_blocks * lanes
    taken = f"{groups} groups of {inputs}" if is_grouped else inputs
    require(blocks == groups * filter_blocks, layouts, "src", f"it has {blocks * lanes} channels; filter takes {taken}")
    rule = f"its {groups * outputs} output channels must be a multiple of {lanes} in {form}"
    require(groups * outputs % lanes == 0, layouts, "filter", rule)

    padded = param.padded(image)
    reach = [(count - 1) * step + 1 for count, step in zip(taps, param.dilation, strict=True)]
    rule = f"dilated it covers {reach[0]}x{reach[1]}, more than the padded image's {padded[0]}x{padded[1]}"
    require(reach[0] <= padded[0] and reach[1] <= padded[1], layouts, "filter", rule)
    require(
        all(side <= MAX_EXTENT for side in padded), layouts, "src", f"padded, its sides must be at most {MAX_EXTENT}"
    )
    result = ((padded[0] - reach[0]) // param.stride_h + 1, (padded[1] - reach[1]) // param.stride_w + 1)
    return ConvShape(batch, groups, inputs, outputs, tuple(image), tuple(taps), result)


def sum_scale(layouts: Layouts) -> float:
    """The scale of a convolution's integer sum: that of `src` times that of `filter`, in float32.

    It leaves out `filter_scale`, and is 1 for floats.
    """
    return to_float32(layouts["src"].dtype.unit * layouts["filter"].dtype.unit)


def _is_same_scale(dtype: DType, scale: float) -> bool:
    return abs(dtype.unit - scale) <= _SCALE_TOLERANCE * maximum(dtype.unit, scale)


def stays_integer(param: ConvBiasParam, layouts: Layouts) -> bool:
    """Whether a convolution's `dst` is the int32 sum itself, and so must not pass through float32."""
    alike = (layouts[name].dtype for name in ("dst", "z") if name in layouts)
    return (
        all(dtype.name == "qint32" and _is_same_scale(dtype, sum_scale(layouts)) for dtype in alike)
        and param.nonline_mode in (NonlineMode.IDENTITY, NonlineMode.RELU)
        and "filter_scale" not in layouts
    )


def has_full_bias(param: ConvBiasParam, layouts: Layouts) -> bool:
    """Whether a convolution's bias has a value for each element of `dst`, and not one for each channel."""
    if "bias" not in layouts:
        return False
    batch, _, height, width, _ = param.format.in_blocks(layouts["bias"]).shape
    return (batch, height, width) != (1, 1, 1)


def _deduce_dtype(layouts: Layouts, wanted: DType | None) -> DType:
    source = layouts["src"].dtype
    if source in FLOATS:
        require_dtype(layouts, "filter bias z", source)
        require("filter_scale" not in layouts, layouts, "filter_scale", f"it is for a qint8 filter, not {source}")
        return source
    require_kind("src", layouts["src"], *QUANTIZED_BYTES, *FLOAT_NAMES)
    require_kind("filter", layouts["filter"], "qint8", why="as src is quantised and a filter is symmetric int8")
    rule = "a filter is symmetric, so its zero point must be 0"
    require(layouts["filter"].dtype.zero_point == 0, layouts, "filter", rule)
    require_dtype(layouts, "filter_scale", float32)
    unit, factors = sum_scale(layouts), f"src's {source} times filter's {layouts['filter'].dtype}"
    if not float(np.finfo(np.float32).tiny) <= unit < math.inf:
        raise ArgumentError(f"the scale of {factors} is {unit}; it must be within float32's range")
    dtype = wanted or QuantizedS32(unit)
    require_kind("dst", dtype, *QUANTIZED_BYTES, "qint32", "float32", why="as src is quantised")
    why = f"as dst is {dtype}" + ("" if wanted else " (pass dst= for another dtype)")
    require_kind("z", layouts.get("z"), *(QUANTIZED_BYTES if dtype.name in QUANTIZED_BYTES else [dtype.name]), why=why)
    require_kind("bias", layouts.get("bias"), "float32" if dtype == float32 else "qint32", why=why)
    if "bias" in layouts and dtype != float32:
        rule = f"its scale must be {np.float32(example(unit))!s}, {factors}"
        require(_is_same_scale(layouts["bias"].dtype, unit), layouts, "bias", rule)
    return dtype


@register_operator
class ConvBiasForward(Operator[ConvBiasParam]):
    """2-D convolution fused with a bias, a residual and an activation, in floats or quantised 8-bit integers.

    It computes `dst = nonlinearity(conv(src, filter) + bias + z)`. A quantised element stands for
    `(stored - zero_point) * scale`, and padding for a real zero. Floats are summed in float32. The shapes below are
    those of NCHW; `Format` has the others. There is no backward pass.

    Inputs, in positional order:

    - `src`: `[N, IC, H, W]`; float32, float16, bfloat16, `QuantizedS8` or `Quantized8Asymm`.
    - `filter`: `[OC, IC, FH, FW]`, or `[G, OC / G, IC / G, FH, FW]` in G groups. It has the dtype of a float `src`, or
      else `QuantizedS8` with no zero point.
    - `bias` (optional): `[1, OC, 1, 1]` or the shape of `dst`. It has the dtype of a float `dst`, or else
      `QuantizedS32` with the scale of `src` times that of `filter`.
    - `z` (optional): the residual, with the shape and kind of dtype of `dst`. A quantised one has its own scale and
      zero point, and an 8-bit one either sign.
    - `filter_scale` (optional, by keyword): float32 `[OC]`, for per-channel quantisation. It multiplies the scales of
      the filter and of an int32 bias.
    - `preprocessed_filter` (optional, after `dst`): the result of `plan.preprocess`, in place of `filter`,
      `filter_scale` and a per-channel `bias`.

    Outputs:

    - `dst`: `[N, OC, OH, OW]`, which may be `z` itself. It has the dtype of a float `src`. From a quantised one it is
      `QuantizedS32`, unless it is given as `QuantizedS8`, `Quantized8Asymm` or float32.

    Parameters of `create_operator`:

    - `nonline_mode="IDENTITY"`: the activation, a `NonlineMode`.
    - `mode="CROSS_CORRELATION"`: a `ConvMode`.
    - `sparse="DENSE"`: `"GROUP"` makes it a grouped or depthwise convolution.
    - `format="NCHW"`: the `Format` of every tensor.
    - `pad_h=0`, `pad_w=0`: the padding at the top and on the left.
    - `pad_bottom=None`, `pad_right=None`: None is the same as `pad_h` and `pad_w`.
    - `stride_h=1`, `stride_w=1`, `dilate_h=1`, `dilate_w=1`.
    - `compute_mode="DEFAULT"`: a `ComputeMode`, which has no effect.
    - `inner_scale=None`, `inner_zero_point=0`: if given, the sum and its bias are rounded and saturated as
      `QuantizedS8(inner_scale, inner_zero_point)` before `z` is added, as in a model whose residual or activation is a
      node of its own. `dst` must then have 8 bits.

    Raises:
        ArgumentError: Shapes disagree, the filter does not fit in the padded image or has a zero point, the bias has
            the wrong scale, or a param or a value of `filter_scale` is out of range.
        ArgumentTypeError: An argument is missing or unknown, or the dtypes do not combine.
    """

    aliases = ("ConvBias",)
    Param = ConvBiasParam
    inputs = ("src", "filter", "bias", "z")
    keyword_inputs = ("filter_scale",)
    outputs = ("dst",)
    optional = ("bias", "z")
    in_place = (("dst", "z"),)
    preprocesses = has_zero_points = True
    fixed_axes = MappingProxyType({"filter": tuple(range(MAX_NDIM))})

    @classmethod
    def deduce(cls, param: ConvBiasParam, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduced:
        dtype, shape = _deduce_dtype(layouts, output_dtypes.get("dst")), conv_shape(param, layouts)
        if param.inner_scale is not None:
            require_kind("dst", dtype, *QUANTIZED_BYTES, why="as inner_scale is given")
        whole = param.format.shape(shape.batch, shape.channels, *shape.result)
        require_shape(layouts, "bias", "by channel, or that of dst", param.format.shape(1, shape.channels, 1, 1), whole)
        require_shape(layouts, "z", "that of dst", whole)
        require_shape(layouts, "filter_scale", "a value an output channel", (shape.channels,))
        return Deduction(shape, dst=TensorLayout(whole, dtype))

    @classmethod
    def constant_inputs(cls, param: ConvBiasParam, layouts: Layouts) -> tuple[str, ...]:
        names = ("filter", "filter_scale", *(() if has_full_bias(param, layouts) else ("bias",)))
        return tuple(name for name in names if name in layouts)

    @classmethod
    def steps_allowed(cls, param: ConvBiasParam, layouts: Layouts) -> int:
        """One of the inner steps, which may be coarser than those of dst."""
        slope = _STEEPEST if param.nonline_mode in (NonlineMode.H_SWISH, NonlineMode.SILU, NonlineMode.GELU) else 1
        return math.floor(min(slope * (param.inner_scale or 0) / layouts["dst"].dtype.unit, 254)) + 1

    @classmethod
    def sample_values(cls, param: ConvBiasParam, layouts: Layouts) -> Mapping[str, Any]:
        return {"filter_scale": np.ones(())}

    @classmethod
    def check_values(cls, param: ConvBiasParam, tensors: Tensors) -> None:
        # What a preprocessed filter holds has no address here, and was checked when that was made.
        if "filter_scale" in tensors and tensors["filter_scale"].ptr:
            scales = tensors["filter_scale"].numpy()
            for channel in np.flatnonzero(~((scales > 0) & np.isfinite(scales))):
                raise ArgumentError(f"filter_scale[{channel}] is {scales[channel]}; it must be positive and finite")
