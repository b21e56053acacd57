"""Text on its way in from a file, and out to a terminal."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from charset_normalizer import CharsetMatch, from_bytes

from aclmpi.errors import InputError

UNICODE = ("utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32")
# Excel's, for Western languages, Chinese, Japanese and Cyrillic. More would be misread more often.
ENCODINGS = (*UNICODE, "cp1252", "gb18030", "cp932", "cp1251")
SAMPLE_SIZE = 2**16
DOS_END_OF_FILE = "\x1a"
# All but the tab and the line feed; and those that turn the direction of writing.
CONTROL_CHARACTERS = "[\0-\b\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"


class Decoded(NamedTuple):
    """A file's text, and the encoding in which it was read."""

    text: str
    encoding: str


class _Plausibility(NamedTuple):
    """Orders the readings of a file, the most plausible first.

    The library's own order goes by how much a text is like prose, which no table is.
    """

    is_not_clean_utf8: bool
    lacks_line_ends: bool
    chaos: float
    encoding_place: int


def decode(data: bytes, path: Path, encodings: Sequence[str] = ENCODINGS) -> Decoded:
    """Return a file's text, in the most plausible of `encodings`. `path` is for the error."""

    def plausibility(match: CharsetMatch) -> _Plausibility:
        place = min(encodings.index(name) for name in match.could_be_from_charset)
        head = str(match)[:SAMPLE_SIZE]
        return _Plausibility(
            is_not_clean_utf8=place > 0 or "\0" in head,
            lacks_line_ends="\n" not in head and "\r" not in head,
            chaos=match.chaos,
            encoding_place=place,
        )

    matches = from_bytes(
        data,
        steps=1,
        chunk_size=SAMPLE_SIZE,
        threshold=1e9,
        cp_isolation=list(encodings),
        preemptive_behaviour=False,
    )
    best = min(matches, key=plausibility, default=None)
    if best is None or "\0" in str(best):
        raise InputError(f"{path} is not a text file in a known encoding. Save it again as UTF-8.")
    return Decoded(str(best).rstrip(DOS_END_OF_FILE), encodings[plausibility(best).encoding_place])


def printable(text: str) -> str:
    """Return the text with its control characters spelt out.

    Names come from data files, and must not steer the terminal.
    """
    return re.sub(CONTROL_CHARACTERS, lambda match: repr(match[0]).strip("'"), text)
