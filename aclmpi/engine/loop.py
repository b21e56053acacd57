"""The one loop: a rank goes through its assignments, and trains, scores and passes on each."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from safetensors.torch import load, save

from aclmpi.distributed.teams import Team, form_teams
from aclmpi.engine.data import ClientData
from aclmpi.engine.evaluation import score
from aclmpi.engine.jobs import Diverged, Output, Work
from aclmpi.engine.recording.coordinator import Coordinator
from aclmpi.engine.recording.progress import Finished, Snapshot, Tally
from aclmpi.engine.scheduling.schedule import Assignment, Stage
from aclmpi.models.state import state_of

# How often a rank looks at its mail, and tells rank 0 how far it is.
POLL_SECONDS = 0.1
REPORT_SECONDS = 0.5


@dataclass
class Usage:
    """What a rank did in this attempt."""

    examples: int = 0  # trained on
    bytes_sent: int = 0  # of gradients, weights and models
    model_bytes: int = 0  # held at one time, at most


class Loop:
    def __init__(self, data: ClientData, everyone: Team, coordinator: Coordinator) -> None:
        self.data, self.everyone, self.coordinator = data, everyone, coordinator
        self.mail, self.rank = coordinator.mail, everyone.world.rank
        self.usage = Usage()
        self._tally, self._reported = Tally(""), time.perf_counter()

    def run(self, stage: Stage, make_work: Callable[[Assignment, Team], Work]) -> None:
        """Collective. A rank is in one team at most, and does that team's work before its own."""
        coordinator, alone = self.coordinator, self.everyone.alone()
        coordinator.begin_stage(sum(len(assignment.ranks) for assignment in stage.assignments))
        with form_teams(stage.teams, self.everyone) as team:
            for assignment in stage.of(self.rank):
                own = team if len(assignment.ranks) > 1 else alone
                self._carry_out(assignment, own, make_work)
                if self._pauses(own, 0.0)[0]:
                    coordinator.meet()
            self._idle(lambda: coordinator.stage_over)

    def _carry_out(
        self, assignment: Assignment, team: Team, make_work: Callable[[Assignment, Team], Work]
    ) -> None:
        waiting = self.coordinator.waiting.setdefault(assignment.job, {})
        if assignment.first:
            self._idle(lambda: all(number in waiting for number in assignment.models))
        self._tally, sent = Tally(assignment.job), team.reducer.bytes_sent
        with self._timed("train", team):
            work = make_work(assignment, team)
            if assignment.first:
                scheduled = work.job.scheduled_models
                numbers = [n for n in waiting if n in assignment.models or n not in scheduled]
                work.restore({number: load(waiting.pop(number).data) for number in numbers})
        self._train(work, assignment, team)
        if assignment.successor is not None:
            for snapshot in self._snapshots(work, assignment.last):
                self.coordinator.hand_over(snapshot, assignment.successor)
        self._tally.ended = True
        self._report()
        self.usage.examples += work.examples
        self.usage.bytes_sent += round(team.reducer.bytes_sent - sent)
        self.usage.model_bytes = max(self.usage.model_bytes, work.model_bytes())
        team.reducer.release()

    def _train(self, work: Work, assignment: Assignment, team: Team) -> None:
        marks, stride = work.job.marks, work.job.stride
        done, interval = assignment.first, stride
        share = float(work.job.curve_shares(assignment.models).sum()) / team.world.size
        while done < assignment.last:
            first, began = done, time.perf_counter()
            done = min(first + interval, assignment.last, next(m for m in marks if m > first))
            try:
                with self._timed("train", team):
                    for step in range(first, done):
                        work.step(step)
                    self._tally.losses += work.settle(done)
            except Diverged as error:
                self.coordinator.failure = error
                self.coordinator.meet()  # which raises it on every rank
            pace = (time.perf_counter() - began) / (done - first)
            self._tally.steps += (done - first) * len(assignment.models) * team.world.is_root
            self._tally.spans.append((first, done, share))
            if done in marks:
                self._evaluate(work, marks.index(done), done == marks[-1], team)
            if done == assignment.last:
                return
            pause, pace = self._pauses(team, pace)
            quiet = time.perf_counter() - self._reported
            if pause or quiet > max(REPORT_SECONDS, self.everyone.world.size / 100):
                self._report()
            if pause:
                self.coordinator.meet(self._snapshots(work, done))
            seconds = min(POLL_SECONDS, self.coordinator.checkpoint_seconds)
            interval = stride * max(1, int(min(seconds / pace, 8 * interval)) // stride)

    def _evaluate(self, work: Work, point: int, final: bool, team: Team) -> None:
        tally, scored = self._tally, np.count_nonzero(self.data.federation.test_sizes)
        job, data = work.job, self.data
        with self._timed("evaluate", team):
            outputs = dict(zip(job.outputs, work.outputs(), strict=True))
            for name, output in outputs.items():
                found = list(score(output, work.clients, data, job.label_prior))
                means = (float(records[:, 0].mean(dtype=np.float64)) for _, records in found)
                tally.scores.append((name, point, sum(means) / scored))
                tally.records += [(name, client, records) for client, records in found if final]
                if final and data.task.bins and output.errors is not None:
                    tally.errors += [(name, c, output.errors) for c in work.clients.tolist()]
                elif final and data.task.bins:
                    held = score(output, work.clients, data, job.label_prior, job.held_by(0))
                    tally.errors += [(name, c, data.task.histogram(r)) for c, r in held]
        with self._timed("store", team):
            for name, output in outputs.items() if final else ():
                self._store(name, output, work.clients)
                if job.kind.reports_groups and team.world.is_root:
                    tally.groups[name] = output.groups.tolist()

    def _store(self, name: str, output: Output, clients: np.ndarray) -> None:
        """A model is sent by the rank that scores its first client."""
        firsts = np.intersect1d(np.unique(output.groups, return_index=True)[1], clients).tolist()
        used = ((int(output.groups[client]), output.model_of(client)) for client in firsts)
        for number, model in itertools.chain(used, output.unused.items()):
            data = save(model if isinstance(model, dict) else state_of(model))
            self.mail.post(0, Finished(name, number, data), len(data))

    def _snapshots(self, work: Work, step: int) -> Iterator[Snapshot]:
        for number, state in work.snapshots():
            yield Snapshot(work.job.name, number, step, save(state))

    def _pauses(self, team: Team, pace: float) -> tuple[bool, float]:
        """Collective in the team: whether any member wants a meeting, and the slowest `pace`."""
        wanted = self.coordinator.wants_meeting()
        found, request = team.world.start_max(np.array([wanted, pace]))
        self.mail.wait(request.Test)  # a teammate may need rank 0 to take in its models first
        return bool(found[0]), float(found[1])

    def _idle(self, until: Callable[[], bool]) -> None:
        while not until():
            self.mail.wait(lambda: until() or self.coordinator.wants_meeting())
            if not until():
                self.coordinator.meet()

    def _report(self) -> None:
        self.mail.post(0, self._tally)
        self._tally, self._reported = Tally(self._tally.job), time.perf_counter()

    @contextmanager
    def _timed(self, phase: str, team: Team) -> Iterator[None]:
        began, before = time.perf_counter(), team.reducer.communication
        yield
        self._tally.seconds[phase] += time.perf_counter() - began
        self._tally.seconds["communication"] += team.reducer.communication - before
