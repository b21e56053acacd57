"""`aclmpi run`: load the data, plan, train, score and store."""

import time
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from aclmpi.app.console import Console
from aclmpi.app.running.adding import (
    Addition,
    Kept,
    begin_addition,
    plan_addition,
    refuse_private,
    remove_method_files,
)
from aclmpi.app.running.disclosures import store_disclosures
from aclmpi.app.running.diverging import clear_if_all_diverged
from aclmpi.app.running.outcomes import Outcomes, gather_test_set
from aclmpi.app.running.plans import add_plans, load_or_make_plans
from aclmpi.app.running.preparation import Request, prepare_run
from aclmpi.app.running.reloading import store_fixed_tensors
from aclmpi.app.running.scoring import FinalScores, score_run
from aclmpi.app.running.setup import Setup
from aclmpi.app.running.summary import Results, remove_working_files, write_results
from aclmpi.config import Config
from aclmpi.distributed.signals import StopRequests
from aclmpi.distributed.world import World
from aclmpi.engine.jobs import Diverged
from aclmpi.engine.recording.progress import PHASES, Progress
from aclmpi.engine.recording.recorder import Recorder
from aclmpi.engine.scheduling.workload import Workload
from aclmpi.engine.training import train
from aclmpi.errors import LONG_LISTING, InputError, listing
from aclmpi.methods.partial.pooling import PartialPooling, split_plans
from aclmpi.methods.registry import owner_of
from aclmpi.planning.plan import Plan, load_plans
from aclmpi.reports.curves import write_curves
from aclmpi.storage import layout
from aclmpi.storage.claiming import claim_folder
from aclmpi.storage.folder import RunFolder
from aclmpi.storage.resuming import check_same_run
from aclmpi.storage.stored import StoredRun


def run(
    config: Config,
    out: Path,
    *,
    resume: bool,
    world: World,
    console: Console,
    stop: StopRequests,
    add: bool = False,
    request: Request | None = None,
) -> Results:
    """Carry out a config in the folder `out`, and return its results.json.

    It writes all of the folder but the report. A run that is already finished is only checked
    against its config and data; with `add`, or if a method diverged, it gets the methods that it
    lacks. A method that diverges is left out and recorded in the folder, and if all do, that is
    raised. Every rank must call it.
    """
    began = time.perf_counter()
    with ExitStack() as stack:
        folder = stack.enter_context(claim_folder(out, resume=resume, world=world))
        is_finished = world.on_root(lambda: folder.has(layout.RESULTS))
        if add and not is_finished:
            raise InputError(
                f"--add needs a finished run, and {out} has none. Name one in --out, or leave "
                "--add out."
            )
        if add:
            world.on_root(lambda: refuse_private(folder))
        request = replace(request or Request(), folder=folder)
        setup = stack.enter_context(prepare_run(config, world, console, request))
        seconds = {"load": time.perf_counter() - began}
        attempt = _Attempt(console=console, stop=stop, began=began, resume=resume, seconds=seconds)

        record = setup.record()
        if is_finished and (add or world.on_root(folder.diverged)):
            addition = world.on_root(lambda: plan_addition(folder, setup.config, record))
            if addition.lacking:
                return _add_methods(setup, folder, addition, attempt)
        else:
            world.on_root(lambda: clear_if_all_diverged(folder, setup.config))
            world.on_root(lambda: check_same_run(folder, "run", setup.config, record))

        if is_finished:
            console.say(f"{out} is already finished.")
            world.on_root(lambda: _tidy(folder))
            return world.on_root(lambda: folder.read(layout.RESULTS))
        plans = load_or_make_plans(setup, folder, console, command="run")
        return _carry_out(setup, folder, plans, attempt)


@dataclass(frozen=True, kw_only=True)
class _Attempt:
    """What belongs to this start of the command, and not to the run."""

    console: Console
    stop: StopRequests
    began: float  # by the clock
    resume: bool
    seconds: dict[str, float]  # of the phases before planning


def _add_methods(setup: Setup, folder: RunFolder, addition: Addition, attempt: _Attempt) -> Results:
    """Train the methods that a finished run lacks, and score all. Every rank must call it."""
    world = setup.everyone.world
    setup = replace(setup, config=addition.config)
    for note in addition.notes:
        setup.data.federation.notes.append(note)
        attempt.console.say(note)
    attempt.console.say(f"Adding {listing(addition.lacking, LONG_LISTING)} to {folder.path}.")

    kept = None
    with world.agreement():
        if world.is_root:
            kept = begin_addition(folder, addition)
    plans = add_plans(setup, folder, attempt.console, methods=addition.lacking)
    return _carry_out(setup, folder, plans, attempt, kept=kept)


