"""The round-based loop: draw clients, train each where its data is, and average the models."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aclmpi.errors import InputError, listing
from aclmpi.parallel.placement import place
from aclmpi.seeding import stream
from aclmpi.training.bench import Bench
from aclmpi.training.checkpoints import Outcome, collect
from aclmpi.training.cohort import State, state_of
from aclmpi.training.crew import Crew, Lesson, Phase
from aclmpi.training.trainer import Trainer, evaluation_steps
from aclmpi.training.wave import Job

SHARED_SNAPSHOT = -1


class Output(NamedTuple):
    """Models to score and store: each client's number, and the vector of a client's model."""

    groups: np.ndarray
    vector: Callable[[int], Tensor]


class RoundMethod:
    """FedAvg, with a hook for each thing that another method changes.

    `shared` has the averaged models, alike on every rank. `personal` has what this rank's
    clients keep, from the first round in which they take part.
    """

    shared_count = 1
    stacks = True  # whether clients may train side by side, which a penalty rules out

    def __init__(self, bench: Bench, job: Job) -> None:
        self.bench, self.job, self.config = bench, job, bench.config.fed
        self.crews = [
            Crew(bench, kind, job.label_prior, self.stacks) for kind in range(len(bench.models))
        ]
        self.shared = self.crews[0].initial.repeat(self.shared_count, 1)
        self.personal: dict[int, Tensor] = {}
        self.names = [job.name]  # of its outputs
        self.lottery = Lottery(bench.federation.sizes, self.config.share, bench.config.seed)

    def begin(self, number: int, drawn: np.ndarray) -> Lesson:
        """Collective, at the start of a round."""
        return Lesson([Phase(self.config.epochs)])

    def slot(self, client: int) -> int:
        """The shared model that the client trains this round."""
        return 0

    def start(self, client: int) -> Tensor:
        return self.shared[self.slot(client)]

    def keep(self, client: int, vector: Tensor) -> None:
        """Is given each trained vector, and must copy what it keeps."""

    def outputs(self) -> list[Output]:
        """Collective. One for each of `names`."""
        return [Output(np.zeros(len(self.job.groups), np.int64), self.start)]

    def crew(self, client: int) -> Crew:
        return self.crews[self.bench.kinds[client]]

    def here(self, clients: np.ndarray) -> list[int]:
        return clients[self.bench.federation.owners[clients] == self.bench.world.rank].tolist()


class Lottery:
    """Draws a round's clients, each with the same chance, and alike for any number of ranks.

    The draw is stratified by where 2, 4 and 8 ranks would place them, which evens out the load.
    """

    def __init__(self, sizes: np.ndarray, share: float, seed: int) -> None:
        self.size, self.seed = len(sizes), seed
        self.count = max(1, round(share * len(sizes)))
        self.strata = [place(sizes, ranks) for ranks in (8, 4, 2) if 2 * ranks <= self.count]

    def draw(self, number: int) -> np.ndarray:
        rng = stream(self.seed, "round", number)
        order = np.lexsort([rng.random(self.size), *self.strata])
        comb = (rng.integers(self.size) + np.arange(self.count) * self.size) // self.count
        return np.sort(order[comb])

    def never_drawn(self, rounds: int) -> int:
        return self.size - len(np.unique([self.draw(number) for number in range(rounds)]))


def play_round(method: RoundMethod, number: int, drawn: np.ndarray) -> float:
    """Collective. Clients weigh by their examples. Returns their mean training loss."""
    bench, sizes = method.bench, method.bench.federation.sizes
    lesson, mine = method.begin(number, drawn), sorted(method.here(drawn), key=lambda c: -sizes[c])
    sums, examples = torch.zeros_like(method.shared), np.zeros(len(method.shared))
    checks = torch.zeros((2, len(sizes)), device=bench.device)
    for crew in method.crews:
        clients = [client for client in mine if method.crew(client) is crew]
        for first in range(0, len(clients), crew.seats):
            seated = clients[first : first + crew.seats]
            for seat, client in enumerate(seated):
                crew.load(method.start(client), seat)
            losses = crew.train(seated, lesson, number)
            for seat, client in enumerate(seated):
                vector = crew.vector(seat)
                checks[0, client], checks[1, client] = losses[seat], vector.sum()
                method.keep(client, vector)
                if len(sums):
                    sums[method.slot(client)].add_(vector, alpha=sizes[client] / sizes[drawn].sum())
                    examples[method.slot(client)] += sizes[client]

    bench.reducer.sum(sums)
    found = bench.world.sum(np.concatenate([checks.cpu().numpy().ravel(), examples]))
    (own_losses, totals), examples = found[: 2 * len(sizes)].reshape(2, -1), found[2 * len(sizes) :]
    if len(broken := np.flatnonzero(~np.isfinite(own_losses + totals))):
        raise InputError(
            f"{method.job.name}: in round {number + 1} the model of client "
            f"{listing(repr(bench.federation.names[i]) for i in broken)} became NaN or infinite, "
            f"so it is not saved. Lower fed.lr (now {method.config.lr:g}), or look for values in "
            "that data that the model cannot take."
        )
    for k in np.flatnonzero(examples):  # a model that no client chose stays as it is
        torch.mul(sums[k], sizes[drawn].sum() / examples[k], out=method.shared[k])
    return float(own_losses[drawn].mean())


def train_in_rounds(
    trainer: Trainer, method: RoundMethod, advance: Callable[[float], None]
) -> dict[str, Outcome]:
    """Collective. Shares the trainer's checkpoints, signals and run folder."""
    bench, progress, job = trainer.bench, trainer.progress, method.job
    done = [progress.outcomes.get(name) for name in method.names]
    if all(outcome and outcome.stored for outcome in done):
        return {name: progress.outcomes[name] for name in method.names}
    if progress.method == job.name and all(done):
        _restore(trainer, method)
    else:
        progress.method, progress.step = job.name, 0
        for name in method.names:
            progress.outcomes.pop(name, None)
    marks = evaluation_steps(job.steps, bench.config.train.evaluations, 1)
    outcomes = [trainer.outcome(name, job.steps, marks) for name in method.names]

    for number in range(progress.step, job.steps):
        drawn = method.lottery.draw(number)
        with trainer.timed(outcomes[0], "train"):
            loss = play_round(method, number, drawn)
        progress.step = number + 1
        for outcome in outcomes:
            outcome.losses[number * len(outcome.losses) // job.steps] += loss
        if progress.step in marks:
            with trainer.timed(outcomes[0], "evaluate"):
                outputs = method.outputs()
                for outcome, output in zip(outcomes, outputs, strict=True):
                    models = _loaded(method, output, bench.federation.mine)
                    trainer.evaluate(
                        models, output.groups, job.label_prior, outcome, marks.index(progress.step)
                    )
        advance(progress.step / job.steps)
        if progress.step < job.steps:
            trainer.poll(0.0, _snapshots(trainer, method))

    with trainer.timed(outcomes[0], "store"):
        for name, outcome, output in zip(method.names, outcomes, outputs, strict=True):
            firsts = np.array(method.here(np.unique(output.groups, return_index=True)[1]), np.int64)
            states = ((n, state_of(model)) for n, model in _loaded(method, output, firsts))
            outcome.stored = collect(bench.world, states, partial(trainer.folder.model_path, name))
            outcome.groups = output.groups.tolist()
    bench.reducer.release()
    progress.method, progress.models = None, []
    trainer.poll(0.0, (), force=True)
    return dict(zip(method.names, outcomes, strict=True))


def _loaded(
    method: RoundMethod, output: Output, clients: np.ndarray
) -> Iterator[tuple[int, torch.nn.Module]]:
    """Each model that one of `clients` has, with its number. Each replaces the one before."""
    numbers, places = np.unique(output.groups[clients], return_index=True)
    for number, client in zip(numbers.tolist(), clients[places].tolist(), strict=True):
        yield number, method.crew(client).load(output.vector(client))


def _snapshots(trainer: Trainer, method: RoundMethod) -> Iterator[tuple[int, State]]:
    """Runs only if a checkpoint is due, and then on every rank."""
    kept = trainer.world.allgather(list(method.personal))
    trainer.progress.models = sorted(client for clients in kept for client in clients)
    if trainer.world.is_root:
        yield SHARED_SNAPSHOT, {"vector": method.shared.cpu()}
    for client, vector in method.personal.items():
        yield client, {"vector": vector.cpu()}


def _restore(trainer: Trainer, method: RoundMethod) -> None:
    method.shared.copy_(trainer.checkpoints.snapshot(SHARED_SNAPSHOT)["vector"])
    for client in trainer.progress.models:
        vector = trainer.checkpoints.snapshot(client)["vector"]
        if trainer.bench.federation.owners[client] == trainer.world.rank:
            method.personal[client] = vector.to(trainer.bench.device, copy=True)
