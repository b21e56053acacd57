"""Which images a client's folders hold, with each one's class and its side of the split.

The layout is client/class/file. Folders such as train/ and test/ may stand above the clients,
above the classes, or below the classes.
"""

from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import numpy as np

from aclmpi.data.sources.folders import files_below, visible_entries
from aclmpi.errors import InputError, listing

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

# The names of the folders on the way to an image, but for its client's own.
Route = tuple[str, ...]


class SplitSide(IntEnum):
    """A side of a split. Of those that a client has, the last one is for testing."""

    TRAIN = 0
    VALIDATION = 1
    TEST = 2


# What people call the folder of each side, in lower case and with nothing but its letters.
SIDE_NAMES = {
    SplitSide.TRAIN: ("train", "training", "trainset", "trainingset"),
    SplitSide.VALIDATION: ("val", "valid", "validation", "dev", "valset", "validationset"),
    SplitSide.TEST: ("test", "testing", "testset", "eval", "holdout"),
}


@dataclass(frozen=True, kw_only=True)
class ImageList:
    """One client's images."""

    files: list[Path]
    classes: list[str]  # the name of each one's class folder
    is_test: np.ndarray | None  # whether each is for testing, if the folders say so


def is_image(path: Path) -> bool:
    """Return whether a file is an image, by its name alone."""
    return path.suffix.lower() in SUFFIXES


def find_client_folders(root: Path) -> dict[str, list[Path]]:
    """Return each client's folder by name; or its folder in each of train/, test/ and the like."""
    folders = _subfolders(root)
    if _is_split({folder.name for folder in folders}, root):
        folders = [folder for side in folders for folder in _subfolders(side)]
    by_client: dict[str, list[Path]] = {}
    for folder in folders:
        by_client.setdefault(folder.name, []).append(folder)
    return by_client


def list_images(
    folders: list[Path], root: Path | None = None, *, private: bool = False
) -> ImageList:
    """Return the images in one client's folders. A split above the clients begins at `root`.

    The layout follows from where the images are. In a `private` run it follows from the folders
    that exist, so that no image decides how another is read, and there may be no images at all.
    """
    files = []
    routes = []
    for folder in folders:
        for file in filter(is_image, files_below(folder)):
            files.append(file)
            routes.append(_route(file.parent, folder, root))
    if not files and not private:
        raise InputError(f"{folders[0]} holds no images. Arrange the images as client/class/file.")

    layout = routes
    if private:
        layout = [_route(end, folder, root) for folder in folders for end in _innermost(folder)]
    depth = _find_split_depth(layout, folders[0])

    is_test = None
    if depth is not None:
        sides = _sides_at(depth, files, routes)
        # Beside a test folder, validation images train; without one, they take its place.
        last_side = max(_side_of(name) or SplitSide.TRAIN for name in _names_at(layout, depth))
        if last_side != SplitSide.TRAIN:
            is_test = sides == last_side
        routes = [route[:depth] + route[depth + 1 :] for route in routes]

    for file, route in zip(files, routes, strict=True):
        if not route:
            raise _misplaced_image_error(file, "class folder")
    return ImageList(files=files, classes=[route[0] for route in routes], is_test=is_test)


def _route(folder: Path, client_folder: Path, root: Path | None) -> Route:
    above = client_folder.relative_to(root).parts[:-1] if root else ()
    return (*above, *folder.relative_to(client_folder).parts)


def _innermost(folder: Path, levels: int = 2) -> list[Path]:
    """Return the folders that have none in them, or lie `levels` down: a class's, or a side's."""
    subfolders = _subfolders(folder) if levels else []
    if not subfolders:
        return [folder]
    return [end for subfolder in subfolders for end in _innermost(subfolder, levels - 1)]


def _misplaced_image_error(file: Path, lacking: str) -> InputError:
    return InputError(
        f"{file} is in no {lacking}. Arrange the images as "
        "client/class/file, with train and test folders at any of those levels if you like."
    )


def _subfolders(folder: Path) -> list[Path]:
    return [entry for entry in visible_entries(folder) if entry.is_dir()]


def _side_of(folder_name: str) -> SplitSide | None:
    """Return the side that a folder's name stands for. 'Train_Set' is one, and 'train2' is not."""
    if not folder_name[-1].isalpha():
        return None
    letters = "".join(filter(str.isalpha, folder_name.lower()))
    for side, names in SIDE_NAMES.items():
        if letters in names:
            return side
    return None


def _is_split(names: set[str], where: Path) -> bool:
    """Return whether these folders, side by side, are a split. A class may be called train."""
    others = sorted(name for name in names if _side_of(name) is None)
    sides = {_side_of(name) for name in names} - {None}
    if others and SplitSide.TRAIN in sides and len(sides) > 1:
        raise InputError(
            f"{where} has folders for training and testing, and also {listing(others)}. Move "
            "those into one of them, or away."
        )
    return bool(sides) and not others


def _find_split_depth(routes: list[Route], where: Path) -> int | None:
    """Return the depth of the split's folders: 0 above the classes, 1 below them, or None."""
    top_names = _names_at(routes, 0)
    # A lone folder called train, with images right in it, is a class.
    has_several_sides = len({_side_of(name) for name in top_names}) > 1
    has_folders_below = all(len(route) > 1 for route in routes)
    if (has_several_sides or has_folders_below) and _is_split(top_names, where):
        return 0
    if _is_split(_names_at(routes, 1), where):
        return 1
    return None


def _names_at(routes: list[Route], depth: int) -> set[str]:
    """Return the folders' names at a depth, with '.' for images that lie higher up."""
    return {route[depth] if len(route) > depth else "." for route in routes}


def _sides_at(depth: int, files: list[Path], routes: list[Route]) -> np.ndarray:
    """Return each image's side of a split whose folders are at this depth."""
    side_of_folder = {name: _side_of(name) for name in _names_at(routes, depth)}
    sides = []
    for file, route in zip(files, routes, strict=True):
        side = side_of_folder[route[depth]] if len(route) > depth else None
        if side is None:
            raise _misplaced_image_error(file, "folder for training or testing")
        sides.append(side)
    return np.array(sides, np.int64)
