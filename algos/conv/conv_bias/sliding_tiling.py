"""Each thread's share in the sliding kernel. Only the height of a strip depends on the batch and the image."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from ....handle.layout import ceil_div
from ....handle.symbols import lifted
from ....opr.conv.conv_bias_param import ConvBiasParam, Format
from ....opr.core.algorithm import Args

THREADS = 128
SLAB_BYTES = 32
_REGISTERS_BY_BLOCKS = {4: 128, 3: 168, 2: 255}
_OTHER_REGISTERS = 30
# Columns, channels and turns ahead, the fastest first.
_DEPTHWISE_SHARES = ((2, 4, 3), (4, 2, 3), (4, 2, 2), (4, 1, 3), (2, 2, 2), (4, 1, 2), (2, 1, 1))
_MOST_TAPS_IN_FOURS = 16
_TURNS_TO_START = 3
_MOST_STRIPS = 256


@dataclass(frozen=True)
class Tiling:
    columns: int
    channels: int
    ahead: int
    """The turns whose rows load at once."""
    blocks: int
    """So many must fit an SM's registers."""
    is_exact: bool = False

    def __str__(self) -> str:
        return f"{self.columns}x{self.channels}, {self.ahead} ahead{', exact' * self.is_exact}"

    def exactly(self) -> "Tiling":
        return replace(self, is_exact=True, ahead=1, blocks=2)


def _fitted(args: Args[ConvBiasParam], columns: int, channels: int, ahead: int, on_tensor_cores: bool) -> Tiling | None:
    """By an estimate of its registers."""
    (rows, taps), (down, across), dtype = args.problem.taps, args.param.stride, args.layouts["src"].dtype
    words, span = ceil_div(channels * dtype.itemsize, 4), (columns - 1) * across + taps
    sums = ceil_div(rows, down) * columns * channels
    factors = channels // (1 + on_tensor_cores) * (3 if dtype.is_quantized else 1) + columns * words * (
        "z" in args.layouts
    )
    operands = ahead * min(rows, down) * span * words + (8 if on_tensor_cores else span * channels // 2)
    registers = rows * taps * channels + sums + factors + operands + _OTHER_REGISTERS
    registers += 12 * (down > 1 or rows * taps > _MOST_TAPS_IN_FOURS)  # addresses of more rows or columns
    fitting = (blocks for blocks, most in _REGISTERS_BY_BLOCKS.items() if registers <= most)
    return Tiling(columns, channels, ahead, blocks) if (blocks := next(fitting, 0)) else None


def depthwise_tilings(args: Args[ConvBiasParam]) -> list[Tiling]:
    """The best guess first."""
    shape = args.problem
    has_runs = args.param.format is Format.NHWC and shape.outputs == 1
    deepest = math.gcd(shape.channels, 4 if math.prod(shape.taps) <= _MOST_TAPS_IN_FOURS else 2) if has_runs else 1
    fitting = (_fitted(args, *share, on_tensor_cores=False) for share in _DEPTHWISE_SHARES if share[1] <= deepest)
    return [*filter(None, fitting)][:3]


def group_tilings(args: Args[ConvBiasParam]) -> list[Tiling]:
    dtype = args.layouts["src"].dtype
    shares = [(4, 2), (2, 3), (1, 2)] if dtype.is_quantized else [(2, 2), (4, 3), (1, 2)]
    channels = SLAB_BYTES // 4 // dtype.itemsize
    fitting = (_fitted(args, columns, channels, ahead, on_tensor_cores=True) for columns, ahead in shares)
    return [*filter(None, fitting)]


@lifted
@lru_cache(maxsize=256)
def count_strips_down(height: int, threads_a_strip: int, resident: int, open_rows: int) -> int:
    """Short strips fill the GPU, and long ones read fewer rows twice."""

    def time(strips: int) -> float:
        waves = strips * threads_a_strip / resident
        # Blocks do not keep in step, so the last wave costs less than a whole one.
        return (1 if waves <= 1 else waves + 0.5) * (ceil_div(height, strips) + open_rows + _TURNS_TO_START)

    return min(range(1, min(height, _MOST_STRIPS) + 1), key=time)
