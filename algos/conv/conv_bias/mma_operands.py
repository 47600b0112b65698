"""How the mma kernel sees a convolution, and the copies of its operands that cp.async can read."""

import math
from pathlib import Path

from ....handle.base import Launch
from ....handle.cuda.kernel import Kernel
from ....handle.cuda.nvrtc import Constant
from ....handle.layout import Shape, ceil_div
from ....handle.tensor import Tensor
from ....opr.conv.conv_bias_param import ConvBiasParam, ConvMode, Format
from ....opr.core.algorithm import Args
from ....opr.core.param import INT32_MAX
from ...toolkit.divisor import divisor_fields
from ...toolkit.strided import THREADS
from ..pixels import WORD_BYTES, PixelWalk, pair, widest_piece
from .filter import PackedFilter, Packing
from .folding import UNFOLDED, folding_constants
from .problem import dst_piece, padding_word, problem_constants, trades_rows
from .tap_sums import TapSums

MOST_BYTES = INT32_MAX * WORD_BYTES
"""Of an operand, as the kernel counts its words in an int."""
NARROWEST_TILE = 32
_MOST_MERGED_INPUTS = 64


def _fold_of(args: Args[ConvBiasParam]) -> Shape:
    """The pixels that become one."""
    shape, stride, dtype = args.problem, args.param.stride, args.layouts["src"].dtype
    if shape.groups > 1 or shape.inputs * dtype.itemsize >= WORD_BYTES or args.param.dilation != (1, 1):
        return UNFOLDED
    if not dtype.is_quantized and any(taps % step for taps, step in zip(shape.taps, stride, strict=True)):
        return UNFOLDED
    words_a_tap = ceil_div(math.prod(stride) * shape.inputs * dtype.itemsize, WORD_BYTES)
    is_shorter = math.prod(map(ceil_div, shape.taps, stride)) * words_a_tap < math.prod(shape.taps)
    return stride if is_shorter else UNFOLDED


