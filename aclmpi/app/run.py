"""`aclmpi run`: load, plan, train, score, store. Every rank calls these functions."""

import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from aclmpi.app import summary
from aclmpi.app.console import Console
from aclmpi.app.preparation import Setup, prepared
from aclmpi.config import Config
from aclmpi.data.federation import Federation
from aclmpi.distributed.world import World
from aclmpi.engine.jobs import Job
from aclmpi.engine.progress import PHASES, Outcome, Progress
from aclmpi.engine.recorder import Recorder
from aclmpi.engine.sampling import ClientSampler
from aclmpi.engine.training import train
from aclmpi.methods.jobs import make_plans
from aclmpi.planning.plan import Plan, load_plans, save_plans
from aclmpi.reports.tensorboard import write_events
from aclmpi.storage.folder import RunFolder, claimed
from aclmpi.storage.spreadsheet import write_csv

Results = dict[str, Any]


def run(
    config: Config, out: Path, resume: bool, world: World, console: Console, stop: list[int]
) -> Results:
    began = time.perf_counter()
    with claimed(out, resume, world) as folder, prepared(config, world, console) as setup:
        loaded, federation = time.perf_counter(), setup.data.federation
        world.on_root(partial(folder.check_same, "run", setup.config, setup.record()))
        if world.on_root(partial(folder.has, "results.json")):
            console.say(f"{out} is already finished.")
            world.on_root(partial(summary.tidy, folder))
            return world.on_root(partial(folder.read, "results.json"))
        plans = stored_plans("run", setup, folder, console)
        seconds = {"load": loaded - began, "plan": time.perf_counter() - loaded}

        workload, recorder = setup.workload(plans), None
        jobs = list(workload.jobs.values())
        with console.progress({job.name: _label(job) for job in jobs}) as advance:
            observer = _Observer(setup, folder, console, advance)
            with world.agreement():
                if world.is_root:
                    blank = setup.data.task.blank_records
                    recorder = Recorder(
                        jobs, folder, federation.test_sizes, blank, observer, began, resume
                    )
            schedule, usage = train(workload, setup.data, setup.everyone, folder, recorder, stop)
        _store_test_rows(federation, folder, world)

        def finish() -> Results:
            assert recorder
            outcomes = recorder.progress.outcomes
            folder.write_arrays("scores.npz", {name: outcomes[name].records for name in plans})
            teams = dict.fromkeys(workload.jobs, 1)
            for assignment in schedule.assignments:
                teams[assignment.job] = max(teams[assignment.job], len(assignment.ranks))
            return summary.finish(
                setup,
                folder,
                {name: observer.methods[name] for name in plans},
                {"total": recorder.progress.seconds} | seconds | _seconds(recorder.progress),
                {"schedule": {"teams": teams, "ranks": list(map(asdict, usage))}},
            )

        return world.on_root(finish)


def stored_plans(
    command: str, setup: Setup, folder: RunFolder, console: Console
) -> dict[str, Plan]:
    """The plans of a resumed run, or else new ones, which the folder's first files then hold."""
    world = setup.everyone.world
    if world.on_root(partial(folder.has, "plan.json")):
        return world.on_root(partial(load_plans, folder))
    statistics = setup.statistics(console.say)
    plans = make_plans(statistics)
    world.on_root(partial(folder.begin, command, setup.config, setup.record()))
    world.on_root(partial(save_plans, folder, plans, statistics.arrays))
    return plans


def _label(job: Job) -> str:
    count, unit = (job.steps, "round") if job.rounds else (job.weights.shape[0], "model")
    return f"{job.name} ({count} {unit}{'s' * (count > 1)})"


def _seconds(progress: Progress) -> dict[str, float]:
    """Whatever is not scoring or storing counts as training, the time that ranks waited too."""
    spent = {p: sum(outcome.seconds[p] for outcome in progress.outcomes.values()) for p in PHASES}
    rest = max(progress.training - spent["train"] - spent["evaluate"] - spent["store"], 0)
    return spent | {phase: spent[phase] + rest for phase in ("train", "communication")}


class _Observer:
    """On rank 0: shows the progress, and writes each method's results as it finishes."""

    def __init__(
        self,
        setup: Setup,
        folder: RunFolder,
        console: Console,
        advance: Callable[[str, float], None],
    ) -> None:
        self.setup, self.folder, self.say, self.advance = setup, folder, console.say, advance
        self.methods: Results = {}

    def advanced(self, job: Job, share: float) -> None:
        self.advance(job.name, min(share, 0.999))

    def finished(self, job: Job, outcomes: dict[str, Outcome]) -> None:
        config, data = self.setup.config, self.setup.data
        self.advance(job.name, 1)
        if job.rounds:
            sampler = ClientSampler(data.federation.sizes, config.fed.share, config.seed)
            if absent := sampler.never_drawn(job.steps):
                self.say(
                    f"{job.name}: {absent:,} clients were in no round. "
                    "Raise fed.rounds or fed.share."
                )
        for name, outcome in outcomes.items():
            self.methods[name] = {
                **data.task.metrics(outcome.records, data.federation.test_sizes),
                **summary.grouping(np.array(outcome.groups or job.groups)),
                "seconds": outcome.seconds,
                "curves": summary.curves(outcome.losses, job.steps, job.marks, outcome.scores),
            } | ({"rounds": job.steps} if job.rounds else {})
            write_events(self.folder.path / "tensorboard" / name, self.methods[name]["curves"])
        so_far = {"clients": data.federation.names, "methods": self.methods}
        self.folder.write("results.partial.json", so_far)


def _store_test_rows(federation: Federation, folder: RunFolder, world: World) -> None:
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
