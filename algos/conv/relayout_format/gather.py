"""Any RelayoutFormat problem, as one walk over both tensors and their padding."""

from pathlib import Path

from ....handle.dtype import DType
from ....handle.layout import Shape, TensorLayout, ceil_div
from ....opr.conv.relayout_format import PERMUTATIONS, RelayoutFormatParam, RelayoutMode
from ....opr.core.algorithm import Args, Binder
from ...toolkit.strided import THREADS, Walk, grid_for


def _grouped_strides(layout: TensorLayout, groups: int) -> Shape:
    """With the second axis split into groups."""
    batch, depth, *rest = layout.strides
    return batch, layout.shape[1] // groups * depth, depth, *rest


def _padded_walk(param: RelayoutFormatParam, src: TensorLayout, dst: TensorLayout) -> tuple[Walk, int, int]:
    """A walk over dst, src, and the numbers of the channel and the filter; then how many of those two are real."""
    if param.mode in PERMUTATIONS:
        unused = (0,) * dst.ndim
        return Walk.over(dst.shape, [dst.strides, src.permute(*PERMUTATIONS[param.mode]).strides, unused, unused]), 1, 1

    unpacks = param.mode is RelayoutMode.NCHW4_NCHW
    planar, packed = (dst, src) if unpacks else (src, dst)
    if param.mode is RelayoutMode.NCHW_NCHW4_WEIGHT:
        filters, channels = planar.shape[-4:-2]
        outer_shape = (1, *packed.shape)[-6:-4]
        planar_strides, packed_strides = (0, *planar.strides)[-5:], (0, *packed.strides)[-6:]
    else:
        filters, channels = param.group, planar.shape[1] // param.group
        outer_shape = (planar.shape[0], param.group)
        planar_strides, packed_strides = _grouped_strides(planar, param.group), _grouped_strides(packed, param.group)
    *outer, channel, row, column = planar_strides
    in_fours = (*outer, 4 * channel, row, column, channel)
    tensors = [in_fours, packed_strides] if unpacks else [packed_strides, in_fours]
    shape = (*outer_shape, ceil_div(channels, 4), *planar.shape[-2:], 4)
    return Walk.over(shape, [*tensors, (0, 0, 4, 0, 0, 1), (0, 1, 0, 0, 0, 0)]), channels, filters


def _encoding(dtype: DType) -> dict[str, object]:
    return {"scale": dtype.scale, "zero_point": dtype.zero_point, "is_unsigned": dtype.name == "quint8"}


def prepare_gather(args: Args[RelayoutFormatParam]) -> Binder:
    src, dst = args.layouts["src"], args.layouts["dst"]
    kernel = args.cuda.load_kernel(Path(__file__).with_suffix(".cuh"), "relayout_format_gather")
    walk, channels, filters = _padded_walk(args.param, src, dst)
    dst_strides, src_strides, channel_steps, filter_steps = walk.strides
    grid = grid_for(walk.count, args.cuda.gpu)
    return lambda t, _: kernel.bind(
        grid,
        THREADS,
        axes={"count": len(walk.shape), "size": walk.shape},
        count=walk.count,
        dst={"data": t["dst"].ptr, "stride": dst_strides},
        src={"data": t["src"].ptr, "stride": src_strides},
        channel={"data": None, "stride": channel_steps},
        filter={"data": None, "stride": filter_steps},
        channels=channels,
        filters=filters,
        source=_encoding(src.dtype),
        target=_encoding(dst.dtype),
        rescales=src.dtype != dst.dtype,
        element_bytes=src.dtype.itemsize,
        dst_is_padded=args.param.mode is not RelayoutMode.NCHW4_NCHW,
    )