def _merged_groups(args: Args[ConvBiasParam]) -> int:
    """The groups that become one: as many as fit the narrowest tile, and if possible whole words of them."""
    shape = args.problem
    if shape.groups == 1 or not args.layouts["src"].dtype.is_quantized:
        return 1
    most = min(NARROWEST_TILE // shape.outputs, _MOST_MERGED_INPUTS // shape.inputs)
    counts = [count for count in range(most, 1, -1) if shape.groups % count == 0]
    return next((count for count in counts if count * shape.inputs % WORD_BYTES == 0), max(counts, default=1))


class MmaOperands:
    """The kernel copies words of 16 bytes, each of one pixel and one group. An image that has no such words is staged:
    copied, with each group's channels padded to whole words. The filter is packed as a matrix with a row for each
    output channel, unless it is one already.

    An image of few channels is folded, so that a stride's worth of padded pixels becomes one. Narrow groups are merged,
    under a block-diagonal filter. Either multiplies values that are no part of a sum by zero, so floats, which may be
    infinite, are never merged, and are folded only if the filter is whole strides.
    """

    def __init__(self, args: Args[ConvBiasParam]) -> None:
        self._args, shape, src = args, args.problem, args.layouts["src"]
        self._fold, self._merged = _fold_of(args), _merged_groups(args)
        self._is_folded, self._inputs = self._fold != UNFOLDED, shape.inputs * self._merged
        self.groups: int = shape.groups // self._merged
        self.outputs: int = shape.outputs * self._merged

        self.dst_piece = dst_piece(args, self.outputs)
        self.trades_rows = trades_rows(args, self.dst_piece)

        self._taps = tuple(map(ceil_div, shape.taps, self._fold))
        self._words_a_tap = ceil_div(math.prod(self._fold) * self._inputs * src.dtype.itemsize, WORD_BYTES)
        self.words: int = math.prod(self._taps) * self._words_a_tap
        """Of one sum."""
        words = self._taps[1] * self._words_a_tap, self._words_a_tap
        folding = self._fold, self._inputs * self._is_folded
        packing = Packing(shape.outputs, self._taps[0], *words, *folding, self._merged, is_in_place=self._is_matrix())
        self.filter = PackedFilter(args, packing, TapSums(args, with_borders=False))

        folded_extent = (side + taps - 1 for side, taps in zip(shape.result, self._taps, strict=True))
        self._extent: Shape = tuple(folded_extent) if self._is_folded else shape.image
        self._pixels = shape.batch * math.prod(self._extent)
        has_words = self._src_piece(WORD_BYTES) * src.dtype.itemsize == WORD_BYTES
        self.needs_staging = not (has_words and 0 < src.nbytes <= MOST_BYTES)
        self.staged_bytes: int = self._pixels * self.groups * self._words_a_tap * WORD_BYTES * self.needs_staging

    def _is_matrix(self) -> bool:
        param, shape, filter = self._args.param, self._args.problem, self._args.layouts["filter"]
        is_in_order = shape.taps == (1, 1) or (param.format is Format.NHWC and param.mode is ConvMode.CROSS_CORRELATION)
        has_no_zeros = self._merged == 1 and shape.inputs * filter.dtype.itemsize % WORD_BYTES == 0
        return is_in_order and has_no_zeros and filter.is_contiguous() and filter.alignment >= WORD_BYTES

    def gather_constants(self, gathers: bool) -> dict[str, Constant]:
        """Those of mma_gather.cuh. A kernel that does not gather gets the same for every image."""
        folding = folding_constants(self._fold if gathers else UNFOLDED, self._inputs * (gathers and self._is_folded))
        return folding | {"SRC_PIECE": self._src_piece(4) if gathers else 1}

    def load_stage_kernel(self) -> Kernel:
        constants = problem_constants(self._args) | self.gather_constants(gathers=True)
        return self._args.cuda.load_kernel(Path(__file__).with_suffix(".cuh"), "conv_mma_stage_image", **constants)

    def stage(self, kernel: Kernel, src: Tensor, staged: int) -> Launch:
        return kernel.bind(
            ceil_div(self.staged_bytes // WORD_BYTES, THREADS),
            THREADS,
            starts_early=True,
            source=self._source(src),
            staged=staged,
            walk=PixelWalk(self._extent[0], self._extent[1], self._pixels).fields(),
            words_a_pixel=divisor_fields(self.groups * self._words_a_tap),
            words_a_tap=divisor_fields(self._words_a_tap),
            pixels=divisor_fields(self._pixels),
        )

    def fields(self, src: Tensor, staged: int, filter: int) -> dict[str, object]:
        """The kernel's `Operands`."""
        param, names = self._args.param, ("batch", "row", "column", "pair", "word")
        return {
            "filter": filter,
            "image": staged if self.needs_staging else src,
            "strides": {name: words % (1 << 32) for name, words in zip(names, self._word_strides(), strict=True)},
            "source": self._source(src),
            "extent": pair(self._extent),
            "pad": pair((0, 0) if self._is_folded else param.pad),
            "stride": pair((1, 1) if self._is_folded else param.stride),
            "dilation": pair(param.dilation),
            "taps_a_row": divisor_fields(self._taps[1]),
            "words_a_tap": divisor_fields(self._words_a_tap),
            "words": self.words,
        }

    def _src_piece(self, most_bytes: int) -> int:
        return widest_piece(self._args.layouts["src"], self._args.param.format, self._inputs, most_bytes)

    def _source(self, src: Tensor) -> dict[str, object]:
        param = self._args.param
        return {
            "src": param.format.in_blocks(src),
            "image": pair(self._args.problem.image),
            "pad": pair(param.pad if self._is_folded else (0, 0)),
            "inputs": self._inputs,
            "padding": padding_word(self._args.layouts),
        }

    def _word_strides(self) -> Shape:
        form, src = self._args.param.format, self._args.layouts["src"]
        if self.needs_staging:
            column, word = (self.groups * self._words_a_tap, 1) if form.lanes == 1 else (1, self._pixels)
            return math.prod(self._extent) * column, self._extent[1] * column, column, 2 * word, word
        batch, block, row, column, _ = (step * src.dtype.itemsize // WORD_BYTES for step in form.in_blocks(src).strides)
        return batch, row, column, 2 if form.lanes == 1 else block, 1
