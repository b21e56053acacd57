"""Further examples for a run that was trained on the user's data sets."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from aclmpi.config import DataConfig
from aclmpi.config.sources import FUNCTION_NAME
from aclmpi.data.clients import NewInput, SourceOverrides
from aclmpi.data.features.encoding import Encoding, NewData
from aclmpi.data.images.folders import SUFFIXES, is_image, list_images
from aclmpi.data.images.pixels import PILLOW_FORMATS
from aclmpi.data.images.targets import parse_folder_numbers
from aclmpi.data.sources.arrays import choose_new_arrays
from aclmpi.data.sources.datasets.inputs import IMAGE, TEXT, InputFormat
from aclmpi.data.sources.datasets.items import Columns, ItemReader
from aclmpi.data.sources.datasets.opening import call_loader
from aclmpi.data.sources.folders import files_below
from aclmpi.data.sources.numpy_files import check_like_training, number_known_labels, parse_targets
from aclmpi.errors import LONG_LISTING, InputError, listing
from aclmpi.plugins import Code, blamed


def read_new(
    given: NewInput,
    config: DataConfig,
    encoding: Encoding,
    labelled: bool,
    overrides: SourceOverrides,
) -> NewData:
    """Read a data set, the function that returns one, a NumPy file, or image files."""
    rules = encoding.reader["dataset"]
    form = InputFormat(
        kind=rules["kind"],
        side=rules["side"],
        framing=overrides.framing,
        as_given=encoding.as_given,
    )
    dataset, name = given, "data"
    if isinstance(given, Path):
        dataset, name = _open_path(given, kind=form.kind, labelled=labelled), str(given)
    columns = Columns(**rules["columns"]) if rules["columns"] else None
    reader = ItemReader(dataset, name, columns=columns)

    rows = np.arange(reader.size)
    x, targets = form.read(reader, rows)
    if form.kind == TEXT:
        encoder = overrides.text or encoding.text
        assert encoder
        x = encoder.encode(x)
    else:
        check_like_training(x, encoding, where=name)

    y = None
    if labelled:
        y = reader.stack_targets(targets, rows)
        if isinstance(dataset, _ImageFiles) and not encoding.labels:
            y = parse_folder_numbers(y.tolist(), type(encoding.task))
        y = parse_targets(y, len(x), type(encoding.task), where=f"The y of {name}")
        if encoding.labels:
            y = number_known_labels(y, encoding.labels, name)
    if isinstance(dataset, _ImageFiles):
        return NewData(x=x, y=y, kind="file", ids=dataset.names())
    return NewData(x=x, y=y, kind="row", ids=rows.tolist())


class _ImageFiles:
    """The images at a path, as a data set. If `labelled`, each one's folder names its target."""

    def __init__(self, path: Path, *, labelled: bool) -> None:
        self._top = path if path.is_dir() else path.parent
        self._folders: list[str] | None = None
        if labelled:
            images = list_images([path])
            self._files, self._folders = images.files, images.classes
        else:
            self._files = list(filter(is_image, files_below(path))) if path.is_dir() else [path]
        if not self._files:
            raise InputError(
                f"{path} holds no images. Use the endings {listing(SUFFIXES, LONG_LISTING)}."
            )

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, row: int) -> tuple[Image.Image, str | None]:
        with Image.open(self._files[row], formats=PILLOW_FORMATS) as image:
            image.load()
        return image, self._folders[row] if self._folders else None

    def names(self) -> list[str]:
        """Return each file's path below the folder."""
        return [str(file.relative_to(self._top)) for file in self._files]


def _open_path(path: Path, *, kind: str, labelled: bool) -> Any:
    """Return the data set that a file, a folder or the name of a function stands for."""
    if not path.exists() and re.fullmatch(FUNCTION_NAME, str(path)):
        return call_loader(str(path), Code(), seed=0)
    if path.is_dir() or is_image(path):
        if kind != IMAGE:
            raise InputError(
                f"{path} is no NumPy file, and the run was trained on {kind}, not on image files. "
                "Give an .npz, or a function that returns a Dataset, as module:function."
            )
        return _ImageFiles(path, labelled=labelled)

    x, y = choose_new_arrays(path, labelled=labelled)
    inputs = list(np.atleast_1d(x))
    if kind == IMAGE:
        with blamed(f"Reading {path}", "Give bytes, as (n, height, width) or (n, h, w, 3)."):
            inputs = [Image.fromarray(pixels) for pixels in inputs]
    if y is None:
        return inputs
    if y.shape[:1] != (len(inputs),):
        raise InputError(f"{path} has {len(inputs)} inputs and y of shape {y.shape}. Match them.")
    return list(zip(inputs, y, strict=True))
