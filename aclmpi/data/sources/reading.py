"""Opening data files, so that whatever is wrong with one ends in a message that names it."""

import codecs
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from aclmpi.errors import InputError

DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open}
# UTF-32's come first, as one of them begins with one of UTF-16's.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf_32",
    codecs.BOM_UTF32_BE: "utf_32",
    codecs.BOM_UTF16_LE: "utf_16",
    codecs.BOM_UTF16_BE: "utf_16",
}
ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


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


def decode_without_guessing(content: bytes) -> str:
    """Return a file's text, so that no part of it decides how another is read.

    A byte order mark names the encoding. Without one it is UTF-8, and each byte that is not
    valid there is taken as Windows-1252.
    """
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if content.startswith(mark):
            return content.decode(encoding, errors="replace")
    text = content.decode("utf_8_sig", errors="surrogateescape")
    return ESCAPED_BYTE.sub(_decode_escaped_byte, text)


def _decode_escaped_byte(found: re.Match[str]) -> str:
    return found.group().encode(errors="surrogateescape").decode("cp1252", errors="replace")


def damaged_file_error(path: Path, reason: object) -> InputError:
    """Return the error for a file whose content is not what its format promises."""
    return InputError(f"{path} is truncated or damaged ({reason}). Replace it with a whole copy.")


def unreadable_file_error(path: Path, error: OSError) -> InputError:
    """Return the error for a file or a folder that the system would not read."""
    return InputError(f"Cannot read {path}: {error.strerror}.")
