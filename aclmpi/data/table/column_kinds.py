"""Deciding whether a column holds numbers, categories or nothing to learn from.

It is judged on all rows, from counts that are summed over the ranks. No cell leaves its rank, so
the values of a column that is left out, such as a patient's number, stay where they are.

Guarded rows are judged by the same rules, but file by file and with no pooling; see guarded.py.
With pooling, every rank must call the functions here.
"""

import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from aclmpi.data.table.cells import matches
from aclmpi.data.table.client_rows import ClientRows
from aclmpi.data.table.protection import Pooling
from aclmpi.distributed.aggregator import Content, Label

CELL_COUNTS = Label(
    "how many of a column's cells are filled, words, dates or fractions", Content.COUNTS
)
VALUE_SKETCH = Label("which hash buckets a column's values fill", Content.STATISTIC)
BUCKET_COUNTS = Label("how many of a column's values fall in each hash bucket", Content.COUNTS)
REPEATS_AND_GAPS = Label("how often a column's whole numbers repeat or skip", Content.COUNTS)
EXTREMES = Label("the least and the largest of a column's whole numbers", Content.STATISTIC)

# With fewer values than this, no column is taken for an identifier.
MIN_ROWS_TO_JUDGE = 20
# The most categories of one column that get an input each. With more, it also gets a code.
MAX_CATEGORIES = 100
# A column of numbers and words with no more distinct values than this holds categories.
FEW_VALUES = 10
# With over this share of fractions, a column is a measurement, however many words it has.
MEASURED_SHARE = 0.1
# Serial numbers may span this many times their count, as they do once some rows are removed.
MAX_SERIAL_SPREAD = 1.5
# Mostly distinct words are categories if this share of them repeat an earlier one. One value
# counts so many times at most, since a column of remarks may say "none" in every third row.
MIN_REPEATED_SHARE = 0.1
MAX_COUNTED_USES = 20

SKETCH_BUCKETS = 2**16
# The sketch cannot count far beyond its buckets, so this many distinct values are always "many".
MANY_VALUES = 2 * SKETCH_BUCKETS
# Knuth's multiplier, which spreads the checksums of similar texts evenly.
HASH_MULTIPLIER = 2654435761

# Such as "id", "patient_id", "ID no", "patientId", and the index columns that pandas writes.
IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[ _.-])(id|uuid|mrn|index)$|^id[ _]|^unnamed|^__index)|[a-z]I[dD]$"
)
# Such an identifier names a person or a row, and stays out even if it repeats; "album_id" does not.
PERSONAL_NAME = re.compile(
    r"(?i)^(id|pid)$|uuid|mrn|index|unnamed|^(pat|pt|subj)|patient|subject|person|participant"
    r"|respondent|individual|member|customer|user|student|employee|case|record|row"
)
YEAR_FIRST = r"\d{4}[-/.]\d\d?[-/.]\d\d?"
YEAR_LAST = r"\d\d?[-/. ](\d\d?|[A-Za-z]{3,9})[-/. ]\d{2,4}"
DATE_OR_TIME = rf"^({YEAR_FIRST}|{YEAR_LAST})([ T]\d.*)?$|^\d\d?:\d\d"
# Such as "March 3rd, 2024", "03MAR2024" and "2024-03". Codes can look so too, so all cells must.
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
NAMED_OR_MONTHLY = (
    rf"(?i)^([a-z]{{3,9}},? )?(\d\d?(st|nd|rd|th)?[-. ]*)?{_MONTH}[-., ]*(\d\d?[a-z]*,? )?\d{{4}}"
    r"(,? \d\d?:.*)?$|^\d{4}-(0[1-9]|1[0-2])$"
)
NONZERO_DECIMALS = r"[.,]\d*[1-9]"


class ColumnKind(Enum):
    """What a column holds. For a kind that is left out, the value is how a note calls it."""

    NUMBERS = "numbers"
    CATEGORIES = "categories"
    NUMBERS_AND_WORDS = "numbers and words"  # read as categories, of which the user is told
    EMPTY = "empty"
    DATES = "dates or times"
    IDENTIFIERS = "identifiers"
    FREE_TEXT = "identifiers or free text"


