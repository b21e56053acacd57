"""What the methods learn about the clients before training. Each part is computed on first use.

Everything but `solver` is collective. Only summaries cross ranks: each rank computes its
clients' rows of a divergence, and rank 0 gathers them.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import nn

from aclmpi.algorithms.features import describe, pretrained_network, warm_up
from aclmpi.collaboration import divergences
from aclmpi.collaboration.proxy import FOLDS, Proxy, Sample
from aclmpi.collaboration.solvers import choose_solver
from aclmpi.collaboration.summaries import FEATURES, Summaries, fourier_map, pooled, summarise
from aclmpi.seeding import stream
from aclmpi.training.bench import Bench
from aclmpi.training.cohort import state_of

# Summaries are of a random part of a large client's examples: about this many over all clients.
SAMPLE_TOTAL = 40_000
SAMPLE_EACH = (50, 2000)


class Survey:
    def __init__(self, bench: Bench, say: Callable[[str], None]) -> None:
        self.bench, self.say = bench, say
        self.config, self.federation, self.world = bench.config, bench.federation, bench.world
        self.sizes = bench.federation.sizes
        self.arrays: dict[str, np.ndarray] = {}  # on rank 0, for the run folder
        self.recipe: dict[str, Any] | None = None

    @cached_property
    def solver(self) -> str:
        """Rank 0 only, which alone needs a licence."""
        solver = choose_solver(self.config.plan.solver)
        if solver.note:
            self.say(solver.note)
        return solver.name

    def divergence(self, name: str) -> np.ndarray:
        """(clients, clients) on rank 0, and empty elsewhere."""
        mine, counts = self.federation.mine, self.federation.label_counts
        if name == "label-js":
            rows = divergences.label_js(counts[mine], counts)
        elif name == "joint":
            rows = divergences.joint(self.summaries.rows(mine), self.summaries)
        else:
            rows = divergences.conditional(
                self.summaries.rows(mine), self.summaries, self.variances
            )
        whole = self.world.gather_rows(rows, self.federation.owners)
        return np.empty((0, 0)) if whole is None else divergences.completed(whole)

    def keep_profiles(self, method: str, groups: np.ndarray, divergence: str) -> None:
        """Store each group's pooled summary, by which `aclmpi join` places a new client."""
        if divergence != "label-js" and groups.any():
            profiles = pooled(self.summaries, groups)._asdict() | {"variances": self.variances}
            self.arrays |= {f"{method}/profiles/{name}": part for name, part in profiles.items()}

    @cached_property
    def summaries(self) -> Summaries:
        sample, mine = self.sample, self.federation.mine
        shape = (len(mine), len(self.federation.encoding.labels))
        own = summarise(
            sample.features, sample.labels, np.searchsorted(mine, sample.clients), shape
        )
        return Summaries(*(self.world.allgather_rows(part, self.federation.owners) for part in own))

    @cached_property
    def variances(self) -> np.ndarray:
        return divergences.class_variances(self.summaries)

    @cached_property
    def proxy(self) -> Proxy:
        clients, classes = self.federation.label_counts.shape
        return Proxy(self.sample, clients, classes, self.world.sum)

    @cached_property
    def sample(self) -> Sample:
        """This rank's examples as random Fourier features, dealt to folds class by class."""
        federation, seed = self.federation, self.config.seed
        most = int(np.clip(SAMPLE_TOTAL // len(self.sizes), *SAMPLE_EACH))
        rows, folds = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for slot, client in enumerate(federation.mine):
            rng, labels = stream(seed, "sample", client), federation.train.of(slot)[1]
            chosen = rng.permutation(len(labels))[:most]
            chosen = chosen[np.argsort(labels[chosen], kind="stable")]
            rows.append(federation.train.starts[slot] + chosen)
            folds.append((np.arange(len(chosen)) + rng.integers(FOLDS)) % FOLDS)
        clients = np.repeat(federation.mine, [len(part) for part in rows[1:]])
        taken = np.concatenate(rows)
        return Sample(
            self._features(taken), federation.train.y[taken], clients, np.concatenate(folds)
        )

    def _features(self, rows: np.ndarray) -> np.ndarray:
        network = self._network()

        def blocks() -> Iterator[np.ndarray]:
            inputs = partial(self.bench.inputs, self.bench.train)
            for start in range(0, len(rows), 1024):
                block = self.bench.on_device(rows[start : start + 1024])
                yield describe(network, inputs, block, self.federation.encoding)

        # A network's vectors are short and dear, so they are kept; raw inputs are read twice.
        with self.world.agreement():
            kept = list(blocks()) if network else None
        sums, squares, width = np.zeros(1), 0.0, 0
        for block in kept or blocks():
            sums, width = sums + block.sum(0, dtype=np.float64), block.shape[1]
            squares += float(np.einsum("nd,nd->", block, block, dtype=np.float64))
        width = int(self.world.max(np.array([width]))[0])
        totals = self.world.sum(np.concatenate([[len(rows), squares], sums + np.zeros(width)]))
        variance = totals[1] / totals[0] - np.square(totals[2:] / totals[0]).sum()
        variance = float(np.float32(max(variance, 0)))
        mapping = fourier_map(width, variance, stream(self.config.seed, "fourier features"))
        self.arrays |= {f"features/{name}": part for name, part in mapping._asdict().items()}
        features = [mapping(block) for block in kept or blocks()]
        return np.concatenate([np.zeros((0, FEATURES), np.float32), *features])

    def _network(self) -> nn.Module | None:
        kind = self.config.plan.features
        if kind == "learned":
            network = warm_up(self.bench)
            self.arrays |= {f"warm-up/{k}": v.numpy() for k, v in state_of(network).items()}
            return network
        if kind == "pretrained":
            build = partial(pretrained_network, self.federation.encoding)
            return self.world.on_root(build).to(self.bench.device)
        return None
