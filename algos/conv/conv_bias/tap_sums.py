"""The host's side of tap_sums.cuh."""

import math
from pathlib import Path
from typing import Any

from ....handle.base import Launch
from ....handle.cuda.kernel import Kernel
from ....handle.dtype import int32
from ....handle.layout import TensorLayout, ceil_div, round_up
from ....handle.tensor import Tensor
from ....opr.conv.conv_bias_param import ConvBiasParam
from ....opr.core.algorithm import Args, Availability, Unavailable
from ....opr.core.param import INT32_MAX
from ...toolkit.divisor import divisor_fields
from ..pixels import pair
from .folding import UNFOLDED, folding_constants
from .problem import as_correlation, problem_constants

_THREADS = 128
_MOST_BORDERS = _MOST_TAPS = 4096


class TapSums:
    """Tensor cores multiply stored values, so each sum is too large by the zero point times the sum of its weights.
    Row 0 of a table has that sum for each channel.

    Where padding loads as zero bytes, the weights under it must not count. `with_borders`, each further row sums the
    weights that fall outside the image for one kind of border: so many rows of taps cut off at the top and the bottom,
    and so many columns on the left and the right. The table depends on neither the zero point nor the image.
    """

    def __init__(self, args: Args[ConvBiasParam], with_borders: bool, channel_run: int = 1) -> None:
        self._args, param, shape = args, args.param, args.problem
        axes = zip(param.pad, param.pad_end, param.dilation, shape.taps, strict=True)
        self._cuts = [1 + with_borders * min(ceil_div(pad, step), taps) for *pads, step, taps in axes for pad in pads]
        self._channels_a_group = round_up(shape.outputs, channel_run)
        self.layout = TensorLayout((math.prod(self._cuts), shape.groups * self._channels_a_group), int32)
        self.is_needed = bool(args.layouts["src"].dtype.zero_point)

    @property
    def has_borders(self) -> bool:
        return self.layout.shape[0] > 1

    def fits(self) -> Availability:
        is_small = self.layout.shape[0] <= _MOST_BORDERS and math.prod(self._args.problem.taps) <= _MOST_TAPS
        if self.has_borders and not (is_small and self.layout.size <= INT32_MAX):
            return Unavailable(
                f"under a zero point it takes up to {_MOST_TAPS} taps and {_MOST_BORDERS} kinds of border"
            )
        return True

    def fields(self, address: int | None) -> dict[str, Any]:
        shape, dilation = self._args.problem, self._args.param.dilation
        down, across = map(divisor_fields, dilation)
        axes = zip(shape.taps, dilation, shape.image, strict=True)
        overhang = pair(tuple((taps - 1) * step + 1 - side for taps, step, side in axes))
        cuts = dict(zip(("top", "bottom", "left", "right"), self._cuts, strict=True))
        sizes = {"pitch": self.layout.shape[1], "channels_a_group": self._channels_a_group}
        return {"sums": address, **sizes, "cuts": cuts, "down": down, "across": across, "overhang": overhang}

    def load_kernel(self) -> Kernel:
        constants = problem_constants(self._args) | folding_constants(UNFOLDED, 0) | {"COLUMN_RUN": 2}
        return self._args.cuda.load_kernel(Path(__file__).with_name("filter.cuh"), "conv_sum_taps", **constants)

    def fill(self, kernel: Kernel, filter: Tensor, address: int) -> Launch:
        shape = self._args.problem
        return kernel.bind(
            shape.channels,
            _THREADS,
            shared_bytes=4 * (math.prod(shape.taps) if self.has_borders else 1),
            starts_early=True,
            filter=as_correlation(self._args.param, filter),
            table=self.fields(address),
            inputs=shape.inputs,
            outputs=shape.outputs,
            taps=pair(shape.taps),
        )
