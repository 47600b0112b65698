"""The two algorithms of sliding.cuh."""

import math
from abc import abstractmethod
from typing import ClassVar

from ....handle.attribute import Attribute
from ....handle.dtype import float32
from ....handle.layout import ceil_div, round_up
from ....opr.conv.conv_bias import ConvBiasForward
from ....opr.conv.conv_bias_param import ConvBiasParam, Format
from ....opr.core.algorithm import Args, Availability, Binder, Unavailable, register_algorithm
from ....opr.core.param import INT32_MAX
from ...toolkit.divisor import divisor_fields
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ..pixels import WORD_BYTES, widest_piece, widest_run
from .problem import (
    EVERY_CONVOLUTION,
    attribute_of_tiling,
    dst_piece,
    epilogue_constants,
    may_fold_scales,
    problem_fields,
)
from .sliding_tiling import SLAB_BYTES, THREADS, Tiling, count_strips_down, depthwise_tilings, group_tilings

_FARTHEST_STEP = 1 << 16  # which keeps coordinates within 32 bits


def _window_fits(args: Args[ConvBiasParam]) -> Availability:
    param = args.param
    if any(min(steps) > 1 for steps in zip(param.stride, param.dilation, strict=True)):
        return Unavailable("an axis has both a stride and a dilation; it takes one or the other")
    if max(*param.stride, *param.dilation) > _FARTHEST_STEP:
        return Unavailable(f"a stride or a dilation is over {_FARTHEST_STEP}")
    return True


def _groups_fit(args: Args[ConvBiasParam]) -> Availability:
    shape, size = args.problem, args.layouts["src"].dtype.itemsize
    width = shape.inputs * size
    if (
        shape.groups == 1
        or shape.inputs != shape.outputs
        or width < 4
        or SLAB_BYTES % width
        or shape.channels * size % 8
    ):
        taken = "groups of 4, 8, 16 or 32 bytes, with as many outputs as inputs and a multiple of 8 bytes in all"
        return Unavailable(
            f"it has {shape.groups} groups from {shape.inputs} to {shape.outputs} channels; it takes {taken}"
        )
    return True


def has_narrow_groups(args: Args[ConvBiasParam]) -> bool:
    """Whether `sliding_mma` would take the problem in NHWC."""
    return bool(_groups_fit(args) and _window_fits(args) and group_tilings(args))


