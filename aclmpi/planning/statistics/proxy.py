"""Judging a plan without training a network, by a cross-validated linear discriminant.

A model is the class means of its weighted clients, in a space that is whitened by the spread
within the clients' classes. It needs only sums, so each rank keeps its own examples.

Under `disclosure`, a class's sums by fold would differ by single examples. So a client sends only
whole classes of at least `min_count` examples, and each client leaves out its own fold at home.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from aclmpi.distributed.aggregator import Content, Label
from aclmpi.planning.statistics.summaries import sum_by

FOLDS = 4
MIN_SHRINKAGE = 0.1  # of the covariance, towards a multiple of the identity
# The overall covariance counts as so many examples of that within classes.
BORROWED_EXAMPLES = 10
# A discriminant is often too sure of itself, so its evidence is divided by the best of these.
TEMPERATURES = (1.0, 2.0, 4.0, 8.0)
PRIOR_COUNT = 0.5  # added to each class's examples, for its frequency
# Losses that decide anything are rounded, so that the order of the ranks' sums cannot show.
DIGITS = 9
# Work is done in blocks of so many numbers of class sums, or so many examples.
BLOCK_ENTRIES = 2**22
BLOCK_EXAMPLES = 8192
TINY = 1e-300
# A difference that is this share of its terms, or less, is what rounding left of 0.
ROUNDING = 1e-9

SAMPLE_SIZES = Label("each client's examples in the sample", Content.SIZES)
CLASS_COUNTS = Label("counts of the sample's examples and classes", Content.COUNTS)
FEATURE_MOMENTS = Label("sums of random features, and of their products", Content.STATISTIC)
HELD_OUT_LOSSES = Label("sums of a plan's cross-validated losses", Content.STATISTIC)

# Adds an array over the ranks, as `Aggregator.sum` does.
SumOverRanks = Callable[[Label, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Sample:
    """Some of a rank's examples, in order of client."""

    features: np.ndarray
    labels: np.ndarray
    clients: np.ndarray
    folds: np.ndarray


@dataclass(frozen=True)
class ClientMeans:
    """Each client's mean of some values, and that mean's standard error."""

    mean: np.ndarray
    error: np.ndarray


@dataclass(frozen=True)
class _Cells:
    """Sums over some examples in each of this rank's cells. A cell is one class of one client."""

    counts: np.ndarray  # (cells,)
    sums: np.ndarray  # (cells, width)

    def whitened(self, centre: np.ndarray, whitening: np.ndarray) -> "_Cells":
        """Return the sums that the examples' whitened features have."""
        return _Cells(self.counts, (self.sums - self.counts[:, None] * centre) @ whitening)


@dataclass(frozen=True, kw_only=True)
class _WhitenedFold:
    """One fold of this rank's examples."""

    held: np.ndarray  # the places in the sample of the examples that it scores
    points: np.ndarray  # their whitened features
    rest: _Cells  # of the examples in the other folds
    shared: _Cells  # what the models are summed from: `rest`, unless small counts are hidden
    spread: float  # the variance of a true class mean, in each direction


@dataclass(frozen=True, kw_only=True)
class _ClassSums:
    """For some models and each class, sums over the examples, which have weights w in a model."""

    models: np.ndarray
    mass: np.ndarray  # Σ w, (models, classes)
    squares: np.ndarray  # Σ w², (models, classes)
    features: np.ndarray  # Σ w · features, (models, classes, width)


@dataclass(frozen=True, kw_only=True)
class _Discriminants:
    """The linear discriminants of some models."""

    offsets: np.ndarray  # (models, classes)
    slopes: np.ndarray  # (models, classes, width)
    log_frequencies: np.ndarray  # (models, classes)


def _on_one_rank(label: Label, array: np.ndarray) -> np.ndarray:
    return array


