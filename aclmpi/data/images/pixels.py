"""Image files of any size, mode and depth, as RGB squares. White is 255 at every depth."""

import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from aclmpi.errors import InputError, listing
from aclmpi.models.backbones import Framing

FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
MAX_PIXELS = 80_000_000
# A deep image is rounded to bytes only if it spans so many of their levels.
MIN_LEVELS = 128
# Floating-point pixels run from 0 to 1, unless a data set has some beyond this.
MAX_UNIT = 2.0


def float_peak(files: Sequence[Path]) -> float:
    """The largest size of a floating-point pixel in these files, or −1 if they have none."""
    found = (_read(file) for file in files if file.suffix.lower() in (".tif", ".tiff"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        floats = (v for v in found if isinstance(v, np.ndarray) and v.dtype.kind == "f")
        return float(max((np.abs(values).max() for values in floats), default=-1))


def float_factor(peak: float) -> float:
    return 255.0 if peak <= MAX_UNIT else 1.0


def decoded(
    files: Sequence[Path], side: int, factor: float | None, framing: Framing | None = None
) -> np.ndarray:
    """(n, side, side, 3): bytes, or float32 if an image needs it. `factor` multiplies
    floating-point pixels; a run that stored none judged each image by itself. Images are stretched,
    unless a backbone has a `framing`."""
    x, faults = np.empty((len(files), side, side, 3), np.uint8), []
    with warnings.catch_warnings(), ThreadPoolExecutor(torch.get_num_threads()) as pool:
        warnings.simplefilter("ignore")  # on odd metadata, and on sizes that are refused here
        for row, found in enumerate(
            pool.map(partial(_square, side=side, factor=factor, framing=framing), files)
        ):
            if isinstance(found, str):
                faults.append(f"{files[row]} ({found})")
            else:
                x = x.astype(np.result_type(x, found), copy=False)
                x[row] = found
    if faults:
        raise InputError(f"Cannot read the image {listing(faults, 3)}. Replace or remove it.")
    return x


def _square(
    path: Path, side: int, factor: float | None, framing: Framing | None
) -> np.ndarray | str:
    """Upright and on white; or else what is wrong with it."""

    def resized(image: Image.Image) -> np.ndarray:
        if framing is None:
            return np.asarray(image.resize((side, side), Image.Resampling.BILINEAR))
        half, (x, y) = min(image.size) * min(framing.share, 1) / 2, np.divide(image.size, 2)
        box = (x - half, y - half, x + half, y + half)
        return np.asarray(image.resize((side, side), Image.Resampling[framing.mode.upper()], box))

    image = _read(path, side)
    if isinstance(image, np.ndarray):
        values = _levels(image, factor)
        low, high = values.min(), values.max()
        if low < 0 or high > 255 or 0 < high - low < MIN_LEVELS:
            planes = [Image.fromarray(plane.copy()) for plane in np.moveaxis(values, 2, 0)]
            return np.broadcast_to(np.dstack([resized(p) for p in planes]), (side, side, 3))
        rounded = values.round().astype(np.uint8)
        image = Image.fromarray(rounded if rounded.shape[2] > 1 else rounded[..., 0])
    if isinstance(image, str):
        return image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return resized(image.convert("RGB"))


def _levels(pixels: np.ndarray, factor: float | None) -> np.ndarray:
    """(height, width, 1 or 3), as float32."""
    values = np.atleast_3d(pixels).astype(np.float64)
    if pixels.dtype.kind == "f":
        values *= factor or (255 if values.max() <= 1 else 1)
    elif pixels.dtype.itemsize > 1:
        values /= 257
    if values.shape[2] in (2, 4):
        cover = (values[..., -1:] / max(values[..., -1].max(), 1e-30)).clip(0)
        values = values[..., :-1] * cover + 255 * (1 - cover)
    return values.clip(-1e30, 1e30).astype(np.float32)


def _read(path: Path, side: int = 0) -> Image.Image | np.ndarray | str:
    """An image of bytes; or deeper pixels, which Pillow's conversions would clip; or a fault."""
    try:
        try:
            with Image.open(path, formats=FORMATS) as file:
                if file.width * file.height > MAX_PIXELS:
                    return f"it has over {MAX_PIXELS:,} pixels"
                grey = file.mode.startswith(("I", "F"))
                if grey or ";16" not in str(file.tile[:1]) or file.format not in ("PNG", "TIFF"):
                    file.draft("RGB", (2 * side, 2 * side) if side else None)
                    image = ImageOps.exif_transpose(file)
                    return np.nan_to_num(np.asarray(image), posinf=0, neginf=0) if grey else image
        except Image.UnidentifiedImageError:
            if path.suffix.lower() not in (".tif", ".tiff"):
                return "it is no image"
        return _deep(path)
    except Exception as error:  # each decoder has errors of its own
        return str(error)


def _deep(path: Path) -> np.ndarray | str:
    """What Pillow cannot hold: colour beyond 8 bits, and 64-bit or half-precision pixels."""
    import imagecodecs
    import tifffile

    if path.suffix.lower() == ".png":
        return imagecodecs.png_decode(path.read_bytes())
    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        if page.imagewidth * page.imagelength > MAX_PIXELS or page.samplesperpixel > 4:
            return f"it has over {MAX_PIXELS:,} pixels, or over 4 channels"
        values = np.nan_to_num(page.asarray(), posinf=0, neginf=0)
        return np.moveaxis(values, 0, 2) if page.axes == "SYX" else values
