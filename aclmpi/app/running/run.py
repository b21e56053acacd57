"""`aclmpi run`: load the data, plan, train, score and store."""

import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from aclmpi.app.console import Console
from aclmpi.app.running.disclosures import store_disclosures
from aclmpi.app.running.outcomes import Outcomes, gather_test_set
from aclmpi.app.running.plans import load_or_make_plans
from aclmpi.app.running.preparation import Request, prepare_run
from aclmpi.app.running.reloading import store_fixed_tensors
from aclmpi.app.running.scoring import FinalScores, score_run
from aclmpi.app.running.setup import Setup
from aclmpi.app.running.summary import Results, remove_working_files, write_results
from aclmpi.config import Config
from aclmpi.distributed.signals import StopRequests
from aclmpi.distributed.world import World
from aclmpi.engine.recording.progress import PHASES, Progress
from aclmpi.engine.recording.recorder import Recorder
from aclmpi.engine.scheduling.workload import Workload
from aclmpi.engine.training import train
from aclmpi.methods.partial.pooling import PartialPooling, split_plans
from aclmpi.planning.plan import Plan
from aclmpi.storage import layout
from aclmpi.storage.claiming import claim_folder
from aclmpi.storage.folder import RunFolder
from aclmpi.storage.resuming import check_same_run


def run(
    config: Config,
    out: Path,
    *,
    resume: bool,
    world: World,
    console: Console,
    stop: StopRequests,
    request: Request | None = None,
) -> Results:
    """Carry out a config in the folder `out`, and return its results.json.

    It writes all of the folder but the report. A run that is already finished is only checked
    against its config and data. Every rank must call it.
    """
    began = time.perf_counter()
    with ExitStack() as stack:
        folder = stack.enter_context(claim_folder(out, resume=resume, world=world))
        request = replace(request or Request(), folder=folder)
        setup = stack.enter_context(prepare_run(config, world, console, request))
        loaded = time.perf_counter()

        record = setup.record()
        world.on_root(lambda: check_same_run(folder, "run", setup.config, record))
        if world.on_root(lambda: folder.has(layout.RESULTS)):
            console.say(f"{out} is already finished.")
            world.on_root(lambda: remove_working_files(folder))
            return world.on_root(lambda: folder.read(layout.RESULTS))

        plans = load_or_make_plans(setup, folder, console, command="run")
        store_disclosures(setup.config, folder, world)
        seconds = {"load": loaded - began, "plan": time.perf_counter() - loaded}

        store_fixed_tensors(setup, folder)
        training = _train(setup, plans, folder, console, stop=stop, began=began, resume=resume)
        _, poolings = split_plans(plans)
        for pooling in poolings:
            _blend(pooling, setup, training, folder)

        scores = score_run(setup, folder, plans=plans, outcomes=training.outcomes)
        store_disclosures(setup.config, folder, world)
        return world.on_root(
            lambda: _finish(setup, training, folder, console, scores=scores, seconds=seconds)
        )


@dataclass(frozen=True, kw_only=True)
class _Training:
    """What is known once all jobs have been trained."""

    workload: Workload
    outcomes: Outcomes  # filled in on rank 0 only
    recorder: Recorder | None  # which only rank 0 has
    schedule_entry: dict[str, Any]  # for results.json


def _train(
    setup: Setup,
    plans: dict[str, Plan],
    folder: RunFolder,
    console: Console,
    *,
    stop: StopRequests,
    began: float,
    resume: bool,
) -> _Training:
    """Train and score the jobs of these plans, while rank 0 stores them and shows the progress.

    `began` is the clock at the start of this attempt. Every rank must call it.
    """
    world = setup.everyone.world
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
                    began=began,
                    resume=resume,
                )
        trained = train(
            workload, setup.data, setup.everyone, folder=folder, recorder=recorder, stop=stop
        )

    largest_teams = dict.fromkeys(workload.jobs, 1)
    for assignment in trained.schedule.assignments:
        largest_teams[assignment.job] = max(largest_teams[assignment.job], len(assignment.ranks))
    schedule_entry = {"teams": largest_teams, "ranks": [asdict(usage) for usage in trained.usage]}
    return _Training(
        workload=workload, outcomes=outcomes, recorder=recorder, schedule_entry=schedule_entry
    )


def _blend(pooling: PartialPooling, setup: Setup, training: _Training, folder: RunFolder) -> None:
    """Blend a method's trained members, and add its results. Every rank must call it."""
    world, recorder = setup.everyone.world, training.recorder
    outcomes = recorder.progress.outcomes if recorder else {}
    chosen = pooling.blend(
        seed=setup.config.seed, data=setup.data, world=world, folder=folder, outcomes=outcomes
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
    return write_results(
        setup,
        folder,
        methods=scores.methods,
        seconds={"total": progress.seconds + scores.seconds, **seconds, **by_phase},
        extra={**scores.run_entries, "schedule": training.schedule_entry},
    )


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
