"""Names and words as people type them: when two spellings are one, and in what order they go."""

import re
import unicodedata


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
