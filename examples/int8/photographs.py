"""Photographs to calibrate and to test with."""

from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

# These come with scikit-image.
FOR_TESTING = [
    "astronaut.png",  # NASA, public domain
    "camera.png",  # Lav Varshney, CC0
    "chelsea.png",  # Stefan van der Walt, CC0
    "coffee.png",  # Rachel Michetti, courtesy of Pikolo Espresso Bar, CC0
    "rocket.jpg",  # SpaceX, public domain
]
FOR_CALIBRATION = [
    "brick.png",  # CC0Textures, CC0
    "clock_motion.png",  # Stefan van der Walt, public domain
    "coins.png",  # Brooklyn Museum, no known restrictions
    "grass.png",  # linolafett, CC0
    "horse.png",  # Andreas Preuss, CC0
    "hubble_deep_field.jpg",  # NASA, public domain
    "ihc.png",  # Center for Microscopy and Molecular Imaging, no known restrictions
    "motorcycle_left.png",  # the Middlebury 2014 stereo benchmark
    "retina.jpg",  # Mikael Häggström, CC0
]
_MEAN, _DEVIATION, _CROP = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225]), 0.875


def bundled(names: list[str]) -> list[Path]:
    return [files("skimage") / "data" / name for name in names]


def load_photograph(path: Path) -> Image.Image:
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    # Pillow would clip 16-bit grey to white. From a PGM, and in old releases from a PNG, it opens that as I.
    is_16_bit = image.mode.startswith("I;16") or (image.mode == "I" and stored.format in ("PNG", "PPM"))
    return (image.convert("I").point(lambda v: v / 257) if is_16_bit else image).convert("RGB")


def as_batch(paths: list[Path], height: int, width: int) -> np.ndarray:
    """In NCHW, cropped to their centres and normalised as for ImageNet."""
    crops = [ImageOps.fit(load_photograph(path), (width, height), bleed=(1 - _CROP) / 2) for path in paths]
    return np.ascontiguousarray(((np.float32(crops) / 255 - _MEAN) / _DEVIATION).transpose(0, 3, 1, 2))
