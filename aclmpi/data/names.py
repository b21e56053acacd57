"""Names and words as people type them: when two spellings are one, and in what order they go."""

import re
import unicodedata
from collections.abc import Collection, Mapping

# As people and their spreadsheets write no and yes.
ANSWERS = (
    *(("false", "true"), ("no", "yes"), ("0", "1"), ("n", "y"), ("f", "t")),
    *(("falsch", "wahr"), ("faux", "vrai"), ("falso", "verdadero"), ("nein", "ja"), ("non", "oui")),
)
SIDES = {word: side for pair in ANSWERS for side, word in enumerate(pair)}


def tidy(text: str) -> str:
    """One kind of space, none at the ends, and one form of each accent."""
    return " ".join(unicodedata.normalize("NFKC", text).replace("\ufeff", "").split())


def column_key(name: str) -> str:
    return re.sub(r"[ _]+", " ", tidy(name).casefold())


def value_key(text: str, match_case: bool = False) -> str:
    """What identifies a category, a label or a client. A spreadsheet's 3.0 is 3."""
    text = re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", tidy(text))
    text = re.sub(r"^(-?\d+),(\d{1,2})$", r"\1.\2", text)
    return text if match_case else text.casefold()


def natural_order(name: str) -> tuple[list[tuple[str, int]], str]:
    """Sorts 'site2' before 'site10', whatever the letter case."""
    parts = re.findall(r"(\D*)(\d{0,18})", name.casefold())
    return [(text, int(digits or -1)) for text, digits in parts], name


def one_yes_and_no(counts: Mapping[str, int]) -> dict[str, str]:
    """Where keys are just no and yes in several spellings, the usual spelling of each."""
    keys = set(counts) - {""}
    used = [pair for pair in ANSWERS if keys.intersection(pair)]
    lone_letter = any(pair[0] in "nf" and not keys.issuperset(pair) for pair in used)
    if len(keys) < 3 or not keys <= SIDES.keys() or lone_letter:
        return {}
    whole = [pair for pair in used if keys.issuperset(pair)] or used
    usual = max(whole, key=lambda pair: sum(counts.get(word, 0) for word in pair))
    return {key: usual[SIDES[key]] for key in keys}


def places_of(keys: Collection[str]) -> dict[str, int]:
    """Of each key; and if they are no and yes, of any spelling of those."""
    places = {key: place for place, key in enumerate(keys)}
    sides = {SIDES.get(key): place for key, place in places.items() if key}
    if None in sides or len(sides) < len(places.keys() - {""}):
        return places
    return {word: sides[side] for word, side in SIDES.items() if side in sides} | places
