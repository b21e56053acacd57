"""From a table's columns to a model's inputs, by a list of features that a run stores."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.clients import TextEncoder
from aclmpi.data.names import column_key
from aclmpi.data.table.cells import Digits, Words, digits, matching, numbers, words
from aclmpi.data.table.sheets import Sheet

# Numbers whose mean and deviation add up to no more than this are fractions, not percentages.
MAX_FRACTIONS = 1.5
FARTHEST = 1e6  # in deviations


@dataclass(frozen=True)
class Feature:
    """A number, standardised, or else one input for each of `categories` ("" is missing).

    A missing number is the mean, and is flagged by a second input if `flagged`. A category
    that is not listed sets none of its column's inputs. `percent` is the mean of the training
    cells that had a percent sign.
    """

    key: str
    name: str
    mean: float = 0.0
    std: float = 1.0
    flagged: bool = False
    categories: list[str] | None = None
    percent: float | None = None

    @property
    def width(self) -> int:
        return 1 + self.flagged if self.categories is None else len(self.categories)


@dataclass
class Table:
    """A sheet whose columns are parsed when first needed."""

    sheet: Sheet
    config: DataConfig
    learnt_mark: str = ""
    _digits: dict[str, Digits] = field(default_factory=dict)
    _numbers: dict[str, np.ndarray] = field(default_factory=dict)

    def digits(self, key: str) -> Digits:
        if key not in self._digits:
            self._digits[key] = digits(self.sheet.columns[key], self.config)
        return self._digits[key]

    @cached_property
    def proven_marks(self) -> set[str]:
        named = {column_key(name or "") for name in (self.config.client, self.config.subject)}
        parsed = map(self.digits, self.sheet.columns.keys() - named)
        return set().union(*(c.marks() for c in parsed if c.other.mean() < 0.5))

    def numbers(self, key: str) -> np.ndarray:
        if key not in self._numbers:
            self._numbers[key] = numbers(
                self.sheet, key, self.digits(key), self.proven_marks, self.learnt_mark, self.config
            )
        return self._numbers[key]

    def percents(self, key: str) -> np.ndarray:
        """Which cells have a percent sign."""
        return matching(self.sheet.columns[key], "[%％]$") & ~self.digits(key).missing

    def measures(self, key: str, percent: float | None, size: float = np.inf) -> np.ndarray:
        """`numbers`, in the units of training data of about this `size`, and this `percent`.

        A cell that shows 10% is saved as that in text, and as 0.1 in a workbook.
        """
        values, signed = self.numbers(key), self.percents(key)
        plain = values[~signed & ~np.isnan(values)]
        if percent is None and signed.any() and size <= MAX_FRACTIONS:
            values, reading = np.where(signed, values / 100, values), "10% is read as 0.1"
        elif percent is not None and len(plain) and _are_fractions(plain, percent):
            values, reading = np.where(signed, values, values * 100), "0.1 is read as 10%"
        else:
            return values
        note = f"{self.sheet.path.name}: in '{self.sheet.names[key]}', {reading}, as in training."
        self.sheet.notes.extend({note} - {*self.sheet.notes})
        return values

    def words(self, key: str) -> Words:
        return words(self.sheet.columns[key], self.config)

    def texts(self, rows: np.ndarray) -> list[str]:
        return self.sheet.columns[column_key(self.config.text or "")].take(rows).to_pylist()

    def _values(self, feature: Feature) -> np.ndarray:
        # A column of 0 and 1 may come back as no and yes.
        if feature.std <= 0.5 >= abs(feature.mean - 0.5) and self.digits(feature.key).other.any():
            places = self.words(feature.key).numbered(["0", "1", ""])
            if (places >= 0).all():
                return np.array([0, 1, np.nan])[places]
        return self.measures(feature.key, feature.percent, abs(feature.mean) + feature.std)

    def encoded(
        self, features: list[Feature], rows: np.ndarray, text: TextEncoder | None
    ) -> tuple[np.ndarray, dict[str, set[str]]]:
        """The inputs of `rows`, and by column name the categories that no feature lists."""
        x = np.zeros((len(rows), sum(feature.width for feature in features)), np.float32)
        unseen, at = {}, 0
        for feature in features:
            if feature.categories is None:
                values = self._values(feature)[rows]
                x[:, at] = np.nan_to_num((values - feature.mean) / feature.std).clip(
                    -FARTHEST, FARTHEST
                )
                if feature.flagged:
                    x[:, at + 1] = np.isnan(values)
            else:
                column = self.words(feature.key)
                places = column.numbered(feature.categories)[rows]
                x[np.flatnonzero(places >= 0), at + places[places >= 0]] = 1
                if strangers := {
                    spelling for key, spelling in column.tally(rows[places < 0]) if key
                }:
                    unseen[feature.name] = strangers
            at += feature.width
        return np.hstack([x, text.encoded(self.texts(rows))]) if text else x, unseen


def _are_fractions(plain: np.ndarray, percent: float) -> bool:
    as_they_are, enlarged = (abs(np.mean(plain) * factor - percent) for factor in (1, 100))
    return enlarged < as_they_are or np.abs(plain).max() <= 1 < percent / 10


# A table, some of its rows, and the client of each.
Share = tuple[Table, np.ndarray, np.ndarray]
