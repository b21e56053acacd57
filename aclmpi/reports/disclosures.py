"""A report's table of all that left the clients, from disclosures.json."""

from dataclasses import dataclass

from aclmpi.storage import layout
from aclmpi.storage.stored import StoredRun


@dataclass(frozen=True, kw_only=True)
class DisclosureRow:
    """One kind of value that left a rank."""

    value: str
    content: str  # what it says about the rows
    times: str
    numbers: str  # in the largest message


def disclosure_rows(run: StoredRun) -> list[DisclosureRow]:
    """Return a row for each kind of value, or none for a run that kept no such list."""
    if not run.has(layout.DISCLOSURES):
        return []
    return [
        DisclosureRow(
            value=entry["value"],
            content=entry["content"],
            times=_count(entry["times"]),
            numbers=_count(entry["numbers"]),
        )
        for entry in run.read(layout.DISCLOSURES)["values"]
    ]


def _count(count: int | None) -> str:
    """Return a count as text. The list leaves out one that would tell how many clients ran."""
    return "withheld" if count is None else f"{count:,}"
