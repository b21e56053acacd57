"""A backbone's features on disk, found by the hash of their example.

Files are only ever added, each by a rename, so ranks and jobs share a folder without locks.
"""

import contextlib
import hashlib
import uuid
import zipfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from aclmpi.errors import RunError
from aclmpi.storage.files import atomic_file

KEY_BYTES = 16
UNREADABLE = (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile)


def example_key(example: str | np.ndarray) -> bytes:
    """Return the hash under which the features of a text or an image are kept."""
    if isinstance(example, str):
        content = example.encode(errors="backslashreplace")
    else:
        content = f"{example.shape} {example.dtype}".encode() + example.tobytes()
    return hashlib.sha256(content).digest()[:KEY_BYTES]


class FeatureCache:
    """A folder of .npz files, each with `keys` and a row of `features` for each.

    No fault of the disk is an error: what cannot be read or written is computed again.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.writable = True  # until a write fails
        self._places: dict[bytes, tuple[Path, int]] = {}  # each key's file and row
        for path in sorted(folder.glob("*.npz")):
            with contextlib.suppress(*UNREADABLE):
                self._index(path, [key.tobytes() for key in _read_array(path, "keys")])

    def find(self, keys: list[bytes]) -> dict[bytes, np.ndarray]:
        """Return the features of those keys that the cache has. Each file is read once."""
        rows_by_file: dict[Path, dict[bytes, int]] = defaultdict(dict)
        for key in keys:
            if key in self._places:
                path, row = self._places[key]
                rows_by_file[path][key] = row

        found: dict[bytes, np.ndarray] = {}
        for path, rows in rows_by_file.items():
            with contextlib.suppress(*UNREADABLE):
                features = _read_array(path, "features")[list(rows.values())]
                found.update(zip(rows, features, strict=True))
        return found

    def add(self, keys: list[bytes], features: np.ndarray) -> None:
        """Store a row of features for each key, in a file of their own."""
        path = self.folder / f"{uuid.uuid4().hex}.npz"
        key_rows = np.frombuffer(b"".join(keys), np.uint8).reshape(len(keys), -1)
        try:
            with atomic_file(path) as file:
                np.savez(file, keys=key_rows, features=features)
        except (RunError, OSError):
            self.writable = False
        else:
            self._index(path, keys)

    def _index(self, path: Path, keys: list[bytes]) -> None:
        for row, key in enumerate(keys):
            self._places[key] = (path, row)


def _read_array(path: Path, name: str) -> np.ndarray:
    with path.open("rb") as file, np.load(file) as arrays:
        return arrays[name]
