"""From a table's columns to a model's inputs, by a list of features that a run stores."""

from dataclasses import dataclass

import numpy as np

from aclmpi.data.clients import TextEncoder
from aclmpi.data.table.categories import MISSING_KEY, UNLISTED
from aclmpi.data.table.columns import ParsedTable

# A standardised number is clipped to this many deviations.
FARTHEST = 1e6


@dataclass(frozen=True, kw_only=True)
class Feature:
    """How one column becomes inputs: as a standardised number, or one-hot over its `categories`.

    A missing number is read as the mean. A category that is not listed sets none of its column's
    inputs. The fields are stored with a run, under these names.
    """

    key: str
    name: str
    mean: float = 0.0
    std: float = 1.0
    flagged: bool = False  # whether a second input says that the number is missing
    categories: list[str] | None = None  # their keys, with "" for missing; None for a number
    percent: float | None = None  # the mean of the training cells that had a percent sign

    @property
    def is_number(self) -> bool:
        return self.categories is None

    @property
    def width(self) -> int:
        """The number of inputs that the column becomes."""
        if self.categories is not None:
            return len(self.categories)
        return 2 if self.flagged else 1

    def looks_binary(self) -> bool:
        """Return whether the mean and the deviation could be those of a column of 0 and 1."""
        return 0 <= self.mean <= 1 and self.std <= 0.5


@dataclass(frozen=True, kw_only=True)
class EncodedRows:
    """Some rows of a table as a model's inputs."""

    inputs: np.ndarray  # float32, of shape (rows, inputs)
    unseen: dict[str, set[str]]  # by column name, the values that its feature does not list


def encode_rows(
    table: ParsedTable, rows: np.ndarray, *, features: list[Feature], text: TextEncoder | None
) -> EncodedRows:
    """Return the inputs of some rows: those of each feature in turn, and then the text's."""
    inputs = np.zeros((len(rows), sum(feature.width for feature in features)), np.float32)
    unseen = {}
    start = 0
    for feature in features:
        own_inputs = inputs[:, start : start + feature.width]
        start += feature.width
        if feature.categories is None:
            _write_number(table, rows, feature, out=own_inputs)
            continue
        unlisted = _write_one_hot(table, rows, feature, out=own_inputs)
        if unlisted:
            unseen[feature.name] = unlisted
    if text:
        inputs = np.hstack([inputs, text.encode(table.texts(rows))])
    return EncodedRows(inputs=inputs, unseen=unseen)


def _write_number(
    table: ParsedTable, rows: np.ndarray, feature: Feature, *, out: np.ndarray
) -> None:
    """Write the standardised values into `out`, and beside them the flags if there are any."""
    values = _read_values(table, feature)[rows]
    standardised = np.nan_to_num((values - feature.mean) / feature.std)
    out[:, 0] = standardised.clip(-FARTHEST, FARTHEST)
    if feature.flagged:
        out[:, 1] = np.isnan(values)


def _read_values(table: ParsedTable, feature: Feature) -> np.ndarray:
    """Return a numeric feature's whole column, in the units of the training data."""
    # A column that had 0 and 1 in training may come back with no and yes.
    if feature.looks_binary() and table.scan(feature.key).is_word.any():
        places = table.categories(feature.key).places_among(["0", "1", MISSING_KEY])
        if (places != UNLISTED).all():
            return np.array([0, 1, np.nan])[places]
    return table.numbers_in_training_units(
        feature.key, percent=feature.percent, magnitude=abs(feature.mean) + feature.std
    )


def _write_one_hot(
    table: ParsedTable, rows: np.ndarray, feature: Feature, *, out: np.ndarray
) -> set[str]:
    """Set each row's category to 1 in `out`, and return the values that the feature lacks."""
    column = table.categories(feature.key)
    places = column.places_among(feature.categories or [])[rows]
    listed = places != UNLISTED
    out[np.flatnonzero(listed), places[listed]] = 1
    unlisted = column.count_spellings(rows[~listed])
    return {spelling.text for spelling in unlisted if spelling.key != MISSING_KEY}
