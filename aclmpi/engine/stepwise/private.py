"""Training under `privacy.unit: example`, in which only the vault sees the examples.

In each round, every client gives a noisy sum of the clipped gradients of all its examples. A
round that an earlier attempt released, and that no checkpoint has, is passed over.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.config import ModelConfig
from aclmpi.distributed.teams import Ranks, Team
from aclmpi.engine.architectures import Architectures
from aclmpi.engine.data import ClientData
from aclmpi.engine.jobs import Job, Output
from aclmpi.engine.kind import SHARED, Demands, ModelFile, WorkContext, WorkKind
from aclmpi.engine.scheduling.costs import BYTES_PER_WEIGHT, CostModel
from aclmpi.engine.scheduling.schedule import Assignment
from aclmpi.engine.scheduling.workload import Workload
from aclmpi.engine.trainer.optimisers import AdamW, Optimiser
from aclmpi.engine.trainer.rates import level_then_falling_rate
from aclmpi.engine.trainer.trainer import Trainer
from aclmpi.models.intercepts import WithIntercepts
from aclmpi.models.state import State, host_copy, parameter_count, trainable
from aclmpi.privacy import budget, residuals
from aclmpi.privacy.clipping import Factors, PerExample
from aclmpi.privacy.descent import LinearDescent, clipping_bound
from aclmpi.privacy.scaling import usual_length

# The values of inputs in one pass. A convolution's activations leave room for fewer.
PASS_VALUES = {"cpu": 2**19, "cuda": 2**24}
DEEP_PASS_DIVISOR = 4
# The values of per-example gradients in one pass, where those must be formed.
FORMED_VALUES = 2**24
# For a network. A linear model has a bound and an optimiser of its own.
NETWORK_BOUND = 1.0
NETWORK_MOMENTUM = 0.9
COPIES_HELD = 4  # weights, gradients, and two buffers of the optimiser


class PrivateSteps(WorkKind):
    """All of a plan's models step together on all ranks, by gradients that the vault releases."""

    step_name = "round"
    reports_loss = False
    stays_with_owners = True

    def create_work(self, job: Job, context: WorkContext) -> "PrivateStepsWork":
        workload = context.workload
        return PrivateStepsWork(
            job,
            architectures=workload.architectures,
            data=context.data,
            team=context.team,
            has_plugged_loss=bool(workload.config.train.loss),
        )

    def owning_ranks(self, job: Job, model: int, workload: Workload) -> Ranks:
        """Return all ranks, since each keeps the ledger, and rank 0 writes it."""
        return tuple(range(workload.ranks))

    def step_seconds(self, assignment: Assignment, cost_model: CostModel) -> float:
        passes = cost_model.costs.architectures[0].passes
        return float(passes(self._examples_a_step(assignment, cost_model).max()))

    def model_bytes(self, assignment: Assignment, cost_model: CostModel) -> int:
        models = cost_model.workload.jobs[assignment.job].model_count
        return BYTES_PER_WEIGHT * cost_model.parameter_counts[0] * models

    def demands(self, assignment: Assignment, cost_model: CostModel) -> Demands:
        workload = cost_model.workload
        size = BYTES_PER_WEIGHT * cost_model.parameter_counts[0]
        senders = [workload.owners[users[0]] for users in workload.jobs[assignment.job].users]
        memory = COPIES_HELD * self.model_bytes(assignment, cost_model)
        return Demands(
            examples=self._examples_a_step(assignment, cost_model) * assignment.steps,
            memory_bytes=np.full(assignment.team_size, memory),
            files=[ModelFile(sender=sender, size=size) for sender in senders],
        )

    def result_fields(self, job: Job) -> dict[str, Any]:
        return {"rounds": job.steps}

    def _examples_a_step(self, assignment: Assignment, cost_model: CostModel) -> np.ndarray:
        """Return each rank's examples, counted once for every model that their client feeds."""
        workload = cost_model.workload
        feeders = workload.jobs[assignment.job].weights.indices
        return np.bincount(workload.owners[feeders], workload.sizes[feeders], workload.ranks)


