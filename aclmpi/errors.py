"""The failures that end in one message rather than a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# For `listing`, where the reader is to choose among the items, or to see all of them.
LONG_LISTING = 20


class RunError(Exception):
    """The job cannot go on, for a reason that the message explains."""

    exit_code = 1
    # Whether this rank is the one to print it. None leaves that to rank 0.
    told_here: bool | None = None

    def withheld(self) -> "RunError":
        """Return the error as other ranks may hear of it."""
        return self


class InputError(RunError):
    """A mistake in the config or the data. The message names the cause and the fix."""

    exit_code = 2


class CellError(InputError):
    """An error that has a `quote` from a client's data, which stays on the rank that read it."""

    def __init__(self, message: str, quote: str = "") -> None:
        super().__init__(message)
        self.quote = quote

    def withheld(self) -> RunError:
        message = str(self)
        if self.quote:
            message = message.replace(self.quote, "'…'")
        error = InputError(message)
        error.told_here = False
        return error


class LocalError(InputError):
    """An error in guarded data. Its message stays on the rank that met it."""

    def __init__(self, message: str, *, rank: int = 0) -> None:
        super().__init__(message)
        self.rank = rank

    def withheld(self) -> RunError:
        error = InputError(
            f"Rank {self.rank} cannot use a client's data. The cause is shown only there."
        )
        error.told_here = False
        return error


@contextmanager
def needs_extra(extra: str, what: str) -> Iterator[None]:
    """Turn an import that fails in the block into advice to install this extra."""
    try:
        yield
    except ImportError as error:
        raise InputError(
            f"{what} needs {error.name or 'a library'}, from the extra '{extra}'. In aclmpi's "
            f'checkout, run: pip install ".[{extra}]"'
        ) from None


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the nearest valid choice, or else lists some."""
    valid = list(choices)
    nearest = difflib.get_close_matches(word, valid, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {listing(valid, LONG_LISTING)}."


def listing(items: Iterable[object], most: int = 5) -> str:
    """Return the first `most` items with commas between them, and how many more there are."""
    words = [str(item) for item in items]
    shown = ", ".join(words[:most])
    if len(words) > most:
        return f"{shown} and {len(words) - most} more"
    return shown
