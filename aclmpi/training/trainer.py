"""The one loop: train a job's models wave by wave, score them, and store them."""

import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
from torch import nn

from aclmpi.errors import RunError
from aclmpi.results.folder import RunFolder
from aclmpi.results.scores import per_client
from aclmpi.training.bench import Bench
from aclmpi.training.checkpoints import Checkpoints, Outcome, Progress, collect
from aclmpi.training.cohort import State, state_of
from aclmpi.training.evaluation import mark
from aclmpi.training.wave import CURVE_POINTS, Job, Wave, next_wave

# How often the ranks compare notes on failures, signals and checkpoints.
POLL_SECONDS = 0.25


def evaluation_steps(steps: int, evaluations: int, local_steps: int) -> list[int]:
    """Evenly spaced, at steps where the ranks hold the same models, and ending with the last."""
    rounds = -(-steps // local_steps)
    marks = {-(-rounds * (i + 1) // evaluations) * local_steps for i in range(evaluations)}
    return sorted({min(steps, step) for step in marks})


class Trainer:
    """Every method is collective. `stop` is the list that a scheduler's signals arrive in."""

    def __init__(
        self, bench: Bench, folder: RunFolder, stop: list[int], began: float, resume: bool
    ) -> None:
        self.bench, self.world, self.folder, self.stop = bench, bench.world, folder, stop
        self.checkpoints = Checkpoints(folder, bench.world)
        self.progress, self.notes = self.checkpoints.load() if resume else (Progress(), [])
        self._origin = began - self.progress.seconds
        self._saved = time.perf_counter()

    @property
    def seconds(self) -> float:
        """Since the run began, with the kept work of earlier attempts."""
        return time.perf_counter() - self._origin

    def train(self, job: Job, advance: Callable[[float], None]) -> Outcome:
        """`advance` is told the share of the job that is done."""
        config, count = self.bench.config.train, job.weights.shape[0]
        marks = evaluation_steps(job.steps, config.evaluations, config.local_steps)
        outcome = self.outcome(job.name, job.steps, marks)
        while remaining := [model for model in range(count) if model not in outcome.stored]:
            snapshots = None
            if self.progress.method == job.name:
                snapshots = {n: self.checkpoints.snapshot(n) for n in self.progress.models}
            else:
                self.progress.method, self.progress.step = job.name, 0
                self.progress.models = next_wave(self.bench, job, remaining)
            wave = Wave(self.bench, job, self.progress.models, snapshots)
            del snapshots
            for step in self._steps(wave, outcome, marks):
                advance(
                    (len(outcome.stored) + len(self.progress.models) * step / job.steps) / count
                )
            with self.timed(outcome, "store"):
                states = ((n, state_of(wave.cohort.models[k])) for k, n in wave.owned())
                path_of = partial(self.folder.model_path, job.name)
                outcome.stored |= collect(self.world, states, path_of)
            del wave
            self.bench.reducer.release()
            self.progress.method, self.progress.models = None, []
            self.poll(0.0, (), force=len(outcome.stored) == count)
        return outcome

    def _steps(self, wave: Wave, outcome: Outcome, marks: list[int]) -> Iterator[int]:
        """Train the wave to its end, and yield the step whenever the ranks compare notes."""
        progress, steps, stride = self.progress, wave.job.steps, self.bench.config.train.local_steps
        interval = stride
        while progress.step < steps:
            first, began = progress.step, time.perf_counter()
            last = min(first + interval, next(step for step in marks if step > first))
            with self.timed(outcome, "train"):
                for step in range(first, last):
                    wave.step(step)
                wave.check(last)
            progress.step, pace = last, (time.perf_counter() - began) / (last - first)
            outcome.losses += self.world.sum(wave.losses.double().cpu().numpy())
            wave.losses.zero_()
            if last in marks:
                with self.timed(outcome, "evaluate"):
                    models, job = zip(wave.models, wave.cohort.models, strict=True), wave.job
                    self.evaluate(models, job.groups, job.label_prior, outcome, marks.index(last))
            yield last
            if last < steps:
                pace = self.poll(pace, ((n, wave.cohort.snapshot(k)) for k, n in wave.owned()))
                seconds = min(POLL_SECONDS, self.bench.config.train.checkpoint_seconds)
                interval = stride * max(1, int(min(seconds / pace, 8 * interval)) // stride)

    def poll(
        self, pace: float, snapshots: Iterable[tuple[int, State]], force: bool = False
    ) -> float:
        """Checkpoint if one is due, and stop if asked to. Returns the slowest rank's `pace`."""
        age = time.perf_counter() - self._saved
        pace, age, number = self.world.max(np.array([pace, age, max(self.stop, default=0)]))
        if force or number or age >= self.bench.config.train.checkpoint_seconds:
            self.progress.seconds = self.seconds
            self.checkpoints.save(self.progress, snapshots)
            self._saved = time.perf_counter()
        if number:
            raise RunError(
                f"Stopped by {signal.Signals(int(number)).name}, with a checkpoint in "
                f"{self.folder.path}. Repeat the command to go on (a run with --resume)."
            )
        return float(pace)

    def outcome(self, name: str, steps: int, marks: list[int]) -> Outcome:
        """The one that a checkpoint had under this name, or else an empty one."""
        hits = np.zeros(self.bench.federation.test_sizes.sum(), bool)
        fresh = Outcome(hits, np.zeros(min(CURVE_POINTS, steps)), np.zeros(len(marks)))
        return self.progress.outcomes.setdefault(name, fresh)

    def evaluate(
        self,
        models: Iterable[tuple[int, nn.Module]],
        groups: np.ndarray,
        label_prior: bool,
        outcome: Outcome,
        point: int,
    ) -> None:
        """Add the scores of these numbered models to a `point` of the outcome's curve."""
        hits = np.zeros(len(outcome.hits), np.uint8)
        for number, model in models:
            mark(self.bench, model, np.flatnonzero(groups == number), label_prior, hits)
        self.world.max(hits)
        outcome.accuracies[point] += np.nanmean(per_client(hits, self.bench.federation.test_sizes))
        if point == len(outcome.accuracies) - 1:
            outcome.hits |= hits > 0

    @contextmanager
    def timed(self, outcome: Outcome, phase: str) -> Iterator[None]:
        """`communication` is the part of `train` spent in sums, or waiting for other ranks."""
        reducer = self.bench.reducer
        began, before = time.perf_counter(), reducer.communication
        yield
        spent = {
            phase: time.perf_counter() - began,
            "communication": reducer.communication - before,
        }
        for name, seconds in spent.items():
            outcome.seconds[name] += seconds
