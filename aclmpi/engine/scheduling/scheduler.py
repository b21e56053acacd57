"""Choosing teams. Models are independent, so a batch is split only when ranks are left over."""

from collections.abc import Iterator, Mapping

import numpy as np

from aclmpi.distributed.teams import Ranks
from aclmpi.engine.jobs import SHARED, Job
from aclmpi.engine.rounds.sampling import ClientSampler
from aclmpi.engine.scheduling.costs import Costs, Timer
from aclmpi.engine.scheduling.packing import Unit, pack
from aclmpi.engine.scheduling.schedule import Assignment, Choice, Schedule, Stage
from aclmpi.engine.scheduling.workload import Workload

# Larger teams must save this much. Timings vary, and a choice that followed every small
# difference would change the rounding of the models from run to run.
MIN_GAIN = 0.1
MIN_SECONDS = 0.5
# What a rank may read beside its own clients. Reading may also take half of the training time.
BORROWED_BYTES = 2**30
BORROWED_SECONDS = 10.0


class Scheduler:
    """`done` has, by job, the steps that a checkpoint's models have taken. Without `costs`,
    nothing may be left to choose: there is one rank, or no client can move."""

    def __init__(
        self,
        workload: Workload,
        costs: Costs | None,
        done: Mapping[str, Mapping[int, int]] | None = None,
    ) -> None:
        self.workload, self.ranks, self.done = workload, workload.ranks, done or {}
        self.timer = Timer(workload, costs) if costs else None
        self._units: dict[tuple[str, Choice], list[Unit]] = {}
        jobs = [job for job in workload.jobs.values() if self.units(job, Choice())]
        waiting = [job for job in jobs if job.base in {other.name for other in jobs}]
        self.levels = [[job for job in jobs if all(job is not other for other in waiting)], waiting]

    def schedule(self, choices: Mapping[str, Choice] | None = None) -> Schedule:
        """With the `choices` of an earlier attempt, the models come out as they would have."""
        if choices is not None:
            return self._arranged(dict(choices))
        pinned: set[str] = set()
        while True:
            found = {name: Choice(pinned=name in pinned) for name in self.workload.jobs}
            for jobs in self.levels:
                found |= self._chosen(jobs, found | self._round_teams(jobs, found))
            if (job := self._greediest(schedule := self._arranged(found))) is None:
                return schedule
            pinned.add(job)

    def units(self, job: Job, choice: Choice) -> list[Unit]:
        if (job.name, choice) not in self._units:
            self._units[job.name, choice] = list(self._split(job, choice))
        return self._units[job.name, choice]

    def _split(self, job: Job, choice: Choice) -> Iterator[Unit]:
        workload, done = self.workload, self.done.get(job.name, {})
        for models, team, home in self._stacks(job, choice):
            for step in sorted({done.get(model, 0) for model in models} - {job.steps}):
                own = tuple(model for model in models if done.get(model, 0) == step)
                ranks = team or tuple(range(min(choice.ranks, workload.ranks)))
                assignment = Assignment(job.name, own, ranks, step, job.steps, team is not None)
                yield Unit(assignment, home, None if job.rounds else job.stride)

    def _stacks(self, job: Job, choice: Choice) -> Iterator[tuple[list[int], Ranks | None, int]]:
        """Models that step together, their team if they are pinned, and a rank with their data."""
        workload, architectures = self.workload, self.workload.architectures
        may_pin = self.ranks > 1 and (choice.pinned or not workload.movable.all())

        def team(model: int) -> Ranks | None:
            stays = may_pin and (
                choice.pinned or not workload.movable[workload.involved(job.name, model)].all()
            )
            return workload.pinned_team(job.name, model) if stays else None

        if job.rounds:
            yield [SHARED], team(SHARED), 0
            return
        homes = np.array(
            [workload.owners[u[0]] if len(u) else m % self.ranks for m, u in enumerate(job.users)]
        )
        alike: dict[tuple[Ranks | None, int], list[int]] = {}
        for model in np.argsort(homes, kind="stable").tolist():
            alike.setdefault((team(model), workload.architecture(job.name, model)), []).append(
                model
            )
        for (ranks, architecture), models in alike.items():
            # A pinned team takes many models at a time, which evens out its members' parts.
            shared = ranks is not None and len(ranks) > 1
            room = (architectures.capacity if shared else architectures.stack_size)(architecture)
            count = max(-(-len(models) // room), 1 if ranks else choice.stacks)
            if not shared and len(models) <= 2 * count:
                count = len(models)
            for part in np.array_split(models, count):
                yield part.tolist(), ranks, int(homes[part[0]])

    def _round_teams(self, jobs: list[Job], choices: dict[str, Choice]) -> dict[str, Choice]:
        """The team size that gets through most rounds, with the methods side by side."""
        config, names = self.workload.config, [job.name for job in jobs if job.rounds]
        drawn = ClientSampler.count_of(len(self.workload.sizes), config.fed.share)
        size = min(
            range(min(self.ranks, drawn), 0, -1),
            key=lambda size: -(-len(names) // (self.ranks // size)) * -(-drawn // size),
        )
        return {name: choices[name]._replace(ranks=size) for name in names}

    def _chosen(self, jobs: list[Job], choices: dict[str, Choice]) -> dict[str, Choice]:
        """Keep dividing whatever takes longest, and stop at the last division that paid."""
        best, least = choices, np.inf
        while self.timer and self.ranks > 1:
            units = [unit.assignment for job in jobs for unit in self.units(job, choices[job.name])]
            stages = self._stages(jobs, choices)
            seconds = sum(stage.ends(self.ranks, self._duration).max() for stage in stages)
            if seconds < min((1 - MIN_GAIN) * least, least - MIN_SECONDS):
                best, least = choices, seconds
            work = sum(self._duration(unit) * len(unit.ranks) for unit in units)
            free = [unit for unit in units if not unit.pinned and unit.models != (SHARED,)]
            if not free or work / self.ranks >= (1 - MIN_GAIN) * least:
                break
            longest = max(free, key=self._duration)
            count = sum(unit.job == longest.job for unit in free)
            if (choice := self._divided(longest, choices[longest.job], count)) is None:
                break
            choices = choices | {longest.job: choice}
        return {job.name: best[job.name] for job in jobs}

    def _divided(self, unit: Assignment, choice: Choice, count: int) -> Choice | None:
        if len(unit.models) > 1:
            return choice._replace(stacks=2 * max(count, choice.stacks))
        size = choice.ranks + 2 ** max(0, choice.ranks.bit_length() - 2)  # 1, 2, 3, 4, 6, 8, 12
        if choice.ranks < self.ranks // count:
            size = min(size, self.ranks // count)
        batch = self.workload.settings(unit.job).batch
        fits = size <= min(self.ranks, batch, 2 * self.ranks // count)
        return choice._replace(ranks=size) if fits else None

    def _duration(self, assignment: Assignment) -> float:
        return self.timer.seconds(assignment) if self.timer else 1.0

    def _stages(self, jobs: list[Job], choices: dict[str, Choice]) -> list[Stage]:
        units = [unit for job in jobs for unit in self.units(job, choices[job.name])]
        return pack(units, self.ranks, self._duration)

    def _arranged(self, choices: dict[str, Choice]) -> Schedule:
        stages = [stage for jobs in self.levels for stage in self._stages(jobs, choices)]
        effort = {
            name: self.timer.effort(job) if self.timer else self.workload.sizes
            for name, job in self.workload.jobs.items()
            if job.rounds
        }
        return Schedule(self.ranks, stages, choices, effort)

    def _greediest(self, schedule: Schedule) -> str | None:
        """If some rank would read too much, the job for which it reads most."""
        workload = self.workload
        if not self.timer:
            return None
        seconds = max(BORROWED_SECONDS, schedule.seconds(self._duration) / 2)
        most = min(
            BORROWED_BYTES / workload.example_bytes, seconds / (self.timer.costs.read or 1e-12)
        )
        borrowed = workload.examples(workload.borrowed(schedule))
        if borrowed.max() <= most:
            return None
        return max(
            workload.jobs,
            key=lambda job: workload.examples(workload.borrowed(schedule, job)[borrowed.argmax()]),
        )
