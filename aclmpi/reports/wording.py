"""Phrases that the console and the reports both use."""

from collections.abc import Mapping
from typing import Any


def count_of(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 rank" or "2 ranks"."""
    return f"{count} {noun}s" if count > 1 else f"{count} {noun}"


def training_unit(results: Mapping[str, Any]) -> str:
    """Return what a method's training is counted in, by its entry in results.json."""
    return "round" if "rounds" in results else "step"
