"""The kind of work in which a team plays the rounds of a round method."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from aclmpi.config import Config
from aclmpi.distributed.teams import Ranks
from aclmpi.engine.arithmetic import ceil_div
from aclmpi.engine.jobs import Job, Work
from aclmpi.engine.kind import SHARED, Demands, ModelFile, WorkContext, WorkKind
from aclmpi.engine.rounds.sampling import ClientSampler, Hosting
from aclmpi.engine.rounds.work import RoundMethod
from aclmpi.engine.scheduling.costs import BYTES_PER_WEIGHT, CostModel, Curve
from aclmpi.engine.scheduling.probe import Probe
from aclmpi.engine.scheduling.schedule import Assignment
from aclmpi.engine.scheduling.workload import Workload
from aclmpi.models.scopes import Scopes

# So many rounds are drawn to estimate the time of a round, and each rank's examples.
ROUNDS_FOR_TIME = 8
ROUNDS_FOR_EXAMPLES = 100
TIMED_BATCHES = 8
# A model in training has its weights, their gradients and their momentum.
COPIES_IN_TRAINING = 3


class Rounds(WorkKind):
    """A sample of the clients trains in each round, and a server combines what they return."""

    step_name = "round"
    reports_groups = True

    def __init__(self, method: type[RoundMethod]) -> None:
        self.method = method
        self.extra_outputs = method.also_yields

    # Training

    def create_work(self, job: Job, context: WorkContext) -> Work:
        workload = context.workload
        hosting = _hosting(workload, context.assignment, context.effort)
        return self.method(
            job, workload.architectures, context.data, context.team, workload.config, hosting
        )

    def snapshot_receivers(
        self, workload: Workload, assignment: Assignment, numbers: Collection[int]
    ) -> dict[int, Ranks]:
        """Send the server's state to the whole team, and each client's to its home."""
        homes = _hosting(workload, assignment, workload.sizes).homes
        receivers = {SHARED: assignment.ranks}
        for client in set(numbers) - {SHARED}:
            receivers[client] = (assignment.ranks[homes[client]],)
        return receivers

    # Dividing it over the ranks

    def first_team_size(self, workload: Workload, jobs: int) -> int:
        """Return the largest of the team sizes that get `jobs` methods through a round soonest."""
        drawn = ClientSampler.count_of(len(workload.sizes), workload.config.fed.share)

        def turns(size: int) -> int:
            side_by_side = workload.ranks // size
            return ceil_div(jobs, side_by_side) * ceil_div(drawn, size)

        largest = min(workload.ranks, drawn)
        return min(range(largest, 0, -1), key=turns)

    def client_effort(self, job: Job, cost_model: CostModel) -> np.ndarray:
        """Return each client's relative time. With one architecture, no timing has a say."""
        workload = cost_model.workload
        seconds = np.array([float(curve(1)) for curve in cost_model.costs.jobs[job.name]])
        relative = seconds / seconds[0]
        return workload.sizes * relative[workload.architectures.of_client]

    # What it costs

    def measure(self, job: Job, probe: Probe) -> list[Curve]:
        """Return, for each architecture, the seconds by the clients that train side by side.

        They are those of one batch in each of a round's epochs.
        """
        architectures = range(len(probe.workload.architectures.configs))
        return [self._measure_architecture(job, probe, each) for each in architectures]

    def step_seconds(self, assignment: Assignment, cost_model: CostModel) -> float:
        job = cost_model.workload.jobs[assignment.job]
        whole_job = assignment._replace(first=0, last=job.steps)
        slowest = []
        for by_rank in self._sample_rounds(whole_job, cost_model, ROUNDS_FOR_TIME):
            slowest.append(max(self._rank_seconds(job, own, cost_model) for own in by_rank))
        return float(np.mean(slowest))

    def other_seconds(self, assignment: Assignment, cost_model: CostModel) -> float:
        workload = cost_model.workload
        by_architecture = np.array([costs.score for costs in cost_model.costs.architectures])
        scoring = float(workload.test_sizes @ by_architecture[workload.architectures.of_client])
        scorings = cost_model.evaluations(assignment) * len(workload.jobs[assignment.job].outputs)
        return scorings * scoring / assignment.team_size

    def model_bytes(self, assignment: Assignment, cost_model: CostModel) -> int:
        return (
            BYTES_PER_WEIGHT
            * cost_model.parameter_counts[0]
            * self.method.shared_models(cost_model.workload.config)
        )

    def demands(self, assignment: Assignment, cost_model: CostModel) -> Demands:
        workload = cost_model.workload
        parameter_counts = np.array(cost_model.parameter_counts)
        model_sizes = BYTES_PER_WEIGHT * parameter_counts[workload.architectures.of_client]
        homes = _hosting(workload, assignment, workload.sizes).homes
        own_bytes = self._own_bytes(workload)

        kept_bytes = model_sizes if self.method.keeps_models else np.full(len(homes), own_bytes)
        server_bytes = 2 * self.model_bytes(assignment, cost_model)  # its models, and their sums
        memory = np.bincount(homes, kept_bytes, assignment.team_size)
        memory += server_bytes + _training_bytes(assignment, cost_model)

        client_files = [
            ModelFile(sender=home, size=size) for home, size in zip(homes, model_sizes, strict=True)
        ]
        files = []
        if not own_bytes:  # otherwise a global model is not whole, and is not stored
            files += [client_files[0]] * self.method.shared_models(workload.config)
        if own_bytes or self.method.keeps_models:
            files += client_files
        examples = self._examples_trained(assignment, cost_model)
        return Demands(examples=examples, memory_bytes=memory, files=files)

    # What users are told

    def result_fields(self, job: Job) -> dict[str, Any]:
        return {"rounds": job.steps}

    def closing_notes(self, job: Job, config: Config, sizes: np.ndarray) -> list[str]:
        absent = ClientSampler(sizes, config.fed.share, config.seed).never_drawn(job.steps)
        if not absent:
            return []
        return [f"{job.name}: {absent:,} clients were in no round. Raise fed.rounds or fed.share."]

    def _own_bytes(self, workload: Workload) -> int:
        """Return the size of the parameters that each client keeps to itself."""
        template = workload.architectures.templates[0]
        columns = Scopes(template).columns(self.method.own_places(template))
        return BYTES_PER_WEIGHT * len(columns)

    def _examples_trained(self, assignment: Assignment, cost_model: CostModel) -> np.ndarray:
        workload = cost_model.workload
        by_round = []
        for by_rank in self._sample_rounds(assignment, cost_model, ROUNDS_FOR_EXAMPLES):
            by_round.append([workload.sizes[clients].sum() for clients in by_rank])
        return np.mean(by_round, 0) * assignment.steps * self.method.epochs(workload.config)

    def _sample_rounds(
        self, assignment: Assignment, cost_model: CostModel, count: int
    ) -> list[list[np.ndarray]]:
        """Return the clients of each rank of the team, in an assignment's first `count` rounds."""
        workload = cost_model.workload
        sampler = ClientSampler(workload.sizes, workload.config.fed.share, workload.config.seed)
        effort = self.client_effort(workload.jobs[assignment.job], cost_model)
        hosting = _hosting(workload, assignment, effort)
        rounds = []
        for number in range(assignment.first, min(assignment.first + count, assignment.last)):
            drawn = sampler.draw(number)
            places = hosting.places(drawn)
            rounds.append([drawn[places == place] for place in range(assignment.team_size)])
        return rounds

    def _rank_seconds(self, job: Job, clients: np.ndarray, cost_model: CostModel) -> float:
        """Return the time that one rank takes for its `clients` in a round."""
        workload = cost_model.workload
        seconds = 0.0
        for architecture, curve in enumerate(cost_model.costs.jobs[job.name]):
            own = clients[workload.architectures.of_client[clients] == architecture]
            if len(own) == 0:
                continue
            sizes = np.sort(workload.sizes[own])[::-1]
            stack_size = int(curve.sizes[-1])
            for first in range(0, len(sizes), stack_size):
                together = sizes[first : first + stack_size]
                batches = ceil_div(together.max(), workload.config.fed.batch)
                seconds += batches * float(curve(len(together)))
            scored = self.method.scored_examples(workload.config, sizes)
            seconds += scored * cost_model.costs.architectures[architecture].score
        return seconds

    def _measure_architecture(self, job: Job, probe: Probe, architecture: int) -> Curve:
        """Rounds of one short epoch in each phase, as if no other client had examples."""
        workload, config = probe.workload, probe.workload.config
        sizes, batch = np.zeros_like(workload.sizes), config.fed.batch
        sizes[probe.client] = min(workload.sizes[probe.client], TIMED_BATCHES * batch)
        of_client = np.full(len(sizes), architecture)
        architectures = replace(workload.architectures, of_client=of_client)
        hosting = Hosting(sizes, 1, None, sizes)
        method = self.method(job, architectures, probe.data, probe.alone, config, hosting)
        objective = method.begin(1, np.array([probe.client]), [probe.client])
        counts = sorted({1, method.trainer(probe.client).seats})
        total = torch.zeros_like(method.start(probe.client))

        def train(count: int, place: int) -> None:
            brief = objective._replace(phases=[objective.phases[place]._replace(epochs=1)])
            for _, _, vector in method.trained([probe.client] * count, brief, 1):
                total.add_(vector)

        phases = list(enumerate(objective.phases))
        timings = probe.time_calls(
            {(n, i): partial(train, n, i) for n in counts for i, _ in phases}
        )
        took = [sum(p.epochs * probe.typical(timings[n, i]) for i, p in phases) for n in counts]
        return Curve(np.array(counts), np.array(took) / -(-sizes[probe.client] // batch))


class PrivateRounds(Rounds):
    """Rounds under privacy."""

    reports_loss = False

    def owning_ranks(self, job: Job, model: int, workload: Workload) -> Ranks:
        """Return all ranks, since each keeps the ledger, and rank 0 writes it."""
        return tuple(range(workload.ranks))

    def closing_notes(self, job: Job, config: Config, sizes: np.ndarray) -> list[str]:
        return []


def _hosting(workload: Workload, assignment: Assignment, effort: np.ndarray) -> Hosting:
    return Hosting(workload.sizes, assignment.team_size, workload.holders(assignment), effort)


def _training_bytes(assignment: Assignment, cost_model: CostModel) -> float:
    """Return the size of the models on which a rank trains its clients."""
    weights = 0.0
    for architecture, curve in enumerate(cost_model.costs.jobs[assignment.job]):
        stack_size = curve.sizes[-1]
        weights += stack_size * cost_model.parameter_counts[architecture]
    return COPIES_IN_TRAINING * BYTES_PER_WEIGHT * weights
