"""Readers for the files of public image sets.

Files are streamed, so a rank never holds more than the rows that it asks for. There is no
cache, so none can go stale.
"""

import gzip
import lzma
import pickle
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np

from aclmpi.errors import InputError

BLOCK_BYTES = 2**21
CIFAR_PIXELS = 3072


class ImageFile(Protocol):
    def labels(self) -> np.ndarray: ...

    def images(self, rows: np.ndarray) -> np.ndarray:
        """uint8 (n, height, width, channels), for rows in ascending order."""


def damaged(path: Path, why: object) -> InputError:
    return InputError(f"{path} is truncated or damaged ({why}). Replace it with a whole copy.")


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """A plain, gzip or xz file. Whatever goes wrong in reading it becomes an InputError."""
    opener: Any = {".gz": gzip.open, ".xz": lzma.open}.get(path.suffix.lower(), open)
    try:
        with opener(path, "rb") as file:
            yield file
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise damaged(path, error) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _records(file: IO[bytes], path: Path, width: int) -> Iterator[np.ndarray]:
    while data := file.read(max(1, BLOCK_BYTES // width) * width):
        if len(data) % width:
            raise damaged(path, "it ends inside a record")
        yield np.frombuffer(data, np.uint8).reshape(-1, width)


def _pick(file: IO[bytes], path: Path, width: int, rows: np.ndarray) -> tuple[np.ndarray, int]:
    """The records at `rows`, and the number of records in the file."""
    picked, start = np.zeros((len(rows), width), np.uint8), 0
    for block in _records(file, path, width):
        first, last = np.searchsorted(rows, [start, start + len(block)])
        picked[first:last] = block[rows[first:last] - start]
        start += len(block)
    return picked, start


@dataclass(frozen=True)
class Idx:
    """MNIST's format: a file of images and a file of labels."""

    image_path: Path
    label_path: Path

    def labels(self) -> np.ndarray:
        with opened(self.label_path) as file:
            (count,) = self._header(file, self.label_path, 1)
            labels = np.frombuffer(file.read(), np.uint8)
        if len(labels) != count:
            raise damaged(self.label_path, f"it has {len(labels):,} of {count:,} labels")
        return labels

    def images(self, rows: np.ndarray) -> np.ndarray:
        with opened(self.image_path) as file:
            count, height, width = self._header(file, self.image_path, 3)
            if not 0 < height * width <= BLOCK_BYTES:
                raise damaged(self.image_path, f"it claims images of {height}×{width}")
            picked, found = _pick(file, self.image_path, height * width, rows)
        if not found == count == len(self.labels()):
            raise damaged(self.image_path, f"{found:,} images for {len(self.labels()):,} labels")
        return picked.reshape(-1, height, width, 1)

    @staticmethod
    def _header(file: IO[bytes], path: Path, axes: int) -> tuple[int, ...]:
        header = file.read(4 + 4 * axes)
        if len(header) < 4 + 4 * axes or header[:4] != bytes([0, 0, 8, axes]):
            raise damaged(path, "it has no IDX header")
        return struct.unpack(f">{axes}I", header[4:])


def _from_planes(pixels: np.ndarray) -> np.ndarray:
    return pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)


@dataclass(frozen=True)
class CifarBinary:
    path: Path
    label_bytes: int
    label_at: int

    def labels(self) -> np.ndarray:
        with opened(self.path) as file:
            blocks = _records(file, self.path, self.label_bytes + CIFAR_PIXELS)
            labels = [block[:, self.label_at].copy() for block in blocks]
        if not labels:
            raise damaged(self.path, "it is empty")
        return np.concatenate(labels)

    def images(self, rows: np.ndarray) -> np.ndarray:
        width = self.label_bytes + CIFAR_PIXELS
        with opened(self.path) as file:
            if self.path.suffix == ".bin":  # not compressed, so the other rows can be skipped
                picked = np.memmap(self.path, mode="r").reshape(-1, width)[rows].view(np.ndarray)
            else:
                picked, _ = _pick(file, self.path, width, rows)
        return _from_planes(picked[:, self.label_bytes :])


class _Inert:
    """Stands in for each NumPy object that a pickle names, and only keeps its state."""

    def __init__(self, *_: object) -> None:
        self.state: Any = None

    def __setstate__(self, state: object) -> None:
        self.state = state


class _DataOnly(pickle.Unpickler):
    """Imports and calls nothing that the file names, so the file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _Inert
        if (module, name) == ("_codecs", "encode"):
            return lambda text, _: text
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


@dataclass(frozen=True)
class CifarPickle:
    """The layout that torchvision downloads."""

    path: Path
    label_key: str

    def labels(self) -> np.ndarray:
        return self._read()[1]

    def images(self, rows: np.ndarray) -> np.ndarray:
        return _from_planes(self._read()[0][rows])

    def _read(self) -> tuple[np.ndarray, np.ndarray]:
        with opened(self.path) as file:
            try:
                batch = _DataOnly(file, encoding="latin1").load()
                batch = {k.decode() if isinstance(k, bytes) else k: v for k, v in batch.items()}
                data = batch["data"].state[-1]
                data = data.encode("latin1") if isinstance(data, str) else data
                labels = np.array(batch[self.label_key], np.int64)
                return np.frombuffer(data, np.uint8).reshape(len(labels), CIFAR_PIXELS), labels
            except Exception as error:
                raise damaged(self.path, error) from None


@dataclass(frozen=True)
class InMemory:
    x: np.ndarray
    y: np.ndarray

    def labels(self) -> np.ndarray:
        return self.y

    def images(self, rows: np.ndarray) -> np.ndarray:
        return self.x[rows]
