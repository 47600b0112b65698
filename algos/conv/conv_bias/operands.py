"""How the wgmma kernel sees a convolution, and the copies of its operands that TMA can read."""

import math
from dataclasses import dataclass
from pathlib import Path

from ....handle.base import Launch
from ....handle.cuda.kernel import Kernel
from ....handle.cuda.tensor_map import TensorMap, encode_im2col
from ....handle.dtype import uint8
from ....handle.layout import Shape, TensorLayout, ceil_div, round_up
from ....handle.tensor import Tensor
from ....opr.conv.conv_bias_param import MAX_EXTENT, ConvBiasParam
from ....opr.core.algorithm import Args
from ...toolkit.divisor import divisor_fields
from ...toolkit.strided import THREADS, grid_for
from .problem import as_correlation, pair

WORD_BYTES = 16
CHANNEL_RUN = 64
"""The packed filter's output channels are permuted within runs of this many."""
_WIDEST_FOLDED_PIXEL = 64
MOST_STRIP_BYTES = 8 << 10
_MOST_SHARING_TAPS = 7


@dataclass(frozen=True)
class Window:
    """The convolution that TMA's im2col mode walks."""

    channels: int
    taps: Shape
    pad: Shape
    stride: Shape
    dilation: Shape
    in_strips: bool = False
    """Pixels are single words and a row of taps is their channels, so a run of the image is a tile as it stands."""

    @property
    def upper_corner(self) -> Shape:
        return tuple(p - (n - 1) * d for p, n, d in zip(self.pad, self.taps, self.dilation, strict=True))

    @property
    def step_bytes(self) -> int:
        """The channels of one tap that the kernel takes at a time."""
        return 128 if round_up(self.channels, 64) % 128 == 0 else 64

    @property
    def steps_a_tap(self) -> int:
        return ceil_div(self.channels, self.step_bytes)

    @property
    def steps(self) -> int:
        return math.prod(self.taps) * self.steps_a_tap

    def fields(self) -> dict[str, object]:
        return {
            **{name: pair(getattr(self, name)) for name in ("pad", "stride", "dilation")},
            "taps_a_row": divisor_fields(self.taps[1]),
            "steps_a_tap": divisor_fields(self.steps_a_tap),
            "steps": self.steps,
        }


@dataclass(frozen=True)
class PixelWalk:
    """The pixels that the kernel's tiles run over."""

    height: int
    width: int
    pixels: int

    def fields(self) -> dict[str, object]:
        return {"height": divisor_fields(self.height), "width": divisor_fields(self.width), "pixels": self.pixels}


