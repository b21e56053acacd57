"""Files that appear whole or not at all."""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from aclmpi.errors import InputError, RunError

# What Lustre, NFS and Cray's DVS answer where they are mounted without locks.
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524)
UNWRITABLE = (errno.EROFS, errno.ENAMETOOLONG, errno.ELOOP)


@contextlib.contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Where the file system has locks. Without `wait`, may raise BlockingIOError."""
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise
        yield


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the block's failure to write at `path` into one message."""
    try:
        yield
    except OSError as error:
        blocked = PermissionError | NotADirectoryError | IsADirectoryError | FileExistsError
        if isinstance(error, blocked | FileNotFoundError) or error.errno in UNWRITABLE:
            raise InputError(
                f"Cannot write {path}: {error.strerror}. Choose another --out."
            ) from None
        raise RunError(
            f"Cannot write {path}: {error.strerror}. What was saved before is intact: make room, "
            "and repeat the command (a run with --resume)."
        ) from None


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[IO[bytes]]:
    if path.exists() and not path.is_file():
        raise InputError(f"Cannot write {path}: it is a folder or a device. Choose another --out.")
    partial = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_bytes(path: Path, data: bytes) -> str:
    """Returns the checksum."""
    with atomically(path) as file:
        file.write(data)
    return hashlib.sha256(data).hexdigest()


def write_json(path: Path, value: Any) -> str:
    return write_bytes(path, json.dumps(value, indent=1, allow_nan=False).encode() + b"\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError):
        raise InputError(f"{path} is damaged. Restore it from a copy, or run again.") from None


def checksum(path: Path) -> str | None:
    """None for a file that cannot be read."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None
