"""The failures that end in one message rather than a traceback."""

import difflib
from collections.abc import Iterable


class RunError(Exception):
    """The job cannot go on, for a reason that the message explains."""

    exit_code = 1


class InputError(RunError):
    """A mistake in the config or the data. The message names the cause and the fix."""

    exit_code = 2


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest valid choice, or else lists some."""
    valid = list(choices)
    if near := difflib.get_close_matches(word, valid, n=1):
        return f"Did you mean '{near[0]}'?"
    return f"Choose from: {listing(valid, 20)}."


def listing(items: Iterable[object], most: int = 5) -> str:
    words = [str(item) for item in items]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest
