"""Tile sizes for the wgmma kernel. Pure functions of the problem and the GPU."""

from dataclasses import dataclass, replace

from ...handle.cuda.handle import Gpu
from ...handle.layout import ceil_div, round_up
from ...opr.conv_bias import ConvShape
from .operands import CHANNEL_RUN, WORD_BYTES, Window

# The barriers and the channels' factors.
_SMALL_PARTS_BYTES = 3 << 10
_MOST_STAGES = 12
_IMAGE_BYTES_IN_FLIGHT = 72 << 10
# In one cycle.
_PRODUCTS_AN_SM, _OUTPUTS_AN_SM, _BYTES_AN_SM, _BYTES_FROM_L2 = 4096, 16, 56, 3800
# Fixed costs, in cycles.
_PAIRING, _STEP = 2000, 200


@dataclass(frozen=True)
class Buffers:
    stages: int
    filter_slots: int
    filter_stays: bool
    """The block's whole filter is loaded once, a slot a step. Otherwise each stage has a slot."""
    shared_bytes: int


@dataclass(frozen=True)
class Tiling:
    consumers: int
    """Warpgroups, of 64 pixels for each row tile."""
    row_tiles: int
    channels: int
    cluster: int = 1
    """The blocks that share the loading of a tile of pixels."""
    is_exact: bool = False
    """It has the exact epilogue, which is long, so it is unrolled only over small tiles."""

    @property
    def pixels(self) -> int:
        return 64 * self.consumers * self.row_tiles

    def __str__(self) -> str:
        return f"{self.pixels}x{self.channels}" + " in pairs" * (self.cluster == 2) + " exact" * self.is_exact

    def grid(self, shape: ConvShape, gpu: Gpu) -> tuple[int, int]:
        """A block keeps its channels, and takes every so many tiles of pixels."""
        columns = shape.groups * ceil_div(shape.outputs, self.channels)
        return columns, min(max(gpu.sm_count // columns, 1), ceil_div(shape.pixels, self.pixels))

    def image_bytes(self, window: Window) -> int:
        """Of one step."""
        return self.pixels * WORD_BYTES + 128 if window.in_strips else self.pixels * window.step_bytes

    def buffers(self, window: Window, gpu: Gpu) -> Buffers:
        room = gpu.shared_bytes - _SMALL_PARTS_BYTES - 1024 * window.in_strips
        image, filter = self.image_bytes(window), self.channels * window.step_bytes
        stages = min(ceil_div(_IMAGE_BYTES_IN_FLIGHT, image), _MOST_STAGES)
        slots = (room - stages * image) // filter
        if not (stays := window.steps <= slots):
            stages = slots = min(room // (image + filter), _MOST_STAGES)
        return Buffers(stages, slots, stays, round_up(stages * image, 1024) + slots * filter + _SMALL_PARTS_BYTES)

    def cycles(self, shape: ConvShape, window: Window, gpu: Gpu) -> float:
        columns, rows = self.grid(shape, gpu)
        turns, depth = ceil_div(ceil_div(shape.pixels, self.pixels), rows), window.steps * window.step_bytes
        buffers = self.buffers(window, gpu)
        image = turns * window.steps * self.image_bytes(window)
        filter = (1 if buffers.filter_stays else turns) * self.channels * depth
        from_l2 = (image / self.cluster + filter) * min(columns * rows, gpu.sm_count)
        loading = max((image + filter) / _BYTES_AN_SM, from_l2 / _BYTES_FROM_L2)
        computing = turns * self.pixels * self.channels * (depth / _PRODUCTS_AN_SM + 1 / _OUTPUTS_AN_SM)
        computing += turns * window.steps * _STEP
        # Neither hides the other fully, least of all behind a short ring.
        exposed = min(computing, loading) / (buffers.stages - 1)
        return ceil_div(columns, gpu.sm_count) * (max(computing, loading) + exposed + _PAIRING * (self.cluster - 1))


_EXACT = (Tiling(2, 1, 64, is_exact=True), Tiling(1, 1, 64, is_exact=True))
_FOLDING = (
    *(Tiling(2, 1, 256), Tiling(2, 2, 128), Tiling(3, 1, 128), Tiling(2, 1, 128)),
    *(Tiling(2, 2, 64), Tiling(3, 1, 64), Tiling(2, 1, 64), Tiling(1, 1, 64)),
)


def tilings(shape: ConvShape, window: Window, may_fold_scales: bool, gpu: Gpu) -> list[Tiling]:
    """The best guess first."""
    folding = [
        each for each in _FOLDING if may_fold_scales and each.channels < 2 * round_up(shape.outputs, CHANNEL_RUN)
    ]
    paired = [
        replace(each, cluster=2)
        for each in folding
        if not window.in_strips and each.channels == 128 and ceil_div(shape.outputs, 128) % 2 == 0
    ]
    return sorted([*folding, *paired, *_EXACT], key=lambda each: (each.is_exact, each.cycles(shape, window, gpu)))
