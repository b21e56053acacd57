"""A scaling study as a table, a CSV file and a plot."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from aclmpi.results.files import atomically
from aclmpi.results.spreadsheet import write_csv

PARTS = ("compute", "communication", "waiting")


class Row(NamedTuple):
    study: str
    ranks: int
    batch: int
    seconds_per_step: float
    speed_up: float
    efficiency: float
    compute: float  # this and the next two are shares of the step
    communication: float
    waiting: float
    kind: str


def rows_of(points: Sequence[Any]) -> list[Row]:
    """Speed-up is in examples a second, against the smallest count."""
    base, rows = min(points, key=lambda point: point.ranks), []
    for p in points:
        speed_up = p.batch / p.seconds / (base.batch / base.seconds)
        compute, communication, waiting = (getattr(p, part) / p.seconds for part in PARTS)
        efficiency, kind = (
            speed_up * base.ranks / p.ranks,
            "projected" if p.projected else "measured",
        )
        rows.append(
            Row(
                p.study,
                p.ranks,
                p.batch,
                p.seconds,
                speed_up,
                efficiency,
                compute,
                communication,
                waiting,
                kind,
            )
        )
    return rows


def table_of(rows: list[Row]) -> tuple[list[str], list[list[str]]]:
    headers = [
        "study",
        "ranks",
        "batch",
        "ms/step",
        "speed-up",
        "efficiency",
        "compute",
        "comm.",
        "waiting",
        "kind",
    ]
    return headers, [
        [
            *map(str, r[:3]),
            f"{1e3 * r.seconds_per_step:.1f}",
            f"{r.speed_up:.2f}",
            *(f"{v:.0%}" for v in r[5:9]),
            r.kind,
        ]
        for r in rows
    ]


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
    shares.set_title("shares of a step (hatched: projected)")
    shares.legend(loc="lower left")
    for axes in (efficiency, shares):
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    with atomically(folder / "scaling.png") as file:
        figure.savefig(file, format="png", dpi=120)
