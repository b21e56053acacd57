"""Where the files of each public image set are: found in a folder, or else downloaded."""

import contextlib
import io
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.home import data_home
from aclmpi.data.sources.formats import CifarBinary, CifarPickle, Idx, ImageFile, InMemory
from aclmpi.errors import InputError
from aclmpi.storage.files import file_lock

# Where Debian's packages put their data sets.
SYSTEM_FOLDER = Path("/usr/share/datasets")
MAX_REASON_LENGTH = 200


@dataclass(frozen=True, kw_only=True)
class PublicSet:
    """The files of a public image set, whose labels run from 0 to `classes` − 1."""

    train: Sequence[ImageFile]
    test: Sequence[ImageFile]
    classes: int
    white: int = 255  # the value of the brightest pixel


@dataclass(frozen=True, kw_only=True)
class CatalogueEntry:
    """How one public set is found and fetched."""

    subfolders: tuple[str, ...]  # in which its files usually lie, the commonest first
    find: Callable[[Path, DataConfig], PublicSet | None]  # looks in just one folder
    torchvision_name: str  # of the class that downloads it


def locate(config: DataConfig) -> PublicSet:
    """Return the files of `data.source`. Without `data.path`, they are downloaded if need be."""
    if config.source == "digits":
        return _load_digits()
    if config.path:
        return _locate_at(config.path, config)

    home = data_home()
    roots = (home, home / config.source, SYSTEM_FOLDER)
    folders = [root / name for root in roots for name in CATALOGUE[config.source].subfolders]
    found = _search(folders, config)
    if found is None:
        download(config.source, home)
        found = _search(folders, config)
    if found is None:
        raise InputError(f"{home / config.source} holds no {config.source} files. Delete it.")
    return found


def download(source: str, home: Path) -> None:
    """Fetch a public set into `home / source`, which appears only when it is whole.

    Of several processes that need it, one fetches while the others wait.
    """
    try:
        home.mkdir(parents=True, exist_ok=True)
        with file_lock(home / f".{source}.lock"):
            if not (home / source).exists():
                _fetch(source, home)
    except (OSError, RuntimeError, EOFError) as error:
        reason = " ".join(str(error).split())[:MAX_REASON_LENGTH]
        raise InputError(
            f"Could not download {source} into {home} ({reason}). "
            "Fetch it on a machine with internet, and set data.path to its folder."
        ) from None


def _fetch(source: str, home: Path) -> None:
    """Download into a scratch folder and rename it. The caller holds the lock."""
    import torchvision.datasets

    prefix = f".{source}.partial"
    for stale in home.glob(f"{prefix}*"):
        shutil.rmtree(stale)
    dataset_class = getattr(torchvision.datasets, CATALOGUE[source].torchvision_name)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=home) as scratch:
        with contextlib.redirect_stdout(io.StringIO()):
            dataset_class(Path(scratch, source), download=True)  # verifies the checksums
        Path(scratch, source).rename(home / source)


def _locate_at(path: Path, config: DataConfig) -> PublicSet:
    """Return the set in the user's folder, or in one of its usual subfolders."""
    subfolders = CATALOGUE[config.source].subfolders
    found = _search([path / name for name in (*subfolders, ".", "raw")], config)
    if found is None:
        problem = f"holds no {config.source} files" if path.exists() else "does not exist"
        raise InputError(
            f"data.path {path} {problem}. Name the folder that has them, or that has "
            f"{subfolders[0]}/; or remove data.path, and they are downloaded."
        )
    return found


def _search(folders: list[Path], config: DataConfig) -> PublicSet | None:
    """Return the set in the first of the folders that has its files."""
    for folder in folders:
        found = CATALOGUE[config.source].find(folder, config)
        if found:
            return found
    return None


def _find_all_or_none(folder: Path, names: list[str]) -> list[Path]:
    """Return the files with these names, or an empty list. Finding only some is an error."""
    found = []
    missing = []
    for name in names:
        path = _find_file(folder, name)
        if path:
            found.append(path)
        else:
            missing.append(name)
    if found and missing:
        raise InputError(f"{folder / missing[0]} is missing. Copy the whole data set there.")
    return found


