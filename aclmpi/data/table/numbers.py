"""A column's cells as numbers, whichever way they were written.

It takes three steps, since "1,234" is a number in two ways. `scan_numbers` finds what each cell
could be, `choose_decimal_mark` settles on one way for the column, and `parse_numbers` reads it.
Under privacy `parse_each_cell` takes the place of the last two.
"""

import re
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aclmpi.config import DataConfig
from aclmpi.data.names import tidy, value_key
from aclmpi.data.table.cells import MISSING, is_among, matches
from aclmpi.data.table.sheets import Sheet

# Among numbers, words and dashes and a spreadsheet's errors can only mean that there is none.
NO_NUMBER = (
    *MISSING,
    *("none", "n.a."),
    *("-", "--", "–", "—", "."),
    *("#div/0!", "#value!", "#num!", "#ref!"),
)
LARGEST_NUMBER = 1e30

POINT = "."
COMMA = ","
# By decimal mark, the characters that may stand between thousands.
THOUSANDS_MARKS = {POINT: ", '’", COMMA: ". '’"}

NO_LETTER_BUT_AN_EXPONENT = r"^[^A-Za-z]*([eE][^A-Za-z]+)?$"
TRAILING_ZERO_DECIMALS = r"[.,]0{1,2}$"
COMMA_BETWEEN_DIGITS = r"\d,\d"
EITHER_MARK_BETWEEN_DIGITS = r"\d[.,]\d"
LEADING_CURRENCY = re.compile(r"^([+-]?) ?[$€£¥] ?")
TRAILING_CURRENCY_OR_PERCENT = re.compile(r" ?[$€£¥%]$")
ACCOUNTANTS_NEGATIVE = re.compile(r"^\(([\d.,]+)\)$")


def _number_pattern(decimal_mark: str) -> str:
    """Return the regular expression for a number that is written with this decimal mark."""
    in_thousands = rf"[1-9]\d{{0,2}}([{THOUSANDS_MARKS[decimal_mark]}]\d{{3}})+"
    whole_part = rf"(\d+|{in_thousands})"
    mark = re.escape(decimal_mark)
    return rf"^[+-]?({whole_part}({mark}\d*)?|{mark}\d+)([eE][+-]?\d+)?$"


@dataclass(frozen=True, kw_only=True)
class NumberScan:
    """What each cell of a column could be. A cell such as "12" fits both decimal marks."""

    cells: pa.Array  # without currency signs and the like
    missing: np.ndarray
    fits_point: np.ndarray
    fits_comma: np.ndarray

    @property
    def is_number(self) -> np.ndarray:
        return self.fits_point | self.fits_comma

    @property
    def is_word(self) -> np.ndarray:
        """Whether each cell is neither a number nor missing."""
        return ~(self.missing | self.is_number)

    def proven_marks(self) -> set[str]:
        """Return the decimal marks for which some cell is a number with that mark alone."""
        marks = set()
        if (self.fits_point & ~self.fits_comma).any():
            marks.add(POINT)
        if (self.fits_comma & ~self.fits_point).any():
            marks.add(COMMA)
        return marks


def scan_numbers(cells: pa.Array, config: DataConfig, *, row_by_row: bool = False) -> NumberScan:
    """Return which cells are missing, and which are numbers with either decimal mark.

    With `row_by_row`, no step is spared because of what the other cells hold.
    """
    markers = [*NO_NUMBER, *map(value_key, config.missing)]
    missing = is_among(pc.utf8_lower(cells), markers)
    fits_point = matches(cells, _number_pattern(POINT))

    undecorated = _undecorate_cells(cells, ~(missing | fits_point), even_words=row_by_row)
    if undecorated is not None:
        cells = undecorated
        fits_point = matches(cells, _number_pattern(POINT))

    if config.missing:  # -999 and -999.0 are one marker
        whole_numbers = pc.replace_substring_regex(cells, TRAILING_ZERO_DECIMALS, "")
        missing = missing | is_among(whole_numbers, markers)
    return NumberScan(
        cells=cells,
        missing=missing,
        fits_point=fits_point & ~missing,
        fits_comma=matches(cells, _number_pattern(COMMA)) & ~missing,
    )


def _undecorate_cells(cells: pa.Array, unusual: np.ndarray, *, even_words: bool) -> pa.Array | None:
    """Return the column with its `unusual` cells undecorated, or None if there is no need.

    Unless `even_words`, there is none if all of those are words.
    """
    if not unusual.any():
        return None
    mask = pa.array(unusual)
    distinct = cells.filter(mask).dictionary_encode()
    if not even_words and not matches(distinct.dictionary, NO_LETTER_BUT_AN_EXPONENT).any():
        return None
    plain = pa.array(map(_undecorate, distinct.dictionary.to_pylist()), pa.large_string())
    return pc.replace_with_mask(cells, mask, plain.take(distinct.indices))


