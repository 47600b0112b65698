"""The host's side of pixels.cuh, and how wide a pixel's loads and stores can be."""

from dataclasses import dataclass

from ...handle.layout import Shape, TensorLayout
from ...opr.conv.conv_bias_param import Format
from ..toolkit.divisor import divisor_fields

WORD_BYTES = 16


def pair(sizes: Shape) -> dict[str, int]:
    return dict(zip("hw", sizes, strict=True))


@dataclass(frozen=True)
class PixelWalk:
    """The pixels that a kernel's tiles run over."""

    height: int
    width: int
    pixels: int

    def fields(self) -> dict[str, object]:
        return {"height": divisor_fields(self.height), "width": divisor_fields(self.width), "pixels": self.pixels}


def widest_run(layout: TensorLayout, length: int, most_bytes: int) -> int:
    """How many of each `length` elements along the last axis can move in one aligned load or store."""
    size = layout.dtype.itemsize
    run = most_bytes // size
    while run > 1 and (length % run or not layout.has_aligned_rows(run * size)):
        run //= 2
    return run


def widest_piece(layout: TensorLayout, form: Format, channels: int, most_bytes: int) -> int:
    """The same for a group's `channels` in an image of this format."""
    if form.lanes > 1:
        return widest_run(layout, channels, min(most_bytes, form.lanes * layout.dtype.itemsize))
    return widest_run(form.in_blocks(layout).permute(0, 4, 2, 3, 1), channels, most_bytes)
