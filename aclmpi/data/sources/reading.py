"""Opening data files, so that whatever is wrong with one ends in a message that names it."""

import gzip
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from aclmpi.errors import InputError

DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open}


@contextmanager
def open_decompressed(path: Path) -> Iterator[IO[bytes]]:
    """Open a plain, gzip or xz file. Whatever goes wrong in reading it becomes an InputError."""
    opener = DECOMPRESSORS.get(path.suffix.lower(), open)
    try:
        with opener(path, "rb") as file:
            yield file
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise damaged_file_error(path, error) from None
    except OSError as error:
        raise unreadable_file_error(path, error) from None


def damaged_file_error(path: Path, reason: object) -> InputError:
    """Return the error for a file whose content is not what its format promises."""
    return InputError(f"{path} is truncated or damaged ({reason}). Replace it with a whole copy.")


def unreadable_file_error(path: Path, error: OSError) -> InputError:
    """Return the error for a file or a folder that the system would not read."""
    return InputError(f"Cannot read {path}: {error.strerror}.")
