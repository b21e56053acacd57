"""A column's cells as categories, whichever way each was spelt."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from aclmpi.config import DataConfig
from aclmpi.data.names import places_of, value_key
from aclmpi.data.table.cells import MISSING

# The key of a missing value.
MISSING_KEY = ""
# The place of a value that is not among those looked for.
UNLISTED = -1


class Spelling(NamedTuple):
    """One way in which a column writes the category that has this key."""

    key: str
    text: str


@dataclass(frozen=True, kw_only=True)
class CategoryColumn:
    """A column in which row r has the category `keys[codes[r]]`, written as `texts[codes[r]]`.

    There is a code for each distinct cell, so several codes may have the same key.
    """

    codes: np.ndarray
    keys: list[str]
    texts: list[str]

    def places_among(self, keys: Collection[str]) -> np.ndarray:
        """Return the place of each row's category among `keys`, or UNLISTED."""
        places = places_of(keys)
        place_of_code = np.array([places.get(key, UNLISTED) for key in self.keys], np.int64)
        return place_of_code[self.codes]

    def number_categories(self) -> np.ndarray:
        """Return a number for each row's category, which all its spellings share."""
        return self.places_among(sorted(set(self.keys)))

    def is_missing(self) -> np.ndarray:
        """Return whether each row's value is missing."""
        code_is_missing = np.array([key == MISSING_KEY for key in self.keys], bool)
        return code_is_missing[self.codes]

    def count_spellings(self, rows: np.ndarray | None = None) -> Counter[Spelling]:
        """Return how often each spelling occurs in these rows, or in all."""
        codes = self.codes if rows is None else self.codes[rows]
        code_counts = np.bincount(codes, minlength=len(self.keys)).tolist()
        counts: Counter[Spelling] = Counter()
        for key, text, count in zip(self.keys, self.texts, code_counts, strict=True):
            if count:
                counts[Spelling(key, text)] += count
        return counts


def read_categories(
    cells: pa.Array, *, match_case: bool, missing: Collection[str]
) -> CategoryColumn:
    """Return a column of text as categories. `missing` has, in lower case, what stands for none."""
    encoded = cells.dictionary_encode()
    texts = [value_key(cell, match_case=True) for cell in encoded.dictionary.to_pylist()]
    keys = []
    for text in texts:
        lower_case = text.casefold()
        if lower_case in missing:
            keys.append(MISSING_KEY)
        else:
            keys.append(text if match_case else lower_case)
    return CategoryColumn(codes=encoded.indices.to_numpy(), keys=keys, texts=texts)


def missing_markers(config: DataConfig) -> set[str]:
    """Return what stands for a missing category: the usual markers, and those of `data.missing`."""
    return {*MISSING, *map(value_key, config.missing)}
