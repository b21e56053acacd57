"""Choosing teams. Models are independent, so a batch is split only when ranks are left over."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from aclmpi.engine.jobs import Job
from aclmpi.engine.scheduling.costs import CostModel, Costs
from aclmpi.engine.scheduling.packing import Unplaced, pack
from aclmpi.engine.scheduling.schedule import Assignment, Choice, Schedule, Stage, total_seconds
from aclmpi.engine.scheduling.workload import Workload

# Larger teams must save this much. Timings vary, and a choice that followed every small
# difference would change the rounding of the models from run to run.
MIN_GAIN = 0.1
MIN_SECONDS = 0.5
# What a rank may read beside its own clients. Reading may also take half of the training time.
BORROWED_BYTES = 2**30
BORROWED_SECONDS = 10.0
# Stands in for a time to read an example that was too short to measure.
MIN_READ_SECONDS = 1e-12

# Each job's choice, by the job's name.
Choices = dict[str, Choice]


class Scheduler:
    """Makes the schedule of a workload, or of what a checkpoint has left of it.

    `done` has, by job, the steps that a checkpoint's models have taken. Without `costs`, nothing
    may be left to choose: there is one rank, or no client can move.
    """

    def __init__(
        self,
        workload: Workload,
        costs: Costs | None,
        done: Mapping[str, Mapping[int, int]] | None = None,
    ) -> None:
        self._workload = workload
        self._done = done or {}
        self._cost_model = CostModel(workload, costs) if costs else None
        self._unplaced_by_choice: dict[tuple[str, Choice], list[Unplaced]] = {}
        self._waves = self._order_jobs()

    def schedule(self, choices: Mapping[str, Choice] | None = None) -> Schedule:
        """Return the schedule. With an earlier attempt's `choices`, its rounding is kept too."""
        if choices is not None:
            return self._arrange(dict.fromkeys(self._workload.jobs, Choice()) | dict(choices))
        pinned: set[str] = set()
        while True:
            schedule = self._arrange(self._choose(pinned))
            greedy_job = self._job_that_reads_too_much(schedule)
            if greedy_job is None:
                return schedule
            pinned.add(greedy_job)

    def _order_jobs(self) -> list[list[Job]]:
        """Return the unfinished jobs that can start at once, then those that wait for a base."""
        unfinished = [job for job in self._workload.jobs.values() if self._unplaced(job, Choice())]
        names = {job.name for job in unfinished}
        ready = [job for job in unfinished if job.base not in names]
        waiting = [job for job in unfinished if job.base in names]
        return [ready, waiting]

    def _choose(self, pinned: set[str]) -> Choices:
        """Return a choice for every job. Those in `pinned` leave their clients in place."""
        choices = {name: Choice(pinned=name in pinned) for name in self._workload.jobs}
        for jobs in self._waves:
            jobs_of_kind = Counter(type(job.kind) for job in jobs)
            for job in jobs:
                size = job.kind.first_team_size(self._workload, jobs_of_kind[type(job.kind)])
                choices[job.name] = choices[job.name]._replace(ranks=size)
            choices = self._divide_while_it_pays(jobs, choices)
        return choices

    def _divide_while_it_pays(self, jobs: list[Job], choices: Choices) -> Choices:
        """Keep dividing whatever takes longest, and return the last choices that paid."""
        ranks = self._workload.ranks
        if self._cost_model is None or ranks == 1:
            return choices
        best = choices
        best_seconds = np.inf
        while True:
            seconds = total_seconds(self._stages(jobs, choices), ranks, self._duration)
            if seconds < min((1 - MIN_GAIN) * best_seconds, best_seconds - MIN_SECONDS):
                best = choices
                best_seconds = seconds
            assignments = [each.assignment for each in self._all_unplaced(jobs, choices)]
            work = sum(self._duration(each) * each.team_size for each in assignments)
            if work / ranks >= (1 - MIN_GAIN) * best_seconds:
                return best  # even a perfect spread would save too little
            divided = self._divide_longest(assignments, choices)
            if divided is None:
                return best
            choices = divided

    def _divide_longest(self, assignments: list[Assignment], choices: Choices) -> Choices | None:
        """Return the choices with the longest assignment divided, or None if it cannot be."""
        workload = self._workload
        free = [each for each in assignments if not each.pinned]
        divisible = [each for each in free if workload.kind_of(each).divisible]
        if not divisible:
            return None
        longest = max(divisible, key=self._duration)
        of_same_job = [each for each in divisible if each.job == longest.job]
        kind = workload.kind_of(longest)
        choice = kind.divide(workload, longest, choices[longest.job], len(of_same_job))
        if choice is None:
            return None
        return choices | {longest.job: choice}

    def _arrange(self, choices: Choices) -> Schedule:
        """Return the schedule that follows from a choice for every job."""
        stages = []
        for jobs in self._waves:
            stages += self._stages(jobs, choices)
        effort = {name: self._client_effort(job) for name, job in self._workload.jobs.items()}
        return Schedule(ranks=self._workload.ranks, stages=stages, choices=choices, effort=effort)

    def _stages(self, jobs: list[Job], choices: Choices) -> list[Stage]:
        return pack(self._all_unplaced(jobs, choices), self._workload.ranks, self._duration)

    def _all_unplaced(self, jobs: list[Job], choices: Choices) -> list[Unplaced]:
        return [each for job in jobs for each in self._unplaced(job, choices[job.name])]

    def _unplaced(self, job: Job, choice: Choice) -> list[Unplaced]:
        key = (job.name, choice)
        if key not in self._unplaced_by_choice:
            self._unplaced_by_choice[key] = list(self._split(job, choice))
        return self._unplaced_by_choice[key]

    def _split(self, job: Job, choice: Choice) -> Iterator[Unplaced]:
        """Yield what is left of a job. Models step together only if they are at the same step."""
        done = self._done.get(job.name, {})
        any_ranks = tuple(range(min(choice.ranks, self._workload.ranks)))
        stride = job.kind.handover_stride(job)
        for bundle in job.kind.bundles(job, self._workload, choice):
            steps_reached = {done.get(model, 0) for model in bundle.models}
            for step in sorted(steps_reached - {job.steps}):
                assignment = Assignment(
                    job=job.name,
                    models=tuple(model for model in bundle.models if done.get(model, 0) == step),
                    ranks=bundle.pinned_team or any_ranks,
                    first=step,
                    last=job.steps,
                    pinned=bundle.pinned_team is not None,
                )
                yield Unplaced(assignment=assignment, home=bundle.home, stride=stride)

    def _duration(self, assignment: Assignment) -> float:
        if self._cost_model is None:
            return 1.0
        return self._cost_model.seconds(assignment)

    def _client_effort(self, job: Job) -> np.ndarray:
        if self._cost_model is None:
            return self._workload.sizes
        return job.kind.client_effort(job, self._cost_model)

    def _job_that_reads_too_much(self, schedule: Schedule) -> str | None:
        """If some rank would read too many clients, return the job for which it reads most."""
        if self._cost_model is None:
            return None
        workload = self._workload
        allowed_seconds = max(BORROWED_SECONDS, schedule.seconds(self._duration) / 2)
        read_seconds = self._cost_model.costs.read or MIN_READ_SECONDS
        allowed = min(BORROWED_BYTES / workload.example_bytes, allowed_seconds / read_seconds)
        borrowed = workload.examples(workload.borrowed(schedule))
        if borrowed.max() <= allowed:
            return None
        busiest_rank = borrowed.argmax()

        def examples_read(job: str) -> float:
            return float(workload.examples(workload.borrowed(schedule, job)[busiest_rank]))

        return max(workload.jobs, key=examples_read)