class _SlidingConvBias(KernelAlgorithm[ConvBiasParam]):
    takes = EVERY_CONVOLUTION
    on_tensor_cores: ClassVar[bool]

    @abstractmethod
    def takes_channels(self, args: Args[ConvBiasParam]) -> Availability: ...

    @abstractmethod
    def tilings(self, args: Args[ConvBiasParam]) -> list[Tiling]: ...

    def is_available(self, args: Args[ConvBiasParam]) -> Availability:
        if not (fits := self.takes_channels(args) and _window_fits(args)):
            return fits
        shape = args.problem
        if not self.tilings(args):
            return Unavailable(
                f"a thread has too few registers for {shape.taps[0]}x{shape.taps[1]} taps at these strides"
            )
        # No more threads than this are ever started.
        padded = (round_up(side, step) for side, step in zip(shape.result, args.param.dilation, strict=True))
        if (shape.batch * math.prod(padded) + 4) * round_up(shape.channels, 8) > INT32_MAX - THREADS:
            return Unavailable("dst has about 2^31 elements or more")
        return True

    def configs(self, args: Args[ConvBiasParam]) -> list[Tiling]:
        tilings = self.tilings(args)
        if not args.layouts["src"].dtype.is_quantized:
            return tilings
        return [*tilings * may_fold_scales(args), tilings[0].exactly()]

    def get_attribute(self, args: Args[ConvBiasParam]) -> Attribute:
        return attribute_of_tiling(args)

    def prepare(self, args: Args[ConvBiasParam], config: Tiling) -> Binder:
        param, shape, src, filter = args.param, args.problem, args.layouts["src"], args.layouts["filter"]
        piece_bytes = config.channels * src.dtype.itemsize
        kernel = self.load(
            args,
            "conv_sliding",
            **epilogue_constants(args, config.is_exact, dst_piece(args, shape.channels)),
            **dict(zip(("TAPS_H", "TAPS_W", "STRIDE_H", "STRIDE_W"), (*shape.taps, *param.stride), strict=True)),
            THREADS=THREADS,
            MIN_BLOCKS=config.blocks,
            COLUMNS=config.columns,
            CHANNELS=config.channels,
            AHEAD=config.ahead,
            ON_TENSOR_CORES=self.on_tensor_cores,
            CHANNELS_LAST=param.format is Format.NHWC,
            SRC_PIECE=widest_piece(src, param.format, config.channels, min(piece_bytes, WORD_BYTES)),
            WEIGHT_PIECE=widest_run(filter, shape.inputs, 4) if self.on_tensor_cores else 1,
        )
        (height, width), (apart_h, apart_w) = map(ceil_div, shape.result, param.dilation), param.dilation
        # On the tensor cores, eight threads share a strip of twice the columns and four times the channels.
        sharers, columns, depth = (8, 2, 4) if self.on_tensor_cores else (1, 1, 1)
        across = apart_w * ceil_div(width, columns * config.columns)
        slabs = ceil_div(shape.channels, depth * config.channels)
        resident = args.cuda.gpu.sm_count * config.blocks * THREADS
        open_rows = ceil_div(shape.taps[0], param.stride_h)
        strips = count_strips_down(height, shape.batch * apart_h * across * slabs * sharers, resident, open_rows)
        places = shape.batch * apart_h * strips * across
        threads = slabs * sharers * (round_up(places, 4) if self.on_tensor_cores else places)
        return lambda tensors, _: kernel.bind(
            ceil_div(threads, THREADS),
            THREADS,
            state=args.cuda.fault_state,
            starts_early=True,
            problem=problem_fields(args, tensors),
            places=places,
            slabs=divisor_fields(slabs),
            across=divisor_fields(across),
            down=divisor_fields(apart_h * strips),
            dilation_h=divisor_fields(apart_h),
            dilation_w=divisor_fields(apart_w),
            rows=ceil_div(height, strips),
        )


@register_algorithm(ConvBiasForward, device="cuda", priority=90)
class SlidingDepthwise(_SlidingConvBias):
    """Depthwise, in any format and dtype."""

    name = "sliding"
    on_tensor_cores = False

    def goes_after(self, args: Args[ConvBiasParam]) -> str | None:
        """A grey image's many outputs fill the tensor cores."""
        is_grey = args.problem.groups == args.problem.inputs == 1
        return "mma" if is_grey and args.param.format is Format.NHWC and args.layouts["src"].dtype != float32 else None

    def takes_channels(self, args: Args[ConvBiasParam]) -> Availability:
        inputs = args.problem.inputs
        return True if inputs == 1 else Unavailable(f"a group has {inputs} input channels; it takes one")

    def tilings(self, args: Args[ConvBiasParam]) -> list[Tiling]:
        return depthwise_tilings(args)


@register_algorithm(ConvBiasForward, device="cuda", priority=88)
class SlidingGroups(_SlidingConvBias):
    """Narrow groups, on the tensor cores of sm_80 and later."""

    name = "sliding_mma"
    on_tensor_cores = True

    def takes_channels(self, args: Args[ConvBiasParam]) -> Availability:
        dtype, form = args.layouts["src"].dtype, args.param.format
        if dtype == float32 or form is not Format.NHWC:
            return Unavailable(f"src is {dtype} in {form}; it takes qint8, quint8, float16 or bfloat16 in NHWC")
        return _groups_fit(args)

    def tilings(self, args: Args[ConvBiasParam]) -> list[Tiling]:
        return group_tilings(args)
