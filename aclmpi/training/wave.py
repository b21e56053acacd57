"""The training step: model G minimises Σ_j α_Gj L_j, for a wave of models at once."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from aclmpi.errors import InputError, listing
from aclmpi.training.batches import Batch, Batches
from aclmpi.training.bench import Bench
from aclmpi.training.buffers import SharedBuffers, tolerating
from aclmpi.training.cohort import Cohort, State, parameter_count

SHARED = -1
WAVE_BYTES = 2**29
MAX_WAVE = 64
CURVE_POINTS = 100
# `weight_decay: auto` is this over a model's effective number of examples: a Gaussian prior.
PRIOR_STRENGTH = 5.0


@dataclass(frozen=True)
class Job:
    name: str
    groups: np.ndarray  # each client's model
    weights: csr_array  # (models, clients); rows sum to 1
    steps: int
    lr: float
    label_prior: bool = False
    start: State | None = None


def homes(job: Job, owners: np.ndarray) -> np.ndarray:
    """The one rank whose clients feed and use each model, or SHARED if there are more."""
    feeders = owners[job.weights.indices]
    low = np.minimum.reduceat(feeders, job.weights.indptr[:-1])
    high = np.maximum.reduceat(feeders, job.weights.indptr[:-1])
    np.minimum.at(low, job.groups, owners)
    np.maximum.at(high, job.groups, owners)
    return np.where(low == high, low, SHARED)


def kinds(bench: Bench, job: Job) -> np.ndarray:
    """Each model's architecture, which is that of its clients."""
    found = np.zeros(job.weights.shape[0], np.int64)
    found[job.groups] = bench.kinds
    return found


