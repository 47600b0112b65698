"""Tile sizes for the mma kernel. Pure functions of the problem and the GPU."""

from dataclasses import dataclass, replace

from ....handle.cuda.handle import Gpu
from ....handle.layout import ceil_div, round_up
from ..pixels import WORD_BYTES
from .mma_operands import NARROWEST_TILE, MmaOperands
from .problem import TRADING_BYTES

# A sum of so few bytes takes less time than a block's first load and its stores, which only other blocks can hide.
_SHORT_SUM_BYTES = 256
# A smaller tile loads more for each product, so a larger one is better even with some of the SMs idle.
_LEAST_BUSY_PERCENT = 70


@dataclass(frozen=True)
class Tiling:
    pixels: int
    channels: int
    warps: tuple[int, int]
    """Along the pixels, and along the channels."""
    step_bytes: int
    """The part of each sum that one stage holds."""
    most_stages: int
    min_blocks: int
    """So many must fit an SM's registers."""
    is_exact: bool = False
    """It has the exact int8 epilogue, which is long, so it is unrolled only over small tiles."""
    gathers: bool = False
    """It reads an image that others stage, with ordinary loads. That is slow, but needs no workspace."""

    def __str__(self) -> str:
        return f"{self.pixels}x{self.channels}{' gathering' * self.gathers}{' exact' * self.is_exact}"

    @property
    def threads(self) -> int:
        return 32 * self.warps[0] * self.warps[1]

    def epilogue_bytes(self, operands: MmaOperands) -> int:
        """Three offsets for each pixel, the factors of each channel, and room to trade rows or to align the stages."""
        rest = self.threads // 32 * TRADING_BYTES if operands.trades_rows else 128
        return 24 * self.pixels + 16 * self.channels + rest

    @property
    def _stage_bytes(self) -> int:
        return (self.pixels + self.channels) * self.step_bytes

    def stages(self, operands: MmaOperands, gpu: Gpu) -> int:
        return min(self.most_stages, (gpu.shared_bytes - self.epilogue_bytes(operands)) // self._stage_bytes)

    def shared_bytes(self, operands: MmaOperands, gpu: Gpu) -> int:
        steps = ceil_div(operands.words * WORD_BYTES, self.step_bytes)
        return self.epilogue_bytes(operands) + min(steps, self.stages(operands, gpu)) * self._stage_bytes

    def tiles_a_group(self, operands: MmaOperands) -> int:
        return ceil_div(operands.outputs, self.channels)

    def blocks(self, operands: MmaOperands, pixels: int) -> int:
        return ceil_div(pixels, self.pixels) * operands.groups * self.tiles_a_group(operands)


# Each warp of these has 64 x 64 sums, and so reads the least shared memory for each product.
_HUGE = Tiling(256, 128, (4, 2), 64, 4, 1)
_SQUARE = Tiling(128, 128, (2, 2), 64, 4, 2)
_TALL = Tiling(256, 64, (4, 1), 64, 3, 2)
# These have smaller warp tiles, for more blocks on an SM or on the GPU.
_LIGHT = Tiling(128, 64, (4, 1), 64, 3, 3)
_NARROW = Tiling(128, NARROWEST_TILE, (4, 1), 64, 4, 4)
_SMALL = Tiling(64, 64, (2, 2), 128, 4, 3)
TINY = Tiling(32, NARROWEST_TILE, (2, 2), 256, 4, 3)
_GATHERING = Tiling(64, 64, (2, 2), 64, 2, 2, gathers=True)


@dataclass(frozen=True)
class Tilings:
    """Those that one layer can have. Only their order depends on its batch and its image."""

    operands: MmaOperands
    is_int8: bool
    must_be_exact: bool
    has_long_epilogue: bool
    """It loads or stores few channels at a time, which over 64 x 64 sums would spill."""
    fills_padding: bool
    """Its threads write a zero point into the padding, which at 8 pixels a thread would spill."""

    @property
    def _tall(self) -> Tiling:
        return self._light if self.fills_padding else _TALL

    @property
    def _light(self) -> Tiling:
        if self.operands.outputs <= NARROWEST_TILE:
            return _NARROW
        return replace(_LIGHT, min_blocks=2) if self.has_long_epilogue else _LIGHT

    @property
    def _largest(self) -> Tiling:
        outputs, is_short = self.operands.outputs, self.operands.words * WORD_BYTES <= _SHORT_SUM_BYTES
        if is_short or self.has_long_epilogue or outputs <= NARROWEST_TILE:
            return self._light
        is_wasteful = 8 * round_up(outputs, _SQUARE.channels) > 9 * round_up(outputs, _TALL.channels)
        return self._tall if is_wasteful else _SQUARE

    @property
    def _ladders(self) -> list[list[Tiling]]:
        """For the usual epilogue and for the exact one, what the heuristic chooses from, largest first."""
        usual = [self._largest, *[_SMALL] * (self.operands.outputs > NARROWEST_TILE), TINY]
        exact = [replace(each, is_exact=True, min_blocks=2) for each in (self._light, TINY)]
        return [usual] * (not self.must_be_exact) + [exact] * self.is_int8

    def ranked(self, pixels: int, gpu: Gpu) -> list[Tiling]:
        """The best guess first: the largest that keeps enough SMs busy."""

        def is_busy(tiling: Tiling) -> bool:
            return 100 * tiling.blocks(self.operands, pixels) >= _LEAST_BUSY_PERCENT * gpu.sm_count

        guesses = [next(filter(is_busy, ladder[:-1]), ladder[-1]) for ladder in self._ladders]
        large = () if self.has_long_epilogue else (_HUGE, _SQUARE, self._tall)
        usual = () if self.must_be_exact else (*large, self._light)
        others = [each for each in usual if each.channels < 2 * round_up(self.operands.outputs, NARROWEST_TILE)]
        others += [each for ladder in self._ladders for each in ladder]
        others += [replace(_GATHERING, is_exact=self.is_int8)] * self.operands.needs_staging
        return list(dict.fromkeys(guesses + others))

    def rivals(self, tiling: Tiling) -> list[Tiling]:
        """It, and those that another batch size would get in its place."""
        return next((ladder for ladder in self._ladders if tiling in ladder), [tiling])
