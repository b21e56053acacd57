"""Phrases that the console and the reports both use."""


def count_of(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 rank" or "2 ranks"."""
    return f"{count} {noun}s" if count > 1 else f"{count} {noun}"