class Proxy:
    """Scores plans. Every rank must build it, with its own sample, and make the same calls."""

    def __init__(
        self,
        sample: Sample,
        client_count: int,
        class_count: int,
        *,
        sum_over_ranks: SumOverRanks = _on_one_rank,
        min_count: int = 1,
    ) -> None:
        self._min_count = min_count
        self._sample = sample
        self._client_count = client_count
        self._class_count = class_count
        self._sum = sum_over_ranks

        keys = sample.clients * class_count + sample.labels
        cells, self._cell_of_example = np.unique(keys, return_inverse=True)
        self._client_of_cell, self._label_of_cell = np.divmod(cells, class_count)
        self.sizes = self._sum(SAMPLE_SIZES, np.bincount(sample.clients, minlength=client_count))
        self.is_scored = self.sizes > 0  # a client that is too small gives no sample
        self._folds = [self._whiten_fold(number) for number in range(FOLDS)]

    def losses(self, groups: np.ndarray, weights: csr_array) -> dict[bool, np.ndarray]:
        """Return the held-out Brier losses of this rank's examples, by whether the label prior
        is on. `groups` and `weights` are as in a `Plan`.
        """
        sample = self._sample
        alone = _serves_one_client_alone(groups, weights)
        example_weights = csr_array(weights.multiply(1 / self.sizes.clip(1)))
        losses = np.zeros((2, len(TEMPERATURES), len(sample.labels)))
        for fold in self._folds:
            evidence, model_priors = self._evidence(fold, groups, example_weights, alone)
            labels = sample.labels[fold.held]
            for label_prior, priors in enumerate((model_priors, self._own_priors(fold))):
                for place, temperature in enumerate(TEMPERATURES):
                    logits = evidence / temperature + priors
                    losses[label_prior, place, fold.held] = _brier(logits, labels)

        totals = self._sum(HELD_OUT_LOSSES, losses @ (1 / self.sizes[sample.clients]))
        best_temperatures = totals.round(DIGITS).argmin(1)
        return {False: losses[0, best_temperatures[0]], True: losses[1, best_temperatures[1]]}

    def score(self, losses: np.ndarray) -> float:
        """Return the mean over the clients of each one's mean loss."""
        return round(float(self.by_client(losses).mean[self.is_scored].mean()), DIGITS)

    def by_client(self, values: np.ndarray) -> ClientMeans:
        """Return each client's mean of `values`, which has one for each of this rank's examples."""
        clients = self._sample.clients
        sums = np.bincount(clients, values, self._client_count)
        squares = np.bincount(clients, values**2, self._client_count)
        totals = self._sum(HELD_OUT_LOSSES, np.array([sums, squares], np.float64))
        mean, mean_square = totals / self.sizes.clip(1)
        variance = (mean_square - mean**2).clip(0) / np.maximum(self.sizes - 1, 1)
        return ClientMeans(mean, np.sqrt(variance))

    def _whiten_fold(self, number: int) -> _WhitenedFold:
        """Return one fold, whitened by the examples outside it on all ranks."""
        sample = self._sample
        held = np.flatnonzero(sample.folds == number)
        rest = np.flatnonzero(sample.folds != number)
        rest_cells = self._sum_cells(rest)
        if self._min_count == 1:
            centre, whitening, spread = self._fit_whitening(rest, rest_cells)
            whitened_rest = whitened_shared = rest_cells.whitened(centre, whitening)
        else:
            # A covariance is summed over all of a client's classes, so only its size matters.
            of_large_clients = rest[_is_common(sample.clients[rest], self._min_count)]
            large_cells = self._sum_cells(of_large_clients)
            centre, whitening, spread = self._fit_whitening(of_large_clients, large_cells)
            of_large_classes = np.flatnonzero(_is_common(self._cell_of_example, self._min_count))
            whitened_rest = rest_cells.whitened(centre, whitening)
            whitened_shared = self._sum_cells(of_large_classes).whitened(centre, whitening)
        return _WhitenedFold(
            held=held,
            points=(sample.features[held] - centre) @ whitening,
            rest=whitened_rest,
            shared=whitened_shared,
            spread=spread,
        )

    def _sum_cells(self, examples: np.ndarray) -> _Cells:
        cells = self._cell_of_example[examples]
        cell_count = len(self._client_of_cell)
        counts = np.bincount(cells, minlength=cell_count)
        sums = sum_by(cells, self._sample.features[examples], cell_count)
        return _Cells(counts.astype(np.float64), sums.astype(np.float64))

    def _fit_whitening(
        self, rows: np.ndarray, cells: _Cells
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """Return the centre of all ranks' `rows`, their whitening, and their classes' spread."""
        features = self._sample.features
        scaled_sums = cells.sums / np.sqrt(np.maximum(cells.counts, 1))[:, None]
        own_products = np.stack([_sum_of_products(features, rows), scaled_sums.T @ scaled_sums])
        products, between_cells = self._sum(FEATURE_MOMENTS, own_products)
        own_counts = np.array([cells.counts.sum(), np.count_nonzero(cells.counts)])
        examples, filled_cells = self._sum(CLASS_COUNTS, own_counts)
        centre = self._sum(FEATURE_MOMENTS, cells.sums.sum(0)) / max(examples, 1)

        overall = products / max(examples, 1) - np.outer(centre, centre)
        scatter = products - between_cells
        whitening = _whitening(scatter, overall, freedom=examples - filled_cells)
        between = overall - scatter / max(examples, 1)
        signal = np.einsum("ij,ij->", whitening, between @ whitening) / features.shape[1]
        from_sampling = filled_cells / max(examples, 1) / 2
        return centre, whitening, max(signal - from_sampling, 1e-3)

    def _evidence(
        self, fold: _WhitenedFold, groups: np.ndarray, example_weights: csr_array, alone: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return, for the held examples, their model's log likelihoods and log class priors."""
        evidence = np.zeros((len(fold.held), self._class_count))
        log_priors = np.zeros_like(evidence)
        model_of_example = groups[self._sample.clients[fold.held]]
        for of_models in self._class_sums(fold, example_weights, alone):
            rows_by_model = _rows_by_key(model_of_example, of_models.models)
            blocks: Iterable[tuple[_ClassSums, list[np.ndarray]]] = [(of_models, rows_by_model)]
            if self._min_count > 1:
                blocks = self._without_own_fold(fold, of_models, groups, example_weights)
            for sums, rows_of_each in blocks:
                fitted = _discriminants(sums, fold.spread)
                for place, rows in enumerate(rows_of_each):
                    slopes = fitted.slopes[place]
                    evidence[rows] = fold.points[rows] @ slopes.T + fitted.offsets[place]
                    log_priors[rows] = fitted.log_frequencies[place]
        return evidence, log_priors

    def _without_own_fold(
        self, fold: _WhitenedFold, sums: _ClassSums, groups: np.ndarray, example_weights: csr_array
    ) -> Iterator[tuple[_ClassSums, list[np.ndarray]]]:
        """Yield blocks of this rank's clients that use these models: a model each, and their rows.

        In a client's model, what it shared gives way to all that it has outside the fold.
        """
        client_of_example = self._sample.clients[fold.held]
        own_clients = np.unique(client_of_example)
        users = own_clients[np.isin(groups[own_clients], sums.models)]
        for clients in _blocks(users, self._block_length()):
            models = groups[clients]
            places = np.searchsorted(sums.models, models)
            mass = sums.mass[places]
            squares = sums.squares[places]
            features = sums.features[places]

            cells = np.flatnonzero(np.isin(self._client_of_cell, clients))
            owners = np.searchsorted(clients, self._client_of_cell[cells])
            labels = self._label_of_cell[cells]
            weights = example_weights[models, clients][owners]
            more_counts = fold.rest.counts[cells] - fold.shared.counts[cells]
            more_sums = fold.rest.sums[cells] - fold.shared.sums[cells]
            mass[owners, labels] += weights * more_counts
            squares[owners, labels] += weights**2 * more_counts
            features[owners, labels] += weights[:, None] * more_sums

            is_left = squares > ROUNDING * sums.squares[places]
            of_clients = _ClassSums(
                models=models, mass=mass * is_left, squares=squares * is_left, features=features
            )
            yield of_clients, _rows_by_key(client_of_example, clients)

    def _block_length(self) -> int:
        """Return how many models' class sums are held at a time."""
        return max(1, BLOCK_ENTRIES // (self._class_count * self._sample.features.shape[1]))

    def _class_sums(
        self, fold: _WhitenedFold, example_weights: csr_array, alone: np.ndarray
    ) -> Iterator[_ClassSums]:
        """Yield the sums of the models that this rank needs, a block of models at a time."""
        length = self._block_length()
        for models in _blocks(np.flatnonzero(~alone), length):
            own = self._own_class_sums(fold, example_weights, models)
            yield _ClassSums(
                models=models,
                mass=self._sum(CLASS_COUNTS, own.mass),
                squares=self._sum(CLASS_COUNTS, own.squares),
                features=self._sum(FEATURE_MOMENTS, own.features),
            )
        # A model of one client's own data is computed where that client is, and never sent.
        is_here = np.isin(_first_feeders(example_weights), self._client_of_cell)
        for models in _blocks(np.flatnonzero(alone & is_here), length):
            yield self._own_class_sums(fold, example_weights, models)

    def _own_class_sums(
        self, fold: _WhitenedFold, example_weights: csr_array, models: np.ndarray
    ) -> _ClassSums:
        """Return the sums of some models over this rank's examples."""
        cell_weights = example_weights[models][:, self._client_of_cell].tocoo()
        # A sparse matrix that adds each cell, with its weight, to its class in each model.
        rows = cell_weights.row * self._class_count + self._label_of_cell[cell_weights.col]
        adder = csr_array(
            (cell_weights.data, (rows, cell_weights.col)),
            shape=(len(models) * self._class_count, len(self._client_of_cell)),
        )
        shape = (len(models), self._class_count)
        return _ClassSums(
            models=models,
            mass=(adder @ fold.shared.counts).reshape(shape),
            squares=(adder.power(2) @ fold.shared.counts).reshape(shape),
            features=(adder @ fold.shared.sums).reshape(*shape, -1),
        )

    def _own_priors(self, fold: _WhitenedFold) -> np.ndarray:
        """Return the label prior of each held example's client, from that client's other folds."""
        counts = np.zeros((self._client_count, self._class_count))
        counts[self._client_of_cell, self._label_of_cell] = fold.rest.counts
        return np.log(counts[self._sample.clients[fold.held]] + PRIOR_COUNT)


def _first_feeders(weights: csr_array) -> np.ndarray:
    """Return the first client that has weight in each model."""
    return weights.indices[weights.indptr[:-1]]


def _serves_one_client_alone(groups: np.ndarray, weights: csr_array) -> np.ndarray:
    """Return, for each model, whether one client is both its only feeder and its only user."""
    has_one_feeder = np.diff(weights.indptr) == 1
    has_one_user = np.bincount(groups) == 1
    feeder_is_user = groups[_first_feeders(weights)] == np.arange(weights.shape[0])
    return has_one_feeder & has_one_user & feeder_is_user


def _is_common(keys: np.ndarray, min_count: int) -> np.ndarray:
    """Return whether each entry of `keys` occurs at least `min_count` times."""
    return np.bincount(keys)[keys] >= min_count


def _blocks(items: np.ndarray, length: int) -> list[np.ndarray]:
    return [items[start : start + length] for start in range(0, len(items), length)]


def _rows_by_key(key_of_row: np.ndarray, keys: np.ndarray) -> list[np.ndarray]:
    """Return the rows that have each of `keys`, which are in ascending order."""
    rows = np.flatnonzero(np.isin(key_of_row, keys))
    rows = rows[np.argsort(key_of_row[rows], kind="stable")]
    ends = np.searchsorted(key_of_row[rows], keys, side="right")
    return np.split(rows, ends[:-1])


def _sum_of_products(features: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return Σ x xᵀ over these rows of `features`, in float64."""
    width = features.shape[1]
    total = np.zeros((width, width))
    for block_rows in _blocks(rows, BLOCK_EXAMPLES):
        block = features[block_rows].astype(np.float64)
        total += block.T @ block
    return total


def _whitening(scatter: np.ndarray, overall: np.ndarray, *, freedom: float) -> np.ndarray:
    """Return the matrix that makes the covariance within cells the identity.

    The `overall` covariance stands in where too few classes have two examples in one client.
    """
    width = len(scatter)
    within = (scatter + BORROWED_EXAMPLES * overall) / (freedom + BORROWED_EXAMPLES)
    shrinkage = max(MIN_SHRINKAGE, width / (width + freedom))
    mean_variance = max(np.trace(within) / width, 1e-5)
    within = (1 - shrinkage) * within + shrinkage * mean_variance * np.eye(width)
    return np.linalg.inv(np.linalg.cholesky(within)).T


def _discriminants(sums: _ClassSums, spread: float) -> _Discriminants:
    """Return the models' discriminants. A class mean of few examples is shrunk towards 0."""
    effective_examples = sums.mass**2 / np.maximum(sums.squares, TINY)
    kept = effective_examples * spread / (1 + effective_examples * spread)
    slopes = sums.features * (kept / np.maximum(sums.mass, TINY))[..., None]

    total_mass = sums.mass.sum(1, keepdims=True)
    examples_per_mass = total_mass / np.maximum(sums.squares.sum(1, keepdims=True), TINY)
    return _Discriminants(
        offsets=-np.einsum("kcd,kcd->kc", slopes, slopes) / 2,
        slopes=slopes,
        log_frequencies=np.log(sums.mass * examples_per_mass + PRIOR_COUNT),
    )


def _brier(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the squared distance of each example's probabilities from its one-hot label."""
    odds = np.exp(logits - logits.max(1, keepdims=True, initial=-np.inf))
    probabilities = odds / odds.sum(1, keepdims=True)
    of_true_label = probabilities[np.arange(len(labels)), labels]
    return np.square(probabilities).sum(1) - 2 * of_true_label + 1
