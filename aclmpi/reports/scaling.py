"""A scaling study as a table, a CSV file and a plot."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from aclmpi.storage.files import atomically
from aclmpi.storage.spreadsheet import write_csv

PARTS = ("compute", "communication", "waiting")


class Point(NamedTuple):
    """The whole training of a config, on one number of ranks."""

    study: str
    ranks: int
    batch: int
    steps: int  # of its longest method
    examples: float  # trained on
    seconds: float
    low: float
    high: float
    compute: float  # this and the next are seconds, as means over the ranks
    communication: float
    model_bytes: float  # this and the next are the most of any rank
    bytes_sent: float
    projected: bool


class Row(NamedTuple):
    study: str
    ranks: int
    batch: int
    seconds_per_step: float
    speed_up: float
    efficiency: float
    compute: float  # this and the next two are shares of the time
    communication: float
    waiting: float
    kind: str
    seconds: float
    seconds_low: float
    seconds_high: float
    model_bytes: int
    bytes_sent: int


def rows_of(points: Sequence[Point]) -> list[Row]:
    """Speed-up is in examples a second, against the smallest count."""
    base, rows = min(points, key=lambda point: point.ranks), []
    for p in points:
        speed_up = p.examples / p.seconds / (base.examples / base.seconds)
        compute, communication = p.compute / p.seconds, p.communication / p.seconds
        rows.append(
            Row(
                *p[:3],
                p.seconds / p.steps,
                speed_up,
                speed_up * base.ranks / p.ranks,
                compute,
                communication,
                1 - compute - communication,
                "projected" if p.projected else "measured",
                p.seconds,
                p.low,
                p.high,
                round(p.model_bytes),
                round(p.bytes_sent),
            )
        )
    return rows


def table_of(rows: list[Row]) -> tuple[list[str], list[list[str]]]:
    cells = [
        {
            "study": row.study,
            "ranks": str(row.ranks),
            "batch": str(row.batch),
            "seconds": f"{row.seconds:,.1f}",
            "range": "–".join(
                f"{s:,.{int(s < 100)}f}" for s in (row.seconds_low, row.seconds_high)
            ),
            "speed-up": f"{row.speed_up:.2f}",
            "effic.": f"{row.efficiency:.0%}",
            "comm.": f"{row.communication:.0%}",
            "waiting": f"{row.waiting:.0%}",
            "kind": row.kind,
        }
        for row in rows
    ]
    return list(cells[0]), [list(line.values()) for line in cells]


def write_study(rows: list[Row], folder: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    write_csv(folder / "scaling.csv", Row._fields, rows)
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    speed, efficiency, shares = figure.subplots(1, 3, width_ratios=(1, 1, 1.4))
    counts = sorted({row.ranks for row in rows})
    for axes, field, ideal in (
        (speed, "speed_up", [count / counts[0] for count in counts]),
        (efficiency, "efficiency", [1] * len(counts)),
    ):
        axes.plot(counts, ideal, ":", color="grey", label="ideal")
        for study, colour in (("strong", "C0"), ("weak", "C1")):
            own = [row for row in rows if row.study == study]
            measured = sum(row.kind == "measured" for row in own)
            x, y = [row.ranks for row in own], [getattr(row, field) for row in own]
            low, high = (
                [getattr(row, field) * row.seconds / getattr(row, end) for row in own]
                for end in ("seconds_high", "seconds_low")
            )
            axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
            if measured < len(own):
                last = measured - 1
                axes.plot(
                    x[last:],
                    y[last:],
                    "--o",
                    color=colour,
                    mfc="white",
                    label=f"{study}, projected",
                )
            axes.plot(x[:measured], y[:measured], "-o", color=colour, label=study)
        axes.set_xscale("log", base=2)
        axes.set_xticks(counts, map(str, counts))
        axes.set(xlabel="ranks", title=field.replace("_", "-"), ylim=(0, None))
    speed.legend(frameon=False)
    below = [0.0] * len(rows)
    for part in PARTS:
        heights = [getattr(row, part) for row in rows]
        for bar, row in zip(
            shares.bar(range(len(rows)), heights, bottom=below, label=part), rows, strict=True
        ):
            bar.set(hatch="//" if row.kind == "projected" else None, edgecolor="white")
        below = [low + height for low, height in zip(below, heights, strict=True)]
    shares.set_xticks(range(len(rows)), [f"{row.study} {row.ranks}" for row in rows], rotation=60)
    shares.set_title("shares of the time (hatched: projected)")
    shares.legend(loc="lower left")
    for axes in (efficiency, shares):
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    with atomically(folder / "scaling.png") as file:
        figure.savefig(file, format="png", dpi=120)