def _carry_out(
    setup: Setup,
    folder: RunFolder,
    plans: dict[str, Plan],
    attempt: _Attempt,
    *,
    kept: Kept | None = None,
) -> Results:
    """Train, score and store these plans. Every rank must call it.

    Where they are added to a finished run, rank 0 has what is `kept` of that.
    """
    world = setup.everyone.world
    store_disclosures(setup.config, folder, world)
    planned = time.perf_counter() - attempt.began
    seconds = attempt.seconds | {"plan": planned - sum(attempt.seconds.values())}

    store_fixed_tensors(setup, folder)
    training = _train(setup, plans, folder, attempt)
    plans = _drop_diverged(setup, folder, plans, training)
    _, poolings = split_plans(plans)
    for pooling in poolings:
        _blend(pooling, setup, training, folder)

    if world.on_root(lambda: kept is not None):
        plans = world.on_root(lambda: _take_in_kept(kept, training, folder, new_plans=plans))
    elif not plans:
        store_disclosures(setup.config, folder, world)
        raise Diverged(" ".join(training.diverged.values()))
    scores = score_run(setup, folder, plans=plans, outcomes=training.outcomes)
    store_disclosures(setup.config, folder, world)
    finish = partial(_finish, setup, training, folder, attempt.console, scores=scores, kept=kept)
    return world.on_root(lambda: finish(seconds=seconds))


def _drop_diverged(
    setup: Setup, folder: RunFolder, plans: dict[str, Plan], training: "_Training"
) -> dict[str, Plan]:
    """Record the methods that diverged, and return the other plans. Every rank must call it."""
    diverged = training.diverged

    def record() -> None:
        folder.write_diverged(folder.diverged() | diverged)
        for method in diverged:
            remove_method_files(folder, setup.config, method)

    setup.everyone.world.on_root(record)
    setup.data.federation.notes += [f"Warning: {reason}" for reason in diverged.values()]
    return {
        output: plan
        for output, plan in plans.items()
        if owner_of(setup.config, output) not in diverged
    }


def _take_in_kept(
    kept: Kept | None, training: "_Training", folder: RunFolder, *, new_plans: dict[str, Plan]
) -> dict[str, Plan]:
    """Put a finished run's methods beside the added ones, and return all plans. On rank 0."""
    assert kept
    training.outcomes.methods.update(kept.methods)
    training.outcomes.scored.update(kept.scored)
    stored = load_plans(folder)
    return {output: stored[output] for output in kept.methods} | new_plans


@dataclass(frozen=True, kw_only=True)
class _Training:
    """What is known once all jobs have been trained."""

    workload: Workload
    outcomes: Outcomes  # filled in on rank 0 only
    recorder: Recorder | None  # which only rank 0 has
    schedule_entry: dict[str, Any]  # for results.json
    diverged: dict[str, str]  # by method, why it was given up


def _train(setup: Setup, plans: dict[str, Plan], folder: RunFolder, attempt: _Attempt) -> _Training:
    """Train and score the jobs of these plans, while rank 0 stores them and shows the progress.

    Every rank must call it.
    """
    world, console = setup.everyone.world, attempt.console
    workload = setup.workload(plans)
    jobs = list(workload.jobs.values())
    tests = gather_test_set(setup.data.federation, world)
    labels = {job.name: f"{job.name} ({job.kind.describe_size(job)})" for job in jobs}

    with console.progress(labels) as advance:
        outcomes = Outcomes(setup, folder, console=console, advance=advance, tests=tests)
        recorder = None
        with world.agreement():
            if world.is_root:
                recorder = Recorder(
                    jobs,
                    folder,
                    test_sizes=tests.sizes,
                    task=setup.data.task,
                    observer=outcomes,
                    began=attempt.began,
                    resume=attempt.resume,
                )
        trained = train(
            workload,
            setup.data,
            setup.everyone,
            folder=folder,
            recorder=recorder,
            stop=attempt.stop,
            judge_trials=partial(_judge_trials, setup, plans, workload, folder, recorder),
        )

    largest_teams = dict.fromkeys(workload.jobs, 1)
    for assignment in trained.schedule.assignments:
        largest_teams[assignment.job] = max(largest_teams[assignment.job], len(assignment.ranks))
    schedule_entry = {"teams": largest_teams, "ranks": [asdict(usage) for usage in trained.usage]}
    return _Training(
        workload=workload,
        outcomes=outcomes,
        recorder=recorder,
        schedule_entry=schedule_entry,
        diverged=trained.diverged,
    )