def next_wave(bench: Bench, job: Job, remaining: list[int]) -> list[int]:
    """As many of the `remaining` models as each rank has room for, of one architecture."""
    kind = kinds(bench, job)
    size = parameter_count(bench.models[kind[remaining[0]]])
    room = int(np.clip(WAVE_BYTES // (12 * size), 1, MAX_WAVE))
    home = homes(job, bench.federation.owners)
    loads, wave = np.zeros(bench.world.size, np.int64), []
    for model in remaining:
        ranks = slice(None) if home[model] == SHARED else slice(home[model], home[model] + 1)
        if loads[ranks].max() < room and kind[model] == kind[remaining[0]]:
            loads[ranks] += 1
            wave.append(model)
    return wave


class Wave:
    """This rank's models of a wave: first those that all ranks share, then its own."""

    def __init__(
        self, bench: Bench, job: Job, models: list[int], snapshots: dict[int, State] | None = None
    ) -> None:
        self.bench, self.job, self.config = bench, job, bench.config.train
        home = homes(job, bench.federation.owners)
        shared = [model for model in models if home[model] == SHARED]
        self.models = shared + [model for model in models if home[model] == bench.world.rank]
        self.shared = len(shared)
        kind = kinds(bench, job)[models[0]]
        self.cohort = Cohort(bench.models[kind], len(self.models))
        for k, model in enumerate(self.models):
            if snapshots:
                self.cohort.restore(k, snapshots[model])
            elif job.start:
                self.cohort.models[k].load_state_dict(job.start)
        self._anchor = None  # where weight decay pulls, if not to 0
        if job.start and self.config.weight_decay:
            start = Cohort(bench.models[kind], 1)
            start.models[0].load_state_dict(job.start)
            self._anchor = start.parameters
        self.batches = Batches(bench, job.weights, self.models)
        self.buffers = SharedBuffers(self.cohort.models[: self.shared], bench.reducer)
        self.stacked = bench.stackable(kind) and len(self.models) > 2

        weights = job.weights[self.models]
        served = np.bincount(job.groups, minlength=len(home))[self.models] / len(job.groups)
        here = weights @ (bench.federation.owners == bench.world.rank)
        decay = self.config.weight_decay
        if decay == "auto":
            decay = PRIOR_STRENGTH * (weights.power(2) @ (1 / bench.federation.sizes))
        self._served, self._share, self._decay = (
            bench.on_device(np.full(len(self.models), values, np.float32)[:, None])
            for values in (served, here, decay)
        )
        self.losses = torch.zeros(min(CURVE_POINTS, job.steps), device=bench.device)
        # Once a gradient is not finite, updates stop, and the steps since then are counted.
        self._broken, self._steps_broken = torch.zeros(2, device=bench.device)

    def owned(self) -> list[tuple[int, int]]:
        """The place and the number of each model that this rank should store."""
        return list(enumerate(self.models))[0 if self.bench.world.is_root else self.shared :]

    def step(self, step: int) -> None:
        """Collective if any model is shared. Never waits for the device."""
        cohort, config, reducer = self.cohort, self.config, self.bench.reducer
        if not self.models:
            return
        batch = self.batches.at(step)
        together = config.local_steps == 1
        overlap = together and config.overlap and not self.stacked
        losses = (
            self._gradients_stacked(batch)
            if self.stacked
            else self._gradients(batch, step, overlap)
        )
        self.losses[step * len(self.losses) // self.job.steps] += losses @ self._served[:, 0]
        self.buffers.note(batch.counts, batch.shares)
        if overlap and self.shared:
            reducer.finish()
        elif together and self.shared:
            reducer.sum(cohort.gradients[: self.shared])
        elif not together:
            cohort.gradients.div_(self._share.clamp(min=1e-30))
        if config.weight_decay:
            cohort.gradients.addcmul_(cohort.parameters, self._decay)
            if self._anchor is not None:
                cohort.gradients.addcmul_(self._anchor, self._decay, value=-1)
        torch.maximum(self._broken, 1 - cohort.gradients.sum().isfinite().float(), out=self._broken)
        self._steps_broken += self._broken
        cohort.update(self._rate(step), config.momentum, skip=self._broken)
        if self.shared and self.in_step(step + 1):
            self.buffers.combine()
            for flat in () if together else (cohort.parameters, cohort.momenta):
                reducer.sum(flat[: self.shared].mul_(self._share[: self.shared]))

    def in_step(self, done: int) -> bool:
        """Whether the ranks hold the same shared models after `done` steps."""
        return done % self.config.local_steps == 0 or done == self.job.steps

    def check(self, done: int) -> None:
        """Collective: stop the run if a gradient or a model was ever not finite."""
        world, names = self.bench.world, self.bench.federation.names
        ago = int(self._steps_broken)
        overflowed = done == self.job.steps and not all(
            value.isfinite().all() for m in self.cohort.models for value in m.parameters()
        )
        longest, overflowed = world.max(np.array([ago, overflowed]))
        if not (longest or overflowed):
            return
        mine = self._culprits(done - ago) if ago == longest > 0 else []
        culprits = sorted(set().union(*world.allgather(mine)))
        whose = f"client {listing(repr(names[i]) for i in culprits)}" if culprits else "a model"
        raise InputError(
            f"{self.job.name}: at step {done - max(longest, 1) + 1} the gradient of {whose} is "
            f"NaN or infinite, so that model is not saved. Lower train.lr (now {self.job.lr:g}), "
            "or look for values in that data that the model cannot take."
        )

    def _rate(self, step: int) -> float:
        if self.config.schedule == "constant":
            return self.job.lr
        return self.job.lr * (1 + math.cos(math.pi * step / self.job.steps)) / 2

    def _loss(self, k: int, batch: Batch, part: slice | Tensor) -> Tensor:
        bench, model, rows = self.bench, self.cohort.models[k], batch.rows[k, part]
        x = bench.inputs(
            bench.train, rows, None if batch.corners is None else batch.corners[k, part]
        )
        with tolerating(model, len(rows)), bench.autocast():
            logits = model(x)
        return bench.losses(logits, rows, self.job.label_prior) @ batch.weights[k, part]

    def _gradients(self, batch: Batch, step: int, overlap: bool) -> Tensor:
        losses = torch.zeros(len(self.models), device=self.bench.device)
        for k, count in enumerate(batch.counts):
            if count:
                self.bench.seed_noise(self.models[k], step, self.bench.world.rank)
                loss = self._loss(k, batch, slice(count))
                self.cohort.backward(k, loss)
                losses[k] = loss.detach()
            else:
                self.cohort.gradients[k].zero_()
            if overlap and k < self.shared:
                self.bench.reducer.start_sum(self.cohort.gradients[k])
        return losses

    def _gradients_stacked(self, batch: Batch) -> Tensor:
        bench, rows = self.bench, batch.rows.flatten()
        if len(rows) == 0:
            self.cohort.gradients.zero_()
            return batch.weights.sum(1)
        corners = None if batch.corners is None else batch.corners.flatten(0, 1)
        x = bench.inputs(bench.train, rows, corners).unflatten(0, batch.rows.shape)
        with bench.autocast():
            logits = self.cohort.forward_all(x).flatten(0, 1)
        losses = (
            bench.losses(logits, rows, self.job.label_prior).view_as(batch.weights) * batch.weights
        ).sum(1)
        self.cohort.backward_all(losses.sum())
        return losses.detach()

    def _culprits(self, step: int) -> list[int]:
        """Repeat the failed step, on the models as they then were, one client at a time."""
        batch, found = self.batches.at(step), []
        for k, count in enumerate(batch.counts):
            slots = self.bench.train.slots[batch.rows[k, :count]]
            for slot in slots.unique().tolist():
                loss = self._loss(k, batch, (slots == slot).nonzero()[:, 0])
                self.cohort.backward(k, loss)
                if not (loss + self.cohort.gradients[k].sum()).isfinite():
                    found.append(int(self.bench.federation.mine[slot]))
        return found
