"""A study's results.md and results.csv, with the figures of Ding & Wang."""

import shlex
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aclmpi.app.study.definition import Claim, Experiment, Study
from aclmpi.app.study.findings import Row, judge, paired_seeds, rows_of
from aclmpi.methods.registry import METHODS
from aclmpi.reports import figures
from aclmpi.reports.partners import partners
from aclmpi.storage.files import locked, write_bytes, writing
from aclmpi.storage.spreadsheet import write_csv
from aclmpi.storage.stored import StoredRun

# Whose groups are drawn: the first of these that an experiment has, so the papers' before ours.
DRAWN = sorted((n for n in METHODS if METHODS[n].recommends), key=lambda n: METHODS[n].preference)
CSV_HEADER = ("experiment", "method", "seed", "models", "accuracy", "folder", "metric", "value")


class Table(NamedTuple):
    headers: list[str]
    rows: list[list[str]]

    def markdown(self) -> str:
        lines = [self.headers, ["---"] * len(self.headers), *self.rows]
        cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines)
        return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def write_page(study: Study, out: Path, failures: dict[str, str]) -> dict[str, list[Table]]:
    """Covers every finished run in `out`. Returns each experiment's tables."""
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
        with locked(out / ".lock"):  # several jobs may each run a part of one study
            return _write(study, out, failures)


def _write(study: Study, out: Path, failures: dict[str, str]) -> dict[str, list[Table]]:
    blocks, tables = [f"# {study.title}"], {}
    lines: list[Sequence[object]] = []
    for experiment in study.experiments:
        name, entry, rows = experiment.name, experiment.entry, rows_of(experiment, out)
        tables[name] = [_scores(experiment, rows)]
        if entry.claims:
            verdicts = [_verdict(claim, rows) for claim in entry.claims]
            points = all(row.metric.percent for row in rows.values() if row.runs)
            tables[name].append(Table(["Claim", "Lead" + ", points" * points, "Verdict"], verdicts))
        blocks += [f"## {entry.title or name}", entry.note, _method(study, experiment, rows)]
        blocks += [f"**Stopped:** {failures[name]}" if name in failures else ""]
        blocks += [table.markdown() for table in tables[name]]
        for kind, caption, image in _figures(rows):
            file = experiment.arms[0].folder.parent / f"{kind}.svg"
            write_bytes(out / file, image)
            blocks.append(f"![{caption}]({file})")
        for label, row in rows.items():
            for (seed, run), mean in zip(row.runs.items(), row.means(), strict=True):
                scores = map(run.methods[row.method].get, ("models", "accuracy"))
                folder = run.path.relative_to(out)
                lines.append((name, label, seed, *scores, folder, row.metric.name, mean))
    page = "\n\n".join(filter(None, blocks)) + "\n"
    write_bytes(out / "results.md", page.encode(errors="backslashreplace"))
    write_csv(out / "results.csv", CSV_HEADER, lines)
    return tables


def _scores(experiment: Experiment, rows: dict[str, Row]) -> Table:
    titles = dict.fromkeys(row.metric.heading for row in rows.values() if row.runs)
    cells = [
        {
            "Method": name,
            "Models": _range(row.values("models")),
            "Budget": _budget(row),
            " or ".join(titles) or "Accuracy": row.metric.spread(row.means())
            if row.runs
            else "did not run",
            "Published": experiment.entry.published.get(name, ""),
            "Beat local": _beat(row, rows["local"]) if "local" in rows and name != "local" else "",
            "Seeds": str(len(row.runs)),
        }
        for name, row in rows.items()
    ]
    headers = [header for header in cells[0] if any(line[header] for line in cells)]
    return Table(headers, [[line[header] for header in headers] for line in cells])


def _range(values: Sequence[float]) -> str:
    return "–".join(map(str, sorted({min(values), max(values)}))) if values else ""


def _budget(row: Row) -> str:
    for run in row.runs.values():
        train, fed = run.config.train, run.config.fed
        if "rounds" in run.methods[row.method]:
            return f"{fed.rounds:,} rounds, {100 * fed.share:g}%, {fed.epochs} ep."
        steps = train.finetune_steps if run.plans[row.method]["brief"] else train.steps
        return f"{steps:,} steps of {train.batch}"
    return ""


def _beat(row: Row, local: Row) -> str:
    """The share of the scored clients, over all seeds, that do better than alone."""
    gains = [
        bool(ours > alone)
        for seed in paired_seeds(row, local)
        for ours, alone in zip(row.merits(seed), local.merits(seed), strict=True)
        if np.isfinite(ours)
    ]
    return f"{statistics.mean(gains):.0%}" if gains else ""


def _verdict(claim: Claim, rows: dict[str, Row]) -> list[str]:
    verb = f"is at most {claim.within:g} behind" if claim.within else "beats"
    words = f"{claim.method} {verb} {claim.against}"
    if (found := judge(claim, rows)) is None:
        return [words, "", "not tested"]
    alone = len(paired_seeds(rows[claim.method], rows[claim.against])) == 1
    digits = 1 if (metric := rows[claim.method].metric).percent else metric.digits
    lead = f"{found.lead:+.{digits}f} ± {found.margin:.{digits}f}"
    return [words, lead, found.word + ", at one seed" * alone]


def _method(study: Study, experiment: Experiment, rows: dict[str, Row]) -> str:
    """The command, and where and for how long it ran."""
    runs = list({run.path: run for row in rows.values() for run in row.runs.values()}.values())
    words = ["aclmpi", "study", str(study.path), *study.overrides]
    words += ["--only", experiment.name] * (len(study.experiments) > 1)
    words += ["--short"] * experiment.shortened
    if not runs:
        return f"`{shlex.join(words)}` has not run."
    words += ["--seeds", str(max(len(row.runs) for row in rows.values()))]
    minutes = sum(run.results["seconds"]["total"] for run in runs) / 60
    machines = " and ".join(sorted(set(map(_machine, runs))))
    text = f"`{shlex.join(words)}` took {minutes:,.1f} minutes on {machines}."
    if any(run.config.data.evaluate == "validation" for run in runs):
        text += " Scores are on validation data."
    if experiment.shortened and experiment.entry.short:
        text += f" **Shortened** by `{' '.join(experiment.entry.short)}`."
    return text


def _machine(run: StoredRun) -> str:
    where = run.results["environment"]
    kind = where.get("processor", "CPU") if where["device"] == "cpu" else where["device"]
    return f"{where['ranks']} rank(s) of {where['threads']} thread(s), {kind}"


def _figures(rows: dict[str, Row]) -> Iterator[tuple[str, str, bytes]]:
    if ran := {name: row for name, row in rows.items() if row.runs}:
        metric = next(iter(ran.values())).metric
        scores = {name: row.means() for name, row in ran.items() if row.metric.name == metric.name}
        yield metric.name, f"{metric.heading} by method", figures.means(scores, metric)
    drawn = [row for method in DRAWN for row in rows.values() if row.method == method and row.runs]
    for method, runs in drawn[:1]:
        seed, run = next(iter(runs.items()))
        page = partners(run, method, np.array(run.methods[method]["groups"]))
        yield "partners", f"The partners and groups of {method}, seed {seed}", page["graph"]
        yield "similarity", f"U, ordered by the groups of {method}", page["similarity"]
