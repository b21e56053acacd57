"""Rank 0's book-keeping: it adds up what the teams report, and writes what they send."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Protocol

import numpy as np

from aclmpi.engine.jobs import SHARED, Job
from aclmpi.engine.recording.checkpoints import Checkpoints
from aclmpi.engine.recording.progress import Finished, Outcome, Progress, Snapshot, Tally
from aclmpi.engine.scheduling.schedule import Schedule
from aclmpi.errors import RunError
from aclmpi.storage.files import write_bytes
from aclmpi.storage.folder import RunFolder
from aclmpi.tasks.task import Task, widened

# The steps that all of a job's models have taken together, and the latest loss.
Point = tuple[int, float]


class Observer(Protocol):
    """Is called on rank 0."""

    def say(self, note: str) -> None: ...

    def advanced(self, job: Job, share: float) -> None: ...

    def learnt(self, job: Job, outcomes: dict[str, Outcome], reached: int, now: Point) -> None:
        """The curves are final up to the step `reached`."""

    def finished(self, job: Job, outcomes: dict[str, Outcome]) -> None: ...


class Recorder:
    def __init__(
        self,
        jobs: Sequence[Job],
        folder: RunFolder,
        test_sizes: np.ndarray,
        task: Task,
        observer: Observer,
        began: float,
        resume: bool,
    ) -> None:
        """`began` is the clock at the start of this attempt."""
        self.jobs, self.folder, self.observer = {job.name: job for job in jobs}, folder, observer
        self.checkpoints = Checkpoints(folder)
        self.progress, notes = self.checkpoints.load() if resume else (Progress(), [])
        for note in notes:
            observer.say(note)
        self.failure: RunError | None = None
        self._starts = np.concatenate([[0], np.cumsum(test_sizes)])
        outcomes = self.progress.outcomes
        for job in jobs:
            if not all(name in outcomes for name in job.outputs):
                self.progress.running.pop(job.name, None)
                for name in job.outputs:
                    curves = np.zeros(job.curve_points), np.zeros(len(job.marks))
                    blank = np.full(0 if job.members else self._starts[-1], np.nan)
                    outcomes[name] = Outcome(blank, *curves, np.zeros(0))
        for outcome in outcomes.values():
            outcome.records = widened(outcome.records, task.record_width)
            if not outcome.errors.size:
                outcome.errors = np.zeros((len(test_sizes), task.bins), np.int32)
        self.saved_at = time.perf_counter()
        self._origins = began - self.progress.seconds, self.saved_at - self.progress.training
        self._steps = {job: sum(steps.values()) for job, steps in self.steps_done().items()}
        self._spans = {
            name: [(0, step, self.jobs[name].served([n])[0]) for n, step in steps.items()]
            for name, steps in self.steps_done().items()
        }
        self._passed: dict[str, dict[int, float]] = {}
        self._ranks, self._announced = 1, set[str]()
        self._open: Counter[str] = Counter()  # by job, the assignments on ranks that are not over
        self.ended = 0

    def steps_done(self) -> dict[str, dict[int, int]]:
        """By job, of each model that had started when this attempt began."""
        done = {}
        for name, job in self.jobs.items():
            stored, running = (
                self.progress.outcomes[name].stored,
                self.progress.running.get(name, {}),
            )
            steps = running | dict.fromkeys(
                [SHARED] if job.rounds and stored else stored, job.steps
            )
            done[name] = {n: step for n, step in steps.items() if n == SHARED or not job.rounds}
        return done

    def expect(self, schedule: Schedule) -> None:
        self._ranks = schedule.ranks
        for assignment in schedule.assignments:
            self._open[assignment.job] += len(assignment.ranks)
        if schedule.stages and (idle := schedule.ranks - schedule.busy_ranks):
            self.observer.say(
                f"{idle} of the {schedule.ranks} ranks would not speed up training, and stay idle. "
                "'aclmpi plan' recommends a count."
            )
        self.announce()

    def take(self, message: Tally | Finished | Snapshot) -> None:
        if isinstance(message, Tally):
            self._add(message)
        elif not self.failure:
            with self._noting_failure():
                self._write(message)

    def newly_finished(self) -> list[Job]:
        return [j for n, j in self.jobs.items() if not self._open[n] and n not in self._announced]

    def announce(self) -> None:
        """Only when all mail is in, since a job's last tally can overtake its models."""
        for job in self.newly_finished() if not self.failure else []:
            self._announced.add(job.name)
            with self._noting_failure():
                self.observer.finished(job, {n: self.progress.outcomes[n] for n in job.outputs})

    def read_clocks(self) -> None:
        now = time.perf_counter()
        self.progress.seconds, self.progress.training = (now - at for at in self._origins)

    def commit(self) -> None:
        if not self.failure:
            with self._noting_failure():
                self.checkpoints.commit(self.progress)
        self.checkpoints.discard_draft()
        self.saved_at = time.perf_counter()

    def _write(self, message: Finished | Snapshot) -> None:
        if isinstance(message, Snapshot):
            self.checkpoints.add(message)
            return
        path = self.folder.model_path(message.output, message.number)
        stored = self.progress.outcomes[message.output].stored
        stored[message.number] = write_bytes(path, message.data)

    def _add(self, tally: Tally) -> None:
        job, outcomes = self.jobs[tally.job], self.progress.outcomes
        for name in job.outputs:
            outcomes[name].losses += tally.losses
        for phase, seconds in tally.seconds.items():
            outcomes[job.name].seconds[phase] += seconds / self._ranks
        for name, point, amount in tally.scores:
            outcomes[name].scores[point] += amount
        for name, client, records in tally.records:
            outcomes[name].records[self._starts[client] : self._starts[client + 1]] = records
        for name, client, histogram in tally.errors:
            outcomes[name].errors[client] = histogram
        for name, groups in tally.groups.items():
            outcomes[name].groups = groups
        self._open[job.name] -= tally.ended
        self.ended += tally.ended
        if tally.steps:
            self._steps[job.name] += tally.steps
            total = job.steps * (1 if job.rounds else job.weights.shape[0])
            self.observer.advanced(job, self._steps[job.name] / total)
        if tally.spans and not self.failure:
            self._show(job, tally)

    def _show(self, job: Job, tally: Tally) -> None:
        """A point of a curve is final once every rank of every model has passed it."""
        points = [*job.curve_ends[1:].tolist(), *job.marks]
        passed = self._passed.setdefault(job.name, dict.fromkeys(sorted(points), 0.0))
        for first, last, share in self._spans.pop(job.name, []) + tally.spans:
            passed |= {step: part + share for step, part in passed.items() if first < step <= last}
        reached = max(takewhile(lambda step: passed[step] > 1 - 1e-9, passed), default=0)
        weight = sum((last - first) * share for first, last, share in tally.spans)
        now = self._steps[job.name], float(np.sum(tally.losses)) / weight
        outcomes = {name: self.progress.outcomes[name] for name in job.outputs}
        with self._noting_failure():
            self.observer.learnt(job, outcomes, reached, now)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """The other ranks are still sending, so a failure waits for the next meeting."""
        try:
            yield
        except RunError as error:
            self.failure = error
