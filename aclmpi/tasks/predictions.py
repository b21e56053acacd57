"""What `aclmpi.predict` returns."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True)
class Predictions:
    """One entry for each input. `probabilities` is (inputs, classes), in the order of `classes`.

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
        import pandas

        return pandas.DataFrame({self.id_kind: self.ids, "client": self.clients} | self.columns)


def as_table(found: Predictions) -> tuple[list[str], Iterator[tuple[object, ...]]]:
    """The header and the rows of a CSV file."""

    def cells(column: Any) -> list[object]:
        if not isinstance(column, np.ndarray):
            return column
        if column.dtype == np.float32:
            return column.astype(float).round(6).tolist()
        return [float(f"{value:.10g}") for value in column]

    rows = zip(found.ids, found.clients, *map(cells, found.columns.values()), strict=True)
    return [found.id_kind, "client", *found.columns], rows
