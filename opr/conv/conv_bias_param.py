"""ConvBiasForward's settings, and where each format keeps its axes."""

from dataclasses import dataclass
from enum import Enum
from types import MappingProxyType
from typing import TypeVar

from ...handle.layout import Shape, TensorLayout
from ...handle.tensor import Tensor
from ..core.param import Param

View = TypeVar("View", Tensor, TensorLayout)

MAX_EXTENT = 1 << 30
"""Of a padded image's side, a stride or a dilation. It keeps coordinates within 32 bits."""


class NonlineMode(Enum):
    IDENTITY = 0
    RELU = 1
    SIGMOID = 2
    H_SWISH = 3


class ConvMode(Enum):
    CROSS_CORRELATION = 0
    CONVOLUTION = 1


class Sparse(Enum):
    DENSE = 0
    GROUP = 1


class ComputeMode(Enum):
    DEFAULT = 0
    FLOAT32 = 1


class Format(Enum):
    """Its name spells the axes of an image; those of a filter follow with N as OC and C as IC."""

    NCHW = 0
    NHWC = 1
    NCHW4 = 3
    NCHW32 = 5
    CHWN4 = 15

    @property
    def lanes(self) -> int:
        """The channels that share the last axis of a packed format, else 1."""
        return int(self.name[4:] or 1)

    @property
    def ndim(self) -> int:
        return 4 if self.lanes == 1 else 5

    def __str__(self) -> str:
        return self.name

    def axes(self, outer: str, channels: str, height: str, width: str) -> str:
        """The shape in words, for messages."""
        words = {"N": outer, "C": channels if self.lanes == 1 else f"{channels}/{self.lanes}", "H": height, "W": width}
        return ", ".join([*(words[letter] for letter in self.name[:4]), str(self.lanes)][: self.ndim])

    def shape(self, outer: int, channels: int, height: int, width: int) -> Shape:
        sizes = {"N": outer, "C": channels // self.lanes, "H": height, "W": width}
        return (*(sizes[letter] for letter in self.name[:4]), self.lanes)[: self.ndim]

    def in_blocks(self, x: View, groups: int = 0) -> View:
        """As [N, C / lanes, H, W, lanes], after the `groups` leading axes."""
        x = x if self.lanes > 1 else x.reshape(*x.shape, 1)
        return x.permute(*range(groups), *(groups + self.name.index(letter) for letter in "NCHW"), groups + 4)


@dataclass(frozen=True)
class ConvBiasParam(Param):
    aliases = MappingProxyType({"nonlineMode": "nonline_mode"})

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

    def check(self) -> None:
        self.require_range("pad_h pad_w", 0, MAX_EXTENT)
        self.require_range("stride_h stride_w dilate_h dilate_w", 1, MAX_EXTENT)

    @property
    def pad(self) -> Shape:
        return self.pad_h, self.pad_w

    @property
    def stride(self) -> Shape:
        return self.stride_h, self.stride_w

    @property
    def dilation(self) -> Shape:
        return self.dilate_h, self.dilate_w

    def filter_in_blocks(self, filter: View) -> View:
        """As [G, OC / G, IC / G / lanes, FH, FW, lanes]."""
        return self.format.in_blocks(filter if self.sparse is Sparse.GROUP else filter.reshape(1, *filter.shape), 1)
