"""What keeps a figure of many examples small and legible."""

import numpy as np
from matplotlib.axes import Axes

MAX_POINTS = 2000


def spread_sample(count: int) -> np.ndarray:
    """Return the places of at most `MAX_POINTS` among `count`, evenly spread."""
    return np.linspace(0, count - 1, min(count, MAX_POINTS)).round().astype(int)


def label_axes(axes: Axes, *, x: str, y: str) -> None:
    """Name both axes, and add the legend."""
    axes.set(xlabel=x, ylabel=y)
    axes.legend(frameon=False, fontsize=8)
