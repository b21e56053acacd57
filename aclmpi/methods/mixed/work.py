"""Fitting the mixed model in the loop: one trial of the spread between clients to a step."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch

from aclmpi.data.examples import Examples
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.world import World
from aclmpi.engine.data import ClientData
from aclmpi.engine.evaluation import find_scored_clients
from aclmpi.engine.jobs import Job, Output
from aclmpi.engine.kind import SHARED
from aclmpi.methods.mixed import contributions
from aclmpi.methods.mixed.design import Design, choose_design
from aclmpi.methods.mixed.findings import build_model, draw_findings, left_out_predictors
from aclmpi.methods.mixed.fitting import MAX_TRIALS, Fit, Fitter, Search
from aclmpi.methods.mixed.stored import attach_findings
from aclmpi.methods.mixed.sums import MarginalLikelihood, MixedRows
from aclmpi.methods.mixed.terms import list_terms
from aclmpi.models.mixed import MixedModel
from aclmpi.models.state import State

# The search for separation, the trials, and the findings.
STEPS = 1 + MAX_TRIALS + 1

INTERCEPTS = Label("each client's intercepts in the mixed model", Content.MODEL)


class MixedWork:
    """One rank's part in the mixed model's job. Every call is collective in the team."""

    examples = 0  # it draws no batches

    # Set by the first step, or else by `restore`.
    _fitter: Fitter
    _search: Search
    # Set by the last step.
    _fit: Fit
    _model: MixedModel

    def __init__(self, job: Job, data: ClientData, world: World, *, rank: int) -> None:
        """`world` is the team's, and `rank` is this rank's number in the whole job."""
        federation = data.federation
        self.job = job
        self.clients = np.flatnonzero(federation.owners == rank)  # before any that it borrowed
        self._data = data
        self._world = world
        self._likelihood = data.task.likelihood(federation.label_counts.sum(0))
        self._has_begun = False

        # Under disclosure a small client's rows count, but nothing is told of them alone. All
        # gradients cancel at the fit, so they are left out if even together they are too few.
        self._is_large = federation.sizes >= federation.min_count
        self._trains = self._is_large
        if federation.sizes[~self._is_large].sum() >= federation.min_count:
            self._trains = federation.sizes > 0

    def step(self, step: int) -> None:
        """Take the search on. The steps that are left over when it has ended do nothing."""
        if step == 0 or not self._has_begun:  # a timing may begin at any step
            self._prepare()
            self._search = self._fitter.begin()
        if step == self.job.steps - 1:
            self._finish()
        elif step > 0 and not self._search.has_ended:
            self._search = self._fitter.advance(self._search)

    def settle(self, done: int) -> np.ndarray:
        """Return zeros, since it has no curve of the training loss."""
        return np.zeros(self.job.curve_points)

    def outputs(self) -> list[Output]:
        """Return the finished model, which all clients use."""
        output = Output(
            groups=self.job.groups,
            model_of=lambda client: self._model,
            held_out_records=self._left_out_records,
        )
        return [output]

    def snapshots(self) -> Iterator[tuple[int, State]]:
        if self._world.is_root:
            yield SHARED, self._search.to_state()

    def restore(self, snapshots: Mapping[int, State]) -> None:
        self._prepare()
        self._search = Search.from_state(snapshots[SHARED])

    def model_bytes(self) -> int:
        return self._search.parameters.coefficients.nbytes

    def _prepare(self) -> None:
        """Choose the design, and build the fitter from this rank's training rows."""
        federation = self._data.federation
        aggregator = self._world.aggregator
        places, slots = self._own_rows(federation.train, self._trains)
        x = self._inputs(federation.train, places)
        design = choose_design(list_terms(federation.encoding), x, aggregator)
        rows = self._in_design(design, x, federation.train.y[places], slots)
        has_repeats = bool(federation.sizes.max() > 1)
        self._fitter = Fitter(rows, design, self._likelihood, aggregator, has_repeats=has_repeats)
        self._has_begun = True

    def _own_rows(self, examples: Examples, is_used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the places and the slots of the examples of this rank's clients that are used."""
        slots = np.repeat(np.arange(len(self.clients)), examples.sizes[: len(self.clients)])
        places = np.flatnonzero(is_used[self.clients][slots])
        return places, slots[places]

    def _inputs(self, examples: Examples, places: np.ndarray) -> np.ndarray:
        encoding = self._data.federation.encoding
        x = np.asarray(examples.x[places])
        return encoding.prepare(torch.from_numpy(x), clip=False).numpy()

    def _in_design(
        self, design: Design, x: np.ndarray, y: np.ndarray, slots: np.ndarray
    ) -> MixedRows:
        return MixedRows(
            z=design.standardise(x),
            responses=self._likelihood.responses(y),
            slots=slots,
            slot_count=len(self.clients),
        )

    def _finish(self) -> None:
        """Make the model with its findings."""
        fitter, aggregator = self._fitter, self._world.aggregator
        fit = fitter.fit(self._search)
        loading = np.sqrt(fit.parameters.ratio) * self._likelihood.effect_basis()

        own_intercepts = np.zeros((len(self._is_large), self._likelihood.width))
        own_intercepts[self.clients] = fit.blocks.modes @ loading
        own_intercepts[~self._is_large] = 0
        intercepts = aggregator.sum(INTERCEPTS, own_intercepts)

        (input_count,) = self._data.federation.encoding.input_shape
        model = build_model(fitter, fit, intercepts, input_count)
        findings = draw_findings(fitter, self._search, fit)
        attach_findings(
            model,
            findings,
            self._find_contributions(fit),
            loading=loading / np.sqrt(self._likelihood.task_loss_scale),
        )
        self._model = model.to(self._data.device).eval()
        self._fit = fit

    def _find_contributions(self, fit: Fit) -> contributions.Contributions | None:
        federation = self._data.federation
        is_scored = find_scored_clients(federation, self._world)
        if not contributions.can_find(is_scored, coefficient_count=len(fit.covariance)):
            return None
        places, slots = self._own_rows(federation.test, is_scored)
        x = self._inputs(federation.test, places)
        tests = self._in_design(self._fitter.design, x, federation.test.y[places], slots)
        parties = contributions.Parties(
            of_slots=self.clients, sizes=federation.sizes, gives=self._is_large, is_scored=is_scored
        )
        return contributions.find_contributions(
            self._fitter, fit, tests, parties, self._world.aggregator
        )

    def _left_out_records(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each own client with its training rows' records, each from a fit without it."""
        fit, rows, task = self._fit, self._fitter.rows, self._data.task
        marginal = MarginalLikelihood(rows, self._likelihood, fit.parameters)
        predictors = left_out_predictors(self._fitter, fit, marginal.predictors(fit.blocks.modes))
        outputs = torch.from_numpy(predictors @ self._likelihood.output_weights())
        train = self._data.federation.train
        places, _ = self._own_rows(train, self._trains)
        records = task.records(outputs, torch.from_numpy(train.y[places])).numpy()

        ends = np.bincount(rows.slots, minlength=rows.slot_count).cumsum()
        yield from zip(self.clients.tolist(), np.split(records, ends[:-1]), strict=True)
