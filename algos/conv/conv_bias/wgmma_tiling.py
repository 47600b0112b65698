"""Tile sizes for the wgmma kernel. Pure functions of the problem and the GPU."""

import math
from dataclasses import dataclass, replace

from ....handle.cuda.handle import Gpu
from ....handle.layout import ceil_div, round_up
from ....handle.symbols import cheapest_first, maximum, minimum
from ....opr.conv.conv_bias import ConvShape
from ..pixels import WORD_BYTES, PixelWalk
from .problem import TRADING_BYTES
from .wgmma_operands import MOST_STRIP_BYTES, Operands, Window

# The barriers and the channels' factors.
_SMALL_PARTS_BYTES = 3 << 10
_MOST_STAGES = 12
_MOST_CUT_STRIPS = 7
# One thread cannot issue small steps as fast as they are used.
MOST_LOADERS = 4
_IMAGE_BYTES_IN_FLIGHT = 72 << 10
# A model of the time, fitted on an H100. These are in one cycle:
_PRODUCTS_AN_SM, _OUTPUTS_AN_SM, _BYTES_FROM_L2 = 4096, 20, 5000
# and these are fixed costs, in cycles.
_PAIRING, _STAGE, _STAGE_IN_TURNS = 400, 110, 80
# Products of 64 channels take all the bandwidth of shared memory, which loads need too.
_NARROW_COST = 1.1
# In bytes. Turns hide the epilogue, which in floats is short, and a deeper filter would leave too short a ring.
_DEEPEST_FLOATS_IN_TURNS = 2048


@dataclass(frozen=True)
class Buffers:
    stages: int
    steps_a_stage: int
    filter_slots: int
    filter_stays: bool
    """The block's whole filter is loaded once, a slot a step. Otherwise each stage has its own slots."""
    shared_bytes: int