def _judge_trials(
    setup: Setup,
    plans: dict[str, Plan],
    workload: Workload,
    folder: RunFolder,
    recorder: Recorder | None,
    diverged: Collection[str],
) -> list[str]:
    """Return the jobs of the blends' members that add nothing. Every rank must call it."""
    _, poolings = split_plans(plans)
    dropped = []
    for pooling in poolings:
        if pooling.method not in diverged:
            dropped += pooling.judge_trials(
                jobs=workload.jobs,
                seed=setup.config.seed,
                data=setup.data,
                world=setup.everyone.world,
                folder=folder,
                outcomes=recorder.progress.outcomes if recorder else {},
            )
    return dropped


def _blend(pooling: PartialPooling, setup: Setup, training: _Training, folder: RunFolder) -> None:
    """Blend a method's trained members, and add its results. Every rank must call it."""
    world, recorder = setup.everyone.world, training.recorder
    outcomes = recorder.progress.outcomes if recorder else {}
    chosen = pooling.blend(
        jobs=training.workload.jobs,
        seed=setup.config.seed,
        data=setup.data,
        world=world,
        folder=folder,
        outcomes=outcomes,
    )
    with world.agreement():
        if recorder:
            recorder.read_clocks()
            job = training.workload.jobs[pooling.curve_job]
            training.outcomes.add(pooling.method, job, outcomes[pooling.method], {"blend": chosen})


def _finish(
    setup: Setup,
    training: _Training,
    folder: RunFolder,
    console: Console,
    *,
    scores: FinalScores | None,
    seconds: dict[str, float],
    kept: Kept | None,
) -> Results:
    """End the run with these `scores`. Only rank 0 calls it.

    `seconds` has the phases before training.
    """
    assert training.recorder and scores
    for note in scores.notes:
        setup.data.federation.notes.append(note)
        console.say(note)

    progress = training.recorder.progress
    by_phase = _seconds_by_phase(progress)
    by_phase["evaluate"] += scores.seconds
    seconds = {"total": progress.seconds + scores.seconds, **seconds, **by_phase}
    if kept:
        seconds = {phase: spent + kept.seconds.get(phase, 0.0) for phase, spent in seconds.items()}
        _record_addition(setup.config, folder, added=scores.methods.keys() - kept.methods.keys())
    results = write_results(
        setup,
        folder,
        methods=scores.methods,
        seconds=seconds,
        extra={**scores.run_entries, "schedule": training.schedule_entry},
    )
    folder.write_diverged(training.diverged)
    write_curves(StoredRun(folder.path))
    return results


def _record_addition(config: Config, folder: RunFolder, *, added: Collection[str]) -> None:
    """Store the config with all methods, just before their results.

    Until those are written, the added ones count as diverged, so that the run still opens.
    """
    cut_short = {method: f"{method}: its results were not written." for method in added}
    folder.write_diverged(folder.diverged() | cut_short)
    folder.replace_config(config)
    (folder.path / layout.REPORT).unlink(missing_ok=True)


def _tidy(folder: RunFolder) -> None:
    """Repeat the last steps of a finished run, in case they were cut short."""
    remove_working_files(folder)
    run = StoredRun(folder.path)
    lacking = folder.diverged().keys() - run.methods.keys()
    folder.write_diverged({method: folder.diverged()[method] for method in lacking})


def _seconds_by_phase(progress: Progress) -> dict[str, float]:
    """Return the time of each phase since planning, over all methods.

    What no method accounts for was spent in scheduling and waiting. It counts as communication,
    and so also as training, of which communication is a part.
    """
    seconds = {
        phase: sum(outcome.seconds[phase] for outcome in progress.outcomes.values())
        for phase in PHASES
    }
    unaccounted = progress.training - seconds["train"] - seconds["evaluate"] - seconds["store"]
    if unaccounted > 0:
        seconds["train"] += unaccounted
        seconds["communication"] += unaccounted
    return seconds
