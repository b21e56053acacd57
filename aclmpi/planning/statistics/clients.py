"""What the methods learn about the clients before training.

Every method but `solver` is collective, and remembers its result. Only summaries cross ranks:
each rank computes its clients' rows of a divergence, and rank 0 gathers them.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, partial, wraps
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.config import Config
from aclmpi.config.defaults import MAX_INPUTS
from aclmpi.data.federation import Federation
from aclmpi.distributed.world import World
from aclmpi.models.state import state_of
from aclmpi.planning.grouping.solvers import choose_solver
from aclmpi.planning.linear.client_scores import client_scores, gradient_divergence
from aclmpi.planning.linear.model import Linear, Rows
from aclmpi.planning.statistics import divergences
from aclmpi.planning.statistics.features import describe, pretrained_network
from aclmpi.planning.statistics.plugged import plugged_rows
from aclmpi.planning.statistics.proxy import FOLDS, Proxy, Sample
from aclmpi.planning.statistics.summaries import FEATURES, Summaries, fourier_map, pooled, summarise
from aclmpi.plugins import Code
from aclmpi.seeding import stream

# Summaries are of a random part of a large client's examples: about this many over all clients.
SAMPLE_TOTAL = 40_000
SAMPLE_EACH = (50, 2000)
# Linear models take about so many examples at most, and so many input values or outputs.
LINEAR_ROWS, LINEAR_VALUES = 100_000, 2**24

T = TypeVar("T")


def _remembered(compute: Callable[["ClientStatistics"], T]) -> Callable[["ClientStatistics"], T]:
    @wraps(compute)
    def method(self: "ClientStatistics") -> T:
        if compute.__name__ not in self._known:
            self._known[compute.__name__] = compute(self)
        return self._known[compute.__name__]

    return method


class ClientStatistics:
    def __init__(
        self,
        config: Config,
        federation: Federation,
        world: World,
        device: torch.device,
        parameters: int,
        inputs: Callable[[Tensor], Tensor],
        warm_up: Callable[[], nn.Module],
        say: Callable[[str], None],
        code: Code,
    ) -> None:
        """`inputs` gives this rank's training examples at some rows, as a model takes them.
        `warm_up` trains the network of `plan.features: learned`, which has `parameters`."""
        self.config, self.federation, self.world, self.device = config, federation, world, device
        self.parameters, self.inputs, self.warm_up, self.say = parameters, inputs, warm_up, say
        self.sizes, self.code = federation.sizes, code
        self._known: dict[str, Any] = {}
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
        elif ":" in name:
            rows = plugged_rows(
                name, self.code, self._examples(), self.federation.names, self.world
            )
        elif name == "gradient":
            rows = gradient_divergence(client_scores(self.linear(), False), mine)
        else:
            summaries = self.summaries()
            if name == "joint":
                rows = divergences.joint(summaries.rows(mine), summaries)
            else:
                variances = divergences.class_variances(summaries)
                rows = divergences.conditional(summaries.rows(mine), summaries, variances)
        whole = self.world.gather_rows(rows, self.federation.owners)
        return np.empty((0, 0)) if whole is None else divergences.completed(whole)

    def _examples(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each of this rank's clients, with its training examples as a model gets them."""
        train = self.federation.train
        for slot, client in enumerate(self.federation.mine.tolist()):
            rows = torch.arange(train.starts[slot], train.starts[slot + 1], device=self.device)
            yield client, self.inputs(rows).cpu().numpy(), train.of(slot)[1].copy()

    def keep_profiles(self, method: str, groups: np.ndarray, divergence: str) -> None:
        """Store each group's pooled summary, by which `aclmpi join` places a new client."""
        if divergence in ("conditional", "joint") and groups.any():
            profiles = pooled(self.summaries(), groups)._asdict()
            profiles["variances"] = divergences.class_variances(self.summaries())
            self.arrays |= {f"{method}/profiles/{name}": part for name, part in profiles.items()}

    @_remembered
    def summaries(self) -> Summaries:
        sample, mine = self.sample(), self.federation.mine
        shape = (len(mine), self.federation.label_counts.shape[1])
        own = summarise(
            sample.features, sample.labels, np.searchsorted(mine, sample.clients), shape
        )
        return Summaries(*(self.world.allgather_rows(part, self.federation.owners) for part in own))

    @_remembered
    def proxy(self) -> Proxy:
        clients, classes = self.federation.label_counts.shape
        return Proxy(self.sample(), clients, classes, self.world.sum)

    @_remembered
    def linear(self) -> Linear:
        """On the inputs if they are few numbers, and else on the features of the summaries."""
        federation, task = self.federation, self.federation.encoding.task
        if self.plain_inputs or self.config.plan.pooling == "partial":
            rows = self.linear_rows()
            x = self.inputs(torch.from_numpy(rows).to(self.device)).cpu().numpy()
        else:
            rows, x = self._sampled()[0], self.sample().features * FEATURES**0.5
        clients = federation.mine[np.searchsorted(federation.train.starts, rows, "right") - 1]
        y = torch.from_numpy(federation.train.y[rows])
        found = Rows(
            x, y.double() if y.is_floating_point() else y, clients, federation.train.folds[rows]
        )
        return Linear(found, federation.label_counts, task, self.world)

    @property
    def plain_inputs(self) -> bool:
        encoding = self.federation.encoding
        vectors = len(encoding.shape) == 1 and encoding.shape[0] <= MAX_INPUTS and not encoding.text
        return vectors and self.config.plan.features == "random"

    @_remembered
    def linear_rows(self) -> np.ndarray:
        """Of the clients that this rank loaded. Only the largest clients give a part."""
        federation = self.federation
        width = max(federation.encoding.shape[0], 8 * federation.label_counts.shape[1])
        room, ordered = min(LINEAR_ROWS, LINEAR_VALUES // width), np.sort(self.sizes)
        before = np.cumsum(ordered) - ordered
        most = max(SAMPLE_EACH[0], ((room - before) // np.arange(len(ordered), 0, -1)).max())
        rows = [np.zeros(0, np.int64)]
        for slot, client in enumerate(
            np.flatnonzero(federation.owners == self.world.rank).tolist()
        ):
            chosen = stream(self.config.seed, "sample", client).permutation(self.sizes[client])
            rows.append(federation.train.starts[slot] + np.sort(chosen[:most]))
        return np.concatenate(rows)

    @_remembered
    def sample(self) -> Sample:
        """This rank's examples as random Fourier features, dealt to folds by class or subject."""
        rows, clients, folds = self._sampled()
        strata = self.federation.encoding.task.strata(self.federation.train.y[rows])
        return Sample(self._features(rows), strata, clients, folds)

    @_remembered
    def _sampled(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        federation, seed = self.federation, self.config.seed
        most = int(np.clip(SAMPLE_TOTAL // len(self.sizes), *SAMPLE_EACH))
        rows, folds = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for slot, client in enumerate(federation.mine):
            rng = stream(seed, "sample", client)
            labels = federation.encoding.task.strata(federation.train.of(slot)[1])
            chosen = rng.permutation(len(labels))[:most]
            chosen = chosen[np.argsort(labels[chosen], kind="stable")]
            rows.append(federation.train.starts[slot] + chosen)
            turns, split_keys = (
                np.arange(len(chosen)) + rng.integers(FOLDS),
                federation.split_keys[slot],
            )
            folds.append(
                (turns if split_keys is None else (split_keys[chosen] * 2**40).astype(int)) % FOLDS
            )
        clients = np.repeat(federation.mine, [len(part) for part in rows[1:]])
        return np.concatenate(rows), clients, np.concatenate(folds)

    def _features(self, rows: np.ndarray) -> np.ndarray:
        network = self._network()

        def blocks() -> Iterator[np.ndarray]:
            for start in range(0, len(rows), 1024):
                block = torch.from_numpy(rows[start : start + 1024]).to(self.device)
                yield describe(network, self.inputs, block, self.federation.encoding)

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
            network = self.warm_up()
            self.arrays |= {f"warm-up/{k}": v.numpy() for k, v in state_of(network).items()}
            return network
        if kind == "pretrained":
            build = partial(pretrained_network, self.federation.encoding)
            return self.world.on_root(build).to(self.device)
        return None
