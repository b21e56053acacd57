"""What loading a table has to tell the user, and where each note may be shown."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from aclmpi.data.table.protection import Protection
from aclmpi.data.table.sheets import Sheet
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.world import World
from aclmpi.errors import listing

FILE_NOTES = Label("notes on reading a file, with the lines that were skipped", Content.PER_ROW)
COLUMNS_WITH_UNSEEN = Label("the columns with a rare or unseen category", Content.STATISTIC)

MAX_FILE_NOTES = 10


@dataclass
class LoadingNotes:
    """The notes so far. Those that could tell of a guarded row stay on this rank."""

    protection: Protection
    stored: list[str] = field(default_factory=list)  # the same on every rank
    local: list[str] = field(default_factory=list)  # printed by this rank, and never sent

    def add_about_rows(self, notes: list[str]) -> None:
        """Add notes that may tell of single rows."""
        if self.protection.guards_rows:
            self.local += notes
        else:
            self.stored += notes

    def add_from_sheets(self, own_sheets: Sequence[Sheet], world: World) -> None:
        """Put the first few notes on reading files before all others. Every rank must call it."""
        own_notes = {note for sheet in own_sheets for note in sheet.notes}
        if self.protection.guards_rows:
            self.local = _first_few(sorted(own_notes)) + self.local
        else:
            self.stored = _first_few(collect_union(FILE_NOTES, own_notes, world)) + self.stored

    def add_unseen_categories(self, own_columns: set[str], world: World) -> None:
        """Add a note on the columns with values that no feature lists. Every rank must call it."""
        if self.protection.guards_rows:
            if own_columns:
                self.local.append(
                    f"In {listing(sorted(own_columns))}, values that are rare, or that the schema "
                    "does not list, count as no category."
                )
            return
        columns = collect_union(COLUMNS_WITH_UNSEEN, own_columns, world)
        if columns:
            self.stored.append(
                f"In {listing(columns)}, test values that training did not see, or too seldom, "
                "count as no category."
            )


def collect_union(label: Label, own: set[str], world: World) -> list[str]:
    """Return, in sorted order, the texts that any rank has. Every rank must call it."""
    by_rank = world.aggregator.collect(label, own)
    return sorted(set().union(*by_rank))


def _first_few(notes: list[str]) -> list[str]:
    shown = notes[:MAX_FILE_NOTES]
    if len(notes) > MAX_FILE_NOTES:
        shown.append(f"{len(notes) - MAX_FILE_NOTES} more such notes are not shown.")
    return shown
