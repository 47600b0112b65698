"""Tensor maps: the descriptors that Hopper's TMA copies go by."""

import ctypes
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ..errors import ArgumentError, DeviceError
from ..layout import Shape
from ..symbols import lifted
from .driver import api, checked

_MAP_BYTES = 128
_STAND_IN = 1 << 36
"""Maps are encoded for this address, so that one serves every tensor of a layout."""
# These drivers set bit 85 of a map even for small tensors, for which CUTLASS clears it.
_SMALL_TENSOR_BYTES, _LAST_DRIVER_WITH_SMALL_TENSOR_FAULT = 128 << 10, 13010


class TensorMap(NamedTuple):
    """A TMA descriptor, from `encode_tiled` or `encode_im2col`: the value of a kernel's `ok::TensorMap` field.

    Attributes:
        address: The tensor's address, which is the descriptor's first 8 bytes.
        rest: The other 120 bytes.
    """

    address: int
    rest: bytes


def _at(ptr: int, rest: bytes) -> TensorMap:
    if ptr % 16:
        raise ArgumentError(f"a tensor map's address is {ptr:#x}; it must be a multiple of 16")
    return TensorMap(ptr, rest)


def _after_address(result: tuple[Any, ...]) -> bytes:
    encoded = ctypes.string_at(checked(result).getPtr(), _MAP_BYTES)
    if int.from_bytes(encoded[:8], "little") != _STAND_IN:
        raise DeviceError("this driver's tensor maps do not start with their address")
    return encoded[8:]


def encode_tiled(
    ptr: int, itemsize: int, sizes: Sequence[int], byte_strides: Sequence[int], box: Sequence[int]
) -> TensorMap:
    """Encode a tiled TMA descriptor, as `cuTensorMapEncodeTiled` does. Loads past an edge give zeros.

    Args:
        ptr: The tensor's address, a multiple of 16.
        itemsize: The size of an element in bytes.
        sizes: The length of each axis, innermost first.
        byte_strides: The stride of each axis but the innermost, which is contiguous.
        box: The elements that one copy moves along each axis. Its innermost side must be 32, 64 or 128 bytes, and is
            also the width of the swizzle.

    Raises:
        ArgumentError: `ptr` is misaligned.
        DeviceError: The driver refuses the description.
    """
    return _at(ptr, _tiled(itemsize, tuple(sizes), tuple(byte_strides), tuple(box)))


@lifted
@lru_cache(maxsize=1024)
def _tiled(itemsize: int, sizes: Shape, byte_strides: Shape, box: Shape) -> bytes:
    driver = api()
    return _after_address(
        driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * itemsize}"),
            len(sizes),
            _STAND_IN,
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


def encode_im2col(
    ptr: int,
    sizes: Sequence[int],
    strides: Sequence[int],
    lower: Sequence[int],
    upper: Sequence[int],
    steps: Sequence[int],
    channels: int,
    pixels: int,
) -> TensorMap:
    """Encode an im2col TMA descriptor for NHWC images, as `cuTensorMapEncodeIm2col` does for 1-byte elements.

    Args:
        ptr: The tensor's address, a multiple of 16.
        sizes: (C, W, H, N), with C in bytes.
        strides: The strides of W, H and N, in bytes.
        lower: For (W, H), the offset of the first window's corner from the first pixel; negative for padding.
        upper: For (W, H), the offset from the last pixel of the last position that a window's corner may have.
        steps: For (W, H), the convolution's stride.
        channels: The bytes that one copy takes of each pixel: 32, 64 or 128. It is also the width of the swizzle.
        pixels: The pixels that one copy takes.

    Raises:
        ArgumentError: `ptr` is misaligned.
        DeviceError: The driver refuses the description.
    """
    return _at(ptr, _im2col(tuple(sizes), tuple(strides), tuple(lower), tuple(upper), tuple(steps), channels, pixels))


@lifted
@lru_cache(maxsize=1024)
def _im2col(
    sizes: Shape, strides: Shape, lower: Shape, upper: Shape, steps: Shape, channels: int, pixels: int
) -> bytes:
    driver = api()
    rest = _after_address(
        driver.cuTensorMapEncodeIm2col(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
            len(sizes),
            _STAND_IN,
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
    span = sizes[0] + sum((size - 1) * stride for size, stride in zip(sizes[1:], strides, strict=True))
    if span < _SMALL_TENSOR_BYTES and checked(driver.cuDriverGetVersion()) <= _LAST_DRIVER_WITH_SMALL_TENSOR_FAULT:
        return bytes((*rest[:2], rest[2] & ~0x20, *rest[3:]))
    return rest
