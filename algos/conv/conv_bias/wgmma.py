from ....handle.attribute import Attribute
from ....handle.base import Handle, Launch
from ....handle.cuda.tensor_map import encode_tiled
from ....handle.layout import TensorLayout
from ....handle.symbols import maximum
from ....handle.tensor import Tensor
from ....handle.workspace import WorkspaceBundle
from ....opr.conv.conv_bias import ConvBiasForward, has_full_bias
from ....opr.conv.conv_bias_param import MAX_EXTENT, ConvBiasParam, Format
from ....opr.core.algorithm import Args, Availability, Binder, Tensors, Unavailable, in_sequence, register_algorithm
from ....opr.core.param import INT32_MAX
from ....opr.preprocess import PREPROCESSED, store_together, view_stored
from ...toolkit.devices import is_hopper
from ...toolkit.kernel_algorithm import KernelAlgorithm
from .operands import WORD_BYTES, Operands
from .problem import EXACTLY, TOO_DEEP, is_deep, largest_sum, problem_constants, problem_fields
from .wgmma_tiling import MOST_LOADERS, Tiling, tilings

# Corners within this also keep a tap's offset within TMA's limit, which is twice as far.
_FARTHEST_CORNER = 127
_LONGEST_STRIDE = 8


def _by_pixel(image: TensorLayout) -> TensorLayout | None:
    """As [pixels, channels], if its rows are aligned words."""
    rows = image.try_reshape(image.size // image.shape[3], image.shape[3])
    return rows if rows and rows.has_aligned_rows(WORD_BYTES) else None


def _may_fold_scales(args: Args[ConvBiasParam]) -> bool:
    """Whether the fast epilogue applies."""
    return (
        args.layouts["dst"].dtype.name == "qint8"
        and args.problem.outputs % WORD_BYTES == 0
        and not has_full_bias(args.param, args.layouts)
        and all(_by_pixel(args.layouts[name]) for name in args.layouts.keys() & {"dst", "z"})
    )


@register_algorithm(ConvBiasForward, device="cuda", priority=85)
class WgmmaConvBias(KernelAlgorithm[ConvBiasParam]):
    """int8 implicit GEMM on Hopper's tensor cores."""

    name = "wgmma"
    repacks = True

    def is_supported(self, handle: Handle) -> Availability:
        return is_hopper(handle)

    def is_available(self, args: Args[ConvBiasParam]) -> Availability:
        src, shape = args.layouts["src"], args.problem
        if not src.dtype.is_quantized or args.param.format is not Format.NHWC:
            return Unavailable(f"src is {src.dtype} in {args.param.format}; it takes qint8 in NHWC")
        if shape.groups > 1 and shape.inputs % WORD_BYTES:
            return Unavailable(f"a group has {shape.inputs} input channels; it takes multiples of {WORD_BYTES}")
        if is_deep(args):
            return TOO_DEEP
        operands = Operands(args)
        if not src.size or maximum(shape.pixels, operands.packed.shape[1]) > MAX_EXTENT:
            return Unavailable(f"src is empty, or dst's pixels or a padded sum's terms are over {MAX_EXTENT}")
        window = operands.window
        if max(window.stride) > _LONGEST_STRIDE:
            return Unavailable(f"the strides are {window.stride}; TMA takes up to {_LONGEST_STRIDE}")
        if max(map(abs, (*window.pad, *window.upper_corner))) > _FARTHEST_CORNER:
            return Unavailable(
                f"the padding or the dilated filter reaches over {_FARTHEST_CORNER} pixels, as TMA cannot"
            )
        return True

    def configs(self, args: Args[ConvBiasParam]) -> list[Tiling]:
        return tilings(args.problem, Operands(args), _may_fold_scales(args), args.cuda.gpu)

    def get_attribute(self, args: Args[ConvBiasParam]) -> Attribute:
        return EXACTLY if args.config.is_exact else self.attribute

    def get_workspace_bundle(self, args: Args[ConvBiasParam]) -> WorkspaceBundle:
        operands = Operands(args)
        return WorkspaceBundle(
            None, [operands.staging_bytes, operands.packed.nbytes * (PREPROCESSED not in args.layouts)]
        )

    def preprocess(self, args: Args[ConvBiasParam], constants: Tensors, stream: object) -> Tensor:
        operands = Operands(args)
        packed = args.handle.allocate(operands.packed, stream, ())
        launch = operands.pack(operands.load_kernels()[0], constants["filter"], packed)
        launch(args.handle.launch_stream(stream, ()).pointer)
        return store_together(args.handle, {**constants, "filter": packed}, stream)

    def prepare(self, args: Args[ConvBiasParam], config: Tiling) -> Binder:
        operands, shape, gpu = Operands(args), args.problem, args.cuda.gpu
        window, buffers, folds = operands.window, config.buffers(operands.window, gpu), not config.is_exact
        (pack_kernel, stage_kernel), walk = operands.load_kernels(), operands.walk(config.shares_rows)
        kernel = self.load(
            args,
            "conv_wgmma",
            **problem_constants(args),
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
            FOLDS_SCALES=folds,
            SHARES_ROWS=config.shares_rows,
            IN_TURNS=config.in_turns,
            IN_STRIPS=window.in_strips,
            NONLINEARITY=args.param.nonline_mode.value * folds,
            HAS_Z=folds and "z" in args.layouts,
        )
        pitches = {name: _by_pixel(args.layouts[name]) for name in args.layouts.keys() & {"dst", "z"}}

        def bind(tensors: Tensors, bundle: WorkspaceBundle) -> Launch:
            staged = bundle.get_tensor(0, operands.staged) if operands.staged.size else tensors["src"]
            launches = [operands.stage(stage_kernel, tensors["src"], staged)]
            if PREPROCESSED in tensors:
                stored = view_stored(tensors[PREPROCESSED], {**args.constants, "filter": operands.packed})
                packed, tensors = stored.pop("filter"), {**tensors, **stored}
            else:
                packed = bundle.get_tensor(1, operands.packed)
                launches.append(operands.pack(pack_kernel, tensors["filter"], packed))
            (rows, depth), box = packed.shape, (window.step_bytes, config.channels, 1, 1)
            product = kernel.bind(
                config.grid(shape, walk, gpu),
                128 * (1 + config.consumers),
                shared_bytes=buffers.shared_bytes,
                state=args.cuda.fault_state,
                starts_early=True,
                image=operands.image_map(tensors["src"], staged, config.box_pixels(window), config.shares_rows),
                filter=encode_tiled(packed.ptr, 1, (depth, rows, 1, 1), (depth, depth * rows, depth * rows), box),
                problem=problem_fields(args, tensors),
                staged=staged,
                window=window.fields(),
                walk=walk.fields(),
                pitches={"z": None} | {name: rows and rows.strides[0] for name, rows in pitches.items()},
                safe_bias=INT32_MAX - largest_sum(args),
            )
            return in_sequence(*launches, product)

        return bind
