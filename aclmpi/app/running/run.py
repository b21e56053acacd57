"""`aclmpi run`: load, plan, train, score, store. Every rank calls these functions."""

import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from aclmpi.app.console import Console
from aclmpi.app.running import summary
from aclmpi.app.running.outcomes import Outcomes, gathered_tests, store_test_rows
from aclmpi.app.running.preparation import Request, Setup, prepare_run
from aclmpi.app.running.reloading import check_served, keep_constants
from aclmpi.config import Config
from aclmpi.distributed.signals import StopRequests
from aclmpi.distributed.world import World
from aclmpi.engine.jobs import Job
from aclmpi.engine.recording.progress import PHASES, Progress
from aclmpi.engine.recording.recorder import Recorder
from aclmpi.engine.training import train
from aclmpi.methods.jobs import make_plans
from aclmpi.methods.partial.blending import blended
from aclmpi.methods.partial.members import members_name
from aclmpi.planning.plan import Plan, load_plans, save_plans
from aclmpi.storage.folder import RunFolder, claim_folder, with_stored_settings

Results = dict[str, Any]


def run(
    config: Config,
    out: Path,
    resume: bool,
    world: World,
    console: Console,
    stop: StopRequests,
    request: Request | None = None,
) -> Results:
    """All but the report."""
    began = time.perf_counter()
    with ExitStack() as stack:
        folder = stack.enter_context(claim_folder(out, resume, world))
        config = world.on_root(partial(with_stored_settings, config, folder))
        request = (request or Request())._replace(folder=folder)
        setup = stack.enter_context(prepare_run(config, world, console, request))
        loaded, federation = time.perf_counter(), setup.data.federation
        world.on_root(partial(folder.check_same, "run", setup.config, setup.record()))
        if world.on_root(partial(folder.has, "results.json")):
            console.say(f"{out} is already finished.")
            world.on_root(partial(summary.tidy, folder))
            return world.on_root(partial(folder.read, "results.json"))
        plans = stored_plans("run", setup, folder, console)
        seconds = {"load": loaded - began, "plan": time.perf_counter() - loaded}

        keep_constants(setup, folder)
        workload, recorder = setup.workload(plans), None
        jobs, tests = list(workload.jobs.values()), gathered_tests(federation, world)
        with console.progress({job.name: _label(job) for job in jobs}) as advance:
            outcomes = Outcomes(setup, folder, console, advance, tests)
            with world.agreement():
                if world.is_root:
                    task = setup.data.task
                    recorder = Recorder(jobs, folder, tests.sizes, task, outcomes, began, resume)
            schedule, usage = train(workload, setup.data, setup.everyone, folder, recorder, stop)
        for name, plan in plans.items():
            if plan.bins is not None:
                _blend(name, plan, workload.jobs[members_name(name)], outcomes, recorder)
        store_test_rows(federation, folder, world)

        def finish() -> Results:
            assert recorder
            methods, lead = outcomes.store(list(plans))
            so_far = {"task": setup.data.task.name, "clients": federation.names, "methods": methods}
            for note in check_served(setup, folder, so_far, outcomes.scored):
                federation.notes.append(note)
                console.say(note)
            teams = dict.fromkeys(workload.jobs, 1)
            for assignment in schedule.assignments:
                teams[assignment.job] = max(teams[assignment.job], len(assignment.ranks))
            return summary.finish(
                setup,
                folder,
                methods,
                {"total": recorder.progress.seconds} | seconds | _seconds(recorder.progress),
                {"metric": lead, "schedule": {"teams": teams, "ranks": list(map(asdict, usage))}},
            )

        return world.on_root(finish)


def _blend(name: str, plan: Plan, job: Job, outcomes: Outcomes, recorder: Recorder | None) -> None:
    """Collective. The `job` of the members becomes a part of the method's outcome."""
    setup = outcomes.setup
    outcome, chosen = blended(
        name, plan, setup.statistics(outcomes.say), setup.data, outcomes.folder
    )

    def add() -> None:
        assert recorder and outcome
        members = recorder.progress.outcomes.pop(job.name)
        seconds = {phase: outcome.seconds[phase] + members.seconds[phase] for phase in PHASES}
        recorder.progress.outcomes[name] = replace(outcome, losses=members.losses, seconds=seconds)
        recorder.read_clocks()
        outcomes.add(name, job, recorder.progress.outcomes[name], {"blend": chosen})

    setup.everyone.world.on_root(add)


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
