"""One run: load, plan, train, score, store. Every rank calls these functions."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from aclmpi.algorithms import make_plans
from aclmpi.algorithms.jobs import jobs_for
from aclmpi.algorithms.plan import Plan, load_plans, save_plans
from aclmpi.algorithms.survey import Survey
from aclmpi.config import Config
from aclmpi.console import Console
from aclmpi.parallel.world import World
from aclmpi.preparation import prepared
from aclmpi.results import summary
from aclmpi.results.folder import RunFolder, claim
from aclmpi.training.bench import Bench
from aclmpi.training.trainer import Trainer, evaluation_steps

Results = dict[str, Any]


def run(
    config: Config, out: Path, resume: bool, world: World, console: Console, stop: list[int]
) -> Results:
    began = time.perf_counter()
    with _claimed(out, resume, world) as folder, prepared(config, world, console) as bench:
        loaded = time.perf_counter()
        world.on_root(partial(folder.check_same, "run", bench.config, bench.federation))
        if world.on_root(partial(folder.has, "results.json")):
            console.say(f"{out} is already finished.")
            return world.on_root(partial(folder.read, "results.json"))
        plans = _plans("run", bench, folder, console)
        seconds = {"load": loaded - began, "plan": time.perf_counter() - loaded}

        trainer = Trainer(bench, folder, stop, began, resume)
        for note in trainer.notes:
            console.say(note)
        methods = _train(plans, trainer, console)
        outcomes = trainer.progress.outcomes
        for phase in ("train", "communication", "evaluate", "store"):
            seconds[phase] = sum(outcome.seconds[phase] for outcome in outcomes.values())
        hits = {method: outcomes[method].hits for method in plans}
        world.on_root(partial(folder.write_arrays, "scores.npz", hits))
        results = _finish(bench, folder, methods, {"total": trainer.seconds, **seconds})
        trainer.checkpoints.clear()
        return results


def plan(config: Config, out: Path, world: World, console: Console) -> Results:
    began = time.perf_counter()
    with _claimed(out, False, world) as folder, prepared(config, world, console) as bench:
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


@contextmanager
def _claimed(out: Path, resume: bool, world: World) -> Iterator[RunFolder]:
    with ExitStack() as stack:
        world.on_root(lambda: stack.enter_context(claim(out, resume)))
        yield RunFolder(out)


def _plans(command: str, bench: Bench, folder: RunFolder, console: Console) -> dict[str, Plan]:
    """The stored plans of a resumed run, or else new ones. The folder's first files follow."""
    world = bench.world
    if world.on_root(partial(folder.has, "plan.json")):
        return world.on_root(partial(load_plans, folder))
    survey = Survey(bench, console.say)
    plans = make_plans(survey)
    world.on_root(partial(folder.begin, command, bench.config, bench.federation))
    world.on_root(partial(save_plans, folder, plans, survey.arrays))
    return plans


def _train(plans: dict[str, Plan], trainer: Trainer, console: Console) -> Results:
    bench, folder, methods = trainer.bench, trainer.folder, {}
    train = bench.config.train
    for job, base in jobs_for(plans, train, bench.federation.sizes):
        if base:
            job = replace(job, start=bench.world.on_root(partial(folder.model, base, 0)))
        count = job.weights.shape[0]
        with console.progress(f"{job.name} ({count} model{'s' * (count > 1)})") as advance:
            outcome = trainer.train(job, advance)
        marks = evaluation_steps(job.steps, train.evaluations, train.local_steps)
        methods[job.name] = {
            **summary.accuracies(outcome.hits, bench.federation.test_sizes),
            **summary.grouping(job.groups),
            "seconds": outcome.seconds,
            "curves": summary.curves(outcome.losses, job.steps, marks, outcome.accuracies),
        }
        so_far = {"clients": bench.federation.names, "methods": methods}
        bench.world.on_root(partial(folder.write, "results.partial.json", so_far))
    return {method: methods[method] for method in plans}


def _finish(bench: Bench, folder: RunFolder, methods: Results, seconds: Results) -> Results:
    def write() -> Results:
        where = summary.environment(bench.world, bench.device, bench.bf16, bench.reducer.route)
        results = {"clients": bench.federation.names, "methods": methods, "seconds": seconds}
        folder.write(
            "results.json", results | {"environment": where, "notes": bench.federation.notes}
        )
        (folder.path / "results.partial.json").unlink(missing_ok=True)
        return folder.read("results.json")

    return bench.world.on_root(write)
