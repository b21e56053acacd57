"""From trained networks to the clients' models: add the linear part, blend, score and store."""

import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor

from aclmpi.data.partitioning.folds import NEVER_HELD
from aclmpi.distributed.world import World
from aclmpi.engine.data import ClientData
from aclmpi.engine.evaluation import score
from aclmpi.engine.jobs import Output
from aclmpi.engine.recording.progress import Outcome
from aclmpi.methods.partial.hierarchy import Fitted, fitted_hierarchy
from aclmpi.methods.partial.members import HELD, members_name
from aclmpi.models.inference import in_batches
from aclmpi.models.state import state_of
from aclmpi.models.table import FOLDS, INPUT_DROPOUTS, Blend, narrowed
from aclmpi.planning.linear.rows import choose_rows
from aclmpi.planning.plan import Plan
from aclmpi.planning.statistics.clients import ClientStatistics
from aclmpi.storage.files import write_bytes
from aclmpi.storage.folder import RunFolder

SHARE_STEPS = 10


def blended(
    name: str,
    plan: Plan,
    statistics: ClientStatistics,
    data: ClientData,
    folder: RunFolder,
) -> tuple[Outcome | None, dict[str, Any]]:
    """Collective: rank 0's outcome, and what was chosen."""
    assert plan.bins is not None
    began, world, task = time.perf_counter(), statistics.world, data.task
    linear, rows = (
        statistics.build_linear_model(),
        choose_rows(data.federation, seed=statistics.config.seed, rank=world.rank),
    )
    fitted = fitted_hierarchy(linear, plan.groups)
    own_slopes = bool(fitted.state["own_slopes"].shape[1])
    with torch.random.fork_rng([]):
        blend = Blend(
            len(linear.design.basis.centre), task.width, plan.bins, plan.groups, own_slopes
        )
    for number, member in enumerate(blend.parts[:-1]):
        member.load_state_dict(world.on_root(partial(folder.model, members_name(name), number)))
    blend.parts[-1].load_state_dict(fitted.state)
    blend.to(data.device).eval()

    held = linear.design.rows.folds != NEVER_HELD
    unseen = torch.from_numpy(np.dstack([_unseen(blend, data, rows), fitted.unseen])[held])
    targets, clients = linear.design.rows.y[held], linear.design.rows.clients[held]
    shares, dispersion, losses = _shares(unseen, targets, data, world)
    blend.shares[:] = torch.from_numpy(np.append(np.repeat(shares[:-1] / FOLDS, FOLDS), shares[-1]))
    blend.firmness[:] = torch.tensor(_firmness(blend, fitted, dispersion))
    records = task.records(unseen @ torch.from_numpy(shares), targets).numpy()
    errors = np.zeros((len(plan.groups), task.bins), np.int64)
    for client in np.unique(clients) if task.bins else ():
        errors[client] = task.histogram(records[clients == client])
    errors, trained = world.sum(errors), time.perf_counter()

    output = Output(np.zeros_like(plan.groups), lambda _: blend)
    scored = dict(score(output, np.unique(linear.design.rows.clients), data, False))
    everyones = {client: r for part in world.gather(scored) for client, r in part.items()}

    def finish() -> Outcome:
        found = [everyones[client] for client in sorted(everyones)]
        curve = np.mean([each[:, 0].mean(dtype=np.float64) for each in found], keepdims=True)
        outcome = Outcome(np.concatenate(found), np.zeros(0), curve, errors)
        state, evaluated = state_of(blend), time.perf_counter()
        for group in range(plan.groups.max() + 1):
            own = narrowed(state, np.flatnonzero(plan.groups == group), group)
            write_bytes(folder.model_path(name, group), save(own))
        outcome.seconds |= {"train": trained - began, "evaluate": evaluated - trained}
        outcome.seconds["store"] = time.perf_counter() - evaluated
        return outcome

    kinds = [*(f"networks, input dropout {rate:g}" for rate in INPUT_DROPOUTS), "linear"]
    chosen = {
        "shares": dict(zip(kinds, shares.tolist(), strict=True)),
        "held_out_loss": dict(zip([*kinds, "blend"], losses, strict=True)),
        "priors": {key: v if v < np.inf else None for key, v in vars(fitted.priors).items()},
    }
    with world.agreement():
        return finish() if world.is_root else None, chosen


def _unseen(blend: Blend, data: ClientData, rows: np.ndarray) -> np.ndarray:
    """(rows, width, rates of dropout): the output of the member that held the row out."""
    found = np.zeros((len(rows), data.task.width, len(INPUT_DROPOUTS)))
    for number, (member, folds) in enumerate(zip(blend.parts, HELD, strict=False)):
        if (own := np.isin(data.federation.train.folds[rows], folds)).any():
            compute: Callable[[Tensor], Tensor] = partial(data.outputs, member, data.train)
            outputs = in_batches(member, data.on_device(rows[own]), data.train.x.shape[1], compute)
            found[own, :, number // FOLDS] = outputs.cpu().numpy()
    return found


def _shares(
    unseen: Tensor, targets: Tensor, data: ClientData, world: World
) -> tuple[np.ndarray, float, list[float]]:
    """The posterior mean of the parts' shares, which stays even where few rows speak. Also the
    loss of one unit of log likelihood, and the mean loss of each part and of the blend."""
    task, count = data.task, unseen.shape[2]
    grid = np.array(list(itertools.product(range(SHARE_STEPS + 1), repeat=count)))
    grid = grid[grid.sum(1) == SHARE_STEPS] / SHARE_STEPS

    def totals(mixes: np.ndarray) -> np.ndarray:
        each = (task.losses(unseen @ mix, targets).sum() for mix in torch.from_numpy(mixes))
        return world.sum(np.fromiter(each, np.float64))

    losses, rows = totals(grid), max(world.sum(np.array([len(unseen)]))[0], 1)
    dispersion = max(task.dispersion(losses.min() / rows), 1e-9)
    chances = np.exp((losses.min() - losses) / dispersion)
    shares = world.broadcast(chances @ grid / chances.sum())
    return shares, dispersion, (totals(np.vstack([np.eye(count), shares])) / rows).tolist()


def _firmness(blend: Blend, fitted: Fitted, dispersion: float) -> list[float]:
    """A new client's own weights should spread as these clients' do."""
    chosen = {
        "own_slopes": min(fitted.priors.slopes, 1e12),
        "own_intercepts": fitted.priors.intercepts,
    }
    return [
        chosen.get(name.rpartition(".")[2])
        or dispersion / max(float(values.detach().square().mean()), 1e-12)
        for name, values in blend.own().items()
    ]
