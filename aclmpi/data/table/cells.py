"""Cells as numbers or as categories, whichever way they were written."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aclmpi.config import DataConfig
from aclmpi.data.names import one_yes_and_no, places_of, tidy, value_key
from aclmpi.data.table.sheets import Sheet

MISSING = ("", "?", "na", "n/a", "nan", "null", "#n/a", "<na>")
# Among numbers, these too can only mean that there is none.
NO_NUMBER = (
    *MISSING,
    "none",
    "-",
    "--",
    "–",
    "—",
    ".",
    "n.a.",
    "#div/0!",
    "#value!",
    "#num!",
    "#ref!",
)
LARGEST = 1e30
DAY = r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](\d\d?|[A-Za-z]{3,9})[-/. ]\d{2,4}"
DATE = rf"^({DAY})([ T]\d.*)?$|^\d\d?:\d\d"


def _pattern(decimal: str, thousands: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{thousands}]\d{{3}})+)"
    return rf"^[+-]?({whole}(\{decimal}\d*)?|\{decimal}\d+)([eE][+-]?\d+)?$"


WITH_POINT, WITH_COMMA = _pattern(".", ", '’"), _pattern(",", ". '’")


def matching(cells: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False)


class Words(NamedTuple):
    """A column as categories: row r is `keys[codes[r]]`, and "" stands for missing."""

    codes: np.ndarray
    keys: list[str]
    spellings: list[str]

    def numbered(self, keys: Collection[str]) -> np.ndarray:
        """Each row's place among `keys`, or −1."""
        places = places_of(keys)
        return np.array([places.get(key, -1) for key in self.keys], np.int64)[self.codes]

    def tally(self, rows: np.ndarray | slice = slice(None)) -> Counter[tuple[str, str]]:
        """How often each (key, spelling) occurs."""
        tally: Counter[tuple[str, str]] = Counter()
        counts = np.bincount(self.codes[rows], minlength=len(self.keys))
        for code in np.flatnonzero(counts):
            tally[self.keys[code], self.spellings[code]] += int(counts[code])
        return tally


def words(cells: pa.Array, config: DataConfig, missing: Iterable[str] = MISSING) -> Words:
    encoded = cells.dictionary_encode()
    spellings = [value_key(text, match_case=True) for text in encoded.dictionary.to_pylist()]
    absent = {*missing, *map(value_key, config.missing)}
    keys = [
        "" if s.casefold() in absent else s if config.match_case else s.casefold()
        for s in spellings
    ]
    return Words(encoded.indices.to_numpy(), keys, spellings)


def usual_spellings(tally: Counter[tuple[str, str]]) -> dict[str, list[str]]:
    """Each key's spellings, the most frequent first."""
    found: dict[str, list[str]] = {}
    for (key, spelling), _ in sorted(tally.items(), key=lambda item: (-item[1], item[0])):
        found.setdefault(key, []).append(spelling)
    return found


def answers_merged(
    tally: Counter[tuple[str, str]], name: str, notes: list[str]
) -> Counter[tuple[str, str]]:
    """With one key for no and one for yes, if the column has nothing else."""
    counts: Counter[str] = Counter()
    for (key, _), count in tally.items():
        counts[key] += count
    if not (usual := one_yes_and_no(counts)):
        return tally
    same = [f"{key} = {usual[key]}" for key in sorted(usual) if key != usual[key]]
    notes.append(f"In '{name}', yes and no have several spellings: {', '.join(same)}.")
    spellings = {key: found[0] for key, found in usual_spellings(tally).items()}
    merged: Counter[tuple[str, str]] = Counter()
    for key, count in counts.items():
        merged[usual.get(key, key), spellings.get(usual.get(key, key)) or usual.get(key, "")] += (
            count
        )
    return merged


