"""From a source's clients to a federation that has no rows, and a vault that has them all."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from aclmpi.config import Config
from aclmpi.config.schema import PrivacyConfig
from aclmpi.data.clients import LoadedClients
from aclmpi.data.common_format import agree_on_format, check_crop
from aclmpi.data.examples import Examples, digest_client
from aclmpi.data.features.encoding import Encoding
from aclmpi.data.federation import Federation
from aclmpi.data.names import column_key
from aclmpi.data.partitioning.folds import FOLDS, NEVER_HELD
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.moments import moments_without_sizes
from aclmpi.distributed.world import World
from aclmpi.privacy.ledger import Ledger
from aclmpi.privacy.rows import GuardedRows
from aclmpi.privacy.scaling import Columns, input_columns
from aclmpi.privacy.sizes import spread_over
from aclmpi.privacy.vault import Vault

# The one client that a run shows where whole clients are protected.
ALL_CLIENTS = "all clients"

SPLIT_FINGERPRINT = Label("a fingerprint of the secret that splits a host's rows", Content.PUBLIC)


class Sealing:
    """A private run's rows, between their loading and their move into the vault.

    `federation` has only what is public. Its sizes and scales are placeholders until the vault
    has released them.
    """

    def __init__(self, loaded: LoadedClients, config: Config, world: World) -> None:
        """Agree on what is public. Every rank must call it."""
        assert config.privacy
        self.target_ends = loaded.ends
        self._protects_clients = config.privacy.unit == "client"
        self._names = loaded.names
        self._owners = loaded.owners
        self._own_clients = loaded.numbers_on(world.rank)

        common = agree_on_format(loaded, world)
        check_crop(config.data, common.shape)
        train, test = common.join_clients(loaded.clients)
        self._train = train._replace(y=train.y.astype(np.float64))
        self._test = test._replace(y=test.y.astype(np.float64))
        if loaded.ends:
            loaded.task.clip_targets(self._train.y, loaded.ends)
            loaded.task.clip_targets(self._test.y, loaded.ends)
        self._train_shares = self._shares(train, [client.shares for client in loaded.clients])
        self._test_shares = self._shares(test, [client.test_shares for client in loaded.clients])

        encoding = Encoding(
            source=config.data.source,
            labels=common.labels,
            shape=list(common.shape),
            mean=[0.0] * common.shape[-1],
            std=[1.0] * common.shape[-1],
            crop=config.data.crop,
            reader=_public_reader(loaded.reader, config.privacy),
        )
        if config.privacy.known == "from-data":
            encoding = self._with_scales_from_data(encoding, loaded, world)
        else:
            encoding = _with_declared_scales(encoding, loaded)
        bounded = encoding.task.with_declared_bounds(config.data, loaded.ends)
        encoding = replace(encoding, target=bounded.stored())

        fingerprints = world.aggregator.collect(SPLIT_FINGERPRINT, loaded.split_fingerprint)
        # A protected client's rows all count towards one budget, however they are split.
        self.splits = [] if self._protects_clients else [fingerprints[r] for r in loaded.owners]
        self.federation = self._federation_without_rows(encoding, loaded, world.rank)

    def own_digests(self) -> dict[str, str]:
        """Return a hash of each of this rank's clients' rows, which must not leave this host."""
        exact = self.federation.encoding.exact_input_count
        return {
            self._names[client]: digest_client(
                self._train, self._test, slot, input_count=exact
            ).hex()
            for slot, client in enumerate(self._own_clients)
        }

    def into_vault(self, ledger: Ledger, world: World, device: torch.device) -> Vault:
        """Return the vault, which from here on is the only way to the rows."""
        return Vault(
            training=self._guarded(self._train, self._train_shares, device),
            test=self._guarded(self._test, self._test_shares, device),
            owners=self._owners,
            ledger=ledger,
            world=world,
            trusted_clients=self._trusted_clients if self._protects_clients else None,
        )

    def publish(
        self, encoding: Encoding, sizes: np.ndarray, label_counts: np.ndarray | None = None
    ) -> Federation:
        """Put what the vault has released into the federation, and return it.

        Without `label_counts`, each client's size is spread evenly over the strata.
        """
        if label_counts is None:
            label_counts = spread_over(np.ones((len(sizes), encoding.task.stratum_count)), sizes)
        no_targets = encoding.task.encode(self._train.y[:0])
        self.federation = replace(
            self.federation,
            encoding=encoding,
            sizes=sizes,
            label_counts=label_counts,
            fold_counts=_never_held(sizes),
            train=self.federation.train._replace(y=no_targets),
            test=self.federation.test._replace(y=no_targets),
        )
        return self.federation

    def _shares(self, examples: Examples, given: list[np.ndarray | None]) -> np.ndarray:
        """Return each row's share in its protected unit: a client, a subject or itself."""
        shares = [np.zeros(0)]
        for size, in_subjects in zip(examples.sizes, given, strict=True):
            if self._protects_clients:
                shares.append(np.full(size, 1 / max(size, 1)))
            elif in_subjects is None:
                shares.append(np.ones(size))
            else:
                shares.append(in_subjects)
        return np.concatenate(shares).astype(np.float32)

    def _own_sizes(self, examples: Examples) -> np.ndarray:
        """Return every client's number of these examples on this rank."""
        sizes = np.zeros(len(self._owners), np.int64)
        sizes[self._own_clients] = examples.sizes
        return sizes

    def _guarded(self, examples: Examples, shares: np.ndarray, device: torch.device) -> GuardedRows:
        sizes = self._own_sizes(examples)
        x = np.asarray(examples.x)
        return GuardedRows(x=x, y=examples.y, shares=shares, sizes=sizes, device=device)

    def _with_scales_from_data(
        self, encoding: Encoding, loaded: LoadedClients, world: World
    ) -> Encoding:
        """Return the encoding with each client's rounded moments taken as public."""
        clients = [self._train.of(slot) for slot in range(len(self._own_clients))]
        measured = Columns.of(input_columns(encoding)).measured
        mean, std = np.array([encoding.mean, encoding.std])
        width = len(measured)
        if measured.any():
            stored = [np.asarray(x)[..., :width] for x, _ in clients]
            inputs = [x[..., measured].reshape(-1, measured.sum()) for x in stored]
            moments = moments_without_sizes(inputs, measured.sum(), world)
            mean[:width][measured], std[:width][measured] = moments.as_float32()
        task = loaded.task.from_public_targets([y for _, y in clients], encoding.labels, world)
        return replace(encoding, mean=mean.tolist(), std=std.tolist(), target=task.stored())

    def _federation_without_rows(
        self, encoding: Encoding, loaded: LoadedClients, rank: int
    ) -> Federation:
        names, owners, true_groups = loaded.names, loaded.owners, loaded.true_groups
        if self._protects_clients:
            names, owners, true_groups = [ALL_CLIENTS], np.zeros(1, np.int64), None
        mine = np.flatnonzero(owners == rank)
        no_rows = Examples(
            x=np.zeros((0, *encoding.shape), np.float32),
            y=self._train.y[:0].copy(),
            starts=np.zeros(len(mine) + 1, np.int64),
            folds=np.zeros(0, np.int8),
        )
        sizes = np.ones(len(names), np.int64)
        return Federation(
            names=names,
            owners=owners,
            movable=np.zeros(len(names), bool),
            sizes=sizes,
            test_sizes=np.zeros_like(sizes),
            label_counts=np.ones((len(names), encoding.task.stratum_count), np.int64),
            fold_counts=_never_held(sizes),
            digests=[""] * len(names),  # a hash would tell two data sets apart
            true_groups=true_groups,
            encoding=encoding,
            example_bytes=4 * int(np.prod(encoding.shape)),
            usual={},
            notes=list(loaded.notes),
            local_notes=list(loaded.local_notes),
            mine=mine,
            train=no_rows,
            test=no_rows,
            split_keys=[None] * len(mine),
            test_split_keys=[None] * len(mine),
            tested=[],
            read=None,
            read_seconds=0.0,
        )

    def _trusted_clients(self) -> Federation:
        """Return the real clients, with the training rows and the sizes of this rank's alone."""
        task = self.federation.encoding.task
        sizes = self._own_sizes(self._train)
        train = self._train._replace(
            y=task.encode(self._train.y), folds=np.full(len(self._train.y), NEVER_HELD, np.int8)
        )
        slots = len(self._own_clients)
        return replace(
            self.federation,
            names=self._names,
            owners=self._owners,
            movable=np.zeros(len(sizes), bool),
            sizes=sizes,
            test_sizes=np.zeros_like(sizes),
            label_counts=np.ones((len(sizes), task.stratum_count), np.int64),
            fold_counts=_never_held(sizes),
            digests=[""] * len(sizes),
            mine=self._own_clients,
            train=train,
            test=self.federation.test._replace(starts=np.zeros(slots + 1, np.int64)),
            split_keys=[None] * slots,
            test_split_keys=[None] * slots,
        )


def _public_reader(reader: dict[str, Any], privacy: PrivacyConfig) -> dict[str, Any]:
    """Return the rules for reading, with the schema's spelling of a protected client's columns."""
    if privacy.unit != "client" or privacy.known == "from-data" or "features" not in reader:
        return reader
    declared = {column_key(name): name for name in privacy.known}
    features = [feature | {"name": declared[feature["key"]]} for feature in reader["features"]]
    return reader | {"features": features}


def _with_declared_scales(encoding: Encoding, loaded: LoadedClients) -> Encoding:
    """Return the encoding with the ranges of the schema, and the task that those suggest."""
    bounds = (-1, 1) if "backbone" in loaded.reader else loaded.levels
    task = loaded.task.from_schema(encoding.labels, loaded.ends)
    return replace(encoding, target=task.stored(), bounds=list(bounds) if bounds else None)


def _never_held(sizes: np.ndarray) -> np.ndarray:
    """Return the fold counts of clients of these sizes, of whom no row is ever held out."""
    counts = np.zeros((len(sizes), FOLDS + 1), np.int64)
    counts[:, NEVER_HELD] = sizes
    return counts
