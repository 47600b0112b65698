"""Tensor maps: the descriptors that Hopper's TMA copies go by."""

import ctypes
from collections.abc import Sequence

from .driver import api, checked

_MAP_BYTES = 128
# These drivers set bit 85 of a map even for small tensors, for which CUTLASS clears it.
_SMALL_TENSOR_BYTES, _LAST_DRIVER_WITH_SMALL_TENSOR_FAULT = 128 << 10, 13010


def encode_tiled(
    ptr: int, itemsize: int, sizes: Sequence[int], byte_strides: Sequence[int], box: Sequence[int]
) -> bytes:
    """Describe a tensor, innermost axis first, for boxes swizzled at their own width. Loads past an edge give zeros.

    The innermost axis is dense and has no stride.
    """
    driver = api()
    tensor_map = checked(
        driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * itemsize}"),
            len(sizes),
            ptr,
            [driver.cuuint64_t(size) for size in sizes],
            [driver.cuuint64_t(stride) for stride in byte_strides],
            [driver.cuuint32_t(side) for side in box],
            [driver.cuuint32_t(1)] * len(sizes),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{box[0] * itemsize}B"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(tensor_map.getPtr(), _MAP_BYTES)


def encode_im2col(
    ptr: int,
    sizes: Sequence[int],
    strides: Sequence[int],
    lower: Sequence[int],
    upper: Sequence[int],
    steps: Sequence[int],
    channels: int,
    pixels: int,
) -> bytes:
    """Describe images of bytes as [C, W, H, N], for swizzled boxes of `pixels` by `channels`.

    Windows start every `steps` pixels, from `lower` to `upper` past the last one. Those three are (W, H).
    """
    driver = api()
    tensor_map = checked(
        driver.cuTensorMapEncodeIm2col(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
            len(sizes),
            ptr,
            [driver.cuuint64_t(size) for size in sizes],
            [driver.cuuint64_t(stride) for stride in strides],
            list(lower),
            list(upper),
            channels,
            pixels,
            [driver.cuuint32_t(step) for step in (1, *steps, 1)],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{channels}B"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    encoded = bytearray(ctypes.string_at(tensor_map.getPtr(), _MAP_BYTES))
    span = sizes[0] + sum((size - 1) * stride for size, stride in zip(sizes[1:], strides, strict=True))
    if span < _SMALL_TENSOR_BYTES and checked(driver.cuDriverGetVersion()) <= _LAST_DRIVER_WITH_SMALL_TENSOR_FAULT:
        encoded[10] &= ~0x20
    return bytes(encoded)
