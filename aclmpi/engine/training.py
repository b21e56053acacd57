"""From jobs to stored models: measure, schedule, read what is needed, and run the stages."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from aclmpi.distributed.signals import StopRequests
from aclmpi.distributed.teams import Team
from aclmpi.engine.data import ClientData
from aclmpi.engine.jobs import SHARED, Work
from aclmpi.engine.loop import Loop, Usage
from aclmpi.engine.recording.coordinator import Coordinator
from aclmpi.engine.recording.recorder import Recorder
from aclmpi.engine.scheduling.measuring import measure
from aclmpi.engine.scheduling.schedule import Assignment, Choice, Schedule
from aclmpi.engine.scheduling.scheduler import Scheduler
from aclmpi.engine.scheduling.workload import Workload
from aclmpi.engine.stepwise.work import GroupTrainer
from aclmpi.models.state import State
from aclmpi.storage.folder import RunFolder


class Trained(NamedTuple):
    schedule: Schedule
    usage: list[Usage]  # of each rank


def train(
    workload: Workload,
    data: ClientData,
    everyone: Team,
    folder: RunFolder,
    recorder: Recorder | None,
    stop: StopRequests,
) -> Trained:
    """Collective. Rank 0 has the `recorder`, which ends up with the results."""
    world = everyone.world
    costs = None
    if world.size > 1 and workload.movable.any():
        costs = measure(workload, data, everyone, world.size)

    def plan() -> Schedule:
        assert recorder
        # An earlier attempt's teams are kept where they still fit, so its rounding is too.
        layout, earlier = [world.size, int(workload.movable.sum())], recorder.progress.teams
        choices = None
        if earlier.get("layout") == layout:
            choices = {job: Choice(*choice) for job, choice in earlier["choices"].items()}
        schedule = Scheduler(workload, costs, recorder.steps_done()).schedule(choices)
        recorder.progress.teams = {"layout": layout, "choices": schedule.choices}
        recorder.expect(schedule)
        return schedule

    schedule = world.on_root(plan)
    with world.agreement():
        data.borrow(np.flatnonzero(workload.borrowed(schedule)[world.rank]))
    data.federation.read = None  # it may hold a whole table
    seconds = workload.config.train.checkpoint_seconds
    with Coordinator(world, recorder, stop, seconds).connected() as coordinator:
        if recorder:
            _send_snapshots(workload, schedule, recorder, coordinator)
        coordinator.mail.flush()
        loop = Loop(data, everyone, coordinator)
        for stage in schedule.stages:
            bases = {workload.jobs[assignment.job].base or "" for assignment in stage.assignments}
            models = [
                (b, n) for b in sorted(bases - {""}) for n in range(len(workload.jobs[b].users))
            ]
            starts = {model: world.on_root(partial(folder.model, *model)) for model in models}
            loop.run(stage, work_maker(workload, schedule, data, starts))
        if not schedule.stages:
            coordinator.meet()
        loop.usage.bytes_sent += coordinator.mail.bytes_sent
    return Trained(schedule, world.allgather(loop.usage))


def work_maker(
    workload: Workload, schedule: Schedule, data: ClientData, starts: dict[tuple[str, int], State]
) -> Callable[[Assignment, Team], Work]:
    """`starts` has the models that others start from, by job and number."""
    architectures, config = workload.architectures, workload.config

    def make(assignment: Assignment, team: Team) -> Work:
        job = workload.jobs[assignment.job]
        if job.rounds:
            hosting = workload.hosting(assignment, schedule.effort[assignment.job])
            return job.rounds(job, architectures, data, team, config, hosting)
        holders, start = workload.holders(assignment), None
        if job.base:
            client = job.users[assignment.models[0]][0]
            start = starts.get((job.base, int(workload.jobs[job.base].groups[client])))
        return GroupTrainer(
            job, assignment.models, architectures, data, team, config.train, holders, start
        )

    return make


def _send_snapshots(
    workload: Workload, schedule: Schedule, recorder: Recorder, coordinator: Coordinator
) -> None:
    """Each of a checkpoint's models goes to the ranks that go on with it."""
    for assignment in schedule.assignments:
        steps = recorder.progress.running.get(assignment.job, {})
        if steps.get(assignment.models[0]) != assignment.first:
            continue
        receivers = dict.fromkeys(assignment.models, assignment.ranks)
        if clients := steps.keys() - {SHARED} if SHARED in receivers else ():
            homes = workload.hosting(assignment, schedule.effort[assignment.job]).homes
            receivers |= {client: (assignment.ranks[homes[client]],) for client in clients}
        for number, ranks in receivers.items():
            snapshot = recorder.checkpoints.snapshot(assignment.job, number, assignment.first)
            for rank in ranks:
                coordinator.hand_over(snapshot, rank)