class Operands:
    """TMA needs pixels of 16 bytes, and a few channels would leave the products mostly zeros. So such an image is
    folded: each stride's worth of padded pixels becomes one, and a whole row of taps is read as that pixel's channels.

    The packed filter depends on neither the batch nor the image.
    """

    def __init__(self, args: Args[ConvBiasParam]) -> None:
        param, shape = args.param, args.problem
        self._args, self._shape, folded_bytes = args, shape, shape.inputs * math.prod(param.stride)
        is_narrow = shape.groups == 1 and shape.inputs < WORD_BYTES and folded_bytes <= _WIDEST_FOLDED_PIXEL
        self._is_folded = is_narrow and param.dilation == (1, 1)
        self._fold = param.stride if self._is_folded else (1, 1)
        staged: Shape
        if self._is_folded:
            rows, columns = map(ceil_div, shape.taps, self._fold)
            self._pixel_bytes = round_up(folded_bytes, WORD_BYTES)
            staged = (shape.result[0] + rows - 1, shape.result[1] + columns - 1, self._pixel_bytes)
            in_strips = self._pixel_bytes == WORD_BYTES and shape.batch * staged[0] * staged[1] <= MAX_EXTENT
            self.window = Window(columns * self._pixel_bytes, (rows, 1), (0, 0), (1, 1), (1, 1), in_strips)
        else:
            self.window = Window(shape.inputs, shape.taps, param.pad, param.stride, param.dilation)
            self._pixel_bytes = round_up(shape.inputs, self.window.step_bytes)
            staged = (*shape.image, round_up(shape.groups * shape.inputs, WORD_BYTES))
        needs_copy = self._is_folded or not _tma_can_read(args.layouts["src"])
        self.staged = TensorLayout((shape.batch * needs_copy, *staged), uint8)
        """The copy of src; empty if TMA reads src itself."""
        self.staging_bytes = self.staged.nbytes + self.window.in_strips * MOST_STRIP_BYTES
        """The last strips run past the copy, into bytes whose products are dropped."""
        rows = shape.groups * round_up(shape.outputs, CHANNEL_RUN)
        self.packed = TensorLayout((rows, self.window.steps * self.window.step_bytes), uint8)

    def load_kernels(self) -> tuple[Kernel, Kernel]:
        """Those for `pack` and `stage`."""
        path, handle, (rows, columns) = Path(__file__).with_suffix(".cuh"), self._args.cuda, self._fold
        constants = {"FOLD_H": rows, "FOLD_W": columns, "FEW_CHANNELS": self._shape.inputs * self._is_folded}
        pack, stage = (handle.load_kernel(path, f"conv_{job}", **constants) for job in ("pack_filter", "stage_image"))
        return pack, stage

    def pack(self, kernel: Kernel, filter: Tensor, packed: Tensor) -> Launch:
        shape = self._shape
        return kernel.bind(
            grid_for(self.packed.size // 4, self._args.cuda.gpu),
            THREADS,
            filter=as_correlation(self._args.param, filter),
            packed=packed,
            words=self.packed.size // 4,
            inputs=shape.inputs,
            outputs=shape.outputs,
            taps=pair(shape.taps),
            channel_bytes=self.packed.shape[1],
            row_bytes=self.packed.shape[1] // self.window.taps[0],
            pixel_bytes=self._pixel_bytes,
        )

    def stage(self, kernel: Kernel, src: Tensor, staged: Tensor) -> Launch:
        return kernel.bind(
            grid_for(self.staged.size // WORD_BYTES, self._args.cuda.gpu),
            THREADS,
            starts_early=True,
            src=src,
            staged=staged,
            words=self.staged.size // WORD_BYTES,
            channels=src.shape[3],
            image=pair(self._shape.image),
            pad=pair(self._args.param.pad if self._is_folded else (0, 0)),
            extent=pair(self.staged.shape[1:3]),
        )

    def walk(self, shares_rows: bool) -> PixelWalk:
        (height, width), shape = self._shape.result, self._shape
        if self.window.in_strips:
            batch, rows, columns, _ = self.staged.shape
            return PixelWalk(rows, columns, (batch * rows - self.window.taps[0]) * columns + width)
        if shares_rows:
            # One row's padding on the left also serves as that on the right of the row before.
            width = shape.image[1] + self.window.pad[1]
        return PixelWalk(height, width, shape.batch * height * width)

    @property
    def may_share_rows(self) -> bool:
        """Whether each tap of a row sees the pixels of the tap before, one further on."""
        taps, window = self.window.taps[1], self.window
        is_dense = window.stride[1] == window.dilation[1] == 1 and window.pad[1] < taps
        return is_dense and 1 < taps <= _MOST_SHARING_TAPS and self.walk(shares_rows=True).pixels <= MAX_EXTENT

    def image_map(self, src: Tensor, staged: Tensor, pixels: int, shares_rows: bool) -> TensorMap | None:
        if self.window.in_strips:
            return None
        image, window = staged if self.staged.size else src, self.window
        batch, height, width, channels = image.shape
        if self._is_folded:
            # Neighbouring pixels overlap.
            width, channels = self._shape.result[1], window.channels
        lower, upper = [-pad for pad in window.pad[::-1]], window.upper_corner[::-1]
        if shares_rows:
            upper = (0, upper[1])
        sizes, strides = (channels, width, height, batch), image.strides[2::-1]
        return encode_im2col(image.ptr, sizes, strides, lower, upper, window.stride[::-1], window.step_bytes, pixels)


def _tma_can_read(image: TensorLayout) -> bool:
    steps_fit = all(0 < step < 1 << 40 and step % WORD_BYTES == 0 for step in image.strides[:3])
    return steps_fit and image.has_aligned_rows(WORD_BYTES)
