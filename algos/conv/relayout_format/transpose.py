"""Contiguous RelayoutFormat problems, as transpositions between planar and interleaved channels."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ....handle.cuda.handle import CudaHandle
from ....handle.layout import TensorLayout, ceil_div, round_up
from ....opr.conv.relayout_format import RelayoutFormatParam, RelayoutMode
from ....opr.core.algorithm import Binder

THREADS = 256
_SMALL_TILE_BYTES, _TILE_BYTES, _LARGE_TILE_BYTES = 8 << 10, 16 << 10, 32 << 10
_LINE_BYTES = 128
_VECTOR_BYTES = 16
_PIXEL_STEP = 32  # so that tiles cut rows between 32-byte sectors
_MAX_BLOCKS = 2**31 - 1
_TO_PLANAR = (RelayoutMode.NCHW4_NCHW, RelayoutMode.NHWC_NCHW, RelayoutMode.CHWN4_NCHW4)


@dataclass(frozen=True)
class Transposition:
    """The planar tensor is [images, channels, pixels]. The interleaved one is seen as [images, slabs, pixels, lanes],
    where a slab is `lanes` consecutive channels. Strides are the interleaved tensor's, and all is in elements."""

    to_planar: bool
    element_bytes: int
    planar_alignment: int
    interleaved_alignment: int
    images: int
    channels: int
    padded_channels: int
    pixels: int
    lanes: int
    image_stride: int
    slab_stride: int
    pixel_stride: int
    padding: int
    """Real zero, as it is stored."""

    @property
    def vector(self) -> int:
        return _VECTOR_BYTES // self.element_bytes

    def with_images_joined(self) -> "Transposition":
        """As one image if the slabs run on evenly, so that small images can share a tile."""
        has_gaps = self.channels % self.lanes or self.image_stride != self.channels * self.pixels
        if has_gaps or self.pixel_stride != self.lanes:
            return self
        channels, slab = self.images * self.channels, self.lanes * self.pixels
        return replace(self, images=1, channels=channels, padded_channels=channels, image_stride=0, slab_stride=slab)

    def tile(self) -> tuple[int, int]:
        """Channels and pixels: either whole slabs, or part of one. Tiles start on whole vectors where they can."""
        room = self._tile_bytes() // (self.lanes * self.element_bytes) // _PIXEL_STEP * _PIXEL_STEP
        if self.pixels > room:
            return self.lanes, round_up(ceil_div(self.pixels, ceil_div(self.pixels, room)), _PIXEL_STEP)
        slabs, in_step = room // self.pixels, self.vector // math.gcd(self.vector, self.lanes * self.pixels)
        slabs = min(slabs // in_step * in_step or slabs, ceil_div(self.channels, self.lanes))
        return slabs * self.lanes, self.pixels

    def _tile_bytes(self) -> int:
        """Small tiles overlap their loads and stores best, unless they cut rows in the middle of vectors."""
        slab_bytes = self.lanes * round_up(self.pixels, _PIXEL_STEP) * self.element_bytes
        if self.lanes <= 4 or slab_bytes <= _TILE_BYTES:
            return _TILE_BYTES
        return _LARGE_TILE_BYTES if slab_bytes <= _LARGE_TILE_BYTES or self.pixels % self.vector else _SMALL_TILE_BYTES

    def tile_counts(self) -> tuple[int, int, int]:
        channels, pixels = self.tile()
        return ceil_div(self.channels, channels), ceil_div(self.pixels, pixels), self.images


def as_transposition(param: RelayoutFormatParam, src: TensorLayout, dst: TensorLayout) -> Transposition | None:
    """None for a problem that the tiled kernel does not take."""
    mode, size = param.mode, src.dtype.itemsize
    if mode is RelayoutMode.NCHW_NCHW4_WEIGHT or src.dtype != dst.dtype:
        return None
    if not (src.is_contiguous() and dst.is_contiguous()):
        return None
    planar, interleaved = (dst, src) if mode in _TO_PLANAR else (src, dst)
    images, channels, pixels = *planar.shape[:2], math.prod(planar.shape[2:4])
    if mode in (RelayoutMode.NCHW4_CHWN4, RelayoutMode.CHWN4_NCHW4):
        # Four channels move as one element, and the batch takes the channels' place.
        images, channels, pixels, size = 1, images, channels * pixels, 4 * size
        if size > min(8, src.alignment, dst.alignment):
            return None
    if mode in (RelayoutMode.NCHW_NCHW4, RelayoutMode.NCHW4_NCHW):
        images, channels, lanes = images * param.group, channels // param.group, 4
        padded_channels, slab_stride, pixel_stride = round_up(channels, 4), 4 * pixels, 4
    else:
        lanes = channels if channels <= 4 else min(1 << (channels - 1).bit_length(), _LINE_BYTES // size)
        padded_channels, slab_stride, pixel_stride = channels, lanes, channels
    problem = Transposition(
        to_planar=mode in _TO_PLANAR,
        element_bytes=size,
        planar_alignment=planar.alignment // size,
        interleaved_alignment=interleaved.alignment // size,
        images=images,
        channels=channels,
        padded_channels=padded_channels,
        pixels=pixels,
        lanes=lanes,
        image_stride=interleaved.nbytes // size // images,
        slab_stride=slab_stride,
        pixel_stride=pixel_stride,
        padding=dst.dtype.zero_point,
    ).with_images_joined()
    return problem if math.prod(problem.tile_counts()) <= _MAX_BLOCKS else None


def _divisor(value: int) -> dict[str, int]:
    return {"value": value, "reciprocal": ceil_div(1 << 31, value)}


def _word_width(p: Transposition, tile_channels: int) -> int:
    """The elements in the widest word of the interleaved tensor that is always aligned and within one tile."""
    if p.lanes > 4:
        return math.gcd(p.vector, p.interleaved_alignment, p.pixel_stride)
    # A word that splits pixels must stay within a slab too.
    channels = 3 if p.lanes == 3 else math.gcd(tile_channels, p.padded_channels)
    return math.gcd(p.vector, p.interleaved_alignment, p.image_stride, channels * p.pixels)


def prepare_transpose(handle: CudaHandle, p: Transposition) -> Binder:
    (tile_channels, tile_pixels), counts = p.tile(), p.tile_counts()
    kernel = handle.load_kernel(
        Path(__file__).with_suffix(".cuh"),
        "relayout_format_transpose",
        THREADS=THREADS,
        TO_PLANAR=p.to_planar,
        ELEMENT_BYTES=p.element_bytes,
        LANES=p.lanes,
        WIDTH=_word_width(p, tile_channels),
    )
    pitch = tile_pixels + (p.pixels - tile_pixels) % p.vector
    # A warp's words start `vector` rows apart, and meet different banks if that is an odd number of vectors.
    skew = p.vector if p.lanes > max(p.vector, 4) and pitch % 2 == 0 else 0
    run_rows = 1 if tile_pixels < p.pixels else p.vector if skew else tile_channels
    run_alignment = math.gcd(p.planar_alignment, run_rows * p.pixels, (p.images > 1) * p.channels * p.pixels)
    fields: dict[str, Any] = {
        "channels": p.channels,
        "padded_channels": p.padded_channels,
        "pixels": p.pixels,
        "image_stride": p.image_stride,
        "slab_stride": p.slab_stride,
        "pixel_stride": p.pixel_stride,
        "channel_tiles": counts[0],
        "pixel_tiles": counts[1],
        "tile_channels": tile_channels,
        "tile_pixels": _divisor(tile_pixels),
        "pitch": pitch,
        "skew": skew,
        "padding": p.padding,
        "run_rows": run_rows,
        "run_vectors": _divisor(ceil_div(run_rows * tile_pixels, p.vector) + (run_alignment % p.vector > 0)),
    }
    shared_bytes = (tile_channels * pitch + tile_channels // p.vector * skew + p.vector) * p.element_bytes
    planar, interleaved = ("dst", "src") if p.to_planar else ("src", "dst")
    return lambda t, _: kernel.bind(
        math.prod(counts), THREADS, shared_bytes=shared_bytes, planar=t[planar], interleaved=t[interleaved], **fields
    )
