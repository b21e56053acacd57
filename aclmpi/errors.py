"""The failures that end in one message rather than a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class RunError(Exception):
    """The job cannot go on, for a reason that the message explains."""

    exit_code = 1
    # Whether this rank is the one to print it. None leaves that to rank 0.
    told_here: bool | None = None

    def withheld(self) -> "RunError":
        """As other ranks may hear of it."""
        return self


class InputError(RunError):
    """A mistake in the config or the data. The message names the cause and the fix."""

    exit_code = 2


class CellError(InputError):
    """Its message has a `quote` from a client's data, which stays on the rank that read it."""

    def __init__(self, message: str, quote: str = "") -> None:
        super().__init__(message)
        self.quote = quote

    def withheld(self) -> RunError:
        other = InputError(str(self).replace(self.quote, "'…'") if self.quote else str(self))
        other.told_here = False
        return other


@contextmanager
def needs_extra(extra: str, what: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise InputError(
            f"{what} needs {error.name or 'a library'}, from the extra '{extra}'. In aclmpi's "
            f'checkout, run: pip install ".[{extra}]"'
        ) from None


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
