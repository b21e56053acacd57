"""Some clients' rows of a large table, which a rank parses without the rows of the others.

In a file, one row can settle how another is read: "1.5" shows that "1.234" is no thousand, and
31/01/2024 that the day comes first. A share reads a column alone where the other rows could change
nothing. Otherwise it takes its values from the whole column, so that they, the notes and the
errors are the same on any number of ranks.
"""

import numpy as np

from aclmpi.data.table.cells import any_contains
from aclmpi.data.table.columns import ParsedTable
from aclmpi.data.table.numbers import COMMA, POINT, parse_numbers


class TableShare(ParsedTable):
    """The rows of a `whole` table where `keep` is true. Its notes are added to the whole's."""

    def __init__(self, whole: ParsedTable, keep: np.ndarray) -> None:
        super().__init__(whole.sheet.select_rows(keep), whole.config)
        self._whole = whole
        self._keep = keep

    @property
    def whole(self) -> ParsedTable:
        return self._whole

    def days(self, key: str, training_order: str | None) -> np.ndarray:
        scan = self.date_scan(key)
        needs_note = scan.is_unreadable.any() or scan.has_short_year.any()
        needs_order = scan.is_ambiguous.any() or scan.proven_orders()
        # There is a `training_order` if all shares together prove just one.
        if needs_note or (needs_order and training_order is None):
            return self._whole.days(key, training_order)[self._keep]
        return super().days(key, training_order)

    def numbers_in_training_units(
        self, key: str, *, percent: float | None, magnitude: float = np.inf
    ) -> np.ndarray:
        # Whether cells without a percent sign are fractions is judged on all of them.
        if percent is not None:
            return self._whole.numbers_in_training_units(key, percent=percent)[self._keep]
        return super().numbers_in_training_units(key, percent=None, magnitude=magnitude)

    def _parse(self, key: str) -> np.ndarray:
        scan = self.scan(key)
        if scan.is_word.any():  # which is an error, at the first such cell of the file
            return self._whole.numbers(key)[self._keep]
        if self.config.decimal:
            return super()._parse(key)

        columns = (self._whole.sheet.columns[key], scan.cells)
        marks_used = {
            mark for mark in (POINT, COMMA) if any(any_contains(cells, mark) for cells in columns)
        }
        if len(marks_used) > 1 or marks_used != scan.proven_marks():
            return self._whole.numbers(key)[self._keep]
        return parse_numbers(self.sheet, key, scan, COMMA if COMMA in marks_used else POINT)
