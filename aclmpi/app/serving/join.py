"""Placing a new client in a finished run, with no retraining."""

from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.app.serving.fitness import assess_fit
from aclmpi.app.serving.models import Models
from aclmpi.data.names import value_key
from aclmpi.errors import InputError, listing
from aclmpi.methods.partial import newcomers
from aclmpi.methods.registry import joinable
from aclmpi.models.table import Blend
from aclmpi.planning.statistics import divergences
from aclmpi.planning.statistics.features import describe, pretrained_network
from aclmpi.planning.statistics.summaries import FourierMap, Summaries, sum_by, summarise
from aclmpi.storage.files import locked, writing

# A client's own weights are fitted to so many of its examples at most.
MAX_FITTED = 5000


def join(models: Models, path: Path, client: str) -> dict[str, Any]:
    """Adds one file under joined/, and changes no other."""
    run, client = models.run, client.strip()
    if run.config.privacy:
        raise InputError(
            f"{run.path} is private, and joining would store what no noise protects. Use another "
            "client's model for predictions, or train again with this client."
        )
    methods = joinable(run.config.methods)
    if not methods:
        raise InputError(
            f"{run.path} has no shared model to join. Train one of {listing(joinable())}."
        )
    _check_name(models, client)
    newcomer = _Newcomer(models, path, client)
    record: dict[str, Any] = {"client": client, "label_counts": newcomer.counts.tolist()}
    distances = {method: newcomer.distances(method) for method in methods}
    record["models"] = {m: newcomer.best_of(m, int(row.argmin())) for m, row in distances.items()}
    record["divergences"] = {method: row.tolist() for method, row in distances.items()}
    placed = record["models"].items()
    record["weights"] = {m: newcomer.weights(m, n) for m, n in placed if run.pools_in_part(m)}
    record["margins"] = {m: newcomer.margin(m, n) for m, n in placed if models.task.bins}
    record["scores"], record["fits"] = {}, {}
    for method, number in placed:
        fit = assess_fit(models, method, number, *newcomer.under(method, number))
        record["scores"][method], record["fits"][method] = fit.score, not fit.warning
        newcomer.notes += [fit.warning] if fit.warning else []
    with writing(run.path / "joined"):
        (run.path / "joined").mkdir(exist_ok=True)
        with locked(run.path / "joined" / ".lock"):
            _check_name(Models(run), client)
            run.write(run.joined_name(client), record)
    return record | {"notes": newcomer.notes}


def _check_name(models: Models, client: str) -> None:
    if not client:
        raise InputError("The new client needs a name. Give one with --client.")
    if known := models.find(client):
        fix = f", or delete {models.run.path / models.run.joined_name(known)}" * (
            known in models.joined
        )
        raise InputError(f"'{known}' is already a client of this run. Choose another name{fix}.")


