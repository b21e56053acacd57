"""Where the files of each public set are: found in a folder, or else downloaded."""

import contextlib
import io
import os
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.sources.formats import CifarBinary, CifarPickle, Idx, ImageFile, InMemory
from aclmpi.errors import InputError
from aclmpi.storage.files import locked

TORCHVISION_NAMES = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
}
SUBFOLDERS = {
    "mnist": ["MNIST/raw", "MNIST", "mnist"],
    "fashion-mnist": ["FashionMNIST/raw", "FashionMNIST", "fashion-mnist"],
    "cifar10": ["cifar-10-batches-bin", "cifar-10-batches-py"],
    "cifar100": ["cifar-100-binary", "cifar-100-python"],
}
SYSTEM_FOLDER = Path("/usr/share/datasets")


class PublicSet(NamedTuple):
    train: list[ImageFile]
    test: list[ImageFile]
    classes: int


def data_home() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("ACLMPI_DATA") or cache / "aclmpi")


def locate(config: DataConfig) -> PublicSet:
    if config.source == "digits":
        return _digits()
    below = SUBFOLDERS[config.source]
    if config.path:
        if found := _search(config, [config.path / name for name in (*below, ".", "raw")]):
            return found
        problem = f"holds no {config.source} files" if config.path.exists() else "does not exist"
        raise InputError(
            f"data.path {config.path} {problem}. Name the folder that has them, or that has "
            f"{below[0]}/; or remove data.path, and they are downloaded."
        )
    home = data_home()
    folders = [
        root / name for root in (home, home / config.source, SYSTEM_FOLDER) for name in below
    ]
    if found := _search(config, folders):
        return found
    download(config.source, home)
    if found := _search(config, folders):
        return found
    raise InputError(f"{home / config.source} holds no {config.source} files. Delete it.")


def download(source: str, home: Path) -> None:
    """One process fetches while the others wait; the folder appears only when it is whole."""
    import torchvision.datasets

    target = home / source
    try:
        home.mkdir(parents=True, exist_ok=True)
        with locked(home / f".{source}.lock"):
            if target.exists():
                return
            for stale in home.glob(f".{source}.partial*"):
                shutil.rmtree(stale)
            with tempfile.TemporaryDirectory(prefix=f".{source}.partial", dir=home) as scratch:
                fetch = getattr(torchvision.datasets, TORCHVISION_NAMES[source])
                with contextlib.redirect_stdout(io.StringIO()):
                    fetch(Path(scratch, source), download=True)  # verifies the checksums
                Path(scratch, source).rename(target)
    except (OSError, RuntimeError, EOFError) as error:
        reason = " ".join(str(error).split())[:200]
        raise InputError(
            f"Could not download {source} into {home} ({reason}). "
            "Fetch it on a machine with internet, and set data.path to its folder."
        ) from None


def _search(config: DataConfig, folders: list[Path]) -> PublicSet | None:
    for folder in folders:
        if found := (_cifar if config.source.startswith("cifar") else _idx)(config, folder):
            return found
    return None


def _files(folder: Path, names: list[str]) -> list[Path]:
    """All of `names`, plain or compressed, or none. Some of them are an error."""
    found = {}
    for name in names:
        spellings = (name, name.replace("-idx", ".idx"))
        for path in (folder / (s + suffix) for suffix in ("", ".gz", ".xz") for s in spellings):
            if os.path.isfile(path):
                found[name] = path
                break
    if found and (missing := [name for name in names if name not in found]):
        raise InputError(f"{folder / missing[0]} is missing. Copy the whole data set there.")
    return list(found.values())


def _idx(config: DataConfig, folder: Path) -> PublicSet | None:
    kinds = ("images-idx3-ubyte", "labels-idx1-ubyte")
    files = _files(folder, [f"{part}-{kind}" for part in ("train", "t10k") for kind in kinds])
    return PublicSet([Idx(*files[:2])], [Idx(*files[2:])], 10) if files else None


def _cifar(config: DataConfig, folder: Path) -> PublicSet | None:
    if config.source == "cifar10":
        names = [f"data_batch_{i}" for i in range(1, 6)] + ["test_batch"]
        classes, key, label_bytes, label_at = 10, "labels", 1, 0
    else:
        names, label_bytes = ["train", "test"], 2
        classes, key, label_at = (
            (20, "coarse_labels", 0) if config.coarse else (100, "fine_labels", 1)
        )
    files: list[ImageFile] = [
        CifarBinary(path, label_bytes, label_at)
        for path in _files(folder, [f"{name}.bin" for name in names])
    ]
    files = files or [CifarPickle(path, key) for path in _files(folder, names)]
    return PublicSet(files[:-1], files[-1:], classes) if files else None


def _digits() -> PublicSet:
    """scikit-learn's 1,797 digits of 8×8 pixels. Every fourth is a test example."""
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    x = x.astype(np.uint8).reshape(-1, 8, 8, 1)
    test = np.arange(len(y)) % 4 == 3
    return PublicSet([InMemory(x[~test], y[~test])], [InMemory(x[test], y[test])], 10)
