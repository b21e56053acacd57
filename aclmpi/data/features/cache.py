"""A backbone's features on disk, found by the hash of their example.

Files are only ever added, each by a rename, so ranks and jobs share a folder without locks.
"""

import contextlib
import uuid
import zipfile
from pathlib import Path

import numpy as np

from aclmpi.errors import RunError
from aclmpi.storage.files import atomically

UNREADABLE = (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile)


class FeatureCache:
    """What cannot be read or written is computed again."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.writable = folder, True
        self._places: dict[bytes, tuple[Path, int]] = {}
        for path in sorted(folder.glob("*.npz")):
            with contextlib.suppress(*UNREADABLE):
                keys = _read(path, "keys")
                self._places |= {key.tobytes(): (path, row) for row, key in enumerate(keys)}

    def find(self, keys: list[bytes]) -> dict[bytes, np.ndarray]:
        wanted: dict[Path, dict[bytes, int]] = {}
        for key in filter(self._places.__contains__, keys):
            path, row = self._places[key]
            wanted.setdefault(path, {})[key] = row
        found: dict[bytes, np.ndarray] = {}
        for path, rows in wanted.items():
            with contextlib.suppress(*UNREADABLE):
                found.update(zip(rows, _read(path, "features")[[*rows.values()]], strict=True))
        return found

    def add(self, keys: list[bytes], features: np.ndarray) -> None:
        path = self.folder / f"{uuid.uuid4().hex}.npz"
        try:
            with atomically(path) as file:
                hashes = np.frombuffer(b"".join(keys), np.uint8).reshape(len(keys), -1)
                np.savez(file, keys=hashes, features=features)
        except (RunError, OSError):
            self.writable = False
        else:
            self._places |= {key: (path, row) for row, key in enumerate(keys)}


def _read(path: Path, name: str) -> np.ndarray:
    with path.open("rb") as file, np.load(file) as stored:
        return stored[name]
