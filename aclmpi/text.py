"""Text files, in the encodings that editors and spreadsheets save."""

import codecs
from pathlib import Path

from aclmpi.errors import InputError

MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode(data: bytes, path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32 with or without a mark, or else Windows-1252."""
    encodings = [name for mark, name in MARKS if data.startswith(mark)][:1]
    head = data[:200]
    if not encodings and head.count(0) > len(head) // 4:
        encodings = ["utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"]
    for encoding in encodings or ["utf-8", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError as error:
            # Valid multi-byte sequences before the bad byte mean damaged UTF-8, not Windows-1252.
            if encoding == "utf-8" and not data[: error.start].isascii():
                line = data.count(b"\n", 0, error.start) + 1
                raise InputError(
                    f"{path}, line {line}: the file mixes UTF-8 with another encoding. "
                    "Save it again as UTF-8."
                ) from None
            continue
        if "\0" not in text:
            return text.rstrip("\x1a")
    raise InputError(f"{path} is not a text file in a known encoding. Save it again as UTF-8.")
