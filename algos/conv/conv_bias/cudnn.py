from typing import Any, cast

from ....handle.attribute import Attribute
from ....handle.base import Handle, Launch
from ....handle.dtype import float32
from ....handle.layout import TensorLayout, ceil_div
from ....handle.workspace import WorkspaceBundle
from ....opr.conv.conv_bias import ConvBiasForward
from ....opr.conv.conv_bias_param import ConvBiasParam, Format, NonlineMode
from ....opr.core.algorithm import Args, Availability, Binder, Tensors, Unavailable, in_sequence, register_algorithm
from ...toolkit.cudnn_library import BuiltGraph, build_plan, data_type, frontend, has_cudnn, kept_graph, library_handle
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ...toolkit.plan_cost import has_unreached_tensor_cores, repays_plan
from ...toolkit.strided import THREADS, grid_for
from .problem import EVERY_CONVOLUTION, is_deep, problem_constants, problem_fields, too_deep
from .tap_sums import TapSums

_LONGEST_STRIDE = 8
_FEWEST_CHANNELS = 32  # of a group. Fewer leave most of a tensor core's tile empty
_UIDS = {"src": 1, "filter": 2, "sums": 3}
_INACCURATE = ("DOWN_CONVERT_INPUTS", "REDUCED_PRECISION_REDUCTION", "FFT", "WINOGRAD", "NONDETERMINISTIC")


def _sums(args: Args[ConvBiasParam]) -> TensorLayout:
    dtype = args.layouts["src"].dtype
    return TensorLayout(args.layouts["dst"].shape, float32 if dtype.is_quantized else dtype)


def _is_unsigned(args: Args[ConvBiasParam]) -> bool:
    """cuDNN then reads a signed copy."""
    return args.layouts["src"].dtype.name == "quint8"


def _tap_sums(args: Args[ConvBiasParam]) -> TapSums | None:
    """If what cuDNN reads has a zero point."""
    is_shifted = args.layouts["src"].dtype.zero_point != 128 * _is_unsigned(args)
    return TapSums(args, with_borders=True) if is_shifted else None


def _needs_epilogue(args: Args[ConvBiasParam]) -> bool:
    is_plain = not args.layouts["src"].dtype.is_quantized and args.param.nonline_mode is NonlineMode.IDENTITY
    return not is_plain or "bias" in args.layouts or "z" in args.layouts or args.layouts["dst"] != _sums(args)


def _fits_graph(args: Args[ConvBiasParam]) -> Availability:
    formats = (Format.NHWC,) if args.layouts["src"].dtype.is_quantized else (Format.NCHW, Format.NHWC)
    if args.param.format not in formats:
        return Unavailable(f"the format is {args.param.format}; it takes floats in NCHW or NHWC, and int8 in NHWC")
    if max(args.param.stride) > _LONGEST_STRIDE:
        return Unavailable(f"the strides are {args.param.stride}; cuDNN can be wrong above {_LONGEST_STRIDE}")
    if args.layouts["dst"].dtype.name == "qint32":
        return Unavailable("dst is qint32; cuDNN gives sums only as float32, which may round them")
    if is_deep(args):
        return too_deep(args)
    if (tap_sums := _tap_sums(args)) and not (fits := tap_sums.fits()):
        return fits
    for name in ("src", "filter"):
        layout = args.layouts[name]
        if not (layout.size and layout.is_contiguous() and layout.alignment >= 16):
            return Unavailable(f"{name} is {layout}; it must be contiguous, aligned to 16 bytes and not empty")
    return True


def _build(args: Args[ConvBiasParam]) -> BuiltGraph:
    cudnn, param, shape = frontend(), args.param, args.problem
    graph, dtype = cudnn.pygraph(handle=library_handle(args.handle)), args.layouts["filter"].dtype
    filter = TensorLayout(param.format.shape(shape.channels, shape.inputs, *shape.taps), dtype)

    def describe(tensor: Any, name: str, layout: TensorLayout) -> Any:
        nchw = param.format.in_blocks(layout)
        # The strides of length-1 axes must spell the format too, as cuDNN reads it from them.
        strides = [layout.strides[param.format.name.index(letter)] for letter in "NCHW"]
        return tensor.set_dim(nchw.shape[:4]).set_stride(strides).set_data_type(data_type(layout)).set_uid(_UIDS[name])

    operands = (("src", TensorLayout(args.layouts["src"].shape, dtype)), ("filter", filter))
    sums = graph.conv_fprop(
        *(describe(graph.tensor(dim=(1,) * 4, stride=(1,) * 4), name, layout) for name, layout in operands),
        pre_padding=param.pad,
        post_padding=param.pad_end,
        stride=param.stride,
        dilation=param.dilation,
        convolution_mode=getattr(cudnn._pybind_module.convolution_mode, param.mode.name),
        compute_data_type=cudnn.data_type.INT32 if dtype.is_quantized else cudnn.data_type.FLOAT,
    )
    describe(sums.set_output(True), "sums", _sums(args))
    # Tensor cores would round float32 to TF32.
    build_plan(graph, (*_INACCURATE, *["TENSOR_CORE"] * (dtype == float32)))
    return BuiltGraph(args.handle, graph, _UIDS)


