"""What `aclmpi.predict` returns."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True)
class Predictions:
    """A run's answers for some inputs, with one entry for each input.

    `probabilities` has the shape (inputs, classes), in the order of `classes`.
    Without classes, `labels` has the predicted numbers or the risks. `columns` has all that the
    task predicts, by the names of the CSV file.
    """

    labels: list[Any]
    probabilities: np.ndarray
    classes: list[Any]
    clients: list[str]
    ids: list[Any]  # each input's line in a table, its file, or its row in an array
    notes: list[str]
    columns: dict[str, Any] = field(default_factory=dict)
    id_kind: str = "row"

    def to_frame(self) -> "pandas.DataFrame":
        """Return the table that `aclmpi predict` writes."""
        import pandas

        return pandas.DataFrame({self.id_kind: self.ids, "client": self.clients} | self.columns)


def as_table(predictions: Predictions) -> tuple[list[str], Iterator[tuple[object, ...]]]:
    """Return the header and the rows of a CSV file."""
    header = [predictions.id_kind, "client", *predictions.columns]
    columns = [_cells(column) for column in predictions.columns.values()]
    return header, zip(predictions.ids, predictions.clients, *columns, strict=True)


def _cells(column: Any) -> list[object]:
    """Return a column's values, with no more digits than they have."""
    if not isinstance(column, np.ndarray):
        return column
    if column.dtype == np.float32:
        return column.astype(float).round(6).tolist()
    if column.dtype == np.float64:
        return [float(f"{value:.10g}") for value in column]
    return column.tolist()
