"""A sheet's columns as numbers, categories, dates or texts, by the rules that the config sets."""

from functools import cached_property

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.names import column_key
from aclmpi.data.table.categories import CategoryColumn, missing_markers, read_categories
from aclmpi.data.table.cells import matches
from aclmpi.data.table.dates import (
    ORDERS,
    DateScan,
    add_date_notes,
    choose_order,
    read_each_cell,
    scan_dates,
)
from aclmpi.data.table.numbers import (
    COMMA,
    POINT,
    NumberScan,
    check_no_words,
    choose_decimal_mark,
    parse_each_cell,
    parse_numbers,
    scan_numbers,
)
from aclmpi.data.table.sheets import Sheet

CONFIGURED_MARKS = {"point": POINT, "comma": COMMA}
# A column with this share of words or more says nothing about the file's decimal mark.
MOSTLY_WORDS = 0.5
PERCENT_SIGN = "[%％]$"
# Numbers whose mean and deviation add up to no more than this are fractions, not percentages.
MAX_FRACTION_MAGNITUDE = 1.5
# Where percentages average more than this, a column with nothing above 1 holds fractions.
CLEARLY_PERCENTAGES = 10


class ParsedTable:
    """A sheet whose columns are parsed when they are first needed. Columns go by `column_key`.

    For a finished run's further rows, `training_mark` is the decimal mark of its training data.
    With `row_by_row`, no cell can change how another is read.
    """

    def __init__(
        self,
        sheet: Sheet,
        config: DataConfig,
        *,
        training_mark: str | None = None,
        row_by_row: bool = False,
    ) -> None:
        self.sheet = sheet
        self.config = config
        self.row_by_row = row_by_row
        self._training_mark = training_mark
        self._scans: dict[str, NumberScan] = {}
        self._numbers: dict[str, np.ndarray] = {}
        self._date_scans: dict[str, DateScan] = {}
        self._categories: dict[str, CategoryColumn] = {}
        self._percent_signs: dict[str, np.ndarray] = {}

    @property
    def whole(self) -> "ParsedTable":
        """The table of all the file's rows. It is this one, unless this is a `TableShare`."""
        return self

    def categories(self, key: str) -> CategoryColumn:
        """Return a column as categories, under `data.match_case` and `data.missing`."""
        if key not in self._categories:
            self._categories[key] = read_categories(
                self.sheet.columns[key],
                match_case=self.config.match_case,
                missing=missing_markers(self.config),
            )
        return self._categories[key]

    def keywords(self, key: str) -> CategoryColumn:
        """Return a column of set words, such as train and test, in which case never matters."""
        return read_categories(
            self.sheet.columns[key], match_case=False, missing=missing_markers(self.config)
        )

    def texts(self, rows: np.ndarray) -> list[str]:
        """Return some rows of the column that `data.text` names."""
        key = column_key(self.config.text or "")
        return self.sheet.columns[key].take(rows).to_pylist()

    def scan(self, key: str) -> NumberScan:
        """Return which cells of a column are numbers, words or missing."""
        if key not in self._scans:
            cells = self.sheet.columns[key]
            self._scans[key] = scan_numbers(cells, self.config, row_by_row=self.row_by_row)
        return self._scans[key]

    @cached_property
    def proven_marks(self) -> set[str]:
        """The decimal marks that some cell proves, in any column that has mostly numbers."""
        name_columns = {column_key(self.config.client or ""), column_key(self.config.subject or "")}
        marks: set[str] = set()
        for key in self.sheet.columns.keys() - name_columns:
            scan = self.scan(key)
            if scan.is_word.sum() < MOSTLY_WORDS * self.sheet.row_count:
                marks |= scan.proven_marks()
        return marks

    def numbers(self, key: str) -> np.ndarray:
        """Return a column's values as written, with NaN where missing, or raise a CellError."""
        if key not in self._numbers:
            self._numbers[key] = self._parse(key)
        return self._numbers[key]

    def date_scan(self, key: str) -> DateScan:
        """Return which date each cell of a column could be."""
        if key not in self._date_scans:
            self._date_scans[key] = scan_dates(self.sheet.columns[key], self.config)
        return self._date_scans[key]

    def days(self, key: str, training_order: str | None) -> np.ndarray:
        """Return a column's dates in days from 1970, with NaN where missing, or raise a CellError.

        `training_order` is that of day and month in the training data, if it proved one.
        """
        scan = self.date_scan(key)
        configured = self.config.dates
        if self.row_by_row and configured not in ORDERS:
            days = read_each_cell(self.sheet, key, scan)
        else:
            order = choose_order(
                self.sheet, key, scan, configured=configured, training_order=training_order
            )
            days = scan.days[order]
        add_date_notes(self.sheet, key, scan, days)
        return days

    def has_percent_sign(self, key: str) -> np.ndarray:
        """Return whether each cell of a column is a value with a percent sign."""
        if key not in self._percent_signs:
            has_sign = matches(self.sheet.columns[key], PERCENT_SIGN)
            self._percent_signs[key] = has_sign & ~self.scan(key).missing
        return self._percent_signs[key]

    def numbers_in_training_units(
        self, key: str, *, percent: float | None, magnitude: float = np.inf
    ) -> np.ndarray:
        """Return `numbers`, as percentages or as fractions, whichever the training data has.

        A cell that shows 10% is saved as that in a text file, but as 0.1 in a workbook. `percent`
        is the mean of the training cells that had a percent sign, or None if none had.
        `magnitude` is about how large the training values are. A conversion adds a note.
        """
        values = self.numbers(key)
        has_sign = self.has_percent_sign(key)
        if percent is None:
            if has_sign.any() and magnitude <= MAX_FRACTION_MAGNITUDE:
                self._note_conversion(key, "10% is read as 0.1")
                return np.where(has_sign, values / 100, values)
        elif not self.row_by_row and _are_fractions(values[~has_sign & ~np.isnan(values)], percent):
            self._note_conversion(key, "0.1 is read as 10%")
            return np.where(has_sign, values, values * 100)
        return values

    def _parse(self, key: str) -> np.ndarray:
        scan = self.scan(key)
        check_no_words(self.sheet, key, scan)
        if self.config.decimal:
            mark = CONFIGURED_MARKS[self.config.decimal]
        elif self.row_by_row:
            return parse_each_cell(self.sheet, key, scan)
        else:
            # Only a column that proves no mark itself needs all the others scanned.
            file_marks = scan.proven_marks() or self.proven_marks
            mark = choose_decimal_mark(
                self.sheet, key, scan, file_marks=file_marks, training_mark=self._training_mark
            )
        return parse_numbers(self.sheet, key, scan, mark)

    def _note_conversion(self, key: str, reading: str) -> None:
        sheet = self.sheet
        sheet.add_note(f"{sheet.path.name}: in '{sheet.names[key]}', {reading}, as in training.")


def _are_fractions(values: np.ndarray, percent: float) -> bool:
    """Return whether values with no sign are fractions, beside percentages of mean `percent`."""
    if len(values) == 0:
        return False
    mean = np.mean(values)
    closer_as_percentages = abs(mean * 100 - percent) < abs(mean - percent)
    none_above_one = np.abs(values).max() <= 1
    return bool(closer_as_percentages or (none_above_one and percent > CLEARLY_PERCENTAGES))
