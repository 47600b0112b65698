import math
from typing import Any

from ....handle.attribute import Attribute
from ....handle.layout import TensorLayout, ceil_div
from ....handle.symbols import minimum
from ....opr.conv.conv_bias_param import Format
from ....opr.conv.pooling import PoolingForward, PoolingParam
from ....opr.core.algorithm import Args, Binder, register_algorithm
from ....opr.core.param import INT32_MAX
from ...toolkit.divisor import divisor_fields
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ...toolkit.quantized import steps_fields
from ...toolkit.strided import THREADS, grid_for
from ..pixels import WORD_BYTES, pair, widest_run
from .problem import EVERY_POOLING, averaged_as

_LARGEST_LONE_WINDOW = 25
_PIXELS_A_MEMBER = 12
_PLANES_A_THREAD = 4


def _in_memory_order(args: Args[PoolingParam]) -> list[TensorLayout]:
    """src and dst as [outer, block, H, W, inner]. Pooling treats all axes but H and W alike, so CHWN4's `inner` has
    the batch too."""
    layouts = [args.layouts[name] for name in ("src", "dst")]
    if args.param.format is Format.CHWN4:
        joined = [x.try_reshape(1, *x.shape[:3], 4 * x.shape[3]) for x in layouts]
        if joined[0] and joined[1]:
            return [joined[0], joined[1]]
    blocks = [args.param.format.in_blocks(x) for x in layouts]
    return [x.permute(0, 4, 2, 3, 1) for x in blocks] if args.param.format.lanes == 1 else blocks


def _team_for(pixels: int) -> int:
    """The threads that share a window."""
    if pixels <= _LARGEST_LONE_WINDOW:
        return 1
    return min(1 << (pixels // _PIXELS_A_MEMBER).bit_length() - 1, 64)


def _length_fields(length: int) -> Any:
    return {"value": length, "quick": divisor_fields(minimum(length, INT32_MAX))}


@register_algorithm(PoolingForward, device="cuda", priority=50)
class WindowsPooling(KernelAlgorithm[PoolingParam]):
    """A thread reads a small window, and a team of them a large one."""

    name = "windows"
    takes = EVERY_POOLING
    attribute = Attribute.REPRODUCIBLE | Attribute.EXACT

    def prepare(self, args: Args[PoolingParam], config: None) -> Binder:
        param, (src, dst) = args.param, _in_memory_order(args)
        piece, team = min(widest_run(x, x.shape[4], WORD_BYTES) for x in (src, dst)), _team_for(math.prod(param.window))
        is_planar = bool(piece == src.shape[1] == 1 and abs(src.strides[4]) > abs(src.strides[3]))
        run = _PLANES_A_THREAD if is_planar else piece
        kernel = self.load(
            args,
            "pooling_windows",
            Elem=src.dtype,
            DstElem=dst.dtype,
            MODE=param.mode.value,
            THREADS=THREADS,
            RUN=run,
            TEAM=team,
            PIECE=piece,
            IS_PLANAR=is_planar,
            LONE_H=param.window_h if team == 1 else 1,
            LONE_W=param.window_w if team == 1 else 1,
        )
        (source, target), (outer, blocks, rows, columns, channels) = averaged_as(src.dtype, dst.dtype), dst.shape
        blocks, runs = (ceil_div(channels, run), 1) if is_planar else (blocks, channels // run)
        lengths = {"blocks": blocks, "runs": runs, "rows": rows, "columns": columns}
        count = outer * math.prod(lengths.values())
        return lambda tensors, _: kernel.bind(
            grid_for(count * team, args.cuda.gpu),
            THREADS,
            starts_early=True,
            src={"data": tensors["src"].ptr, "stride": src.strides},
            dst={"data": tensors["dst"].ptr, "stride": dst.strides},
            count=count,
            channels=channels,
            **{name: _length_fields(length) for name, length in lengths.items()},
            image=pair(src.shape[2:4]),
            pad=pair(param.pad),
            stride=pair(param.stride),
            window_h=param.window_h,
            window_w=divisor_fields(param.window_w),
            padding=src.dtype.zero_point,
            src_steps=steps_fields(source),
            dst_steps=steps_fields(target),
        )