class Digits(NamedTuple):
    """A column's cells, and which of them are numbers with a decimal point or a decimal comma."""

    cells: pa.Array
    missing: np.ndarray
    point: np.ndarray
    comma: np.ndarray

    @property
    def other(self) -> np.ndarray:
        return ~(self.missing | self.point | self.comma)

    def marks(self) -> set[str]:
        """The decimal marks that some cell proves."""
        return {
            m
            for m, only in ((".", self.point > self.comma), (",", self.comma > self.point))
            if only.any()
        }


def digits(cells: pa.Array, config: DataConfig) -> Digits:
    absent = pa.array([*NO_NUMBER, *map(value_key, config.missing)], pa.large_string())
    missing = pc.is_in(pc.utf8_lower(cells), absent).to_numpy(zero_copy_only=False)
    point = matching(cells, WITH_POINT)
    # Full-width digits, a typographic minus, a currency sign, a percentage or (brackets).
    if (odd := ~(missing | point)).any():
        unusual = cells.filter(pa.array(odd)).dictionary_encode()
        if matching(unusual.dictionary, r"^[^A-Za-z]*([eE][^A-Za-z]+)?$").any():
            mended = pa.array(map(_mended, unusual.dictionary.to_pylist()), pa.large_string())
            cells = pc.replace_with_mask(cells, pa.array(odd), mended.take(unusual.indices))
            point = matching(cells, WITH_POINT)
    if config.missing and point.any():  # -999 and -999.0 are one marker
        whole = pc.replace_substring_regex(cells, r"[.,]0{1,2}$", "")
        missing = missing | pc.is_in(whole, absent).to_numpy(zero_copy_only=False)
    return Digits(cells, missing, point & ~missing, matching(cells, WITH_COMMA) & ~missing)


def _mended(text: str) -> str:
    text = tidy(text).replace("−", "-")
    text = re.sub(r"^([+-]?) ?[$€£¥] ?", r"\1", re.sub(r" ?[$€£¥%]$", "", text))
    return re.sub(r"^\(([\d.,]+)\)$", r"-\1", text)


def numbers(
    sheet: Sheet, key: str, column: Digits, marks: set[str], learnt: str, config: DataConfig
) -> np.ndarray:
    """The values, NaN where missing. `marks` are the decimal marks that the file proves, and
    `learnt` is the one that the training data proved, if any."""
    if column.other.any():
        raise sheet.fault(
            key,
            column.other.argmax(),
            ", where the rest are numbers. Correct it, "
            "list it in data.missing, or list the column in data.categorical or data.ignore.",
        )
    if config.decimal:
        mark = "." if config.decimal == "point" else ","
    elif column.marks():
        mark = "." if column.point.sum() >= column.comma.sum() else ","
    elif len(marks) == 1 and sheet.separator:
        (mark,) = marks
    elif learnt and (sheet.separator not in (",", None) or matching(column.cells, r"\d,\d").any()):
        mark = learnt
    else:
        unclear = matching(column.cells, r"\d,\d" if sheet.separator != ";" else r"\d[.,]\d")
        if (unclear := unclear & ~column.missing).any():
            raise sheet.fault(
                key,
                unclear.argmax(),
                ", which could be thousands or decimals. "
                "Set data.decimal to point or comma, or write it so that it cannot be both.",
            )
        mark = "."
    if (wrong := ~(column.missing | (column.point if mark == "." else column.comma))).any():
        raise sheet.fault(
            key,
            wrong.argmax(),
            f", where the decimal mark is '{mark}'. Use one mark in the whole column.",
        )
    cells = pc.if_else(pa.array(column.missing), "nan", column.cells)
    grouping = "[, '’+]" if mark == "." else "[. '’+]"
    if matching(cells, grouping).any():
        cells = pc.replace_substring_regex(cells, grouping, "")
    if mark == ",":
        cells = pc.replace_substring(cells, ",", ".")
    values = cells.cast(pa.float64()).to_numpy()
    if (huge := np.abs(values) > LARGEST).any():
        raise sheet.fault(key, huge.argmax(), ", which is too large. Correct it.")
    return values
