"""`privacy.schema`: what is known of the data without looking at it."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from aclmpi.data.names import column_key, natural_order, value_key
from aclmpi.errors import InputError, suggest
from aclmpi.tasks.registry import inferred_task
from aclmpi.tasks.task import Task

# The lowest and the highest value.
Range = tuple[float, float]


class DeclaredClasses(NamedTuple):
    """A target's classes, in order."""

    keys: list[str]  # by which the data's values are matched; see `value_key`
    labels: list[Any]  # as the user writes them


class Schema:
    """The entries of `privacy.schema`, found by any spelling of their column's name.

    An entry of two numbers is a range. Any other lists categories, classes or words.
    """

    def __init__(self, entries: Mapping[str, list[str]]) -> None:
        self._names = {column_key(name): name for name in entries}
        self._entries = {column_key(name): values for name, values in entries.items()}

    def __contains__(self, name: str) -> bool:
        return column_key(name) in self._entries

    def require(self, needed: Mapping[str, str], optional: Iterable[str] = ()) -> None:
        """Refuse a schema that lacks a `needed` entry, or has one that is not even `optional`.

        `needed` gives each name a hint, for the YAML that the user is asked to fill in.
        """
        allowed = {column_key(name): name for name in (*needed, *optional)}
        for key, name in self._names.items():
            if key not in allowed:
                raise InputError(
                    f"privacy.schema: there is no '{name}'. {suggest(name, allowed.values())}"
                )

        lacking = [name for name in needed if name not in self]
        if lacking:
            lines = [f"\n    {_yaml_key(name)}: []  # {needed[name]}" for name in lacking]
            raise InputError(
                "Ranges and categories that are read from the data would leak it. Fill these in "
                "from what you know without looking (other columns go in data.ignore); or set "
                "privacy.schema to from-data, to take them as public."
                f"\n\nprivacy:\n  schema:{''.join(lines)}"
            )

    def values(self, name: str) -> list[str]:
        """Return an entry as the user wrote it."""
        return self._entries[column_key(name)]

    def range(self, name: str) -> Range | None:
        """Return an entry's two finite numbers, or None if it is anything else."""
        try:
            low, high = (float(value) for value in self.values(name))
        except ValueError:
            return None
        return (low, high) if math.isfinite(low + high) else None

    def needed_range(self, name: str) -> Range:
        """Return an entry that must be a range, with its lower end first."""
        ends = self.range(name)
        if ends is not None:
            low, high = ends
            if low < high:
                return ends
        raise InputError(f"privacy.schema: give '{name}' as [lowest, highest], in that order.")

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

    def classes(self, name: str, *, match_case: bool = False) -> DeclaredClasses:
        """Return the classes that an entry lists. If all are whole numbers, so are the labels."""
        spellings = {value_key(value, match_case=match_case): value for value in self.values(name)}
        if len(spellings) < 2:
            raise InputError(f"privacy.schema: list all the classes of '{name}', two or more.")
        if all(_is_plain_integer(key) for key in spellings):
            keys = sorted(spellings, key=int)
            return DeclaredClasses(keys=keys, labels=[int(key) for key in keys])
        keys = sorted(spellings, key=natural_order)
        return DeclaredClasses(keys=keys, labels=[spellings[key] for key in keys])


def _is_plain_integer(text: str) -> bool:
    """Return whether nothing is lost by reading the text as an integer, as it would be of '007'."""
    return text.removeprefix("-").isdecimal() and str(int(text)) == text


def _yaml_key(name: str) -> str:
    if name.isidentifier():
        return name
    escaped = name.replace("'", "''")
    return f"'{escaped}'"
