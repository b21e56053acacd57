"""Which images a client's folders hold, with each one's class and its side of the split."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from aclmpi.data.sources.folders import files_below, visible
from aclmpi.errors import InputError, listing

SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".webp", ".ppm", ".pgm"),
)
TRAIN, VALIDATION, TEST = range(3)
SIDES = (
    dict.fromkeys(("train", "training", "trainset", "trainingset"), TRAIN)
    | dict.fromkeys(("val", "valid", "validation", "dev", "valset", "validationset"), VALIDATION)
    | dict.fromkeys(("test", "testing", "testset", "eval", "holdout"), TEST)
)


class Listed(NamedTuple):
    files: list[Path]
    classes: list[str]
    test: np.ndarray | None  # whether each is for testing, if the folders say so


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def _side(name: str) -> int | None:
    return SIDES.get("".join(filter(str.isalpha, name.lower())) if name[-1].isalpha() else "")


def _is_split(names: set[str], where: Path) -> bool:
    """Whether these folders, side by side, are a split. A class may be called train."""
    sides = {name: _side(name) for name in names}
    others = sorted(name for name, side in sides.items() if side is None)
    if others and TRAIN in sides.values() and len({*sides.values()}) > 2:
        raise InputError(
            f"{where} has folders for training and testing, and also {listing(others)}. Move "
            "those into one of them, or away."
        )
    return bool(names) and not others


def client_folders(root: Path) -> dict[str, list[Path]]:
    """By client: its folder, or its folder in each of train/, test/ and the like."""
    tops = [path for path in visible(root) if path.is_dir()]
    if _is_split({top.name for top in tops}, root):
        tops = [path for top in tops for path in visible(top) if path.is_dir()]
    found: dict[str, list[Path]] = {}
    for folder in tops:
        found.setdefault(folder.name, []).append(folder)
    return found


def listed(folders: list[Path], root: Path | None = None) -> Listed:
    """Of one client. `root` is where a split above the clients would begin."""
    files, paths = [], []
    for folder in folders:
        above = folder.relative_to(root).parts[:-1] if root else ()
        for file in filter(is_image, files_below(folder)):
            files.append(file)
            paths.append([*above, *file.relative_to(folder).parts[:-1]])
    if not files:
        raise InputError(f"{folders[0]} holds no images. Arrange the images as client/class/file.")
    sides = None
    for depth in (0, 1):
        names = {path[depth] if len(path) > depth else "." for path in paths}
        real = depth or len({_side(n) for n in names}) > 1 or all(len(p) > 1 for p in paths)
        if sides is None and real and _is_split(names, folders[0]):
            sides = np.array([_side(path.pop(depth)) for path in paths])
    if [] in paths:
        raise InputError(
            f"{files[paths.index([])]} is in no class folder. Arrange the images as "
            "client/class/file, with train and test folders at any of those levels if you like."
        )
    # Beside a test folder, validation images train; without one, they take its place.
    test = sides == sides.max() if sides is not None and sides.any() else None
    return Listed(files, [path[0] for path in paths], test)
