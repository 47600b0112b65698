import math

import numpy as np

from ....handle.tensor import Array
from ....opr.conv.conv_bias import ConvBiasForward, ConvShape, stays_integer, sum_scale
from ....opr.conv.conv_bias_param import ConvBiasParam, ConvMode, NonlineMode
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ....opr.core.rules import layouts_of
from ...toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm
from ...toolkit.rounding import round_and_saturate
from .problem import EVERY_CONVOLUTION


def _join_lanes(blocks: Array) -> Array:
    """[..., C / lanes, H, W, lanes] to [..., C, H, W]."""
    *outer, count, height, width, lanes = blocks.shape
    return np.moveaxis(blocks, -1, -3).reshape(*outer, count * lanes, height, width)


def _convolve(param: ConvBiasParam, shape: ConvShape, src: Array, filter: Array) -> Array:
    """NCHW, in float64, which holds any sum of int8 products exactly."""
    bordered = np.pad(src.astype(np.float64), [(0, 0), (0, 0), (0, 1), (0, 1)])
    weights = filter.astype(np.float64)
    if param.mode is ConvMode.CONVOLUTION:
        weights = weights[..., ::-1, ::-1]
    height, width = shape.result
    sums = np.zeros((shape.batch, shape.groups, shape.outputs, height * width))
    for tap in np.ndindex(shape.taps):
        axes = zip(tap, shape.image, shape.result, param.pad, param.stride, param.dilation, strict=True)
        # All the padding is the border's one row and column of zeros.
        h, w = ((np.arange(n) * step + i * apart - pad).clip(-1, side) for i, side, n, pad, step, apart in axes)
        under_tap = bordered.take(h, 2).take(w, 3).reshape(shape.batch, shape.groups, shape.inputs, -1)
        sums += np.ascontiguousarray(weights[..., *tap]) @ under_tap
    return sums.reshape(shape.batch, shape.channels, height, width)


_erfc = np.vectorize(math.erfc, [np.float64])


def _activate(x: Array, mode: NonlineMode) -> Array:
    """In the dtype of x. What needs exp or erfc is rounded once, so that it does not depend on one library's."""
    wide = x.astype(np.float64) if mode in (NonlineMode.SIGMOID, NonlineMode.SILU, NonlineMode.GELU) else x
    match mode:
        case NonlineMode.SIGMOID | NonlineMode.SILU:
            return np.asarray((wide if mode is NonlineMode.SILU else 1) / (np.exp(-wide) + 1), x.dtype)
        case NonlineMode.GELU:
            return np.asarray(0.5 * wide * _erfc(-math.sqrt(0.5) * wide), x.dtype)
        case NonlineMode.H_SWISH:
            return np.asarray(x * (x + 3).clip(0, 6) * (1 / 6))
        case NonlineMode.RELU | NonlineMode.RELU6:
            return x.clip(0, 6 if mode is NonlineMode.RELU6 else None)
    return x


def _finish_integers(param: ConvBiasParam, tensors: Tensors, sums: Array, bias: Array | int, z: Array | int) -> Array:
    layouts, dtype = layouts_of(tensors), tensors["dst"].dtype
    sums = sums.astype(np.int64) + (bias if dtype.is_quantized else 0)
    if stays_integer(param, layouts):
        return round_and_saturate(_activate(sums + z, param.nonline_mode), dtype)
    # Each operation from here on is rounded to float32.
    factors = tensors["filter_scale"].numpy()[:, None, None] if "filter_scale" in tensors else 1
    x = sums.astype(np.float32) * (np.float32(sum_scale(layouts)) * factors) + (0 if dtype.is_quantized else bias)
    if inner := param.inner_dtype:
        x = (round_and_saturate(x / inner.unit, inner).astype(np.float32) - inner.zero_point) * inner.unit
    if "z" in tensors:
        x = x + np.asarray(z, np.float32) * tensors["z"].dtype.unit
    x = _activate(x, param.nonline_mode)
    return round_and_saturate(x / dtype.unit, dtype) if dtype.is_quantized else x


@register_algorithm(ConvBiasForward, device="cpu", priority=NAIVE_PRIORITY)
class NaiveConvBias(NaiveAlgorithm[ConvBiasParam]):
    takes = EVERY_CONVOLUTION

    def compute(self, args: Args[ConvBiasParam], tensors: Tensors) -> None:
        param = args.param

        def in_nchw(name: str) -> Array:
            stored = _join_lanes(param.format.in_blocks(tensors[name]).numpy())
            return stored.astype(np.int16) - zero_point if (zero_point := tensors[name].dtype.zero_point) else stored

        filter = _join_lanes(param.filter_in_blocks(tensors["filter"]).numpy())
        sums = _convolve(param, args.problem, in_nchw("src"), filter)
        bias, z = (in_nchw(name) if name in tensors else 0 for name in ("bias", "z"))
        if tensors["src"].dtype.is_quantized:
            result = _finish_integers(param, tensors, sums, bias, z)
        else:
            result = _activate(sums + np.asarray(bias, np.float64) + np.asarray(z, np.float64), param.nonline_mode)
        by_lane = np.moveaxis(param.format.in_blocks(tensors["dst"]).numpy(), -1, 2)
        by_lane[...] = result.reshape(by_lane.shape)
