"""One fold's data: what its run trains on, and what is held out from that run."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from aclmpi.app.running.loading import LoadedData, load_configured_backbone, reading_world
from aclmpi.app.running.own_data import open_source
from aclmpi.config import Config
from aclmpi.config.schema import PlanConfig
from aclmpi.data.assembly import federate
from aclmpi.data.clients import Client, LoadedClients, Reader
from aclmpi.data.common_format import (
    CLIENT_SIZES,
    CommonFormat,
    agree_on_format,
    number_labels,
)
from aclmpi.data.loading import load_clients
from aclmpi.data.names import value_key
from aclmpi.data.partitioning.cross_validation import Fold
from aclmpi.data.spool import Inputs
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.world import World
from aclmpi.errors import InputError
from aclmpi.plugins import Code

SHARES_SUBJECTS = Label("whether a held-out client's subjects occur at others", Content.STATISTIC)

NO_LINE = 0


@dataclass(frozen=True, kw_only=True)
class HeldOut:
    """The examples that a fold scores on this rank, client after client."""

    x: Inputs
    y: np.ndarray  # classes by their number; other targets as the user has them
    clients: np.ndarray  # each example's, by its number among all clients
    subjects: np.ndarray  # each example's split key, or NaN without `data.subject`
    lines: np.ndarray  # in a table's file, or NO_LINE


@dataclass(frozen=True, kw_only=True)
class FoldData:
    """A fold's two sides."""

    config: Config  # which names no client that the run lacks
    training: LoadedData  # of the clients that have training examples, numbered anew
    held_out: HeldOut
    shares_subjects: bool  # whether rows were kept from training for their subjects' sake


def load_fold(
    config: Config, fold: Fold, *, world: World, device: torch.device, code: Code
) -> FoldData:
    """Read the data as if the fold's examples did not exist, and set those aside.

    Every rank of `world` must call it.
    """
    source, own = open_source(config, code, world)
    backbone = load_configured_backbone(config, source, world, device)
    reading = reading_world(config, world)
    loaded = load_clients(source, config.seed, reading, own=own, backbone=backbone, fold=fold)
    common = agree_on_format(loaded, reading)

    numbers = loaded.numbers_on(world.rank)
    own_sizes = np.array([len(client.y_train) for client in loaded.clients], np.int64)
    trains = world.aggregator.by_client(CLIENT_SIZES, own_sizes, loaded.owners) > 0
    if not trains.any():
        raise InputError(
            "No row is left to train on, since this fold has all the subjects. If data.subject "
            "tells people apart only within a client, put the client's name in it."
        )
    withholds_more = any(
        len(client.y_test) and not fold.scores(number)
        for number, client in zip(numbers.tolist(), loaded.clients, strict=True)
    )

    training = _training_side(loaded, np.flatnonzero(trains), common, world.rank)
    fixed = config.train.placement == "fixed"
    federation = federate(training, source, config.seed, reading, fixed=fixed)
    absent = [loaded.names[number] for number in np.flatnonzero(~trains)]
    return FoldData(
        config=_without_clients(config, absent),
        training=LoadedData(federation=federation, backbone=backbone),
        held_out=_held_out_side(loaded, fold, common, world.rank),
        shares_subjects=any(world.aggregator.collect(SHARES_SUBJECTS, withholds_more)),
    )


def _training_side(
    loaded: LoadedClients, kept: np.ndarray, common: CommonFormat, rank: int
) -> LoadedClients:
    """Return the `kept` clients without test examples. The classes stay those of all clients."""

    def for_training(client: Client) -> Client:
        y = client.y_train
        if common.labels and not common.numbered_by_source:
            y = number_labels(y, common.labels)
        keys = client.split_keys
        return replace(
            client,
            y_train=y,
            x_test=client.x_train[:0],
            y_test=y[:0],
            test_split_keys=None if keys is None else keys[:0],
        )

    read_any = loaded.read
    is_kept = np.isin(loaded.numbers_on(rank), kept)
    own = [client for client, keeps in zip(loaded.clients, is_kept, strict=True) if keeps]
    true_groups = None
    if loaded.true_groups is not None:
        _, true_groups = np.unique(loaded.true_groups[kept], return_inverse=True)
    return replace(
        loaded,
        names=[loaded.names[number] for number in kept],
        owners=loaded.owners[kept],
        clients=[for_training(client) for client in own],
        read=Reader(
            lambda wanted: [for_training(client) for client in read_any(kept[wanted])],
            seconds=read_any.seconds,
        ),
        movable=np.broadcast_to(loaded.movable, len(loaded.names))[kept],
        labels=common.labels or None,
        true_groups=true_groups,
        notes=[],
        local_notes=[],
        tested=[],
    )


def _held_out_side(loaded: LoadedClients, fold: Fold, common: CommonFormat, rank: int) -> HeldOut:
    """Return the test examples of those of this rank's clients that the fold scores."""
    own = zip(loaded.numbers_on(rank).tolist(), loaded.clients, strict=True)
    scored = {number: client for number, client in own if fold.scores(number)}
    test = common.join_test_examples(list(scored.values()))
    lines_by_client = {origin.client: origin.lines for origin in loaded.tested}

    subjects = np.full(len(test.y), np.nan)
    lines = np.full(len(test.y), NO_LINE)
    for slot, (number, client) in enumerate(scored.items()):
        rows = slice(test.starts[slot], test.starts[slot + 1])
        if client.test_split_keys is not None:
            subjects[rows] = client.test_split_keys
        if lines_by_client.get(number) is not None:
            lines[rows] = lines_by_client[number]
    clients = np.repeat(np.array(list(scored), np.int64), test.sizes)
    return HeldOut(x=test.x, y=test.y, clients=clients, subjects=subjects, lines=lines)


def _without_clients(config: Config, absent: list[str]) -> Config:
    """Return the config with these clients taken out of the groups and models that list them."""
    absent_keys = {value_key(name, match_case=config.data.match_case) for name in absent}

    def present(names: list[str]) -> list[str]:
        match_case = config.data.match_case
        return [name for name in names if value_key(name, match_case=match_case) not in absent_keys]

    def in_groups(plan: PlanConfig) -> PlanConfig:
        if not plan.given:
            return plan
        groups = {group: present(names) for group, names in plan.given.items() if present(names)}
        return plan.model_copy(update={"given": groups})

    models = [
        model.model_copy(update={"clients": present(model.clients)})
        for model in config.models
        if model.share or not model.clients or present(model.clients)
    ]
    entries = [entry.model_copy(update={"plan": in_groups(entry.plan)}) for entry in config.entries]
    changes: dict[str, object] = {}
    if config.models:
        changes["models"] = models
    if config.plan.given:
        changes["plan"] = in_groups(config.plan)
    if any(entry.plan.given for entry in config.entries):
        changes["entries"] = entries
    return config.model_copy(update=changes)
