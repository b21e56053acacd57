"""A text file's bytes as UTF-8, in which a table takes least memory."""

import codecs
import re
from pathlib import Path

from aclmpi.data.sources.reading import BYTE_ORDER_MARKS, decode_without_guessing, open_decompressed
from aclmpi.errors import InputError
from aclmpi.text import DOS_END_OF_FILE, decode

# An accented letter's UTF-8 bytes, read as Windows-1252. No word has these pairs.
MISREAD_UTF8 = re.compile("Ã[\xa1-\xbf]")


def read_as_utf8(path: Path) -> tuple[bytes, str]:
    """Return the file's text in UTF-8, and its encoding, as the whole file suggests it."""
    with open_decompressed(path) as file:
        text, encoding = decode(file.read(), path)
    misread = MISREAD_UTF8.search(text) if encoding == "cp1252" else None
    if misread:
        line = text.count("\n", 0, misread.start()) + 1
        raise InputError(
            f"{path}, line {line}: the file mixes UTF-8 with another encoding. "
            "Save it again as UTF-8."
        )
    return text.encode(), encoding


def read_without_guessing(path: Path) -> tuple[bytes, str]:
    """Return what `read_as_utf8` does, but so that no row can change how another is read.

    The encoding is given as Windows-1252 if any byte had to be read as that.
    """
    with open_decompressed(path) as file:
        content = file.read()
    text = decode_without_guessing(content)
    if "\0" in text:
        raise InputError(f"{path} is not a text file in a known encoding. Save it again as UTF-8.")
    has_mark = content.startswith(tuple(BYTE_ORDER_MARKS))
    is_unicode = has_mark or text.encode() == content.removeprefix(codecs.BOM_UTF8)
    return text.rstrip(DOS_END_OF_FILE).encode(), "utf_8" if is_unicode else "cp1252"
