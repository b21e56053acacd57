"""Files that appear whole or not at all, and plain messages when they cannot be written."""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from aclmpi.errors import InputError, RunError

# What Lustre, NFS and Cray's DVS answer where they are mounted without locks.
CRAY_NOT_SUPPORTED = 524
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, CRAY_NOT_SUPPORTED)

# Failures that another path would avoid. Any other, such as a full disk, is the machine's.
BAD_PATH_ERRORS = (
    PermissionError,
    NotADirectoryError,
    IsADirectoryError,
    FileExistsError,
    FileNotFoundError,
)
BAD_PATH_CODES = (errno.EROFS, errno.ENAMETOOLONG, errno.ELOOP)


@contextlib.contextmanager
def file_lock(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold an exclusive lock on `path` for the block, if the file system has locks.

    Without `wait`, raise BlockingIOError if another process holds it.
    """
    mode = fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB
    with path.open("a") as file:
        try:
            fcntl.flock(file, mode)
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise
        yield


@contextlib.contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    """Turn the block's failure to write at `path` into one message that says what to do."""
    try:
        yield
    except OSError as error:
        if isinstance(error, BAD_PATH_ERRORS) or error.errno in BAD_PATH_CODES:
            raise InputError(
                f"Cannot write {path}: {error.strerror}. Choose another --out."
            ) from None
        raise RunError(
            f"Cannot write {path}: {error.strerror}. What was saved before is intact: make room, "
            "and repeat the command (a run with --resume)."
        ) from None


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `path`, by one rename, if the block ends well."""
    if path.exists() and not path.is_file():
        raise InputError(f"Cannot write {path}: it is a folder or a device. Choose another --out.")
    draft = path.with_name(f".{path.name}.partial")
    try:
        with explain_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_bytes(path: Path, data: bytes) -> str:
    """Write `data` atomically, and return its checksum."""
    with atomic_file(path) as file:
        file.write(data)
    return hashlib.sha256(data).hexdigest()


def write_json(path: Path, value: Any) -> str:
    """Write `value` atomically as strict JSON, and return the file's checksum."""
    text = json.dumps(value, indent=1, allow_nan=False)
    return write_bytes(path, text.encode() + b"\n")


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Write named arrays atomically as an .npz file."""
    with atomic_file(path) as file:
        np.savez(file, **arrays)


def read_json(path: Path) -> Any:
    """Return what a JSON file holds, or raise InputError."""
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError):
        raise InputError(f"{path} is damaged. Restore it from a copy, or run again.") from None


def read_arrays(path: Path, prefix: str = "") -> dict[str, np.ndarray]:
    """Return the arrays of an .npz file whose names start with `prefix`. The rest are not read."""
    try:
        with path.open("rb") as file, np.load(file) as stored:
            return {name: stored[name] for name in stored if name.startswith(prefix)}
    except (OSError, EOFError, ValueError, zipfile.BadZipFile):
        raise missing_or_damaged(path) from None


def missing_or_damaged(path: Path) -> InputError:
    """Return the error for a binary file of a run that cannot be read."""
    return InputError(f"{path} is missing or damaged. Restore it, or run again.")


def checksum(path: Path) -> str | None:
    """Return the SHA-256 of a file, or None if it cannot be read."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None
