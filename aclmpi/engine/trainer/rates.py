"""Learning rates by step. Bind the keywords to get the `rate` of a trainer."""

import math


def constant_rate(step: int, *, lr: float) -> float:
    """Return `lr` at every step."""
    return lr


def cosine_rate(step: int, *, lr: float, steps: int) -> float:
    """Return a rate that falls from `lr` to 0 along half a cosine."""
    return lr * (1 + math.cos(math.pi * step / steps)) / 2


def level_then_falling_rate(step: int, *, lr: float, steps: int) -> float:
    """Return `lr` for half of the steps, and then a rate that falls to 0 in a straight line."""
    return lr * min(1, 2 - 2 * step / steps)
