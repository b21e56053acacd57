"""`privacy.schema`: what is known of the data without looking at it."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from aclmpi.data.names import column_key, natural_order, value_key
from aclmpi.errors import InputError, suggest
from aclmpi.tasks.registry import inferred_task
from aclmpi.tasks.task import Task

Range = tuple[float, float]


class Schema:
    """Two numbers are a range, and any other list has categories, classes or words."""

    def __init__(self, entries: Mapping[str, list[str]]) -> None:
        self.names = {column_key(name): name for name in entries}
        self._entries = {column_key(name): values for name, values in entries.items()}

    def __contains__(self, name: str) -> bool:
        return column_key(name) in self._entries

    def require(self, needed: Mapping[str, str], known: Iterable[str] = ()) -> None:
        """`needed` has a hint for each name, and `known` the others that may have an entry."""
        keys = {column_key(name): name for name in (*needed, *known)}
        for key, name in self.names.items():
            if key not in keys:
                raise InputError(
                    f"privacy.schema: there is no '{name}'. {suggest(name, keys.values())}"
                )
        if lacking := {name: hint for name, hint in needed.items() if name not in self}:
            lines = "".join(
                f"\n    {_quoted(name)}: []  # {hint}" for name, hint in lacking.items()
            )
            raise InputError(
                "Ranges and categories that are read from the data would leak it. Fill these in "
                "from what you know without looking (other columns go in data.ignore); or set "
                "privacy.schema to from-data, to take them as public."
                f"\n\nprivacy:\n  schema:{lines}"
            )

    def values(self, name: str) -> list[str]:
        return self._entries[column_key(name)]

    def range(self, name: str) -> Range | None:
        try:
            low, high = map(float, self.values(name))
        except ValueError:
            return None
        return (low, high) if math.isfinite(low + high) else None

    def needed_range(self, name: str) -> Range:
        if (found := self.range(name)) is None or found[0] >= found[1]:
            raise InputError(f"privacy.schema: give '{name}' as [lowest, highest], in that order.")
        return found

    def task(self, name: str) -> type[Task]:
        """Return the task that a target's entry implies.

        Two neighbouring whole numbers, such as 0 and 1, are classes rather than a range.
        """
        ends = self.range(name)
        if ends is None:
            return inferred_task(from_numbers=False)
        low, high = ends
        are_neighbours = abs(high - low) == 1 and low.is_integer()
        return inferred_task(from_numbers=not are_neighbours)

    def classes(self, name: str, match_case: bool = False) -> tuple[list[str], list[Any]]:
        """Their keys, and the labels as the user writes them."""
        spelt = {value_key(value, match_case): value for value in self.values(name)}
        if len(spelt) < 2:
            raise InputError(f"privacy.schema: list all the classes of '{name}', two or more.")
        if all(key.removeprefix("-").isdecimal() and str(int(key)) == key for key in spelt):
            return sorted(spelt, key=int), sorted(map(int, spelt))
        keys = sorted(spelt, key=natural_order)
        return keys, [spelt[key] for key in keys]


def _quoted(name: str) -> str:
    return name if name.isidentifier() else "'" + name.replace("'", "''") + "'"
