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
from ..pixels import WORD_BYTES, PixelWalk, pair
from .filter import PackedFilter, Packing
from .folding import UNFOLDED, folding_constants
from .problem import dst_piece, padding_word, trades_rows
from .tap_sums import TapSums

_WIDEST_FOLDED_PIXEL = 64
MOST_STRIP_BYTES = 8 << 10
_MOST_SHARING_TAPS = 7
_CUT_STRIP_WORDS = 4


@dataclass(frozen=True)
class Window:
    """The convolution that TMA's im2col mode walks."""

    channels: int
    """In bytes."""
    taps: Shape
    pad: Shape
    pad_end: Shape
    stride: Shape
    dilation: Shape
    in_strips: bool = False
    """Pixels are single words and a row of taps is their channels, so a run of the image is a tile as it stands."""

    @property
    def upper_corner(self) -> Shape:
        return tuple(p - (n - 1) * d for p, n, d in zip(self.pad_end, self.taps, self.dilation, strict=True))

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


class Operands:
    """TMA needs pixels of 16 bytes, and a few channels would leave the products mostly zeros. So such an image is
    folded: each stride's worth of padded pixels becomes one, and a whole row of taps is read as that pixel's channels.

    Floats may be infinite, so none may meet a zero weight that is no part of its sum. They are folded only along rows,
    and TMA cuts each row of taps off where it ends. TMA is slow over such short rows, so where a row is four words, as
    for 7 taps of RGB at a stride of 2, floats are read in strips too. The copy then has a plane for each row of a
    stride, and all those again with the words cut short. A row of taps takes its last word from there.
    """

    def __init__(self, args: Args[ConvBiasParam]) -> None:
        param, shape, dtype = args.param, args.problem, args.layouts["src"].dtype
        fold, input_bytes = (param.stride_h if dtype.is_quantized else 1, param.stride_w), shape.inputs * dtype.itemsize
        self._args, self._shape, folded_bytes = args, shape, input_bytes * math.prod(fold)
        is_narrow = shape.groups == 1 and input_bytes < WORD_BYTES and folded_bytes <= _WIDEST_FOLDED_PIXEL
        self._is_folded = is_narrow and param.dilation == (1, 1)
        self._fold = fold if self._is_folded else UNFOLDED
        staged: Shape
        self._row_planes, self._last_elements = 1, 0
        if self._is_folded:
            (rows, columns), down = map(ceil_div, shape.taps, fold), param.stride_h // fold[0]
            pixel_bytes, width = round_up(folded_bytes, WORD_BYTES), shape.result[1] + columns - 1
            whole, rest = (columns, 0) if dtype.is_quantized else divmod(shape.taps[1], fold[1])
            strip_rows = shape.result[0] + ceil_div(rows, down) - 1
            is_cut = not dtype.is_quantized and columns == _CUT_STRIP_WORDS and down <= 2
            in_strips = pixel_bytes == WORD_BYTES and (dtype.is_quantized or is_cut)
            in_strips = in_strips and shape.batch * strip_rows * width <= MAX_EXTENT
            if in_strips and is_cut:
                self._row_planes, self._last_elements = down, (rest or fold[1]) * shape.inputs
            staged = (strip_rows if in_strips else (shape.result[0] - 1) * down + rows, width, pixel_bytes)
            row_bytes = whole * pixel_bytes + rest * input_bytes
            self.window = Window(row_bytes, (rows, 1), (0, 0), (0, 0), (down, 1), (1, 1), in_strips)
        else:
            self.window = Window(input_bytes, shape.taps, param.pad, param.pad_end, param.stride, param.dilation)
            pixel_bytes = round_up(input_bytes, self.window.step_bytes)
            staged = (*shape.image, round_up(shape.groups * input_bytes, WORD_BYTES))
        needs_copy = self._is_folded or not _tma_can_read(args.layouts["src"])
        self._copies = 2 if self._last_elements else 1
        self.staged = TensorLayout((self._copies * self._row_planes * shape.batch * needs_copy, *staged), uint8)
        """The copy of src; empty if TMA reads src itself."""
        self.staging_bytes = self.staged.nbytes + self.window.in_strips * MOST_STRIP_BYTES
        """The last strips run past the copy, into bytes whose products are dropped."""
        self.channel_run = 4 * WORD_BYTES // dtype.itemsize
        """The packed filter's output channels are permuted within runs of this many."""
        self.is_quantized = dtype.is_quantized
        self.dst_piece = dst_piece(args, shape.outputs)
        self.trades_rows = trades_rows(args, self.dst_piece)
        packing = Packing(
            rows_a_group=round_up(shape.outputs, self.channel_run),
            rows_of_taps=self.window.taps[0],
            words_a_row_of_taps=self.window.steps * self.window.step_bytes // self.window.taps[0] // WORD_BYTES,
            words_a_tap=pixel_bytes // WORD_BYTES,
            fold=self._fold,
            few_channels=shape.inputs * self._is_folded,
            column_run=self.channel_run // 4,
        )
        self.filter = PackedFilter(args, packing, TapSums(args, not self._is_folded, self.channel_run))

    def load_stage_kernel(self) -> Kernel:
        constants = folding_constants(self._fold, self._shape.inputs * self._is_folded)
        constants |= {"ROW_PLANES": self._row_planes, "LAST_ELEMENTS": self._last_elements}
        path, size = Path(__file__).with_suffix(".cuh"), self._args.layouts["src"].dtype.itemsize
        return self._args.cuda.load_kernel(path, "conv_stage_image", **constants, ELEMENT_BYTES=size)

    def stage(self, kernel: Kernel, src: Tensor, staged: Tensor) -> Launch:
        words = self.staged.size // (WORD_BYTES * self._copies)
        return kernel.bind(
            grid_for(words, self._args.cuda.gpu),
            THREADS,
            starts_early=True,
            src=src,
            staged=staged,
            words=words,
            batch=self._shape.batch,
            channels=src.shape[3],
            image=pair(self._shape.image),
            pad=pair(self._args.param.pad if self._is_folded else (0, 0)),
            extent=pair(self.staged.shape[1:3]),
            padding=padding_word(self._args.layouts),
        )

    @property
    def plane_words(self) -> int:
        return self._shape.batch * self.staged.shape[1] * self.staged.shape[2] if self._last_elements else 0

    def walk(self, shares_rows: bool) -> PixelWalk:
        (height, width), shape = self._shape.result, self._shape
        if self.window.in_strips:
            rows, columns = self.staged.shape[1:3]
            return PixelWalk(rows, columns, ((shape.batch - 1) * rows + height - 1) * columns + width)
        if shares_rows:
            # One row's padding on the left also serves as that on the right of the row before.
            width = shape.image[1] + max(self.window.pad[1], self.window.pad_end[1])
        return PixelWalk(height, width, shape.batch * height * width)

    @property
    def may_share_rows(self) -> bool:
        """Whether each tap of a row sees the pixels of the tap before, one further on."""
        taps, window = self.window.taps[1], self.window
        is_dense = window.stride[1] == window.dilation[1] == 1 and min(window.pad[1], window.pad_end[1]) < taps
        return is_dense and 1 < taps <= _MOST_SHARING_TAPS and self.walk(shares_rows=True).pixels <= MAX_EXTENT

    def image_map(self, src: Tensor, staged: Tensor, pixels: int, shares_rows: bool) -> TensorMap | None:
        if self.window.in_strips:
            return None
        image, window = staged if self.staged.size else src, self.window
        (batch, height, width, channels), size = image.shape, image.dtype.itemsize
        channels *= size
        if self._is_folded:
            # Neighbouring pixels overlap.
            width, channels = self._shape.result[1], window.channels
        lower, upper = [-pad for pad in window.pad[::-1]], window.upper_corner[::-1]
        if shares_rows:
            upper = (max(window.pad_end[1] - window.pad[1], 0), upper[1])
        sizes, strides = (channels, width, height, batch), [step * size for step in image.strides[2::-1]]
        return encode_im2col(image.ptr, sizes, strides, lower, upper, window.stride[::-1], window.step_bytes, pixels)


def _tma_can_read(image: TensorLayout) -> bool:
    steps = (step * image.dtype.itemsize for step in image.strides[:3])
    return all(0 < step < 1 << 40 and step % WORD_BYTES == 0 for step in steps) and image.has_aligned_rows(WORD_BYTES)
