"""Division that rounds up, by which steps, batches and stacks are counted."""

from typing import TypeVar

import numpy as np

Whole = TypeVar("Whole", int, np.ndarray)


def ceil_div(dividend: Whole, divisor: int) -> Whole:
    """Return the quotient rounded up, with no detour through floating point."""
    return -(-dividend // divisor)
