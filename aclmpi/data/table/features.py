"""From a table's columns to a model's inputs, by a list of features that a run stores."""

from dataclasses import dataclass

import numpy as np

from aclmpi.data.clients import TextEncoder
from aclmpi.data.features.columns import NO_CODE, Feature
from aclmpi.data.table.categories import MISSING_KEY, UNLISTED
from aclmpi.data.table.columns import ParsedTable
from aclmpi.data.table.date_features import date_inputs
from aclmpi.errors import listing

# A standardised number is clipped to this many deviations.
FARTHEST = 1e6


@dataclass(frozen=True, kw_only=True)
class EncodedRows:
    """Some rows of a table as a model's inputs."""

    inputs: np.ndarray  # float32, of shape (rows, inputs and then codes)
    unseen: dict[str, set[str]]  # by column name, the values that its feature does not list
    # By column name, whether each row is blank, for the features that have no input to say so.
    blank: dict[str, np.ndarray]


def encode_rows(
    table: ParsedTable, rows: np.ndarray, *, features: list[Feature], text: TextEncoder | None
) -> EncodedRows:
    """Return the inputs of some rows: each feature's in turn, and then the codes or the text's."""
    coded = [feature for feature in features if feature.values]
    width = sum(feature.width for feature in features)
    inputs = np.zeros((len(rows), width + len(coded)), np.float32)
    unseen = {}
    blank = {}
    start = 0
    for feature in features:
        own_inputs = inputs[:, start : start + feature.width]
        start += feature.width
        if feature.categories is None:
            is_blank = _write_measurement(table, rows, feature, out=own_inputs)
            if not feature.flagged:
                blank[feature.name] = is_blank
            continue
        unlisted = _write_one_hot(table, rows, feature, out=own_inputs)
        if unlisted:
            unseen[feature.name] = unlisted
        if MISSING_KEY not in feature.categories:
            blank[feature.name] = table.categories(feature.key).is_missing()[rows]

    for place, feature in enumerate(coded, start=width):
        inputs[:, place] = _read_codes(table, feature)[rows]
    if text:
        inputs = np.hstack([inputs, text.encode(table.texts(rows))])
    return EncodedRows(inputs=inputs, unseen=unseen, blank=blank)


def _write_measurement(
    table: ParsedTable, rows: np.ndarray, feature: Feature, *, out: np.ndarray
) -> np.ndarray:
    """Write the inputs of a number or a date into `out`, and return whether each is missing."""
    if feature.is_date:
        values = table.days(feature.key, feature.date_order)[rows]
        inputs = date_inputs(values, feature)
    else:
        values = _without_wild_cells(table, feature, _read_values(table, feature))[rows]
        inputs = (values[:, None] - feature.mean) / feature.std
    out[:, : inputs.shape[1]] = np.nan_to_num(inputs).clip(-FARTHEST, FARTHEST)
    if feature.flagged:
        out[:, -1] = np.isnan(values)
    return np.isnan(values)


def _without_wild_cells(table: ParsedTable, feature: Feature, values: np.ndarray) -> np.ndarray:
    """Return a whole column with NaN beyond the feature's limits, and add a note of those cells."""
    is_wild = _find_wild_cells(values, feature)
    if not is_wild.any():
        return values
    _note_wild_cells(table.whole, feature)
    return np.where(is_wild, np.nan, values)


def _find_wild_cells(values: np.ndarray, feature: Feature) -> np.ndarray:
    lowest, highest = feature.limits or (-np.inf, np.inf)
    return (values < lowest) | (values > highest)


def _note_wild_cells(table: ParsedTable, feature: Feature) -> None:
    values = _read_values(table, feature)
    is_wild = _find_wild_cells(values, feature)
    sheet = table.sheet
    sheet.add_note(
        f"Warning: {sheet.path.name}: in '{feature.name}', cells such as "
        f"{values[is_wild.argmax()]:g} are far from the usual values, and count as missing: "
        f"line {listing(sheet.lines[is_wild])}. Correct them, or see data.outliers."
    )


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
    return {
        spelling.text
        for spelling in column.count_spellings(rows[~listed])
        if spelling.key != MISSING_KEY and spelling.key not in feature.code_of_key
    }


def _read_codes(table: ParsedTable, feature: Feature) -> np.ndarray:
    """Return the code of each row of a column with many categories."""
    column = table.categories(feature.key)
    codes = [feature.code_of_key.get(key, NO_CODE) for key in column.keys]
    return np.array(codes, np.int64)[column.codes]
