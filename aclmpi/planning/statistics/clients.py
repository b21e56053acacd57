"""What the methods may learn about the clients before training.

Only summaries cross ranks: each rank computes its clients' rows of a divergence, and rank 0
gathers them.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.config import Config
from aclmpi.config.defaults import MAX_INPUTS
from aclmpi.data.federation import Federation
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.world import World
from aclmpi.models.inference import MIN_BATCH
from aclmpi.models.state import state_of
from aclmpi.planning.grouping.solvers import choose_solver
from aclmpi.planning.linear.client_scores import client_scores, gradient_divergence
from aclmpi.planning.linear.model import LinearModel
from aclmpi.planning.linear.rows import choose_rows, rows_at
from aclmpi.planning.small_clients import planning_sizes
from aclmpi.planning.statistics import divergences
from aclmpi.planning.statistics.features import describe, pretrained_network
from aclmpi.planning.statistics.plugged import plugged_rows
from aclmpi.planning.statistics.proxy import Proxy, Sample
from aclmpi.planning.statistics.sample import VECTOR_WIDTH, fit_fourier_map, sample_rows
from aclmpi.planning.statistics.summaries import FEATURES, Summaries, pool_summaries, summarise
from aclmpi.plugins import Code

# So many examples are described at a time, or fewer if they would have more values.
BLOCK_ROWS = 1024
BLOCK_VALUES = 2**20

CLASS_COUNTS = Label("each client's sampled examples of each class", Content.COUNTS)
CLASS_SUMS = Label("each client's sums of random features, by class", Content.STATISTIC)
DIVERGENCES = Label("each client's divergence from every other", Content.STATISTIC)


class ClientStatistics:
    """What a method plans from. The methods of a run share one, so nothing is computed twice.

    Reading an attribute never talks to another rank. Every rank must call the methods, in the
    same order, except where one says that it is rank 0's.
    """

    def __init__(
        self,
        *,
        config: Config,
        federation: Federation,
        world: World,
        device: torch.device,
        parameters: int,
        inputs: Callable[[Tensor], Tensor],
        warm_up: Callable[[], nn.Module],
        say: Callable[[str], None],
        code: Code,
        untrained: nn.Module | None = None,
    ) -> None:
        """`inputs` gives this rank's training examples at some rows, as a model takes them.

        `warm_up` trains the network of `plan.features: learned`. `parameters` counts a model's.
        `untrained` is the network that training starts from, whose backbone LoRA plans on.
        """
        self.config = config
        self.federation = federation
        self.sizes = planning_sizes(federation)
        self.world = world
        self.parameter_count = parameters
        self.say = say
        self.code = code
        self._device = device
        self._inputs = inputs
        self._warm_up = warm_up
        self._untrained = untrained

        # On rank 0, what plan.npz is to hold.
        self.arrays: dict[str, np.ndarray] = {}
        # The divergence and λ of α*, once `collaboration.solve_weights` has found it.
        self.weight_settings: dict[str, Any] | None = None

        self._solver: str | None = None
        self._sample: Sample | None = None
        self._summaries: Summaries | None = None
        self._proxy: Proxy | None = None
        self._linear_model: LinearModel | None = None

    def choose_solver(self) -> str:
        """Return the name of the conic solver. It is rank 0's, which alone needs a licence."""
        if self._solver is None:
            solver = choose_solver(self.config.plan.solver)
            if solver.note:
                self.say(solver.note)
            self._solver = solver.name
        return self._solver

    def gather_divergence(self, name: str) -> np.ndarray:
        """Return a divergence (clients, clients) on rank 0, and an empty array on the others."""
        rows = self._divergence_rows(name)
        matrix = self.world.aggregator.by_client_on_root(DIVERGENCES, rows, self.federation.owners)
        if matrix is None:
            return np.empty((0, 0))
        return divergences.fill_gaps(matrix)

    def keep_profiles(self, method: str, groups: np.ndarray, divergence: str) -> None:
        """Keep each group's pooled summary, by which `aclmpi join` places a new client."""
        if divergence not in ("conditional", "joint") or not groups.any():
            return
        summaries = self.share_summaries()
        profiles = pool_summaries(summaries, groups)._asdict()
        profiles["variances"] = divergences.class_variances(summaries)
        self._keep_arrays(f"{method}/profiles", profiles)

    def share_summaries(self) -> Summaries:
        """Return the summaries of all clients, on every rank."""
        if self._summaries is None:
            sample = self.draw_sample()
            mine = self.federation.mine
            shape = (len(mine), self.federation.label_counts.shape[1])
            slots = np.searchsorted(mine, sample.clients)
            own = summarise(sample.features, sample.labels, slots, shape)
            own = own.without_small_classes(self.federation.min_count)

            share = partial(self.world.aggregator.by_client, owners=self.federation.owners)
            self._summaries = Summaries(
                counts=share(CLASS_COUNTS, own.counts),
                sums=share(CLASS_SUMS, own.sums),
                squares=share(CLASS_SUMS, own.squares),
            )
        return self._summaries

    def fit_proxy(self) -> Proxy:
        """Return the cheap stand-in for the network, by which plans are cross-validated."""
        if self._proxy is None:
            client_count, class_count = self.federation.label_counts.shape
            self._proxy = Proxy(
                self.draw_sample(),
                client_count,
                class_count,
                sum_over_ranks=self.world.aggregator.sum,
                min_count=self.federation.min_count,
            )
        return self._proxy

    def build_linear_model(self) -> LinearModel:
        """Return a linear model of the inputs if those are few numbers, or else of the features."""
        if self._linear_model is None:
            federation = self.federation
            if self._has_plain_inputs():
                places = choose_rows(federation, seed=self.config.seed, rank=self.world.rank)
                x = self._inputs(self._on_device(places)).cpu().numpy()
            else:
                places = sample_rows(federation, self.config.seed).places
                x = self.draw_sample().features * FEATURES**0.5  # each of about unit size
            rows = rows_at(federation, places, x)
            task = federation.encoding.task
            self._linear_model = LinearModel(rows, federation.label_counts, task, self.world)
        return self._linear_model

    def draw_sample(self) -> Sample:
        """Return a sample of this rank's training examples, as random Fourier features."""
        if self._sample is None:
            sampled = sample_rows(self.federation, self.config.seed)
            targets = self.federation.train.y[sampled.places]
            self._sample = Sample(
                features=self._random_features(sampled.places),
                labels=self.federation.encoding.task.strata(targets),
                clients=sampled.clients,
                folds=sampled.folds,
            )
        return self._sample

    def describe_examples(self, places: np.ndarray) -> np.ndarray:
        """Return a vector for each of some of this rank's training examples, by `plan.features`."""
        network = self._prepare_feature_network()
        with self.world.agreement():
            blocks = list(self._vectors(network, places))
        own_width = np.array([blocks[0].shape[1] if blocks else 0])
        (width,) = self.world.aggregator.max(VECTOR_WIDTH, own_width)
        return np.concatenate([np.zeros((0, width), np.float32), *blocks])

    def _divergence_rows(self, name: str) -> np.ndarray:
        """Return the rows of this rank's clients."""
        federation = self.federation
        mine = federation.mine
        if name == "label-js":
            return divergences.label_js(federation.label_counts[mine], federation.label_counts)
        if ":" in name:
            return plugged_rows(name, self.code, self._own_examples(), federation.names, self.world)
        if name == "gradient":
            scores = client_scores(self.build_linear_model(), own_intercepts=False)
            return gradient_divergence(scores, mine)

        summaries = self.share_summaries()
        if name == "joint":
            rows = divergences.joint(summaries.rows(mine), summaries)
            # A client that withheld every class is at no known distance from any other.
            is_unknown = summaries.counts.sum(1) == 0
            rows[is_unknown[mine]] = np.nan
            rows[:, is_unknown] = np.nan
            return rows
        variances = divergences.class_variances(summaries)
        return divergences.conditional(summaries.rows(mine), summaries, variances)

    def _own_examples(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each of this rank's clients, with its inputs as a model gets them, and targets."""
        train = self.federation.train
        for slot, client in enumerate(self.federation.mine.tolist()):
            rows = torch.arange(train.starts[slot], train.starts[slot + 1], device=self._device)
            _, targets = train.of(slot)
            yield client, self._inputs(rows).cpu().numpy(), targets.copy()

    def _has_plain_inputs(self) -> bool:
        """Return whether linear models take the inputs as they are."""
        if self.config.plan.pooling == "partial":  # as the blend's members do
            return True
        encoding = self.federation.encoding
        are_few_numbers = len(encoding.shape) == 1 and encoding.shape[0] <= MAX_INPUTS
        are_tokens = encoding.token_count or not encoding.input_type.is_floating_point
        return are_few_numbers and not are_tokens and self.config.plan.features == "random"

    def _random_features(self, places: np.ndarray) -> np.ndarray:
        """Return the random features of these training examples, and keep their map."""
        network = self._prepare_feature_network()
        # A network's vectors are short and dear, so they are kept. Raw inputs are read twice.
        kept = None
        with self.world.agreement():
            if network is not None:
                kept = list(self._vectors(network, places))

        vectors = kept or self._vectors(network, places)
        to_features = fit_fourier_map(vectors, self.world.aggregator, self.config.seed)
        self._keep_arrays("features", to_features._asdict())

        features = [to_features(block) for block in kept or self._vectors(network, places)]
        return np.concatenate([np.zeros((0, FEATURES), np.float32), *features])

    def _vectors(self, network: nn.Module | None, places: np.ndarray) -> Iterator[np.ndarray]:
        values_each = math.prod(self.federation.encoding.shape)
        length = int(np.clip(BLOCK_VALUES // values_each, MIN_BATCH, BLOCK_ROWS))
        for start in range(0, len(places), length):
            rows = self._on_device(places[start : start + length])
            yield describe(network, self._inputs, rows, self.federation.encoding)

    def _prepare_feature_network(self) -> nn.Module | None:
        """Train or fetch the network that `plan.features` names, if it names one."""
        kind = self.config.plan.features
        if kind == "learned":
            network = self._warm_up()
            weights = {name: values.numpy() for name, values in state_of(network).items()}
            self._keep_arrays("warm-up", weights)
            return network
        if self.config.model.lora:  # whose adapters add nothing yet
            return self._untrained
        if kind == "pretrained":
            fetch = partial(pretrained_network, self.federation.encoding)
            return self.world.on_root(fetch).to(self._device)
        return None

    def _keep_arrays(self, prefix: str, arrays: dict[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            self.arrays[f"{prefix}/{name}"] = array

    def _on_device(self, places: np.ndarray) -> Tensor:
        return torch.from_numpy(places).to(self._device)
