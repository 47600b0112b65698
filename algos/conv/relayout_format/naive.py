import numpy as np

from ....handle.tensor import Array
from ....opr.conv.relayout_format import PERMUTATIONS, RelayoutFormat, RelayoutFormatParam, RelayoutMode
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ...toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm, real_values
from ...toolkit.quantized import WITH_ZERO_POINTS
from ...toolkit.rounding import round_and_saturate


def _pad_to_four(x: Array, axis: int, zero: int) -> Array:
    padding = np.full_like(x, zero, shape=(*x.shape[:axis], -x.shape[axis] % 4, *x.shape[axis:][1:]))
    return np.concatenate([x, padding], axis)


def _pack_channels(x: Array, zero: int) -> Array:
    """[..., C, H, W] to [..., C/4, H, W, 4]."""
    *outer, channels, height, width = (x := _pad_to_four(x, -3, zero)).shape
    return np.moveaxis(x.reshape(*outer, channels // 4, 4, height, width), -3, -1)


@register_algorithm(RelayoutFormat, device="cpu", priority=NAIVE_PRIORITY)
class NaiveRelayoutFormat(NaiveAlgorithm[RelayoutFormatParam]):
    takes = WITH_ZERO_POINTS

    def compute(self, args: Args[RelayoutFormatParam], tensors: Tensors) -> None:
        param = args.param
        src, dst = tensors["src"], tensors["dst"]
        x = src.numpy() if src.dtype == dst.dtype else round_and_saturate(real_values(src) / dst.dtype.unit, dst.dtype)
        (batch, _, height, width), zero = x.shape[:4], dst.dtype.zero_point
        if param.mode in PERMUTATIONS:
            x = x.transpose(PERMUTATIONS[param.mode])
        elif param.mode is RelayoutMode.NCHW_NCHW4_WEIGHT:
            x = _pack_channels(_pad_to_four(x, -4, zero), zero)
        elif param.mode is RelayoutMode.NCHW_NCHW4:
            x = _pack_channels(x.reshape(batch, param.group, -1, height, width), zero)
        else:
            x = np.moveaxis(x, -1, 2).reshape(batch, param.group, -1, height, width)
            x = x[:, :, : dst.shape[1] // param.group]
        dst.numpy()[...] = x.reshape(dst.shape)
