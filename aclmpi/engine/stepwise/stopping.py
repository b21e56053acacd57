"""Early stopping: a model ends as it was when its loss on held-out examples was lowest."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.distributed.world import World
from aclmpi.engine.data import ClientData
from aclmpi.engine.jobs import Job
from aclmpi.engine.trainer.buffers import saved_buffers
from aclmpi.engine.trainer.stacks import ModelStack
from aclmpi.models.inference import in_batches
from aclmpi.models.state import State

CHECKS = 60
# A smaller fall of the loss may be rounding, which differs with the number of ranks.
MIN_FALL = 1e-5
MAX_MEMORY = 0.99  # of the moving average


class Stopping:
    """For the models of a stack. `clients` has, for each, the feeders that this rank checks."""

    def __init__(
        self,
        job: Job,
        models: Sequence[int],
        clients: Sequence[np.ndarray],
        stack: ModelStack,
        data: ClientData,
        world: World,
        averages: bool,
    ) -> None:
        self.job, self.stack, self.data, self.world = job, stack, data, world
        self.every = -(-job.steps // (CHECKS * job.stride)) * job.stride
        self._held = [self._held_out(*each) for each in zip(models, clients, strict=True)]
        self._buffers = [saved_buffers(model) for model in stack.models]
        self.best = stack.parameters.clone()
        self.best_buffers = [[buffer.clone() for buffer in own] for own in self._buffers]
        self.average = stack.parameters.clone() if averages else None
        # For each model: its lowest held-out loss, the checks since, and its last training loss.
        self.marks = np.array([[np.inf, 0, 0]] * len(models))
        self._stopped = torch.zeros(len(models), dtype=torch.bool, device=data.device)
        self._last = torch.zeros(len(models), device=data.device)

    @property
    def stopped(self) -> np.ndarray:
        return self.marks[:, 1] >= self.job.patience

    def shown(self, losses: Tensor | None) -> Tensor:
        """For the loss curve, on which a model that has stopped stays level."""
        return self._last if losses is None else torch.where(self._stopped, self._last, losses)

    def after(self, step: int, losses: Tensor) -> None:
        """Collective in the team. `losses` has this rank's part of the step's."""
        if self.average is not None:
            self.average.lerp_(self.stack.parameters, 1 - min(MAX_MEMORY, (1 + step) / (10 + step)))
        last = step + 1 == self.job.steps
        if last or (step + 1) % self.every == 0:
            self._check(losses)
        if last or self.stopped.any():
            self._go_back(self.stopped | last)

    def state(self, k: int) -> State:
        parts = {"best": self.best[k], "marks": torch.from_numpy(self.marks[k])}
        parts |= {f"buffer {i}": buffer for i, buffer in enumerate(self.best_buffers[k])}
        parts |= {} if self.average is None else {"average": self.average[k]}
        return {f"stopping/{name}": part for name, part in parts.items()}

    def restore(self, snapshots: Sequence[State]) -> None:
        for k, snapshot in enumerate(snapshots):
            for name, part in self.state(k).items():
                part.copy_(snapshot[name])
        self._note()

    def _held_out(self, model: int, clients: np.ndarray) -> tuple[Tensor, Tensor]:
        """Rows and their weights. Each stands for the client's examples that it trains on."""
        support, alpha = self.job.feeders(model)
        rows, counts = self.data.held_rows(clients, self.job.held_by(model))
        each = (alpha / self.data.federation.sizes[support])[np.isin(support, clients)]
        return self.data.on_device(rows), self.data.on_device(np.repeat(each, counts))

    def _check(self, losses: Tensor) -> None:
        active, sums = np.flatnonzero(~self.stopped), np.zeros((3, len(self.marks)))
        sums[2] = losses.cpu().numpy()
        with self._averaged():
            for k in active:
                model, (rows, weights) = self.stack.models[k], self._held[k]
                if len(rows):
                    values = self.data.train.x[0].numel()
                    found = in_batches(model, rows, values, partial(self._losses, model))
                    sums[:2, k] = float(found.double() @ weights), float(weights.sum())
            totals, weight, training = self.world.sum(sums)
            for k in active:
                # With nothing held out, the newest is the best.
                loss = totals[k] / weight[k] if weight[k] else np.inf
                lowest, waited, _ = self.marks[k]
                if loss < lowest - MIN_FALL or lowest == np.inf:
                    lowest, waited = loss if np.isfinite(loss) else np.inf, -1
                    self.best[k] = self.stack.parameters[k]
                    self.best_buffers[k] = [buffer.clone() for buffer in self._buffers[k]]
                self.marks[k] = lowest, waited + 1, training[k]
        self._note()

    def _losses(self, model: nn.Module, rows: Tensor) -> Tensor:
        outputs = self.data.outputs(model, self.data.train, rows)
        return self.data.losses(outputs, rows, self.job.label_prior)

    def _note(self) -> None:
        self._stopped = self.data.on_device(self.stopped)
        self._last = self.data.on_device(self.marks[:, 2].astype(np.float32) * self.world.is_root)

    def _go_back(self, which: np.ndarray) -> None:
        for k in np.flatnonzero(which):
            self.stack.parameters[k] = self.best[k]
            for buffer, best in zip(self._buffers[k], self.best_buffers[k], strict=True):
                buffer.copy_(best)

    @contextmanager
    def _averaged(self) -> Iterator[None]:
        if self.average is None:
            yield
            return
        own = self.stack.parameters.clone()
        self.stack.parameters.copy_(self.average)
        yield
        self.stack.parameters.copy_(own)