@dataclass(frozen=True)
class Tiling:
    consumers: int
    """Warpgroups, of 64 pixels for each row tile."""
    row_tiles: int
    channels: int
    cluster: int = 1
    """The blocks that share the loading of a tile of pixels."""
    shares_rows: bool = False
    """A row of taps reads one tile of pixels, which then runs over the padding too."""
    in_turns: bool = False
    """Each warpgroup has tiles of its own. That costs no more loads only if the filter stays."""
    is_exact: bool = False
    """Its epilogue is exact, and takes any dst. That is long, so it is unrolled only over small tiles."""

    @property
    def pixels(self) -> int:
        return 64 * self.row_tiles * (1 if self.in_turns else self.consumers)

    def __str__(self) -> str:
        notes = " in pairs" * (self.cluster == 2) + " sharing rows" * self.shares_rows + " exact" * self.is_exact
        return f"{self.pixels}x{self.channels}{' in turns' * self.in_turns}{notes}"

    def grid(self, shape: ConvShape, walk: PixelWalk, gpu: Gpu) -> tuple[int, int]:
        """A block keeps its channels, and takes every so many tiles of pixels."""
        columns = shape.groups * ceil_div(shape.outputs, self.channels)
        return columns, minimum(max(gpu.sm_count // columns, 1), ceil_div(walk.pixels, self.pixels))

    def box_pixels(self, window: Window) -> int:
        """What one block loads of a tile. A shared tile has one more swizzled kilobyte, for the later taps."""
        return self.pixels // self.cluster + self.shares_rows * 1024 // window.step_bytes

    def _stage(self, operands: Operands) -> tuple[int, int]:
        """Its steps, and its bytes of the image. The small steps of a strip share a stage, which spares barriers."""
        window = operands.window
        if window.in_strips and not operands.is_quantized:
            steps = max(n for n in range(1, _MOST_CUT_STRIPS + 1) if window.steps % n == 0)
            return steps, steps * (2 * self.pixels * WORD_BYTES + 128)
        if window.in_strips:
            steps = math.gcd(window.steps, 4)
            return steps, steps * (self.pixels * WORD_BYTES + 128)
        return window.taps[1] if self.shares_rows else 1, self.box_pixels(window) * self.cluster * window.step_bytes

    def trades_rows(self, operands: Operands) -> bool:
        return operands.trades_rows and not self.is_exact

    def buffers(self, operands: Operands, gpu: Gpu) -> Buffers:
        small_parts = _SMALL_PARTS_BYTES + self.trades_rows(operands) * 4 * self.consumers * TRADING_BYTES
        window, room = operands.window, gpu.shared_bytes - small_parts
        (steps, image), filter = self._stage(operands), self.channels * window.step_bytes
        stages = min(max(ceil_div(_IMAGE_BYTES_IN_FLIGHT, image), 3), _MOST_STAGES)
        if self.shares_rows:  # a shorter ring will do, if that lets the filter stay
            stages = min(stages, max((room - window.steps * filter) // image, 3))
        if self.in_turns and stages > MOST_LOADERS:
            stages -= stages % MOST_LOADERS
        slots = (room - stages * image) // filter
        if not (stays := window.steps <= slots):
            stages = min(room // (image + steps * filter), _MOST_STAGES)
            slots = stages * steps
        shared_bytes = round_up(stages * image, 1024) + slots * filter + small_parts
        return Buffers(stages, steps, slots, stays, shared_bytes)

    def fits(self, operands: Operands, gpu: Gpu) -> bool:
        window = operands.window
        if window.in_strips and self.pixels * WORD_BYTES + window.step_bytes > MOST_STRIP_BYTES:
            return False
        buffers = self.buffers(operands, gpu)
        return buffers.stages >= 3 and (buffers.filter_stays or not self.in_turns)

    def cycles(self, shape: ConvShape, operands: Operands, gpu: Gpu) -> float:
        window, walk = operands.window, operands.walk(self.shares_rows)
        (columns, rows), buffers = self.grid(shape, walk, gpu), self.buffers(operands, gpu)
        turns, depth = ceil_div(ceil_div(walk.pixels, self.pixels), rows), window.steps * window.step_bytes
        stages = turns * window.steps // buffers.steps_a_stage
        image = stages * self._stage(operands)[1]
        filter = (1 if buffers.filter_stays else turns) * self.channels * depth
        from_l2 = (image / self.cluster + filter) * minimum(columns * rows, gpu.sm_count)
        loading = from_l2 / _BYTES_FROM_L2
        multiplying = turns * self.pixels * self.channels * depth / _PRODUCTS_AN_SM
        multiplying *= _NARROW_COST if self.channels == 64 and not self.in_turns else 1
        writing = self.pixels * self.channels / _OUTPUTS_AN_SM
        hidden = minimum((turns - 1) * writing, multiplying) * self.in_turns
        a_stage = _STAGE - (_STAGE - _STAGE_IN_TURNS) * (hidden > 0)
        computing = multiplying + turns * writing - hidden + stages * a_stage
        # Neither hides the other fully, least of all behind a short ring.
        exposed = minimum(computing, loading) / (2 * buffers.stages - 2)
        return ceil_div(columns, gpu.sm_count) * (maximum(computing, loading) + exposed + _PAIRING * (self.cluster - 1))


_EXACT = (Tiling(2, 1, 64, is_exact=True), Tiling(1, 1, 64, is_exact=True))
_QUICK = (
    *(Tiling(2, 1, 256), Tiling(2, 2, 128), Tiling(3, 1, 128), Tiling(2, 1, 128)),
    *(Tiling(3, 2, 64), Tiling(2, 2, 64), Tiling(3, 1, 64), Tiling(2, 1, 64), Tiling(1, 1, 64)),
)
_IN_TURNS = tuple(Tiling(*each, in_turns=True) for each in ((3, 1, 128), (3, 2, 64), (3, 1, 64)))
# Only for the layers whose channels they divide, and the usual widths do not.
_ODD = (Tiling(2, 1, 192), Tiling(2, 2, 160), Tiling(2, 1, 160))


def tilings(shape: ConvShape, operands: Operands, may_be_quick: bool, gpu: Gpu) -> list[Tiling]:
    """The best guess first."""
    widest, window = 2 * round_up(shape.outputs, 64) * may_be_quick, operands.window
    quick = [each for each in _QUICK if each.channels < widest]
    may_pair = ceil_div(shape.outputs, 128) % 2 == 0 and not window.in_strips
    paired = [replace(each, cluster=2) for each in quick if may_pair and each.channels == 128]
    if may_be_quick and shape.outputs % 128:
        quick += [x for x in _ODD if x.channels % operands.channel_run == 0 == shape.outputs % x.channels]
    if operands.is_quantized or window.steps * window.step_bytes <= _DEEPEST_FLOATS_IN_TURNS:
        quick += [each for each in _IN_TURNS if each.channels < widest]
    sharing = [replace(each, shares_rows=True) for each in quick if operands.may_share_rows]
    fitting = [each for each in (*quick, *paired, *sharing, *_EXACT) if each.fits(operands, gpu)]
    groups = ([each for each in fitting if each.is_exact == is_exact] for is_exact in (False, True))
    return [each for group in groups for each in cheapest_first(group, lambda x: x.cycles(shape, operands, gpu))]
