from ....handle.layout import ceil_div
from ....opr.conv.conv_bias import ConvBiasForward
from ....opr.conv.conv_bias_param import ConvBiasParam, Format
from ....opr.core.algorithm import Args, Availability, Binder, Unavailable, register_algorithm
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ...toolkit.strided import THREADS, grid_for
from ..pixels import pair
from .problem import EVERY_CONVOLUTION, EXACTLY, is_deep, problem_constants, problem_fields

_RUN = 4


@register_algorithm(ConvBiasForward, device="cuda", priority=80)
class DepthwiseConvBias(KernelAlgorithm[ConvBiasParam]):
    """Any filter, slowly."""

    name = "depthwise"
    takes = EVERY_CONVOLUTION
    is_last_resort = True
    attribute = EXACTLY

    def is_available(self, args: Args[ConvBiasParam]) -> Availability:
        inputs = args.problem.inputs
        return True if inputs == 1 else Unavailable(f"a group has {inputs} input channels; it takes one")

    def prepare(self, args: Args[ConvBiasParam], config: None) -> Binder:
        kernel = self.load(args, "conv_depthwise", **problem_constants(args), RUN=_RUN, IS_DEEP=is_deep(args))
        shape = args.problem
        runs = (shape.result[0], ceil_div(shape.result[1], _RUN))
        count = shape.batch * shape.channels * runs[0] * runs[1]
        return lambda tensors, _: kernel.bind(
            grid_for(count, args.cuda.gpu),
            THREADS,
            state=args.cuda.fault_state,
            problem=problem_fields(args, tensors),
            runs=pair(runs),
            count=count,
            channels_last=args.param.format is Format.NHWC,
        )
