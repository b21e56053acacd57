"""A scaling study as a table, a CSV file and a plot."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from aclmpi.reports.table import Table
from aclmpi.storage import layout
from aclmpi.storage.files import atomic_file
from aclmpi.storage.spreadsheet import write_csv

if TYPE_CHECKING:
    from matplotlib.axes import Axes

STUDY_COLOURS = {"strong": "C0", "weak": "C1"}
TIME_SHARES = ("compute", "communication", "waiting")


class Point(NamedTuple):
    """The whole training of a config, on one number of ranks."""

    study: str  # "strong" keeps the batch, and "weak" grows it with the ranks
    ranks: int
    batch: int
    steps: int  # of its longest method
    examples: float  # that it trains on
    seconds: float
    low: float  # the least that `seconds` may be
    high: float  # and the most
    compute: float  # seconds, as a mean over the ranks
    communication: float  # likewise
    model_bytes: float  # the most of any rank
    bytes_sent: float  # likewise
    projected: bool  # rather than measured


@dataclass(frozen=True, kw_only=True)
class ScalingRow:
    """A point as it is shown. Its fields are the columns of scaling.csv."""

    study: str
    ranks: int
    batch: int
    seconds_per_step: float
    speed_up: float
    efficiency: float
    compute: float  # a share of the time
    communication: float  # likewise
    waiting: float  # the rest of the time
    kind: Literal["measured", "projected"]
    seconds: float
    seconds_low: float
    seconds_high: float
    model_bytes: int
    bytes_sent: int


def scaling_rows(points: Sequence[Point]) -> list[ScalingRow]:
    """Return a row for each point. Speed-up is in examples a second, against the fewest ranks."""
    base = min(points, key=lambda point: point.ranks)
    return [_scaling_row(point, base) for point in points]


def _scaling_row(point: Point, base: Point) -> ScalingRow:
    speed_up = (point.examples / point.seconds) / (base.examples / base.seconds)
    compute = point.compute / point.seconds
    communication = point.communication / point.seconds
    return ScalingRow(
        study=point.study,
        ranks=point.ranks,
        batch=point.batch,
        seconds_per_step=point.seconds / point.steps,
        speed_up=speed_up,
        efficiency=speed_up * base.ranks / point.ranks,
        compute=compute,
        communication=communication,
        waiting=1 - compute - communication,
        kind="projected" if point.projected else "measured",
        seconds=point.seconds,
        seconds_low=point.low,
        seconds_high=point.high,
        model_bytes=round(point.model_bytes),
        bytes_sent=round(point.bytes_sent),
    )


def scaling_table(rows: list[ScalingRow]) -> Table:
    """Return the rows as the console shows them."""
    records = [
        {
            "study": row.study,
            "ranks": str(row.ranks),
            "batch": str(row.batch),
            "seconds": f"{row.seconds:,.1f}",
            "range": f"{_rough_seconds(row.seconds_low)}–{_rough_seconds(row.seconds_high)}",
            "speed-up": f"{row.speed_up:.2f}",
            "effic.": f"{row.efficiency:.0%}",
            "comm.": f"{row.communication:.0%}",
            "waiting": f"{row.waiting:.0%}",
            "kind": row.kind,
        }
        for row in rows
    ]
    return Table.from_records(records)


def _rough_seconds(seconds: float) -> str:
    return f"{seconds:,.1f}" if seconds < 100 else f"{seconds:,.0f}"


def write_scaling_files(rows: list[ScalingRow], folder: Path) -> None:
    """Write scaling.csv, and scaling.png with the speed-up, the efficiency and the time's uses."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    header = [field.name for field in fields(ScalingRow)]
    write_csv(folder / layout.SCALING, header, map(astuple, rows))

    figure = Figure(figsize=(12, 3.8), layout="constrained")
    speed_axes, efficiency_axes, share_axes = figure.subplots(1, 3, width_ratios=(1, 1, 1.4))
    counts = sorted({row.ranks for row in rows})
    ideal_speed_ups = {count: count / counts[0] for count in counts}
    _plot_against_ranks(speed_axes, rows, "speed_up", ideal=ideal_speed_ups)
    _plot_against_ranks(efficiency_axes, rows, "efficiency", ideal=dict.fromkeys(counts, 1))
    speed_axes.legend(frameon=False)
    _plot_time_shares(share_axes, rows)
    for axes in (efficiency_axes, share_axes):
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    with atomic_file(folder / "scaling.png") as file:
        figure.savefig(file, format="png", dpi=120)


def _plot_against_ranks(
    axes: "Axes", rows: list[ScalingRow], field: str, *, ideal: dict[int, float]
) -> None:
    """Plot one field of each study's rows, beside its `ideal` value at each rank count."""
    counts = list(ideal)
    axes.plot(counts, list(ideal.values()), ":", color="grey", label="ideal")
    for study in STUDY_COLOURS:
        _plot_study(axes, [row for row in rows if row.study == study], field, study=study)
    axes.set_xscale("log", base=2)
    axes.set_xticks(counts, map(str, counts))
    axes.set(xlabel="ranks", title=field.replace("_", "-"), ylim=(0, None))


def _plot_study(axes: "Axes", rows: list[ScalingRow], field: str, *, study: str) -> None:
    """Plot one study's line and its range. The measured rows come first; the rest are dashed."""
    colour = STUDY_COLOURS[study]
    ranks = [row.ranks for row in rows]
    values = [getattr(row, field) for row in rows]
    # Speed-up and efficiency are inversely proportional to the time.
    low = [getattr(row, field) * row.seconds / row.seconds_high for row in rows]
    high = [getattr(row, field) * row.seconds / row.seconds_low for row in rows]
    axes.fill_between(ranks, low, high, color=colour, alpha=0.15, linewidth=0)

    measured = sum(row.kind == "measured" for row in rows)
    if measured < len(rows):
        onward = slice(measured - 1, None)  # from the last measured point
        label = f"{study}, projected"
        axes.plot(ranks[onward], values[onward], "--o", color=colour, mfc="white", label=label)
    axes.plot(ranks[:measured], values[:measured], "-o", color=colour, label=study)


def _plot_time_shares(axes: "Axes", rows: list[ScalingRow]) -> None:
    """Plot a stacked bar for each row, of the time in computing, communicating and waiting."""
    places = range(len(rows))
    bottoms = [0.0] * len(rows)
    for share in TIME_SHARES:
        heights = [getattr(row, share) for row in rows]
        bars = axes.bar(places, heights, bottom=bottoms, label=share)
        for bar, row in zip(bars, rows, strict=True):
            bar.set(hatch="//" if row.kind == "projected" else None, edgecolor="white")
        bottoms = [bottom + height for bottom, height in zip(bottoms, heights, strict=True)]
    axes.set_xticks(places, [f"{row.study} {row.ranks}" for row in rows], rotation=60)
    axes.set_title("shares of the time (hatched: projected)")
    axes.legend(loc="lower left")
