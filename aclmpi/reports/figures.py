"""The style of all figures, and those that plot scores. Each is the bytes of an SVG image."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from aclmpi.tasks.gains import Gains
from aclmpi.tasks.metrics import Metric

STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # names are text, even with a $ in them
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
GAIN = "#1a7f4b"
LOSS = "#c0392b"
NEUTRAL = "#6b7686"

# A learning curve with fewer points than this has a mark at each.
FEW_POINTS = 20


def colour(number: int) -> str:
    """Return one of matplotlib's ten colours, which repeat."""
    return f"C{number % 10}"


def canvas(width: float, height: float) -> tuple[Figure, Axes]:
    """Return a figure of this size in inches, and its one pair of axes."""
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.add_subplot()


def svg(figure: Figure) -> bytes:
    """Return a figure as an SVG image, with no date in it."""
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()


def evenly_spaced(count: int, most: int) -> np.ndarray:
    """Return up to `most` indices into `count` items, spread evenly from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


@matplotlib.rc_context(STYLE)
def means(scores: Mapping[str, Sequence[float]], metric: Metric) -> bytes:
    """Draw each method's mean score, with a small mark for each seed's.

    It has dots and no bars, because the axis leaves out 0.
    """
    figure, axes = canvas(5.5, 0.8 + 0.3 * len(scores))
    for line, by_seed in enumerate(scores.values()):
        axes.plot(by_seed, [line] * len(by_seed), "-|", color=NEUTRAL, linewidth=1)
        axes.plot(np.mean(by_seed), line, "o", color=colour(0))
    axes.set_yticks(range(len(scores)), list(scores))
    if metric.percent:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y", color="0.92")
    axes.set(xlabel=f"{metric.title}, mean over clients", ylim=(len(scores) - 0.5, -0.5))
    return svg(figure)


@matplotlib.rc_context(STYLE)
def gains(by_client: Gains, metric: Metric) -> bytes:
    """Draw every scored client's gain and its interval, in order of gain."""
    scored = np.isfinite(by_client.gain).sum()
    order = np.argsort(by_client.gain)[:scored]  # NaN sorts last
    scale = 100 if metric.percent else 1
    gain = by_client.gain[order] * scale
    low = by_client.low[order] * scale
    high = by_client.high[order] * scale
    colours = np.select([low > 0, high < 0], [GAIN, LOSS], default=NEUTRAL).tolist()

    figure, axes = canvas(9, 2.8)
    places = np.arange(1, len(order) + 1)
    width = min(3, 600 / len(order))
    axes.vlines(places, low, high, colors=colours, alpha=0.4, linewidth=width, rasterized=True)
    axes.plot(places, gain, color="black", linewidth=1.2)
    axes.axhline(0, color="black", linewidth=0.6)

    label = f"gain in {metric.title}"
    if metric.percent:
        label += ", in points"
    axes.set(xlabel="clients, in order of gain", ylabel=label)
    return svg(figure)


@matplotlib.rc_context(STYLE)
def curves(
    lines: Mapping[str, Sequence[Sequence[float]]], unit: str, label: str, *, percent: bool
) -> bytes:
    """Draw each method's learning curve, from its (step, value) pairs. `unit` names the step."""
    figure, axes = canvas(4.6, 3.0)
    for number, (method, points) in enumerate(lines.items()):
        steps, values = np.array(points).T
        style = "-o" if len(points) < FEW_POINTS else "-"
        axes.plot(steps, values, style, color=colour(number), label=method, markersize=3)
    if percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel=unit, ylabel=label, xlim=(0, None))
    axes.legend(frameon=False, fontsize=8)
    return svg(figure)