class PrivateStepsWork:
    """All of a job's models, which are alike on every rank. Each is a row of `weights`."""

    examples = 0  # the vault counts none

    def __init__(
        self,
        job: Job,
        *,
        architectures: Architectures,
        data: ClientData,
        team: Team,
        has_plugged_loss: bool,
    ) -> None:
        assert data.vault
        self.job = job
        self.clients = np.flatnonzero(data.federation.owners == team.world.rank)
        self._data = data
        self._vault = data.vault
        self._team = team
        template = architectures.templates[0]
        self._scored_model = copy.deepcopy(template)  # never sees a training example
        self._weights = _flatten(template).repeat(job.model_count, 1)
        self._intercepts = torch.zeros((len(job.groups), data.task.width), device=data.device)
        self._mean_error = torch.tensor([residuals.USUAL_ERROR])

        optimiser, bound = self._choose_optimiser(architectures)
        keeps_examples_apart = architectures.built_in and not has_plugged_loss
        self._per_example = PerExample(template, self._losses, keeps_examples_apart)
        gradients = _NoisyGradients(
            job,
            data,
            weights=self._weights,
            per_example=self._per_example,
            bound=bound,
            pass_size=_pass_size(self._per_example, architectures.configs[0], data),
        )
        self._trainer = Trainer(
            parameters=[self._weights],
            gradients=[gradients.buffer],
            batches=_WholeVault(),
            gradient_source=gradients,
            optimiser=optimiser,
            rate=partial(level_then_falling_rate, lr=job.lr, steps=job.steps),
        )

    def step(self, step: int) -> None:
        self._trainer.step(step)
        if step + 1 == self.job.steps:
            self._release_residuals()

    def settle(self, done: int) -> np.ndarray:
        return np.zeros(self.job.curve_points)

    def outputs(self) -> list[Output]:
        errors = self._data.task.normal_histogram(float(self._mean_error))
        return [Output(groups=self.job.groups, model_of=self._model_of, noisy_errors=errors)]

    def snapshots(self) -> Iterator[tuple[int, State]]:
        if self._team.world.is_root:
            yield SHARED, {name: host_copy(tensor) for name, tensor in self._state().items()}

    def restore(self, snapshots: Mapping[int, State]) -> None:
        for name, tensor in self._state().items():
            tensor.copy_(snapshots[SHARED][name])

    def model_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._state().values())

    def _choose_optimiser(self, architectures: Architectures) -> tuple[Optimiser, float]:
        """Return the optimiser and the clipping bound. A linear model is set to start from 0."""
        model = architectures.configs[0]
        is_linear = model.name == "mlp" and not model.hidden
        if not is_linear:
            return AdamW([self._weights], NETWORK_MOMENTUM), NETWORK_BOUND
        job = self.job
        tuning = self._data.task.private_tuning
        noise = self._vault.deviations(budget.gradients_of(job.name), job.weights)
        bound = clipping_bound(
            example_length=usual_length(self._data.federation.encoding),
            noise=noise,
            numbers=self._weights.shape[1] * job.steps,
            tuning=tuning,
        )
        self._weights.zero_()
        descent = LinearDescent(self._weights, noise=bound * noise, steps=job.steps, tuning=tuning)
        return descent, bound

    def _losses(self, outputs: Tensor, targets: Tensor, offsets: Tensor) -> Tensor:
        return self._data.loss(outputs + offsets, targets)

    def _release_residuals(self) -> None:
        """Spend any shares of the budget for the clients' intercepts and the mean error."""
        vault = self._vault
        task = self._data.task
        intercepts_release = budget.intercepts_of(self.job.name)
        if intercepts_release in vault.ledger:
            intercepts = residuals.intercepts(vault, intercepts_release, self._predict, task)
            self._intercepts[:, 0] = intercepts
        errors_release = budget.errors_of(self.job.name)
        if errors_release in vault.ledger:
            self._mean_error[0] = residuals.mean_error(vault, errors_release, self._predict, task)

    @torch.no_grad()
    def _predict(self, x: Tensor, y: Tensor, clients: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs and the encoded targets of some of the vault's examples.

        Each example goes through its model by itself, unless a batch is known to be harmless.
        """
        outputs = self._intercepts[clients]
        groups = self._data.on_device(self.job.groups)[clients]
        model = self._per_example.model.eval()
        for group in groups.unique().tolist():
            _load(model, self._weights[group])
            inputs = self._data.prepare(x[groups == group])
            batches = [inputs] if self._per_example.closed_form else inputs.split(1)
            outputs[groups == group] += torch.cat([model(batch) for batch in batches])
        return outputs, self._data.encode_targets(y)

    def _model_of(self, client: int) -> nn.Module:
        groups = self.job.groups
        _load(self._scored_model, self._weights[groups[client]])
        if budget.intercepts_of(self.job.name) not in self._vault.ledger:
            return self._scored_model
        members = groups == groups[client]
        return WithIntercepts.among(self._scored_model, self._intercepts, members)

    def _state(self) -> State:
        """Return the tensors that a checkpoint holds, under their names in it."""
        state = {
            "vector": self._weights,
            "intercepts": self._intercepts,
            "spread": self._mean_error,
        }
        for name, (whole,) in self._trainer.optimiser.state.items():
            state[name] = whole
        return state


class _WholeVault:
    """The batch source of a step that takes every example, and is shown none."""

    def at(self, step: int) -> None:
        return None


class _NoisyGradients:
    """The gradient source that asks the vault, which clips, adds noise and sums over the ranks."""

    def __init__(
        self,
        job: Job,
        data: ClientData,
        *,
        weights: Tensor,
        per_example: PerExample,
        bound: float,
        pass_size: int,
    ) -> None:
        self._job = job
        self._data = data
        self._weights = weights
        self._per_example = per_example
        self._bound = bound
        self._pass_size = pass_size
        self._offsets = data.on_device(data.task.offsets(data.federation.label_counts))
        if not job.label_prior:
            self._offsets = torch.zeros_like(self._offsets)
        self.buffer = torch.zeros_like(weights)

    def form_gradients(self, batch: None, step: int) -> Tensor | None:
        """Fill `buffer`. The losses are returned as 0, since none is released."""
        assert self._data.vault
        release = budget.gradients_of(self._job.name)
        shape = (self._weights.shape[1], self._pass_size)
        noisy = self._data.vault.noisy_gradients(
            release, step, self._job.weights, self._select_model, shape, self._bound
        )
        if noisy is None:
            return None
        self.buffer.copy_(noisy)
        return torch.zeros(len(noisy))

    def _select_model(self, model: int) -> Callable[[Tensor, Tensor, Tensor], Factors]:
        """Load a model, and return the function that gives its examples' gradients."""
        _load(self._per_example.model, self._weights[model])
        return self._example_gradients

    def _example_gradients(self, x: Tensor, y: Tensor, clients: Tensor) -> Factors:
        data = self._data
        return self._per_example(data.prepare(x), data.encode_targets(y), self._offsets[clients])


def _pass_size(per_example: PerExample, model: ModelConfig, data: ClientData) -> int:
    """Return the number of examples whose gradients are formed at a time."""
    examples = PASS_VALUES[data.device.type] // math.prod(data.federation.encoding.shape)
    if not per_example.closed_form:
        examples = min(examples, FORMED_VALUES // parameter_count(per_example.model))
    if model.name != "mlp":
        examples //= DEEP_PASS_DIVISOR
    return max(examples, 1)


def _flatten(model: nn.Module) -> Tensor:
    """Return a model's trained parameters in one vector, in the order of per-example gradients."""
    return torch.cat([parameter.detach().flatten() for parameter in trainable(model).values()])


@torch.no_grad()
def _load(model: nn.Module, vector: Tensor) -> None:
    """Give a model the parameters of a vector such as `_flatten` returns."""
    parameters = list(trainable(model).values())
    parts = vector.split([parameter.numel() for parameter in parameters])
    for parameter, values in zip(parameters, parts, strict=True):
        parameter.copy_(values.view(parameter.shape))
