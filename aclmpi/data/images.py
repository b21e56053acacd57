"""`source: images`: folders of the form client/class/file."""

import os
import re
import warnings
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from aclmpi.config import DataConfig
from aclmpi.data.encoding import Encoding, NewData
from aclmpi.data.folders import Entry, share_out, visible
from aclmpi.data.holdings import Client, Holdings, Reader, Tested, held_out
from aclmpi.data.names import natural_order, value_key
from aclmpi.distributed.world import World
from aclmpi.errors import InputError, listing
from aclmpi.seeding import stream

SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".ppm",
    ".pgm",
)
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
MAX_PIXELS = 80_000_000
MAX_BYTES = 2**33


def load(config: DataConfig, seed: int, world: World) -> Holdings:
    assert config.path

    def scan(root: Path) -> list[Entry]:
        return [Entry(p.name, p, len(list(_files(p)))) for p in visible(root) if p.is_dir()]

    found = share_out(config.path, scan, "client/class/file folders", world)
    with world.agreement():
        listed = [_classified(found.paths[number]) for number in found.mine]
        _check_room(sum(len(files) for files, _ in listed), config.image_size)
    spellings = sorted(set().union(*world.allgather({c for _, own in listed for c in own})))
    by_key = {value_key(name, config.match_case): name for name in reversed(spellings)}
    keys = sorted(by_key, key=natural_order)
    numbers = {name: keys.index(value_key(name, config.match_case)) for name in spellings}

    numeric = config.task == "regression"

    def split(number: int, classes: list[str]) -> tuple[np.ndarray, np.ndarray]:
        y = _values(classes) if numeric else np.array([numbers.get(name, -1) for name in classes])
        key = zlib.crc32(value_key(found.names[number]).encode(errors="replace"))
        return y, held_out(y, config.test_share, stream(seed, "test split", key))

    def client(number: int) -> Client:
        files, classes = _classified(found.paths[number])
        x, (y, test) = _decoded(files, config.image_size), split(number, classes)
        return Client(x[~test], y[~test], x[test], y[test])

    read = Reader(lambda wanted: [client(number) for number in wanted])
    with world.agreement():
        clients = read(found.mine)
    tested: list[Tested] = [
        (int(number), str(files[i].relative_to(config.path)), None)
        for number, (files, classes) in zip(found.mine, listed, strict=True)
        for i in np.flatnonzero(split(number, classes)[1])
    ]
    notes = []
    own = (file for number in found.mine for file in _files(found.paths[number]))
    others = [str(file.relative_to(config.path)) for file in own if not _is_image(file)]
    if skipped := sorted(name for part in world.allgather(others) for name in part):
        notes.append(f"Skipped, as not images: {listing(skipped, 3)}.")
    if merged := [name for name in spellings if name not in by_key.values()]:
        notes.append(
            f"Letter case is ignored in the classes {listing(merged)} (see data.match_case)."
        )
    return Holdings(
        found.names,
        found.owners,
        clients,
        read,
        found.movable,
        None if numeric else [by_key[key] for key in keys],
        "regression" if numeric else "classification",
        notes=notes,
        tested=tested,
    )


def read_new(path: Path, config: DataConfig, encoding: Encoding, labelled: bool) -> NewData:
    """One image or a folder of them; with labels, a folder of the form class/file."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Name an image or a folder of images.")
    y = None
    if labelled and encoding.target:
        files, classes = _classified(path)
        y = _values(classes)
    elif labelled:
        files, classes = _classified(path)
        known = {value_key(name, config.match_case): i for i, name in enumerate(encoding.labels)}
        if unknown := sorted({c for c in classes if value_key(c, config.match_case) not in known}):
            raise InputError(
                f"{path / unknown[0]}: the run knows the classes {listing(encoding.labels, 10)}. "
                "Rename or remove that folder, or train again."
            )
        y = np.array([known[value_key(name, config.match_case)] for name in classes])
    else:
        files = list(filter(_is_image, _files(path))) if path.is_dir() else [path]
        if not files:
            raise InputError(f"{path} holds no images. Use the endings {listing(SUFFIXES, 20)}.")
    _check_room(len(files), config.image_size)
    ids = [str(file.relative_to(path)) if path.is_dir() else file.name for file in files]
    return NewData(_decoded(files, config.image_size), y, "file", ids)


def _values(folders: list[str]) -> np.ndarray:
    """For regression, a class folder's name is the number to predict."""
    if wrong := sorted(
        {n for n in folders if not re.fullmatch(r"-?\d{1,20}(\.\d+)?", value_key(n))}
    ):
        raise InputError(
            f"data.task is regression, and the folder '{wrong[0]}' is not named by a number. "
            "Name each after its images' value, such as 42.5."
        )
    return np.array([float(value_key(name)) for name in folders])


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def _files(folder: Path, above: frozenset[str] = frozenset()) -> Iterator[Path]:
    real = os.path.realpath(folder)
    for entry in visible(folder) if real not in above else ():  # a link may point back up
        yield from _files(entry, above | {real}) if entry.is_dir() else [entry]


def _classified(folder: Path) -> tuple[list[Path], list[str]]:
    files = list(filter(_is_image, _files(folder)))
    loose = [file for file in files if file.parent == folder]
    if loose or not files:
        problem = f"{loose[0]} is in no class folder" if loose else f"{folder} holds no images"
        raise InputError(f"{problem}. Arrange the images as client/class/file.")
    return files, [file.relative_to(folder).parts[0] for file in files]


def _check_room(count: int, side: int) -> None:
    if count * side * side * 3 > MAX_BYTES:
        raise InputError(
            f"{count:,} images of {side}×{side} are over the limit of 8 GiB a rank. "
            "Use more ranks, or a smaller data.image_size."
        )


def _decoded(files: list[Path], side: int) -> np.ndarray:
    x, faults = np.empty((len(files), side, side, 3), np.uint8), []
    with warnings.catch_warnings(), ThreadPoolExecutor(torch.get_num_threads()) as pool:
        warnings.simplefilter("ignore")  # on odd metadata, and on sizes that are refused here
        for row, found in enumerate(pool.map(partial(_read, side=side), files)):
            if isinstance(found, str):
                faults.append(f"{files[row]} ({found})")
            else:
                x[row] = found
    if faults:
        raise InputError(f"Cannot read the image {listing(faults, 3)}. Replace or remove it.")
    return x


def _read(path: Path, side: int) -> np.ndarray | str:
    """Upright, in RGB on white, and stretched to a square; or else what is wrong with it."""
    try:
        with Image.open(path, formats=FORMATS) as file:
            if file.width * file.height > MAX_PIXELS:
                return f"it has over {MAX_PIXELS:,} pixels"
            file.draft("RGB", (2 * side, 2 * side))
            image = ImageOps.exif_transpose(file)
    except Image.UnidentifiedImageError:
        return "it is no image"
    except Exception as error:  # each decoder has errors of its own
        return str(error)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these to white
        values = np.nan_to_num(np.asarray(image, np.float64))
        scale = 1 / 257 if image.mode != "F" else 255 if values.max() <= 1 else 1
        image = Image.fromarray((values * scale).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB").resize((side, side), Image.Resampling.BILINEAR))
