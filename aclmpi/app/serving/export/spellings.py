"""Regular expressions, in RE2's syntax, for every way to write a category that `predict` takes.

`predict` reduces a cell to its `value_key`. ONNX has no such operation, so an exported model
instead matches a cell against all the texts that have a category's key.
"""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache

SPACE = r"[\s\p{Z}\x{85}\x{feff}]"
# The most characters that one character becomes in a key, as "ß" becomes "ss", that are matched.
LONGEST_LIGATURE = 4
# Other spellings are sought among the characters of Unicode's Basic Multilingual Plane.
CODE_POINTS = 0x10000


def spellings_pattern(keys: Iterable[str], *, match_case: bool) -> str:
    """Return a pattern for the texts whose `value_key` is among `keys`."""
    variants = _character_variants(match_case)
    alternatives = "|".join(_key_pattern(key, variants) for key in keys)
    return f"{SPACE}*(?:{alternatives}){SPACE}*"


@cache
def _character_variants(match_case: bool) -> dict[str, list[str]]:
    """Return, for a piece of a key, the other characters that become it: ß, ², a capital."""
    variants: dict[str, list[str]] = {}
    for character in map(chr, range(CODE_POINTS)):
        in_key = unicodedata.normalize("NFKC", character)
        if not match_case:
            in_key = in_key.casefold()
        if in_key != character:
            variants.setdefault(in_key, []).append(character)
    return variants


def _key_pattern(key: str, variants: dict[str, list[str]]) -> str:
    """Return a pattern for the spellings of one key."""
    pattern = "".join(_piece_pattern(piece, variants) for piece in _split_key(key, variants))
    if re.fullmatch(r"-?\d+", key):  # 3 may be written 3.0 or 3,00
        return pattern + "(?:[.,]00?)?"
    if re.fullmatch(r"-?\d+\.\d\d?", key):  # and 3.5 may be written 3,5
        return pattern + "|" + _literal(key.replace(".", ","))
    return pattern


def _split_key(key: str, variants: dict[str, list[str]]) -> list[str]:
    """Split a key into characters, but keep together those that one character may stand for."""
    pieces = []
    rest = key
    while rest:
        length = LONGEST_LIGATURE
        while length > 1 and rest[:length] not in variants:
            length -= 1
        pieces.append(rest[:length])
        rest = rest[length:]
    return pieces


def _piece_pattern(piece: str, variants: dict[str, list[str]]) -> str:
    """Return a pattern for the spellings of one piece of a key."""
    if piece == " ":
        return f"{SPACE}+"
    others = variants.get(piece, [])
    if len(piece) > 1:
        spelt_out = "".join(_piece_pattern(character, variants) for character in piece)
        alternatives = [spelt_out, *map(_literal, others)]
    else:
        composed = {piece, *others}
        decomposed = {unicodedata.normalize("NFD", character) for character in composed}
        alternatives = [_literal(form) for form in sorted(composed | decomposed)]
    return f"(?:{'|'.join(alternatives)})"


def _literal(text: str) -> str:
    """Return a pattern for just this text, with all but ASCII letters and digits escaped."""
    return "".join(_escape(character) for character in text)


def _escape(character: str) -> str:
    if character.isascii() and character.isalnum():
        return character
    return f"\\x{{{ord(character):x}}}"