def _undecorate(text: str) -> str:
    """Return a number in plain digits, without a currency or percent sign; "(5)" becomes "-5"."""
    text = tidy(text).replace("\N{MINUS SIGN}", "-")  # tidy takes care of full-width digits
    text = TRAILING_CURRENCY_OR_PERCENT.sub("", text)
    text = LEADING_CURRENCY.sub(r"\1", text)
    return ACCOUNTANTS_NEGATIVE.sub(r"-\1", text)


def check_no_words(sheet: Sheet, key: str, scan: NumberScan) -> None:
    """Raise a CellError at the first cell of a column that is neither a number nor missing."""
    if scan.is_word.any():
        raise sheet.cell_error(
            key,
            scan.is_word.argmax(),
            ", where the rest are numbers. Correct it, "
            "list it in data.missing, or list the column in data.categorical or data.ignore.",
        )


def choose_decimal_mark(
    sheet: Sheet, key: str, scan: NumberScan, *, file_marks: set[str], training_mark: str | None
) -> str:
    """Return the decimal mark of a column, by the evidence of its cells, or raise a CellError.

    The column's own cells count first, then the `file_marks` that the file's other cells prove,
    then the mark that the training data proved. So one row can change how another is read,
    which a private run must not allow.
    """
    if scan.proven_marks():
        return POINT if scan.fits_point.sum() >= scan.fits_comma.sum() else COMMA
    if len(file_marks) == 1 and sheet.separator:
        (file_mark,) = file_marks
        return file_mark

    # Between commas, and where numbers are stored as such, "1.234" has a decimal point.
    points_are_decimal = sheet.separator in (",", None)
    if training_mark and (
        not points_are_decimal or matches(scan.cells, COMMA_BETWEEN_DIGITS).any()
    ):
        return training_mark

    _check_unambiguous(sheet, key, scan, undecided=~scan.missing)
    return POINT


def _check_unambiguous(sheet: Sheet, key: str, scan: NumberScan, *, undecided: np.ndarray) -> None:
    """Raise a CellError unless a decimal point is safe to assume in the `undecided` cells."""
    # Files with semicolons come from where a point may stand between thousands.
    pattern = EITHER_MARK_BETWEEN_DIGITS if sheet.separator == ";" else COMMA_BETWEEN_DIGITS
    ambiguous = matches(scan.cells, pattern) & undecided
    if ambiguous.any():
        raise sheet.cell_error(
            key,
            ambiguous.argmax(),
            ", which could be thousands or decimals. "
            "Set data.decimal to point or comma, or write it so that it cannot be both.",
        )


def parse_each_cell(sheet: Sheet, key: str, scan: NumberScan) -> np.ndarray:
    """Return a column's values, each by the decimal mark that its own cell shows.

    Raises a CellError at a cell such as "1,234", which only other rows could explain.
    """
    _check_unambiguous(sheet, key, scan, undecided=scan.fits_point & scan.fits_comma)
    with_point = parse_numbers(sheet, key, replace(scan, missing=~scan.fits_point), POINT)
    needs_comma = scan.fits_comma & ~scan.fits_point
    with_comma = parse_numbers(sheet, key, replace(scan, missing=~needs_comma), COMMA)
    return np.where(needs_comma, with_comma, with_point)


def parse_numbers(sheet: Sheet, key: str, scan: NumberScan, decimal_mark: str) -> np.ndarray:
    """Return a column's values as float64, with NaN where missing, or raise a CellError."""
    fits = scan.fits_point if decimal_mark == POINT else scan.fits_comma
    misfits = ~(scan.missing | fits)
    if misfits.any():
        raise sheet.cell_error(
            key,
            misfits.argmax(),
            f", where the decimal mark is '{decimal_mark}'. Use one mark in the whole column.",
        )

    cells = pc.if_else(pa.array(scan.missing), "nan", scan.cells)
    needless_characters = f"[{THOUSANDS_MARKS[decimal_mark]}+]"
    if matches(cells, needless_characters).any():
        cells = pc.replace_substring_regex(cells, needless_characters, "")
    if decimal_mark == COMMA:
        cells = pc.replace_substring(cells, COMMA, POINT)
    values = cells.cast(pa.float64()).to_numpy()

    too_large = np.abs(values) > LARGEST_NUMBER
    if too_large.any():
        raise sheet.cell_error(key, too_large.argmax(), ", which is too large. Correct it.")
    return values
