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


class Decoded(NamedTuple):
    text: str
    encoding: str


def decode(data: bytes, path: Path, encodings: Sequence[str] = ENCODINGS) -> Decoded:
    def rank(match: CharsetMatch) -> tuple[bool, bool, float, int]:
        """The library's own order goes by how much a text is like prose, which no table is."""
        first, head = min(map(encodings.index, match.could_be_from_charset)), str(match)[: 2**16]
        return first > 0 or "\0" in head, not {*head} & {*"\n\r"}, match.chaos, first

    matches = from_bytes(
        data, 1, 2**16, threshold=1e9, cp_isolation=list(encodings), preemptive_behaviour=False
    )
    best = min(matches, key=rank, default=None)
    if best is None or "\0" in str(best):
        raise InputError(f"{path} is not a text file in a known encoding. Save it again as UTF-8.")
    return Decoded(str(best).rstrip("\x1a"), encodings[rank(best)[-1]])


def printable(text: str) -> str:
    """Names come from data files, and must not steer the terminal."""
    controls = "[\0-\b\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
    return re.sub(controls, lambda found: repr(found[0])[1:-1], text)
