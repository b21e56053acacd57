"""A table of text, as the console and Markdown pages show it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Table:
    """Rows of cells that are already formatted, with a header for each column."""

    headers: list[str]
    rows: list[list[str]]

    @classmethod
    def from_records(cls, records: Sequence[Mapping[str, str]]) -> Self:
        """Return a table with one row for each record. The first record's keys head it."""
        headers = list(records[0])
        rows = [[record[header] for header in headers] for record in records]
        return cls(headers, rows)

    def column(self, number: int) -> list[str]:
        """Return the cells of one column, without its header."""
        return [row[number] for row in self.rows]

    def without_empty_columns(self) -> "Table":
        """Return this table without the columns in which every cell is blank."""
        kept = [number for number in range(len(self.headers)) if any(self.column(number))]
        headers = [self.headers[number] for number in kept]
        rows = [[row[number] for number in kept] for row in self.rows]
        return Table(headers, rows)

    def markdown(self) -> str:
        """Return the table in GitHub's Markdown."""
        rule = ["---"] * len(self.headers)
        return "\n".join(_markdown_line(cells) for cells in [self.headers, rule, *self.rows])


def _markdown_line(cells: list[str]) -> str:
    """Return one row. A line break or a bar within a cell would end that cell."""
    on_one_line = [" ".join(cell.split()) for cell in cells]
    escaped = [cell.replace("|", r"\|") for cell in on_one_line]
    return f"| {' | '.join(escaped)} |"