@dataclass(frozen=True, kw_only=True)
class CellCounts:
    """How many of a column's cells are of each sort, over all clients."""

    filled: int
    words: int  # filled, and no number
    dates: int  # among the words
    possible_dates: int  # those, and the words that are dates only if all are
    fractions: int  # numbers that are not whole

    @property
    def mostly_words(self) -> bool:
        return self.words > self.filled / 2


def infer_kind(
    own_rows: Sequence[ClientRows],
    pooling: Pooling,
    *,
    key: str,
    name: str,
    reads_dates: bool = False,
    takes_codes: bool = False,
) -> ColumnKind:
    """Return what the column with this key and name holds.

    With `reads_dates`, more ways to write a date are known. With `takes_codes`, values that look
    like identifiers are categories if they repeat, as the titles of albums do.
    """
    counts = count_cells(own_rows, key, pooling)
    if counts.filled == 0:
        return ColumnKind.EMPTY
    if counts.dates > counts.filled / 2:
        return ColumnKind.DATES
    if reads_dates and counts.possible_dates == counts.filled:
        return ColumnKind.DATES
    if counts.words == 0 and counts.fractions > 0:
        return ColumnKind.NUMBERS

    distinct = estimate_distinct_values(own_rows, key, pooling, has_words=counts.words > 0)
    if counts.filled >= MIN_ROWS_TO_JUDGE:
        left_out = _kind_of_mostly_distinct(name, counts, distinct)
        if left_out:
            may_be_coded = takes_codes and not PERSONAL_NAME.search(name)
            if may_be_coded and _repeats_often(own_rows, key, pooling, filled=counts.filled):
                return ColumnKind.CATEGORIES
            return left_out
        if counts.words == 0 and _is_serial(own_rows, key, pooling, filled=counts.filled):
            return ColumnKind.IDENTIFIERS

    if counts.words == 0:
        return ColumnKind.NUMBERS
    looks_measured = not counts.mostly_words or counts.fractions / counts.filled > MEASURED_SHARE
    if looks_measured and distinct > FEW_VALUES:
        return ColumnKind.NUMBERS  # reading it then fails, and names the cell that is a word
    return ColumnKind.CATEGORIES if counts.mostly_words else ColumnKind.NUMBERS_AND_WORDS


def _kind_of_mostly_distinct(name: str, counts: CellCounts, distinct: int) -> ColumnKind | None:
    """Return what a column is if it has too many values for plain categories, and else None."""
    if IDENTIFIER_NAME.search(name) and distinct > min(counts.filled / 2, MAX_CATEGORIES):
        return ColumnKind.IDENTIFIERS
    if counts.mostly_words and distinct > min(counts.filled / 2, MANY_VALUES):
        return ColumnKind.FREE_TEXT
    return None


def count_cells(own_rows: Sequence[ClientRows], key: str, pooling: Pooling) -> CellCounts:
    """Return how many of a column's cells are of each sort."""
    own_counts = np.zeros(5, np.int64)
    for held in own_rows:
        scan = held.table.scan(key)
        is_filled = ~scan.missing[held.rows]
        is_word = scan.is_word[held.rows]
        is_fraction = matches(scan.cells, NONZERO_DECIMALS)[held.rows] & ~is_word
        is_date = may_be_date = is_word
        if is_word.any():
            cells = held.sheet.columns[key]
            is_date = matches(cells, DATE_OR_TIME)[held.rows] & is_word
            may_be_date = is_date | matches(cells, NAMED_OR_MONTHLY)[held.rows]
        own_counts += [
            mask.sum() for mask in (is_filled, is_word, is_date, may_be_date, is_fraction)
        ]
    filled, words, dates, possible_dates, fractions = pooling.sum(CELL_COUNTS, own_counts).tolist()
    return CellCounts(
        filled=filled, words=words, dates=dates, possible_dates=possible_dates, fractions=fractions
    )


