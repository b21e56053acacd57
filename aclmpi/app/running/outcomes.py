"""What a run makes of each method's outcome: its curves, its scores and its files."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from aclmpi.app.console import Console
from aclmpi.app.running import summary
from aclmpi.app.running.preparation import Setup
from aclmpi.data.federation import Federation
from aclmpi.distributed.world import World
from aclmpi.engine.jobs import Job
from aclmpi.engine.recording.progress import Outcome
from aclmpi.engine.recording.recorder import Point
from aclmpi.engine.rounds.sampling import ClientSampler
from aclmpi.methods.partial.members import members_name
from aclmpi.reports.tensorboard import Log
from aclmpi.storage.folder import RunFolder
from aclmpi.storage.spreadsheet import write_csv
from aclmpi.tasks.metrics import TestSet
from aclmpi.tasks.scores import Scored, results_of, store_scores


class Outcomes:
    """On rank 0: shows the progress, and writes each method's results as it finishes."""

    def __init__(
        self,
        setup: Setup,
        folder: RunFolder,
        console: Console,
        advance: Callable[[str, float], None],
        tests: TestSet,
    ) -> None:
        self.setup, self.folder, self.say, self.advance = setup, folder, console.say, advance
        self.tests, self.task = tests, setup.data.task
        self.anonymous = setup.config.anonymous
        self.methods: dict[str, dict[str, Any]] = {}
        self.scored: dict[str, Scored] = {}
        self._log = cache(lambda name: Log(folder.path / "tensorboard" / name))

    def advanced(self, job: Job, share: float) -> None:
        self.advance(job.name, min(share, 0.999))

    def learnt(self, job: Job, outcomes: dict[str, Outcome], reached: int, now: Point) -> None:
        for name, outcome in outcomes.items():
            curves = self._curves(job, outcome)
            curves = {key: [p for p in points if p[0] <= reached] for key, points in curves.items()}
            if job.members:  # which are scored only once they are blended
                name, curves = name.removesuffix(members_name("")), {"loss": curves["loss"]}
            if job.weights.shape[0] > 1 and not job.rounds:  # whose mean must wait for the last
                curves["loss_of_current_models"] = [now]
            self._log(name).extend(curves)

    def finished(self, job: Job, outcomes: dict[str, Outcome]) -> None:
        config = self.setup.config
        self.advance(job.name, 1)
        if job.rounds and not config.privacy:
            sampler = ClientSampler(self.setup.data.federation.sizes, config.fed.share, config.seed)
            if absent := sampler.never_drawn(job.steps):
                self.say(
                    f"{job.name}: {absent:,} clients were in no round. "
                    "Raise fed.rounds or fed.share."
                )
        for name, outcome in outcomes.items() if not job.members else ():
            self.add(name, job, outcome, {"rounds": job.steps} if job.rounds else {})

    def add(self, name: str, job: Job, outcome: Outcome, more: dict[str, Any]) -> None:
        self.scored[name] = scored = Scored(outcome.records, outcome.errors)
        self.methods[name] = {
            **self._results(scored, every=False),
            **summary.grouping(np.array(outcome.groups or job.groups)),
            "seconds": outcome.seconds,
            "curves": self._curves(job, outcome),
            **more,
        }
        self._log(name).extend(self.methods[name]["curves"])
        so_far = {"clients": self.setup.data.federation.names, "methods": self.methods}
        self.folder.write("results.partial.json", so_far)

    def _curves(self, job: Job, outcome: Outcome) -> dict[str, list[tuple[int, float]]]:
        """A private run has no training loss."""
        curves = summary.curves(job, outcome, self.task.curve)
        return curves | {"loss": []} if self.setup.config.privacy else curves

    def _results(self, scored: Scored, every: bool) -> dict[str, Any]:
        found = results_of(self.task, scored, self.tests, every)
        for entry in (found, *found["metrics"].values()) if self.anonymous else ():
            for key in entry.keys() & {"per_client", "intervals"}:
                entry[key] = [None] * len(entry[key])
        return found

    def store(self, names: list[str]) -> tuple[dict[str, Any], str]:
        """The results of these methods, and the metric that is to judge them."""
        scored = {name: self.scored[name] for name in names}
        store_scores(self.folder, self.task, scored, None if self.anonymous else self.tests)
        methods = {n: self.methods[n] | self._results(scored[n], every=True) for n in names}
        lead = self.task.lead(self.setup.data.federation.label_counts)
        known = all(method["metrics"][lead]["mean"] is not None for method in methods.values())
        return methods, lead if known else self.task.metrics[0].name


def gathered_tests(federation: Federation, world: World) -> TestSet:
    """Collective. Only rank 0 learns which test examples share a subject."""
    own = zip(federation.mine.tolist(), federation.test_split_keys, strict=False)
    numbered = {
        c: np.unique(split_keys, return_inverse=True)[1]
        for c, split_keys in own
        if split_keys is not None
    }
    found = {client: numbers for part in world.gather(numbered) for client, numbers in part.items()}
    sizes = federation.test_sizes
    each = (found.get(client, np.arange(size)) for client, size in enumerate(sizes))
    return TestSet(sizes, np.concatenate(list(each)) if found else None)


def store_test_rows(federation: Federation, folder: RunFolder, world: World) -> None:
    """Which lines or files were held out, for the sources that make the split themselves."""
    tested = [entry for part in world.allgather(federation.tested) for entry in part]
    rows = (
        (federation.names[client], file, line)
        for client, file, lines in sorted(tested, key=lambda entry: entry[:2])
        for line in ([None] if lines is None else lines.tolist())
    )
    if tested:
        header = ("client", "file", "line")
        world.on_root(partial(write_csv, folder.path / "test_rows.csv", header, rows))
