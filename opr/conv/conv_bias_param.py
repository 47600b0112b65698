"""ConvBiasForward's settings, and where each format keeps its axes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from types import MappingProxyType
from typing import TYPE_CHECKING, TypeVar

from ...handle.dtype import DType, QuantizedS8, to_float32
from ...handle.errors import ArgumentError
from ...handle.layout import Shape, TensorLayout
from ...handle.tensor import Tensor
from ..core.param import Param

View = TypeVar("View", Tensor, TensorLayout)

MAX_EXTENT = 1 << 30
"""The limit on a padded image's side, a stride or a dilation. It keeps coordinates within 32 bits."""


class NonlineMode(Enum):
    """The activation that `ConvBiasForward` applies last.

    Attributes:
        IDENTITY: No activation.
        RELU: `max(x, 0)`.
        SIGMOID: `1 / (1 + exp(-x))`.
        H_SWISH: Hard swish, `x * min(max(x + 3, 0), 6) / 6`.
        RELU6: `min(max(x, 0), 6)`.
        SILU: `x * sigmoid(x)`.
        GELU: The exact form, with erf, and not the tanh approximation.
    """

    IDENTITY = 0
    RELU = 1
    SIGMOID = 2
    H_SWISH = 3
    RELU6 = 4
    SILU = 5
    GELU = 6


class ConvMode(Enum):
    """Whether a convolution flips its filter.

    Attributes:
        CROSS_CORRELATION: The filter is applied as it is stored, as in `torch.nn.Conv2d`.
        CONVOLUTION: It is reversed along its height and width.
    """

    CROSS_CORRELATION = 0
    CONVOLUTION = 1


class Sparse(Enum):
    """Whether a convolution has groups.

    Attributes:
        DENSE: Every output channel reads every input channel.
        GROUP: The filter has a further first axis, of groups. A depthwise convolution has one for each input channel.
    """

    DENSE = 0
    GROUP = 1


class ComputeMode(Enum):
    """MegDNN's choice of a convolution's accumulator. Here floats are summed in float32 under both.

    Attributes:
        DEFAULT: Sums in float32.
        FLOAT32: The same.
    """

    DEFAULT = 0
    FLOAT32 = 1


class Format(Enum):
    """The order of the axes in convolution and pooling.

    The shapes are those of an image. A filter has its output channels in place of N and its input channels in place of
    C, and a per-channel bias has 1 for N, H and W.

    Attributes:
        NCHW: `[N, C, H, W]`.
        NHWC: `[N, H, W, C]`.
        NCHW4: `[N, C / 4, H, W, 4]`.
        NCHW32: `[N, C / 32, H, W, 32]`.
        CHWN4: `[C / 4, H, W, N, 4]`.
    """

    NCHW = 0
    NHWC = 1
    NCHW4 = 3
    NCHW32 = 5
    CHWN4 = 15

    @property
    def lanes(self) -> int:
        """The channels that a blocked format keeps in its last axis, 4 or 32; 1 for NCHW and NHWC."""
        return int(self.name[4:] or 1)

    @property
    def ndim(self) -> int:
        """The number of axes of an image: 5 in a blocked format, else 4."""
        return 4 if self.lanes == 1 else 5

    def __str__(self) -> str:
        return self.name

    def axes(self, outer: str, channels: str, height: str, width: str) -> str:
        """The shape in words, for messages, from names for N, C, H and W."""
        words = {"N": outer, "C": channels if self.lanes == 1 else f"{channels}/{self.lanes}", "H": height, "W": width}
        return ", ".join([*(words[letter] for letter in self.name[:4]), str(self.lanes)][: self.ndim])

    def shape(self, outer: int, channels: int, height: int, width: int) -> Shape:
        """The shape of a tensor with these N, C, H and W. `channels` must be a multiple of `lanes`."""
        sizes = {"N": outer, "C": channels // self.lanes, "H": height, "W": width}
        return (*(sizes[letter] for letter in self.name[:4]), self.lanes)[: self.ndim]

    def in_blocks(self, x: View, groups: int = 0) -> View:
        """A view of a tensor or layout in this format as `[N, C / lanes, H, W, lanes]`, after `groups` leading axes."""
        x = x if self.lanes > 1 else x.reshape(*x.shape, 1)
        return x.permute(*range(groups), *(groups + self.name.index(letter) for letter in "NCHW"), groups + 4)


@dataclass(frozen=True)
class WindowParam(Param):
    """Of an operator that slides a window over padded images. A subclass gives the other fields their positions."""

    if TYPE_CHECKING:  # a field declared here would come first in every subclass

        def __getattr__(self, name: str) -> int: ...

    pad_bottom: int | None = field(default=None, kw_only=True)
    """None is the same as `pad_h`."""
    pad_right: int | None = field(default=None, kw_only=True)
    """None is the same as `pad_w`."""

    def check(self) -> None:
        self.require_range("pad_h pad_w pad_bottom pad_right", 0, MAX_EXTENT)
        self.require_range("stride_h stride_w", 1, MAX_EXTENT)

    @property
    def pad(self) -> Shape:
        """At the top and on the left."""
        return self.pad_h, self.pad_w

    @property
    def pad_end(self) -> Shape:
        """At the bottom and on the right."""
        bottom, right = self.pad_bottom, self.pad_right
        return self.pad_h if bottom is None else bottom, self.pad_w if right is None else right

    @property
    def stride(self) -> Shape:
        return self.stride_h, self.stride_w

    def padded(self, image: Sequence[int]) -> Shape:
        return tuple(map(sum, zip(image, self.pad, self.pad_end, strict=True)))


@dataclass(frozen=True)
class ConvBiasParam(WindowParam):
    aliases = MappingProxyType({"nonlineMode": "nonline_mode"})
    quantisation_fields = ("inner_scale", "inner_zero_point")

    nonline_mode: NonlineMode = NonlineMode.IDENTITY
    mode: ConvMode = ConvMode.CROSS_CORRELATION
    sparse: Sparse = Sparse.DENSE
    format: Format = Format.NCHW
    pad_h: int = 0
    pad_w: int = 0
    stride_h: int = 1
    stride_w: int = 1
    dilate_h: int = 1
    dilate_w: int = 1
    compute_mode: ComputeMode = ComputeMode.DEFAULT
    """Floats are summed in float32 under both."""
    inner_scale: float | None = field(default=None, kw_only=True)
    """With it, the sum and its bias are first rounded and saturated as `QuantizedS8(inner_scale, inner_zero_point)`,
    as in a model where `z` or the nonlinearity is a node of its own."""
    inner_zero_point: int = field(default=0, kw_only=True)

    def check(self) -> None:
        super().check()
        if self.inner_scale is not None and not to_float32(self.inner_scale) > 0:
            raise ArgumentError(f"inner_scale is {self.inner_scale}; it must be positive in float32")
        if self.inner_scale is None and self.inner_zero_point:
            raise ArgumentError(f"inner_zero_point is {self.inner_zero_point}, so it needs inner_scale")
        self.require_range("inner_zero_point", -128, 127)
        self.require_range("dilate_h dilate_w", 1, MAX_EXTENT)

    @property
    def inner_dtype(self) -> DType | None:
        return None if self.inner_scale is None else QuantizedS8(self.inner_scale, self.inner_zero_point)

    @property
    def dilation(self) -> Shape:
        return self.dilate_h, self.dilate_w

    def filter_in_blocks(self, filter: View) -> View:
        """As [G, OC / G, IC / G / lanes, FH, FW, lanes]."""
        return self.format.in_blocks(filter if self.sparse is Sparse.GROUP else filter.reshape(1, *filter.shape), 1)
