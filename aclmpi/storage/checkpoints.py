"""Checkpoints on the disk: numbered folders, each with a manifest that has its files' checksums.

A checkpoint is written as a draft, and appears by one rename.
"""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from aclmpi.errors import InputError
from aclmpi.storage import layout
from aclmpi.storage.files import (
    checksum,
    explain_write_errors,
    read_arrays,
    write_arrays,
    write_bytes,
    write_json,
)
from aclmpi.storage.folder import STRUCTURE_ERRORS, RunFolder
from aclmpi.storage.migration.checkpoints import (
    CHECKPOINT_FORMAT,
    CheckpointContent,
    format_of,
    migrate_checkpoint,
)

MANIFEST = "manifest.json"
ARRAYS = "outcomes.npz"
DRAFT = ".partial"
DIGITS = 8  # of a checkpoint's name


class StoredCheckpoint:
    """A checkpoint whose files are all intact, with its content in the current format."""

    def __init__(self, path: Path, content: CheckpointContent) -> None:
        self.path = path
        self.state = content.state
        self.arrays = content.arrays
        self._files = content.files

    def snapshot(self, job: str, number: int) -> bytes:
        """Return the safetensors file of a model in training."""
        name = self._files[_snapshot_name(job, number)]
        return (self.path / name).read_bytes()


class CheckpointFolder:
    """The checkpoints of one run. It keeps two: the newest, and the last good one before it."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._root = folder.path / layout.CHECKPOINTS
        self._draft = self._root / DRAFT
        self._draft_checksums: dict[str, str | None] = {}
        self._last_good: Path | None = None

    def paths(self) -> list[Path]:
        """Return the checkpoints, whole or damaged, from the oldest to the newest."""
        return sorted(self._root.glob("[0-9]" * DIGITS))

    def open(self, path: Path) -> StoredCheckpoint | None:
        """Return the checkpoint at `path`, or None if it is damaged.

        The next commit keeps it. Raise InputError if its format is newer than this program's.
        """
        try:
            manifest = _verified_manifest(path)
            if manifest is None:
                return None
            is_newer = format_of(manifest) > CHECKPOINT_FORMAT
            content = None if is_newer else self._content(path, manifest)
        except (OSError, InputError, *STRUCTURE_ERRORS):
            return None
        if content is None:
            raise InputError(f"{path} was written by a newer aclmpi. Upgrade aclmpi.")
        self._last_good = path
        return StoredCheckpoint(path, content)

    def discard_draft(self) -> None:
        """Remove the draft, be it this attempt's or one that a killed attempt left."""
        shutil.rmtree(self._draft, ignore_errors=True)
        self._draft_checksums = {}

    def add_snapshot(self, job: str, number: int, data: bytes) -> None:
        """Write the safetensors file of a model in training to the draft."""
        name = _snapshot_name(job, number)
        self._draft_checksums[name] = write_bytes(self._draft / name, data)

    def commit(self, state: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        """Complete the draft, make it the newest checkpoint, and remove all but the one before."""
        write_arrays(self._draft / ARRAYS, arrays)
        checksums = self._draft_checksums | {ARRAYS: checksum(self._draft / ARRAYS)}
        manifest = {"format": CHECKPOINT_FORMAT, "state": state, "files": checksums}
        write_json(self._draft / MANIFEST, {"sha256": _digest(manifest), **manifest})

        earlier = self.paths()
        number = int(earlier[-1].name) + 1 if earlier else 1
        target = self._root / f"{number:0{DIGITS}}"
        with explain_write_errors(target):
            self._draft.rename(target)
        for path in earlier:
            if path != self._last_good:
                shutil.rmtree(path, ignore_errors=True)
        self._last_good = target

    def _content(self, path: Path, manifest: dict[str, Any]) -> CheckpointContent:
        content = CheckpointContent(
            state=manifest["state"],
            arrays=read_arrays(path / ARRAYS),
            files={name: name for name in manifest["files"]},
        )
        migrate_checkpoint(content, format_of(manifest), self._folder)
        return content


def _verified_manifest(path: Path) -> dict[str, Any] | None:
    """Return a checkpoint's manifest, or None if it or any file has the wrong checksum."""
    manifest = json.loads((path / MANIFEST).read_bytes())
    expected = manifest.pop("sha256")
    if _digest(manifest) != expected:
        return None
    for name, expected in manifest["files"].items():
        if checksum(path / name) != expected:
            return None
    return manifest


def _digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()


def _snapshot_name(job: str, number: int) -> str:
    return f"{job}.{number}.safetensors"