@register_algorithm(ConvBiasForward, device="cuda", priority=45)
class CudnnConvBias(KernelAlgorithm[ConvBiasParam]):
    """cuDNN's plain convolution, then the own epilogue, so that int8 is rounded and saturated as everywhere else."""

    name = "cudnn"
    takes = EVERY_CONVOLUTION
    traceable = False
    attribute = Attribute.REPRODUCIBLE | Attribute.USABLE_DEPEND_ON_SHAPE | Attribute.ACCURACY_DEPEND_ON_BATCH
    attribute |= Attribute.SLOW_TO_PLAN
    steps_aside = True

    def is_supported(self, handle: Handle) -> Availability:
        return has_cudnn(handle)

    def is_available(self, args: Args[ConvBiasParam]) -> Availability:
        graph = _fits_graph(args) and kept_graph(args, _build)
        return graph if isinstance(graph, Unavailable) else True

    def goes_before(self, args: Args[ConvBiasParam]) -> str | None:
        shape, dtype = args.problem, args.layouts["src"].dtype
        # It keeps float32 off the tensor cores.
        if not has_unreached_tensor_cores(args.handle) or dtype == float32:
            return None
        if shape.inputs < _FEWEST_CHANNELS or shape.outputs < _FEWEST_CHANNELS:
            return None
        flops = shape.pixels * shape.channels * shape.terms * (1 if dtype.is_quantized else 2)  # int8 is twice as fast
        second_pass = 2 * _sums(args).nbytes * _needs_epilogue(args)
        return "mma" if repays_plan(args, flops, second_pass) and _fits_graph(args) else None

    def get_workspace_bundle(self, args: Args[ConvBiasParam]) -> WorkspaceBundle:
        graph, tap_sums = cast(BuiltGraph, kept_graph(args, _build)), _tap_sums(args)
        chunks = [graph.workspace_bytes, _sums(args).nbytes * _needs_epilogue(args)]
        if tap_sums or _is_unsigned(args):
            chunks += [args.layouts["src"].size * _is_unsigned(args), tap_sums.layout.nbytes if tap_sums else 0]
        return WorkspaceBundle(None, chunks)

    def prepare(self, args: Args[ConvBiasParam], config: None) -> Binder:
        graph, tap_sums = cast(BuiltGraph, kept_graph(args, _build)), _tap_sums(args)
        constants = problem_constants(args) | {"StoredSum": _sums(args).dtype}
        kernel, sum_kernel = self.load(args, "conv_finish_sums", **constants), tap_sums and tap_sums.load_kernel()
        sign_kernel = self.load(args, "conv_sign_bytes", **constants) if _is_unsigned(args) else None

        def bind(tensors: Tensors, bundle: WorkspaceBundle) -> Launch:
            sums, workspace = bundle.get(1) if _needs_epilogue(args) else tensors["dst"].ptr, bundle.get(0)
            before, src, count = [], tensors["src"].ptr, args.layouts["src"].size
            if sign_kernel:
                grid, src = grid_for(ceil_div(count, 16), args.cuda.gpu), bundle.get(2)
                before.append(sign_kernel.bind(grid, THREADS, src=tensors["src"], copy=src, count=count))
            if tap_sums and sum_kernel:
                before.append(tap_sums.fill(sum_kernel, tensors["filter"], bundle.get(3)))
            convolve = graph.bind({"src": src, "filter": tensors["filter"].ptr, "sums": sums}, workspace)
            finish = kernel.bind(
                grid_for(args.layouts["dst"].size * _needs_epilogue(args), args.cuda.gpu),
                THREADS,
                state=args.cuda.fault_state,
                problem=problem_fields(args, tensors),
                sums=sums,
                tap_sums=tap_sums and tap_sums.fields(bundle.get(3)),
                channels_last=args.param.format is Format.NHWC,
            )
            return in_sequence(*before, convolve, finish)

        return bind