class _Newcomer:
    def __init__(self, models: Models, path: Path, client: str) -> None:
        self.models, self.run = models, models.run
        data = models.read(path, labelled=True)
        assert data.y is not None
        self.x, self.y, self.notes = data.x, data.y, list(data.notes)
        if data.clients is not None and len(names := set(map(value_key, data.clients))) > 1:
            if value_key(client) not in names:
                raise InputError(
                    f"{path} has rows of {listing(sorted(names))}, and none of '{client}'. "
                    "Name one of those, or give that client's rows alone."
                )
            own = np.array([value_key(name) == value_key(client) for name in data.clients])
            self.x, self.y = self.x[own], self.y[own]
            self.notes.append(f"Only the {own.sum():,} rows of '{client}' are used.")
        task = models.task
        self.targets = torch.from_numpy(task.encode(self.y))
        self.y = task.strata(self.targets.numpy())
        self.counts = np.bincount(self.y, minlength=task.stratum_count)
        self.rows = torch.arange(len(self.x))
        self.some = self.rows[:: -(-len(self.x) // MAX_FITTED)]

    def weights(self, method: str, number: int) -> dict[str, list[float]]:
        own = self._fitted(method, number, self.some).own()
        return {name: values.flatten().tolist() for name, values in own.items()}

    def margin(self, method: str, number: int) -> float:
        """From errors on examples that the model did not see."""
        task, parts = self.models.task, []
        for rows, others in ((self.some[::2], self.some[1::2]), (self.some[1::2], self.some[::2])):
            if self.run.pools_in_part(method):
                model: nn.Module = self._fitted(method, number, others)
            else:
                model = self.models.model(method, number)
            parts.append(task.records(self._outputs(model, rows), self.targets[rows]))
        own = task.histogram(torch.cat(parts).numpy())
        return float(task.margins(own[None], self.models.errors(method).sum(0))[0])

    def _fitted(self, method: str, number: int, rows: Tensor) -> Blend:
        state, x = self.run.model(method, number), self.models.inputs(self.x, rows)
        return newcomers.fitted(state, x, self.targets[rows], self.models.task)

    def _outputs(self, model: nn.Module, rows: Tensor) -> Tensor:
        return self.models.outputs(model, self.x, rows, torch.zeros_like(self.rows))

    def under(self, method: str, number: int) -> tuple[Tensor, Tensor]:
        """A model's outputs and the targets. One that pools in part has the client's intercept."""
        task = self.models.task
        if not self.run.pools_in_part(method):
            outputs = self._outputs(self.models.model(method, number), self.rows)
            prior = task.offsets(self.counts) * self.run.plans[method]["label_prior"]
            return outputs + torch.from_numpy(prior), self.targets
        outputs = self._outputs(newcomers.blank(self.run.model(method, number)), self.rows)
        return newcomers.shifted(outputs, self.targets, task), self.targets

    def _loss(self, method: str, number: int) -> float:
        return float(self.models.task.losses(*self.under(method, number)).mean())

    def best_of(self, method: str, group: int) -> int:
        """The group's model; or with several architectures, the one that suits the client."""
        own = np.unique(
            np.array(self.run.methods[method]["groups"])[self.run.groups(method) == group]
        )
        return int(own[0] if len(own) == 1 else min(own, key=partial(self._loss, method)))

    def distances(self, method: str) -> np.ndarray:
        """The divergence to each group, taken as one client; or how much worse its model is."""
        groups, name = self.run.groups(method), self.run.plans[method].get("divergence")
        if not groups.any():
            return np.zeros(1)
        if name not in ("label-js", "joint", "conditional"):
            best = (self.best_of(method, group) for group in range(groups.max() + 1))
            losses = np.array([self._loss(method, number) for number in best])
            return losses - losses.min()
        if name == "label-js":
            pooled = sum_by(groups, self.run.label_counts, groups.max() + 1)
            return divergences.label_js(self.counts[None], pooled)[0]
        stored = self.run.arrays("plan.npz", f"{method}/profiles/")
        variances, profiles = stored.pop("variances"), Summaries(**stored)
        if name == "conditional":
            row = divergences.conditional(self.summary, profiles, variances)[0]
            if not np.isnan(row).all():
                # A group with none of the client's classes has no model for them.
                return np.nan_to_num(row, nan=np.nanmax(row) + 1)
        return divergences.joint(self.summary, profiles)[0]

    @cached_property
    def summary(self) -> Summaries:
        kind, network = self.run.config.plan.features, None
        if kind == "learned":
            state = self.run.arrays("plan.npz", "warm-up/")
            network = self.models.network({name: torch.from_numpy(v) for name, v in state.items()})
        elif kind == "pretrained":
            network = pretrained_network(self.models.encoding)
        mapping = FourierMap(**self.run.arrays("plan.npz", "features/"))
        inputs = partial(self.models.inputs, self.x)
        blocks = torch.arange(len(self.x)).split(1024)
        features = np.concatenate(
            [mapping(describe(network, inputs, b, self.models.encoding)) for b in blocks]
        )
        return summarise(features, self.y, np.zeros_like(self.y), (1, len(self.counts)))
