"""The two algorithms of simt.cuh."""

from typing import ClassVar

from ....handle.layout import TensorLayout, ceil_div
from ....opr.conv.conv_bias import ConvBiasForward
from ....opr.conv.conv_bias_param import ConvBiasParam, Format
from ....opr.core.algorithm import Args, Availability, Binder, Unavailable, register_algorithm
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ...toolkit.strided import THREADS, grid_for
from .problem import EVERY_CONVOLUTION, EXACTLY, is_deep, problem_constants, problem_fields

_TILE = 64


@register_algorithm(ConvBiasForward, device="cuda", priority=10)
class SimtConvBias(KernelAlgorithm[ConvBiasParam]):
    """Takes everything."""

    name = "simt"
    takes = EVERY_CONVOLUTION
    is_last_resort = True
    attribute = EXACTLY
    width: ClassVar[int] = 1

    def prepare(self, args: Args[ConvBiasParam], config: None) -> Binder:
        shape, is_shifted = args.problem, self.width > 1 and bool(args.layouts["src"].dtype.zero_point)
        constants = problem_constants(args) | {"WIDTH": self.width, "IS_DEEP": is_deep(args)}
        kernel = self.load(args, "conv_simt", **constants, HAS_ZERO_POINT=is_shifted)
        tiles = ceil_div(shape.pixels, _TILE) * shape.groups * ceil_div(shape.outputs, _TILE)
        return lambda tensors, _: kernel.bind(
            grid_for(tiles * THREADS, args.cuda.gpu),
            THREADS,
            state=args.cuda.fault_state,
            problem=problem_fields(args, tensors),
        )


def _has_aligned_fours(layout: TensorLayout) -> bool:
    return layout.shape[-1] % 4 == 0 and layout.has_aligned_rows(4)


@register_algorithm(ConvBiasForward, device="cuda", priority=40)
class Dp4aConvBias(SimtConvBias):
    """int8 whose channels lie in fours, multiplied four at a time."""

    name = "dp4a"
    width = 4

    def is_available(self, args: Args[ConvBiasParam]) -> Availability:
        if not args.layouts["src"].dtype.is_quantized:
            return Unavailable(f"src is {args.layouts['src'].dtype}; it takes qint8 or quint8")
        if args.param.format is Format.NCHW:
            return Unavailable("the format is NCHW; it needs channels on the last axis")
        for name in ("filter", "src"):
            if not _has_aligned_fours(args.layouts[name]):
                return Unavailable(f"{name} is {args.layouts[name]}; its channels must lie in dense, aligned fours")
        return True
