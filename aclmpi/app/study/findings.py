"""What a study's finished runs show: each row's scores, and a verdict on each claim."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import stats

from aclmpi.app.study.definition import Arm, Claim, Experiment
from aclmpi.config import Config
from aclmpi.config.defaults import with_defaults
from aclmpi.data.features.encoding import Encoding
from aclmpi.storage.folder import RunFolder, config_changes, with_stored_settings
from aclmpi.storage.stored import StoredRun
from aclmpi.tasks.gains import paired_gains
from aclmpi.tasks.metrics import Metric
from aclmpi.tasks.scores import Scores


class Row(NamedTuple):
    method: str
    runs: dict[int, StoredRun]  # by seed

    def values(self, key: str) -> list[float]:
        return [run.methods[self.method][key] for run in self.runs.values()]

    @property
    def metric(self) -> Metric:
        """Of a row that has runs."""
        return Scores(next(iter(self.runs.values()))).first

    def means(self) -> list[float]:
        return [Scores(run).mean(self.method, self.metric) for run in self.runs.values()]

    def merits(self, seed: int) -> np.ndarray:
        return Scores(self.runs[seed]).merits(self.method, self.metric)


class Verdict(NamedTuple):
    """A lead, in points if the metric is a percentage, and the half-width of its 95% interval."""

    lead: float
    margin: float
    word: str


def other_settings(folder: RunFolder, config: Config) -> list[str]:
    """How the run in `folder`, if there is one, differs from a run of `config`."""
    if not folder.has("run.json"):
        return []
    record = folder.read("run.json")
    encoding, counts = Encoding(**record["encoding"]), np.array(record["label_counts"])
    config = with_defaults(
        with_stored_settings(config, folder), encoding.input_shape, counts, encoding.task.defaults
    )
    return config_changes(record, config)


def rows_of(experiment: Experiment, out: Path) -> dict[str, Row]:
    rows: dict[str, Row] = {}
    for arm in experiment.arms:
        runs = _finished(arm, out)
        rows |= {name: Row(method, runs) for method, name in arm.rows.items()}
    return rows


def _finished(arm: Arm, out: Path) -> dict[int, StoredRun]:
    runs = {}
    for results in (out / arm.folder).glob("seed-*/results.json"):
        run = StoredRun(results.parent)
        if not other_settings(run, arm.config.model_copy(update={"seed": run.config.seed})):
            runs[run.config.seed] = run
    return dict(sorted(runs.items()))


def paired_seeds(ours: Row, theirs: Row) -> list[int]:
    """The seeds at which both ran, on the same examples."""
    both = [seed for seed in ours.runs if seed in theirs.runs]
    return [s for s in both if ours.runs[s].record["digests"] == theirs.runs[s].record["digests"]]


def judge(claim: Claim, rows: dict[str, Row]) -> Verdict | None:
    ours, theirs = rows[claim.method], rows[claim.against]
    gains = []
    for seed in paired_seeds(ours, theirs):
        one, other = Scores(ours.runs[seed]), Scores(theirs.runs[seed])
        records = one.records(ours.method), other.records(theirs.method)
        gains.append(paired_gains(ours.metric, *records, one.tests)[3:])
    if not gains or np.isnan(gains).any():
        return None
    leads, margins = (100 if ours.metric.percent else 1) * np.array(gains).T
    return verdict(leads, margins, claim.within)


def verdict(leads: np.ndarray, margins: np.ndarray, within: float) -> Verdict:
    """From each seed's lead, and its margin over test examples.

    The margin is Student's over the seeds, but no less than the test examples' alone: a few
    seeds can agree by chance, and one has no spread.
    """
    count, lead = len(leads), float(leads.mean())
    margin = float(np.linalg.norm(margins)) / count
    if count > 1:
        margin = max(margin, stats.t.ppf(0.975, count - 1) * leads.std(ddof=1) / math.sqrt(count))
    if abs(lead + within) <= margin:
        return Verdict(lead, margin, "within noise")
    return Verdict(lead, margin, "holds" if lead + within > 0 else "fails")
