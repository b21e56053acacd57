"""Sentiment140's own CSV files, as it publishes them or as a spreadsheet saves them again."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from aclmpi.data.sources.reading import decode_without_guessing
from aclmpi.errors import InputError
from aclmpi.text import UNICODE, decode

# The fields of a line are polarity, id, date, query, user and text.
FIELD_COUNT = 6
POLARITY_FIELD = 0
ID_FIELD = 1
USER_FIELD = 4
TEXT_FIELD = 5
# Neutral tweets have no label, and are left out.
LABEL_OF_POLARITY = {"0": 0, "2": None, "4": 1}
# The original mixes encodings, and is commonly read as Latin-1.
ENCODINGS = (*UNICODE, "cp1252", "latin_1")
SEPARATORS = ",;\t"
# The commonest separator in so many characters is taken for the file's.
SNIFFED_CHARACTERS = 10_000


class Tweet(NamedTuple):
    """One labelled line of the file."""

    user: str
    text: str
    label: int  # 0 for negative, 1 for positive


def parse_tweets(content: bytes, path: Path, *, private: bool) -> Iterator[Tweet]:
    """Yield the tweets in a file's `content`, but for a header and the neutral ones.

    In a `private` run, no tweet's text has a say in the encoding or the separator.
    """
    if private:
        text = decode_without_guessing(content)
        separator = next((character for character in text if character in SEPARATORS), ",")
    else:
        text = decode(content, path, ENCODINGS).text
        separator = max(SEPARATORS, key=text[:SNIFFED_CHARACTERS].count)
    lines = csv.reader(
        io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True
    )
    filled_rows = (row for row in lines if any(map(str.strip, row)))
    try:
        for number, row in enumerate(filled_rows):
            complete = len(row) >= FIELD_COUNT and not any(row[FIELD_COUNT:])
            if number == 0 and complete and _is_header(row):
                continue
            polarity = row[POLARITY_FIELD].strip().removesuffix(".0")
            user = row[USER_FIELD].strip() if complete else ""
            if not user or polarity not in LABEL_OF_POLARITY:
                raise InputError(
                    f"{path}, line {lines.line_num}: expected polarity (0, 2 or 4), id, date, "
                    "query, user and text. Mend the line; other columns need source: table."
                )
            label = LABEL_OF_POLARITY[polarity]
            if label is not None:
                yield Tweet(user, row[TEXT_FIELD], label)
    except csv.Error as error:
        raise InputError(
            f"{path}, line {lines.line_num}: {error}. Mend the quotes there."
        ) from None


def _is_header(row: list[str]) -> bool:
    """Return whether words stand where a tweet has its two numbers."""
    return all(row[field].strip()[:1].isalpha() for field in (POLARITY_FIELD, ID_FIELD))