def _find_file(folder: Path, name: str) -> Path | None:
    """Return the file of this name, plain or compressed. Some copies spell '-idx' as '.idx'."""
    for suffix in ("", ".gz", ".xz"):
        for spelling in (name, name.replace("-idx", ".idx")):
            path = folder / (spelling + suffix)
            if os.path.isfile(path):  # unlike Path.is_file, it never raises
                return path
    return None


def _find_idx(folder: Path, config: DataConfig) -> PublicSet | None:
    """Return the set of ten classes whose files in `folder` are named as MNIST's are."""
    names = [
        "train-images-idx3-ubyte",
        "train-labels-idx1-ubyte",
        "t10k-images-idx3-ubyte",
        "t10k-labels-idx1-ubyte",
    ]
    files = _find_all_or_none(folder, names)
    if not files:
        return None
    train_images, train_labels, test_images, test_labels = files
    return PublicSet(
        train=[Idx(train_images, train_labels)], test=[Idx(test_images, test_labels)], classes=10
    )


@dataclass(frozen=True, kw_only=True)
class _CifarLayout:
    """The names of a CIFAR set's files, and where each of its two formats has the labels."""

    names: tuple[str, ...]  # the test file comes last
    classes: int
    label_key: str  # in a pickle
    label_bytes: int  # in a binary record
    label_index: int

    def find(self, folder: Path) -> PublicSet | None:
        """Return the set in `folder`: its binary files if it has them, or else its pickles."""
        files: list[ImageFile] = [
            CifarBinary(path=path, label_bytes=self.label_bytes, label_index=self.label_index)
            for path in _find_all_or_none(folder, [f"{name}.bin" for name in self.names])
        ]
        if not files:
            pickles = _find_all_or_none(folder, list(self.names))
            files = [CifarPickle(path, self.label_key) for path in pickles]
        if not files:
            return None
        *train_files, test_file = files
        return PublicSet(train=train_files, test=[test_file], classes=self.classes)


def _find_cifar10(folder: Path, config: DataConfig) -> PublicSet | None:
    batches = [f"data_batch_{number}" for number in range(1, 6)]
    layout = _CifarLayout(
        names=(*batches, "test_batch"), classes=10, label_key="labels", label_bytes=1, label_index=0
    )
    return layout.find(folder)


def _find_cifar100(folder: Path, config: DataConfig) -> PublicSet | None:
    layout = _CifarLayout(
        names=("train", "test"),
        classes=20 if config.coarse else 100,
        label_key="coarse_labels" if config.coarse else "fine_labels",
        label_bytes=2,
        label_index=0 if config.coarse else 1,
    )
    return layout.find(folder)


def _load_digits() -> PublicSet:
    """Return scikit-learn's 1,797 digits of 8×8 pixels. Every fourth is a test example."""
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    x = x.astype(np.uint8).reshape(-1, 8, 8, 1)
    is_test = np.arange(len(y)) % 4 == 3
    return PublicSet(
        train=[InMemory(x[~is_test], y[~is_test])],
        test=[InMemory(x[is_test], y[is_test])],
        classes=10,
        white=16,
    )


CATALOGUE = {
    "mnist": CatalogueEntry(
        subfolders=("MNIST/raw", "MNIST", "mnist"),
        find=_find_idx,
        torchvision_name="MNIST",
    ),
    "fashion-mnist": CatalogueEntry(
        subfolders=("FashionMNIST/raw", "FashionMNIST", "fashion-mnist"),
        find=_find_idx,
        torchvision_name="FashionMNIST",
    ),
    "cifar10": CatalogueEntry(
        subfolders=("cifar-10-batches-bin", "cifar-10-batches-py"),
        find=_find_cifar10,
        torchvision_name="CIFAR10",
    ),
    "cifar100": CatalogueEntry(
        subfolders=("cifar-100-binary", "cifar-100-python"),
        find=_find_cifar100,
        torchvision_name="CIFAR100",
    ),
}
