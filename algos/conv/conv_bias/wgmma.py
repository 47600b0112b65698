from ....handle.attribute import Attribute
from ....handle.base import Handle, Launch
from ....handle.cuda.tensor_map import encode_tiled
from ....handle.dtype import float32
from ....handle.layout import TensorLayout
from ....handle.symbols import maximum
from ....handle.tensor import Tensor
from ....handle.workspace import WorkspaceBundle
from ....opr.conv.conv_bias import ConvBiasForward, has_full_bias
from ....opr.conv.conv_bias_param import MAX_EXTENT, ConvBiasParam, Format
from ....opr.core.algorithm import Args, Availability, Binder, Tensors, Unavailable, in_sequence, register_algorithm
from ...toolkit.devices import is_hopper
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ..pixels import WORD_BYTES
from .problem import (
    EVERY_CONVOLUTION,
    attribute_of_tiling,
    epilogue_constants,
    is_deep,
    may_fold_scales,
    problem_fields,
    too_deep,
)
from .wgmma_operands import Operands
from .wgmma_tiling import MOST_LOADERS, Tiling, tilings

# Corners within this also keep a tap's offset within TMA's limit, which is twice as far.
_FARTHEST_CORNER = 127
_LONGEST_STRIDE = 8


def _by_pixel(image: TensorLayout) -> TensorLayout | None:
    """As [pixels, channels], if its pixels are evenly spaced and their channels adjacent."""
    rows = image.try_reshape(image.size // image.shape[3], image.shape[3])
    return rows if rows and (rows.strides[1] == 1 or rows.shape[1] == 1) else None


def _may_be_quick(args: Args[ConvBiasParam]) -> bool:
    """Whether the fast epilogue applies."""
    layouts = args.layouts
    fits = may_fold_scales(args) if layouts["src"].dtype.is_quantized else not has_full_bias(args.param, layouts)
    return fits and all(_by_pixel(layouts[name]) for name in layouts.keys() & {"dst", "z"})


@register_algorithm(ConvBiasForward, device="cuda", priority=85)
class WgmmaConvBias(KernelAlgorithm[ConvBiasParam]):
    """Implicit GEMM on Hopper's tensor cores."""

    name = "wgmma"
    takes = EVERY_CONVOLUTION
    repacks = steps_aside = True

    def is_supported(self, handle: Handle) -> Availability:
        return is_hopper(handle)

    def is_available(self, args: Args[ConvBiasParam]) -> Availability:
        src, shape = args.layouts["src"], args.problem
        if src.dtype == float32 or args.param.format is not Format.NHWC:
            taken = "qint8, quint8, float16 or bfloat16 in NHWC"
            return Unavailable(f"src is {src.dtype} in {args.param.format}; it takes {taken}")
        operands = Operands(args)
        # A step that runs into the next group multiplies that by zeros, which would not cancel an infinity.
        multiple = WORD_BYTES if src.dtype.is_quantized else 32
        if shape.groups > 1 and shape.inputs % multiple:
            return Unavailable(f"a group has {shape.inputs} input channels; it takes multiples of {multiple}")
        if is_deep(args):
            return too_deep(args)
        if operands.filter.tap_sums.is_needed and not (fits := operands.filter.tap_sums.fits()):
            return fits
        if not src.size or maximum(shape.pixels, operands.filter.layout.shape[1]) > MAX_EXTENT:
            return Unavailable(f"src is empty, or dst's pixels or a padded sum's terms are over {MAX_EXTENT}")
        window = operands.window
        if max(window.stride) > _LONGEST_STRIDE:
            return Unavailable(f"the strides are {window.stride}; TMA takes up to {_LONGEST_STRIDE}")
        if max(map(abs, (*window.pad, *window.pad_end, *window.upper_corner))) > _FARTHEST_CORNER:
            return Unavailable(
                f"the padding or the dilated filter reaches over {_FARTHEST_CORNER} pixels, as TMA cannot"
            )
        return True

    def configs(self, args: Args[ConvBiasParam]) -> list[Tiling]:
        return tilings(args.problem, Operands(args), _may_be_quick(args), args.cuda.gpu)

    def get_attribute(self, args: Args[ConvBiasParam]) -> Attribute:
        return attribute_of_tiling(args)

    def get_workspace_bundle(self, args: Args[ConvBiasParam]) -> WorkspaceBundle:
        operands = Operands(args)
        return WorkspaceBundle(None, [operands.staging_bytes, *operands.filter.chunks])

    def preprocess(self, args: Args[ConvBiasParam], constants: Tensors, stream: object) -> Tensor:
        return Operands(args).filter.preprocess(constants, stream)

    def prepare(self, args: Args[ConvBiasParam], config: Tiling) -> Binder:
        operands, shape, gpu = Operands(args), args.problem, args.cuda.gpu
        window, buffers, walk = operands.window, config.buffers(operands, gpu), operands.walk(config.shares_rows)
        stage_kernel = operands.load_stage_kernel() if operands.staged.size else None
        bind_filter, tap_sums = operands.filter.prepare(first_chunk=1), operands.filter.tap_sums
        has_borders = tap_sums.is_needed and tap_sums.has_borders
        kernel = self.load(
            args,
            "conv_wgmma",
            **epilogue_constants(args, config.is_exact, operands.dst_piece),
            CONSUMERS=config.consumers,
            ROW_TILES=config.row_tiles,
            BLOCK_CHANNELS=config.channels,
            CLUSTER=config.cluster,
            STEP_BYTES=window.step_bytes,
            STEPS_A_STAGE=buffers.steps_a_stage,
            STAGES=buffers.stages,
            LOADERS=min(buffers.stages, MOST_LOADERS),
            FILTER_SLOTS=buffers.filter_slots,
            FILTER_STAYS=buffers.filter_stays,
            SHARED_BYTES=buffers.shared_bytes,
            SHARES_ROWS=config.shares_rows,
            IN_TURNS=config.in_turns,
            IN_STRIPS=window.in_strips,
            TRADES_ROWS=config.trades_rows(operands),
            HAS_BORDERS=has_borders,
            IS_DILATED=has_borders and window.dilation != (1, 1),
        )
        pitches = {name: _by_pixel(args.layouts[name]) for name in args.layouts.keys() & {"dst", "z"}}

        def bind(tensors: Tensors, bundle: WorkspaceBundle) -> Launch:
            staged = bundle.get_tensor(0, operands.staged) if stage_kernel else tensors["src"]
            staging = [operands.stage(stage_kernel, tensors["src"], staged)] if stage_kernel else []
            filter = bind_filter(tensors, bundle)
            (rows, depth), box = operands.filter.layout.shape, (window.step_bytes, config.channels, 1, 1)
            product = kernel.bind(
                config.grid(shape, walk, gpu),
                128 * (1 + config.consumers),
                shared_bytes=buffers.shared_bytes,
                state=args.cuda.fault_state,
                starts_early=True,
                image=operands.image_map(tensors["src"], staged, config.box_pixels(window), config.shares_rows),
                filter=encode_tiled(filter.packed, 1, (depth, rows, 1, 1), (depth, depth * rows, depth * rows), box),
                problem=problem_fields(args, filter.tensors),
                staged=staged,
                plane_words=operands.plane_words,
                window=window.fields(),
                walk=walk.fields(),
                pitches={"z": None} | {name: rows and rows.strides[0] for name, rows in pitches.items()},
                tap_sums=filter.tap_sums,
            )
            return in_sequence(*staging, *filter.launches, product)

        return bind
