"""The report's figures, each as the bytes of an SVG image."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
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
GAIN, LOSS, NEUTRAL = "#1a7f4b", "#c0392b", "#6b7686"
MAX_NAMED = 40


def colour(number: int) -> str:
    return f"C{number % 10}"


def canvas(width: float, height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.add_subplot()


def svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()


def _short(name: str) -> str:
    name = "".join(c if c.isprintable() else "?" for c in name)
    return name if len(name) <= 16 else name[:15] + "…"


@matplotlib.rc_context(STYLE)
def means(scores: Mapping[str, Sequence[float]], metric: Metric) -> bytes:
    """Each method's mean, with a small mark for each seed. No bars, as the axis omits 0."""
    figure, axes = canvas(5.5, 0.8 + 0.3 * len(scores))
    for place, values in enumerate(scores.values()):
        axes.plot(values, [place] * len(values), "-|", color=NEUTRAL, linewidth=1)
        axes.plot(np.mean(values), place, "o", color=colour(0))
    axes.set_yticks(range(len(scores)), list(scores))
    if metric.percent:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y", color="0.92")
    axes.set(xlabel=f"{metric.title}, mean over clients", ylim=(len(scores) - 0.5, -0.5))
    return svg(figure)


@matplotlib.rc_context(STYLE)
def gains(found: Gains, metric: Metric) -> bytes:
    """Every client's gain and interval, in order of gain."""
    figure, axes = canvas(9, 2.8)
    order = np.argsort(found.gain)[: np.isfinite(found.gain).sum()]
    gain, low, high = (part[order] * (100 if metric.percent else 1) for part in found[:3])
    colours = np.where(low > 0, GAIN, np.where(high < 0, LOSS, NEUTRAL)).tolist()
    places = np.arange(1, len(order) + 1)
    axes.vlines(
        places,
        low,
        high,
        colors=colours,
        alpha=0.4,
        linewidth=min(3, 600 / len(order)),
        rasterized=True,
    )
    axes.plot(places, gain, color="black", linewidth=1.2)
    axes.axhline(0, color="black", linewidth=0.6)
    axes.set(
        xlabel="clients, in order of gain",
        ylabel=f"gain in {metric.title}" + ", in points" * metric.percent,
    )
    return svg(figure)


@matplotlib.rc_context(STYLE)
def graph(links: np.ndarray, groups: np.ndarray, names: Sequence[str], sizes: np.ndarray) -> bytes:
    """Nodes on a ring, group by group, each joined to its four strongest partners."""
    figure, axes = canvas(4.4, 4.4)
    gaps = np.cumsum(np.diff(groups, prepend=groups[0]) != 0)
    angles = np.pi / 2 - 2 * np.pi * (np.arange(len(groups)) + gaps) / (
        len(groups) + gaps[-1] + (gaps[-1] > 0)
    )
    places = np.column_stack([np.cos(angles), np.sin(angles)])
    links = links * (1 - np.eye(len(links)))
    weakest = np.sort(links, 1)[:, -min(4, len(links)), None]
    ours, theirs = np.nonzero((links >= weakest) & (links > 0.02 * links.max()))
    strength = links[ours, theirs] / (links.max() or 1)
    colours = [
        colour(groups[i]) if groups[i] == groups[j] else NEUTRAL
        for i, j in zip(ours, theirs, strict=True)
    ]
    ends = list(np.stack([places[ours], places[theirs]], 1))
    axes.add_collection(
        LineCollection(ends, linewidths=0.3 + 2.2 * strength, colors=colours, alpha=0.35)
    )
    areas = 25 + 160 * sizes / sizes.max() * min(1, 20 / len(sizes))
    axes.scatter(
        places[:, 0], places[:, 1], areas, [colour(g) for g in groups], zorder=2, edgecolors="white"
    )
    for name, angle, (x, y) in zip(names, np.degrees(angles), 1.1 * places, strict=True):
        turn = (angle + 180 * (x < 0)) if len(names) > 8 else 0
        side = "center" if abs(x) < 0.1 and not turn else "right" if x < 0 else "left"
        axes.text(
            x, y, _short(name), ha=side, va="center", rotation=turn, rotation_mode="anchor", size=8
        )
    reach = 1.2 + 0.04 * max(len(_short(name)) for name in names)
    axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect=1)
    axes.set_axis_off()
    return svg(figure)


@matplotlib.rc_context(STYLE)
def heat_map(matrix: np.ndarray, groups: np.ndarray, names: Sequence[str], shade: str) -> bytes:
    """The scale follows the entries off the diagonal, which the diagonal would drown."""
    figure, axes = canvas(4.6, 4.0)
    top = matrix[~np.eye(len(matrix), dtype=bool)].max(initial=0) or matrix.max() or 1
    figure.colorbar(
        axes.imshow(matrix, cmap=shade, vmin=0, vmax=top, interpolation="none"), shrink=0.8
    )
    if len(borders := np.flatnonzero(np.diff(groups)) + 0.5) <= 30:
        for draw in (axes.hlines, axes.vlines):
            draw(borders, -0.5, len(groups) - 0.5, colors="black", linewidth=0.6)
    labels = [_short(name) for name in names] if len(names) <= MAX_NAMED else []
    size = min(8, 200 / len(names))
    axes.set_xticks(range(len(labels)), labels, rotation=90, size=size)
    axes.set_yticks(range(len(labels)), labels, size=size)
    return svg(figure)


@matplotlib.rc_context(STYLE)
def curves(
    lines: Mapping[str, Sequence[Sequence[float]]], unit: str, label: str, percent: bool
) -> bytes:
    figure, axes = canvas(4.6, 3.0)
    for number, (name, points) in enumerate(lines.items()):
        steps, values = np.array(points).T
        axes.plot(
            steps,
            values,
            "-o" if len(points) < 20 else "-",
            color=colour(number),
            label=name,
            markersize=3,
        )
    if percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel=unit, ylabel=label, xlim=(0, None))
    axes.legend(frameon=False, fontsize=8)
    return svg(figure)
