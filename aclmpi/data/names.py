"""Names and words as people type them: when two spellings are one, and in what order they go.

A *key* is the form that all spellings of a name have in common. Names are compared by their keys,
and shown to the user as they were spelt.
"""

import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import NamedTuple


class AnswerPair(NamedTuple):
    """One way in which people and their spreadsheets write no and yes."""

    no: str
    yes: str


ANSWER_PAIRS = (
    AnswerPair("false", "true"),
    AnswerPair("no", "yes"),
    AnswerPair("0", "1"),
    AnswerPair("n", "y"),
    AnswerPair("f", "t"),
    AnswerPair("falsch", "wahr"),
    AnswerPair("faux", "vrai"),
    AnswerPair("falso", "verdadero"),
    AnswerPair("nein", "ja"),
    AnswerPair("non", "oui"),
)
MEANS_YES = {word: word == pair.yes for pair in ANSWER_PAIRS for word in pair}
# One of these letters without its partner may be anything, such as F for female.
LETTER_PAIRS = (AnswerPair("n", "y"), AnswerPair("f", "t"))

BYTE_ORDER_MARK = "\ufeff"
SPACES_AND_UNDERSCORES = re.compile(r"[ _]+")
WHOLE_NUMBER_WITH_ZEROS = re.compile(r"(-?\d+)[.,]0{1,2}")
NUMBER_WITH_DECIMAL_COMMA = re.compile(r"-?\d+,\d{1,2}")
TEXT_THEN_DIGITS = re.compile(r"(\D*)(\d{0,18})")


def tidy(text: str) -> str:
    """Return the text with one kind of space, none at its ends, and one form of each accent."""
    normalized = unicodedata.normalize("NFKC", text).replace(BYTE_ORDER_MARK, "")
    return " ".join(normalized.split())


def column_key(name: str) -> str:
    """Return what identifies a column, by which "Birth_Year" and "birth year" are the same."""
    return SPACES_AND_UNDERSCORES.sub(" ", tidy(name).casefold())


def value_key(text: str, *, match_case: bool = False) -> str:
    """Return what identifies a category, a label or a client.

    Spreadsheets respell numbers, so "3.0" has the key "3", and "2,5" has the key "2.5".
    """
    key = tidy(text)
    whole_number = WHOLE_NUMBER_WITH_ZEROS.fullmatch(key)
    if whole_number:
        key = whole_number.group(1)
    elif NUMBER_WITH_DECIMAL_COMMA.fullmatch(key):
        key = key.replace(",", ".")
    return key if match_case else key.casefold()


def natural_order(name: str) -> tuple[list[tuple[str, int]], str]:
    """Return a sort key that puts "site2" before "site10", whatever the letter case."""
    pieces = TEXT_THEN_DIGITS.findall(name.casefold())
    return [(text, int(digits) if digits else -1) for text, digits in pieces], name


def unify_yes_and_no(counts: Mapping[str, int]) -> dict[str, str]:
    """Map each key to the usual word for its answer, if the keys are just no and yes.

    `counts` says how often each key occurs; "" stands for missing, and is passed over. The result
    is empty if there is nothing to unify: with two keys or fewer, or with any other word.
    """
    keys = set(counts) - {""}
    if len(keys) <= 2 or not keys.issubset(MEANS_YES):
        return {}
    pairs_in_use = [pair for pair in ANSWER_PAIRS if keys.intersection(pair)]
    complete_pairs = [pair for pair in pairs_in_use if keys.issuperset(pair)]
    if any(pair in LETTER_PAIRS and pair not in complete_pairs for pair in pairs_in_use):
        return {}

    usual = max(
        complete_pairs or pairs_in_use,
        key=lambda pair: counts.get(pair.no, 0) + counts.get(pair.yes, 0),
    )
    return {key: usual.yes if MEANS_YES[key] else usual.no for key in keys}


def places_of(keys: Collection[str]) -> dict[str, int]:
    """Map each key to its place among the keys.

    If the keys are one word for no and one for yes, or just one of the two, every other word for
    the same answer gets that place too. So a run that learnt "no" and "yes" can read "FALSE".
    """
    places = {key: place for place, key in enumerate(keys)}
    words = [key for key in places if key]
    if not all(word in MEANS_YES for word in words):
        return places
    place_of_answer = {MEANS_YES[word]: places[word] for word in words}
    if len(place_of_answer) < len(words):
        return places

    synonyms = {
        word: place_of_answer[answer]
        for word, answer in MEANS_YES.items()
        if answer in place_of_answer
    }
    return synonyms | places
