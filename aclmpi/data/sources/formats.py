"""Readers for the files of public image sets.

Files are streamed, so a rank never holds more than the rows that it asks for. There is no
cache, so none can go stale.
"""

import pickle
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np

from aclmpi.data.sources.reading import damaged_file_error, open_decompressed

BLOCK_BYTES = 2**21
CIFAR_SIDE = 32
CIFAR_IMAGE_BYTES = 3 * CIFAR_SIDE**2
# An IDX file begins with two zeros, this code for unsigned bytes, and its number of axes.
IDX_UNSIGNED_BYTE = 8


class ImageFile(Protocol):
    """A file of labelled images, from which any rows can be read."""

    def read_labels(self) -> np.ndarray:
        """Return the label of every image."""

    def read_images(self, rows: np.ndarray) -> np.ndarray:
        """Return the images at the ascending `rows`, as uint8 (n, height, width, channels)."""


@dataclass(frozen=True)
class Idx:
    """MNIST's format: a file of images and a file of labels."""

    image_path: Path
    label_path: Path

    def read_labels(self) -> np.ndarray:
        path = self.label_path
        with open_decompressed(path) as file:
            (count,) = _read_idx_shape(file, path, axes=1)
            labels = np.frombuffer(file.read(), np.uint8)
        if len(labels) != count:
            raise damaged_file_error(path, f"it has {len(labels):,} of {count:,} labels")
        return labels

    def read_images(self, rows: np.ndarray) -> np.ndarray:
        path = self.image_path
        with open_decompressed(path) as file:
            claimed_count, height, width = _read_idx_shape(file, path, axes=3)
            if not 0 < height * width <= BLOCK_BYTES:
                raise damaged_file_error(path, f"it claims images of {height}×{width}")
            images, count = _pick_records(file, path, height * width, rows)
        label_count = len(self.read_labels())
        if count != claimed_count or count != label_count:
            raise damaged_file_error(path, f"{count:,} images for {label_count:,} labels")
        return images.reshape(-1, height, width, 1)


@dataclass(frozen=True, kw_only=True)
class CifarBinary:
    """CIFAR's binary format: each record has one or two label bytes, and then an image."""

    path: Path
    label_bytes: int
    label_index: int  # which of the label bytes to read

    def read_labels(self) -> np.ndarray:
        with open_decompressed(self.path) as file:
            blocks = _read_blocks(file, self.path, self._record_bytes)
            # A view would keep each block's images in memory too.
            labels = [block[:, self.label_index].copy() for block in blocks]
        if not labels:
            raise damaged_file_error(self.path, "it is empty")
        return np.concatenate(labels)

    def read_images(self, rows: np.ndarray) -> np.ndarray:
        with open_decompressed(self.path) as file:
            if self.path.suffix == ".bin":  # not compressed, so the other rows can be skipped
                all_records = np.memmap(self.path, mode="r").reshape(-1, self._record_bytes)
                records = all_records[rows].view(np.ndarray)
            else:
                records, _ = _pick_records(file, self.path, self._record_bytes, rows)
        return _cifar_images(records[:, self.label_bytes :])

    @property
    def _record_bytes(self) -> int:
        return self.label_bytes + CIFAR_IMAGE_BYTES


@dataclass(frozen=True)
class CifarPickle:
    """CIFAR's Python format, which torchvision downloads: a pickled dict of arrays."""

    path: Path
    label_key: str

    def read_labels(self) -> np.ndarray:
        _, labels = self._read_batch()
        return labels

    def read_images(self, rows: np.ndarray) -> np.ndarray:
        pixels, _ = self._read_batch()
        return _cifar_images(pixels[rows])

    def _read_batch(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the file's pixels, a row for each image, and its labels."""
        with open_decompressed(self.path) as file:
            try:
                return self._unpack(_DataOnlyUnpickler(file, encoding="latin1").load())
            except Exception as error:  # a damaged pickle can fail in any way
                raise damaged_file_error(self.path, error) from None

    def _unpack(self, stored: dict[Any, Any]) -> tuple[np.ndarray, np.ndarray]:
        batch = {}
        for key, value in stored.items():
            batch[key.decode() if isinstance(key, bytes) else key] = value
        # The state of a pickled array ends in its bytes, which Python 2 wrote as a string.
        pixel_bytes = batch["data"].state[-1]
        if isinstance(pixel_bytes, str):
            pixel_bytes = pixel_bytes.encode("latin1")
        labels = np.array(batch[self.label_key], np.int64)
        pixels = np.frombuffer(pixel_bytes, np.uint8).reshape(len(labels), CIFAR_IMAGE_BYTES)
        return pixels, labels


@dataclass(frozen=True)
class InMemory:
    """Images that a library has already loaded."""

    x: np.ndarray
    y: np.ndarray

    def read_labels(self) -> np.ndarray:
        return self.y

    def read_images(self, rows: np.ndarray) -> np.ndarray:
        return self.x[rows]


class _InertObject:
    """Stands in for each NumPy object that a pickle names, and only keeps its state."""

    def __init__(self, *_: object) -> None:
        self.state: Any = None

    def __setstate__(self, state: object) -> None:
        self.state = state


class _DataOnlyUnpickler(pickle.Unpickler):
    """Imports and calls nothing that the file names, so the file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]
        if package == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _InertObject
        if module == "_codecs" and name == "encode":  # how protocol 2 spells bytes
            return lambda text, _: text
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def _read_idx_shape(file: IO[bytes], path: Path, *, axes: int) -> tuple[int, ...]:
    """Read an IDX file's header, and return the length of each axis."""
    magic = bytes([0, 0, IDX_UNSIGNED_BYTE, axes])
    header_bytes = len(magic) + 4 * axes
    header = file.read(header_bytes)
    if len(header) < header_bytes or not header.startswith(magic):
        raise damaged_file_error(path, "it has no IDX header")
    return struct.unpack(f">{axes}I", header.removeprefix(magic))


def _read_blocks(file: IO[bytes], path: Path, record_bytes: int) -> Iterator[np.ndarray]:
    """Yield the rest of the file in blocks of whole records, each (records, record_bytes)."""
    records_per_block = max(1, BLOCK_BYTES // record_bytes)
    while block := file.read(records_per_block * record_bytes):
        if len(block) % record_bytes:
            raise damaged_file_error(path, "it ends inside a record")
        yield np.frombuffer(block, np.uint8).reshape(-1, record_bytes)


def _pick_records(
    file: IO[bytes], path: Path, record_bytes: int, rows: np.ndarray
) -> tuple[np.ndarray, int]:
    """Return the records at the ascending `rows`, and the number of records in the file."""
    picked = np.zeros((len(rows), record_bytes), np.uint8)
    seen = 0
    for block in _read_blocks(file, path, record_bytes):
        first, last = np.searchsorted(rows, [seen, seen + len(block)])
        picked[first:last] = block[rows[first:last] - seen]
        seen += len(block)
    return picked, seen


def _cifar_images(pixels: np.ndarray) -> np.ndarray:
    """Turn rows of a red, a green and a blue plane into images (n, height, width, 3)."""
    return pixels.reshape(-1, 3, CIFAR_SIDE, CIFAR_SIDE).transpose(0, 2, 3, 1)
