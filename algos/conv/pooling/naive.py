import numpy as np

from ....handle.tensor import Array
from ....opr.conv.pooling import PoolingForward, PoolingMode, PoolingParam
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ...toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm
from ...toolkit.rounding import as_stored
from .problem import EVERY_POOLING, averaged_as


def _reduce(param: PoolingParam, images: Array, result: tuple[int, ...], how: np.ufunc, nothing: float) -> Array:
    """Over the part of each window that lies in the images, which are [N, C / lanes, H, W, lanes]."""
    for axis, count, pad, window, stride in zip((2, 3), result, param.pad, param.window, param.stride, strict=True):
        starts = (np.arange(count) * stride - pad).tolist()
        parts = (images[(slice(None),) * axis + (slice(max(at, 0), max(at + window, 0)),)] for at in starts)
        images = np.stack([how.reduce(part, axis, initial=nothing) for part in parts], axis)
    return images


@register_algorithm(PoolingForward, device="cpu", priority=NAIVE_PRIORITY)
class NaivePooling(NaiveAlgorithm[PoolingParam]):
    takes = EVERY_POOLING

    def compute(self, args: Args[PoolingParam], tensors: Tensors) -> None:
        param = args.param
        src, dst = (param.format.in_blocks(tensors[name]) for name in ("src", "dst"))
        values, result = src.numpy().astype(np.float64), dst.shape[2:4]
        if param.mode is PoolingMode.MAX:
            dst.numpy()[...] = _reduce(param, values, result, np.maximum, -np.inf)
            return
        sums = _reduce(param, values - src.dtype.zero_point, result, np.add, 0)
        counts: Array = np.array(param.window_h * param.window_w)
        if param.mode is PoolingMode.AVERAGE_COUNT_EXCLUDE_PADDING:
            counts = _reduce(param, np.ones((1, 1, *src.shape[2:4], 1)), result, np.add, 0)
        if not src.dtype.is_quantized:
            dst.numpy()[...] = sums / counts
            return
        source, target = averaged_as(src.dtype, dst.dtype)
        sums += counts * (src.dtype.zero_point - source.zero_point)
        means = sums.astype(np.float32) / counts.astype(np.float32)
        dst.numpy()[...] = as_stored(means * np.float32(source.unit), target)
