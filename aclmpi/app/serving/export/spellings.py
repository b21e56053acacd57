"""Regular expressions, in RE2's syntax, for every way to write a category that `predict` takes."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache

SPACE = r"[\s\p{Z}\x{85}\x{feff}]"
LONGEST_LIGATURE = 4


@cache
def _characters(match_case: bool) -> dict[str, list[str]]:
    """By what it becomes in a key, each other character that becomes it: ß, ², a capital."""
    found: dict[str, list[str]] = {}
    for character in map(chr, range(0x10000)):
        plain = unicodedata.normalize("NFKC", character)
        if (plain := plain if match_case else plain.casefold()) != character:
            found.setdefault(plain, []).append(character)
    return found


def _literal(text: str) -> str:
    return "".join(c if c.isascii() and c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


def _piece(text: str, match_case: bool) -> str:
    if text == " ":
        return f"{SPACE}+"
    same = _characters(match_case).get(text, [])
    if len(text) > 1:
        forms = ["".join(_piece(c, match_case) for c in text), *map(_literal, same)]
    else:
        split = {unicodedata.normalize("NFD", c) for c in (text, *same)}
        forms = [_literal(form) for form in sorted({text, *same, *split})]
    return f"(?:{'|'.join(forms)})"


def _spelt(key: str, match_case: bool) -> str:
    pieces, rest, known = [], key, _characters(match_case)
    while rest:
        length = next((n for n in range(LONGEST_LIGATURE, 1, -1) if rest[:n] in known), 1)
        pieces.append(_piece(rest[:length], match_case))
        rest = rest[length:]
    if re.fullmatch(r"-?\d+", key):
        pieces.append("(?:[.,]00?)?")
    elif re.fullmatch(r"-?\d+\.\d\d?", key):
        pieces.append(f"|{_literal(key.replace('.', ','))}")
    return "".join(pieces)


def pattern(keys: Iterable[str], match_case: bool) -> str:
    """Of the texts whose `value_key` is among `keys`."""
    return f"{SPACE}*(?:{'|'.join(_spelt(key, match_case) for key in keys)}){SPACE}*"
