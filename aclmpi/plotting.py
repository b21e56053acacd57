"""What all figures share: their style, their colours, and the way they become SVG."""

import io
import warnings
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # names are text, even with a $ in them
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
NEUTRAL = "#6b7686"
PALETTE_SIZE = 10
# In inches, of the figures that check the predictions. Two stand side by side.
CHECK_SIZE = (4.6, 3.0)


def colour(number: int) -> str:
    """Return the colour of a figure's line or group with this number."""
    return f"C{number % PALETTE_SIZE}"


def line_style(place: int) -> dict[str, Any]:
    """Return the keywords for the line of the method at this place. The first stands out."""
    return {"linewidth": 1.0} if place else {"linewidth": 1.6, "zorder": 3}


def canvas(width: float, height: float) -> tuple[Figure, Axes]:
    """Return a new figure of this size in inches, and its one pair of axes."""
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.add_subplot()


def svg(figure: Figure) -> bytes:
    """Return the figure as an SVG image that has no date in it."""
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
        layout = figure.get_layout_engine()
        if layout:  # left to `savefig`, it would take a second drawing of the whole figure
            layout.execute(figure)
            figure.set_layout_engine(None)
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()
