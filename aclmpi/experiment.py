"""One run: load, plan, train, score, store. Every rank calls these functions."""

import shutil
import time
from functools import partial
from pathlib import Path
from typing import Any

from aclmpi.algorithms import make_plans
from aclmpi.algorithms.jobs import carry_out
from aclmpi.algorithms.plan import Plan, load_plans, save_plans
from aclmpi.algorithms.survey import Survey
from aclmpi.config import Config
from aclmpi.console import Console
from aclmpi.errors import InputError
from aclmpi.parallel.world import World
from aclmpi.preparation import prepared
from aclmpi.results import summary
from aclmpi.results.events import write_events
from aclmpi.results.folder import RunFolder, claimed
from aclmpi.results.spreadsheet import write_csv
from aclmpi.results.stored import StoredRun
from aclmpi.training.bench import Bench
from aclmpi.training.checkpoints import PHASES
from aclmpi.training.trainer import Trainer

Results = dict[str, Any]


def run(
    config: Config, out: Path, resume: bool, world: World, console: Console, stop: list[int]
) -> Results:
    began = time.perf_counter()
    with claimed(out, resume, world) as folder, prepared(config, world, console) as bench:
        loaded = time.perf_counter()
        world.on_root(partial(folder.check_same, "run", bench.config, bench.record()))
        if world.on_root(partial(folder.has, "results.json")):
            console.say(f"{out} is already finished.")
            world.on_root(partial(_tidy, folder))
            return world.on_root(partial(folder.read, "results.json"))
        plans = _plans("run", bench, folder, console)
        seconds = {"load": loaded - began, "plan": time.perf_counter() - loaded}

        trainer = Trainer(bench, folder, stop, began, resume)
        for note in trainer.notes:
            console.say(note)
        methods = _train(plans, trainer, console)
        outcomes = trainer.progress.outcomes
        for phase in PHASES:
            seconds[phase] = sum(outcome.seconds[phase] for outcome in outcomes.values())
        hits = {method: outcomes[method].hits for method in plans}
        world.on_root(partial(folder.write_arrays, "scores.npz", hits))
        _store_test_rows(bench, folder)
        return _finish(bench, folder, methods, {"total": trainer.seconds, **seconds})


def plan(config: Config, out: Path, world: World, console: Console) -> Results:
    if "ifca" in config.methods:
        raise InputError(
            "ifca finds its groups only by training. Use 'aclmpi run', or leave it out."
        )
    began = time.perf_counter()
    with claimed(out, False, world) as folder, prepared(config, world, console) as bench:
        loaded = time.perf_counter()
        plans = _plans("plan", bench, folder, console)
        ended = time.perf_counter()
        seconds = {
            "total": ended - began,
            "load": loaded - began,
            "plan": ended - loaded,
            "train": 0.0,
        }
        methods = {method: summary.grouping(plan.groups) for method, plan in plans.items()}
        return _finish(bench, folder, methods, seconds)


def _plans(command: str, bench: Bench, folder: RunFolder, console: Console) -> dict[str, Plan]:
    """The stored plans of a resumed run, or else new ones. The folder's first files follow."""
    world = bench.world
    if world.on_root(partial(folder.has, "plan.json")):
        return world.on_root(partial(load_plans, folder))
    survey = Survey(bench, console.say)
    plans = make_plans(survey)
    world.on_root(partial(folder.begin, command, bench.config, bench.record()))
    world.on_root(partial(save_plans, folder, plans, survey.arrays))
    return plans


def _train(plans: dict[str, Plan], trainer: Trainer, console: Console) -> Results:
    bench, folder, methods = trainer.bench, trainer.folder, {}
    for name, scores in carry_out(plans, trainer, console):
        methods[name] = scores
        events = folder.path / "tensorboard" / name
        bench.world.on_root(partial(write_events, events, scores["curves"]))
        so_far = {"clients": bench.federation.names, "methods": methods}
        bench.world.on_root(partial(folder.write, "results.partial.json", so_far))
    return {method: methods[method] for method in plans}


def _store_test_rows(bench: Bench, folder: RunFolder) -> None:
    """Which lines or files were held out, for the sources that make the split themselves."""
    tested = [entry for part in bench.world.allgather(bench.federation.tested) for entry in part]
    rows = (
        (bench.federation.names[client], file, line)
        for client, file, lines in sorted(tested, key=lambda entry: entry[:2])
        for line in ([None] if lines is None else lines.tolist())
    )
    if tested:
        header = ("client", "file", "line")
        bench.world.on_root(partial(write_csv, folder.path / "test_rows.csv", header, rows))


def _finish(bench: Bench, folder: RunFolder, methods: Results, seconds: Results) -> Results:
    def write() -> Results:
        where = summary.environment(bench.world, bench.device, bench.bf16, bench.reducer.route)
        results = {"clients": bench.federation.names, "methods": methods, "seconds": seconds}
        folder.write(
            "results.json", results | {"environment": where, "notes": bench.federation.notes}
        )
        _tidy(folder)
        return folder.read("results.json")

    return bench.world.on_root(write)


def _tidy(folder: RunFolder) -> None:
    """What follows results.json. A resumed run repeats it, in case it was cut short."""
    from aclmpi.results.report import write_report

    (folder.path / "results.partial.json").unlink(missing_ok=True)
    shutil.rmtree(folder.path / "checkpoints", ignore_errors=True)
    if not folder.has("report.html"):
        write_report([StoredRun(folder.path)], folder.path / "report.html")