def estimate_distinct_values(
    own_rows: Sequence[ClientRows], key: str, pooling: Pooling, *, has_words: bool = True
) -> int:
    """Return about how many distinct values a column has. Without words, only filled ones count."""
    is_filled = np.zeros(SKETCH_BUCKETS, np.uint8)
    for held in own_rows:
        values = (text.casefold() for text in _distinct_cells(held, key, has_words=has_words))
        is_filled[hash_into_buckets(values, SKETCH_BUCKETS)] = 1
    empty_buckets = SKETCH_BUCKETS - int(pooling.max(VALUE_SKETCH, is_filled).sum())
    return _count_from_empty_buckets(empty_buckets, SKETCH_BUCKETS)


def _repeats_often(
    own_rows: Sequence[ClientRows], key: str, pooling: Pooling, *, filled: int
) -> bool:
    """Return whether enough of a column's `filled` cells repeat a value to learn from them."""
    bucket_count = max(filled, SKETCH_BUCKETS)
    uses = np.zeros(bucket_count, np.int32)
    for held in own_rows:
        column = held.table.categories(key)
        rows = held.rows[~column.is_missing()[held.rows]]
        np.add.at(uses, hash_into_buckets(column.keys, bucket_count)[column.codes[rows]], 1)
    uses = pooling.sum(BUCKET_COUNTS, uses)
    distinct = _count_from_empty_buckets(int((uses == 0).sum()), bucket_count)
    repeats = uses.clip(max=MAX_COUNTED_USES).sum() - distinct
    return bool(repeats >= max(MIN_REPEATED_SHARE * filled, MAX_CATEGORIES))


def _count_from_empty_buckets(empty_count: int, bucket_count: int) -> int:
    """Return about how many distinct values leave so many hash buckets empty.

    This is linear counting: n values leave a share of about exp(−n / B) of B buckets empty.
    """
    return round(bucket_count * np.log(bucket_count / max(empty_count, 0.5)))


def hash_into_buckets(texts: Iterable[str], bucket_count: int) -> np.ndarray:
    """Return a bucket for each text, which is the same on every rank and in every run."""
    hashes = [(zlib.crc32(text.encode()) * HASH_MULTIPLIER) >> 16 for text in texts]
    return np.array(hashes, np.int64) % bucket_count


def _distinct_cells(held: ClientRows, key: str, *, has_words: bool) -> list[str]:
    if has_words:
        cells = held.sheet.columns[key].take(held.rows)
    else:
        scan = held.table.scan(key)
        cells = scan.cells.take(held.rows[~scan.missing[held.rows]])
    return cells.unique().to_pylist()


def _is_serial(own_rows: Sequence[ClientRows], key: str, pooling: Pooling, *, filled: int) -> bool:
    """Return whether a column of whole numbers counts the rows.

    No client repeats such a number, and they run without gaps in each client, or nearly so over
    all clients together.
    """
    with pooling.agreement():
        columns = [held.table.numbers(key)[held.rows] for held in own_rows]

    own_repeats = 0
    own_gaps = 0
    own_least = np.inf
    own_largest = -np.inf
    for held, values in zip(own_rows, columns, strict=True):
        known = ~np.isnan(values)
        steps = _steps_within_clients(values[known], held.clients[known])
        own_repeats += int((steps == 0).sum())
        own_gaps += int((steps > 1).sum())
        own_least = values[known].min(initial=own_least)
        own_largest = values[known].max(initial=own_largest)

    repeats, gaps = pooling.sum(REPEATS_AND_GAPS, np.array([own_repeats, own_gaps]))
    largest, minus_least = pooling.max(EXTREMES, np.array([own_largest, -own_least]))
    span = largest + minus_least + 1
    if repeats > 0 or span < MIN_ROWS_TO_JUDGE:
        return False
    return bool(gaps == 0 or filled <= span <= MAX_SERIAL_SPREAD * filled)


def _steps_within_clients(values: np.ndarray, clients: np.ndarray) -> np.ndarray:
    """Return the differences between neighbours, once each client's values are sorted."""
    order = np.lexsort((values, clients))
    same_client = np.diff(clients[order]) == 0
    return np.diff(values[order])[same_client]
