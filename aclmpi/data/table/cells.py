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


def any_contains(cells: pa.Array, character: str) -> bool:
    """Return whether some cell has this ASCII character in it."""
    return bool((_all_bytes(cells) == ord(character)).any())


def trim_spaces(cells: pa.Array) -> pa.Array:
    """Return the cells without spaces at their ends. A column that can have none is not copied."""
    content = _all_bytes(cells)
    if content.min(initial=ord("!")) > ord(" ") and content.max(initial=0) <= ord("~"):
        return cells
    return pc.utf8_trim_whitespace(cells)


def _all_bytes(cells: pa.Array) -> np.ndarray:
    """Return all cells' UTF-8 in one piece, as Arrow holds it, which is quick to search."""
    assert cells.type == pa.large_string()
    if len(cells) == 0:
        return np.zeros(0, np.uint8)
    _, offsets, content = cells.buffers()
    start, end = np.frombuffer(offsets, np.int64)[[cells.offset, cells.offset + len(cells)]]
    return np.frombuffer(content or b"", np.uint8)[start:end]


def is_among(cells: pa.Array, texts: list[str]) -> np.ndarray:
    """Return whether each cell is one of the `texts`."""
    return pc.is_in(cells, pa.array(texts, pa.large_string())).to_numpy(zero_copy_only=False)


def value_as_text(value: object) -> str:
    """Return a value as a table's cell would spell it, in which 3.0 is "3"."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)
