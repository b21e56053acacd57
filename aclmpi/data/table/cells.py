"""Tests on a column's cells as text, which numbers and categories have in common."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# How people and their programs write that a value is missing, in lower case.
MISSING = ("", "?", "na", "n/a", "nan", "null", "#n/a", "<na>")
# A column repeats its values if so many first cells have no more than half as many distinct ones.
JUDGED_CELLS = 512


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    """Return whether each cell has a match for a regular expression, in RE2's syntax."""
    if len(cells) > JUDGED_CELLS and 2 * len(cells[:JUDGED_CELLS].unique()) <= JUDGED_CELLS:
        encoded = cells.dictionary_encode()  # looking a cell up is far quicker than matching it
        return matches(encoded.dictionary, pattern)[encoded.indices.to_numpy()]
    return pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False)


def any_contains(cells: pa.Array, text: str) -> bool:
    """Return whether some cell has this text in it."""
    return bool(pc.match_substring(cells, text).true_count)


def is_among(cells: pa.Array, texts: list[str]) -> np.ndarray:
    """Return whether each cell is one of the `texts`."""
    return pc.is_in(cells, pa.array(texts, pa.large_string())).to_numpy(zero_copy_only=False)


def value_as_text(value: object) -> str:
    """Return a value as a table's cell would spell it, in which 3.0 is "3"."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)
