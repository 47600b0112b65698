from ....handle.attribute import Attribute
from ....handle.base import Launch
from ....handle.cuda.kernel import Kernel
from ....handle.dtype import HALF_FLOATS
from ....handle.symbols import maximum
from ....handle.tensor import Tensor
from ....handle.workspace import WorkspaceBundle
from ....opr.conv.conv_bias import ConvBiasForward, has_full_bias
from ....opr.conv.conv_bias_param import MAX_EXTENT, ConvBiasParam, Format, NonlineMode
from ....opr.core.algorithm import Args, Availability, Binder, Tensors, Unavailable, in_sequence, register_algorithm
from ....opr.core.param import INT32_MAX
from ...toolkit.divisor import divisor_fields
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ..pixels import WORD_BYTES, PixelWalk
from .mma_operands import MOST_BYTES, NARROWEST_TILE, MmaOperands
from .mma_tiling import TINY, Tiling, Tilings
from .problem import (
    EVERY_CONVOLUTION,
    attribute_of_tiling,
    epilogue_constants,
    is_deep,
    largest_sum,
    may_fold_scales,
    problem_fields,
    too_deep,
)

_INT8_FORMATS = (Format.NHWC, Format.NCHW4, Format.NCHW32)


def _fills_padding(args: Args[ConvBiasParam], operands: MmaOperands) -> bool:
    return operands.filter.tap_sums.is_needed and any((*args.param.pad, *args.param.pad_end))


def _tilings(args: Args[ConvBiasParam], operands: MmaOperands) -> Tilings:
    is_int8, by_element = args.layouts["src"].dtype.is_quantized, has_full_bias(args.param, args.layouts)
    # The part of a bias that is added as a float must be beyond what a sum can cancel.
    may_fold = may_fold_scales(args) and 2 * largest_sum(args) <= INT32_MAX
    has_long_epilogue = by_element or operands.dst_piece < 4
    return Tilings(operands, is_int8, is_int8 and not may_fold, has_long_epilogue, _fills_padding(args, operands))


@register_algorithm(ConvBiasForward, device="cuda", priority=82)
class MmaConvBias(KernelAlgorithm[ConvBiasParam]):
    """Implicit GEMM on the tensor cores of sm_80 and later."""

    name = "mma"
    takes = EVERY_CONVOLUTION
    repacks = steps_aside = True

    def goes_after(self, args: Args[ConvBiasParam]) -> str | None:
        shape, layouts = args.problem, args.layouts
        if shape.groups > 1 and shape.inputs == 1:
            return "depthwise"
        if layouts["src"].dtype.is_quantized:
            return None
        # cuDNN loses by its second pass, which a bare convolution lacks. Narrow groups leave tiles mostly empty.
        is_bare = args.param.nonline_mode is NonlineMode.IDENTITY and not layouts.keys() & {"bias", "z"}
        return "cudnn" if is_bare or (shape.groups > 1 and 2 * shape.outputs < NARROWEST_TILE) else None

    def is_available(self, args: Args[ConvBiasParam]) -> Availability:
        dtype, form = args.layouts["src"].dtype, args.param.format
        if not (form in _INT8_FORMATS if dtype.is_quantized else dtype in HALF_FLOATS and form is Format.NHWC):
            taken = "qint8 or quint8 in NHWC, NCHW4 or NCHW32, and float16 or bfloat16 in NHWC"
            return Unavailable(f"src is {dtype} in {form}; it takes {taken}")
        if is_deep(args):
            return too_deep(args)
        operands, pixels = MmaOperands(args), args.problem.pixels
        if maximum(pixels, operands.words, TINY.blocks(operands, pixels)) > MAX_EXTENT:
            return Unavailable(f"dst's pixels, its tiles or a sum's words of 16 bytes are over {MAX_EXTENT}")
        if maximum(operands.staged_bytes, operands.filter.layout.nbytes) > MOST_BYTES:
            return Unavailable(f"src or filter, padded to words of 16 bytes, is over {MOST_BYTES} bytes")
        return True

    def configs(self, args: Args[ConvBiasParam]) -> list[Tiling]:
        return _tilings(args, MmaOperands(args)).ranked(args.problem.pixels, args.cuda.gpu)

    def get_attribute(self, args: Args[ConvBiasParam]) -> Attribute:
        return attribute_of_tiling(args)

    def get_workspace_bundle(self, args: Args[ConvBiasParam]) -> WorkspaceBundle:
        operands = MmaOperands(args)
        staged_bytes = 0 if args.config.gathers else operands.staged_bytes
        return WorkspaceBundle(None, [staged_bytes, *operands.filter.chunks])

    def preprocess(self, args: Args[ConvBiasParam], constants: Tensors, stream: object) -> Tensor:
        return MmaOperands(args).filter.preprocess(constants, stream)

    def prepare(self, args: Args[ConvBiasParam], config: Tiling) -> Binder:
        operands, shape = MmaOperands(args), args.problem
        # All at once, so that a new batch size compiles nothing.
        kernels = {each: self._load(args, operands, each) for each in _tilings(args, operands).rivals(config)}
        stage_kernel = operands.load_stage_kernel() if operands.staged_bytes and not config.gathers else None
        bind_filter = operands.filter.prepare(first_chunk=1)

        def bind(tensors: Tensors, bundle: WorkspaceBundle) -> Launch:
            staged, filter = bundle.get(0), bind_filter(tensors, bundle)
            staging = [operands.stage(stage_kernel, tensors["src"], staged)] if stage_kernel else []
            product = kernels[config].bind(
                config.blocks(operands, shape.pixels),
                config.threads,
                shared_bytes=config.shared_bytes(operands, args.cuda.gpu),
                state=args.cuda.fault_state,
                starts_early=True,
                problem=problem_fields(args, filter.tensors),
                operands=operands.fields(tensors["src"], staged, filter.packed),
                walk=PixelWalk(shape.result[0], shape.result[1], shape.pixels).fields(),
                tiles_across=divisor_fields(operands.groups * config.tiles_a_group(operands)),
                tiles_a_group=divisor_fields(config.tiles_a_group(operands)),
                outputs=operands.outputs,
                tap_sums=filter.tap_sums,
            )
            return in_sequence(*staging, *filter.launches, product)

        return bind

    def _load(self, args: Args[ConvBiasParam], operands: MmaOperands, tiling: Tiling) -> Kernel:
        return self.load(
            args,
            "conv_mma",
            **epilogue_constants(args, tiling.is_exact, operands.dst_piece),
            **operands.gather_constants(tiling.gathers),
            BLOCK_PIXELS=tiling.pixels,
            BLOCK_CHANNELS=tiling.channels,
            WARPS_DOWN=tiling.warps[0],
            WARPS_ACROSS=tiling.warps[1],
            STEP_WORDS=tiling.step_bytes // WORD_BYTES,
            STAGES=tiling.stages(operands, args.cuda.gpu),
            MIN_BLOCKS=tiling.min_blocks,
            EPILOGUE_BYTES=tiling.epilogue_bytes(operands),
            TRADES_ROWS=operands.trades_rows,
            GATHERS=tiling.gathers,
            FILLS_PADDING=_fills_padding(args, operands),
        )
