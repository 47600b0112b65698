"""Tensor maps: the descriptors that Hopper's TMA copies go by."""

import ctypes
from collections.abc import Sequence

from .driver import api, checked

_MAP_BYTES = 128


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
