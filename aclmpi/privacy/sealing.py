"""From a source's clients to a federation without training examples, and a vault that has them."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from aclmpi.config import Config
from aclmpi.data.clients import LoadedClients
from aclmpi.data.features.encoding import Encoding
from aclmpi.data.federation import (
    Examples,
    Federation,
    check_inputs,
    common_labels,
    common_shape,
    examples_joined,
    numbered,
)
from aclmpi.data.partitioning.folds import FOLDS, NEVER_HELD
from aclmpi.distributed.moments import pooled_moments
from aclmpi.distributed.world import World
from aclmpi.privacy import scaling
from aclmpi.privacy.ledger import Ledger
from aclmpi.privacy.vault import Vault
from aclmpi.tasks.task import Task


class Sealing:
    """All that this sends is public by assumption: names, sizes, shapes, and with `from-data`
    the classes, ranges and scales. Both steps are collective."""

    def __init__(self, held: LoadedClients, config: Config, world: World) -> None:
        """Leaves a `federation` whose scales and label counts are yet to be learnt."""
        assert config.privacy
        self.config, self.world, self.ends = config, world, held.ends
        self.by_client, mine = (
            config.privacy.unit == "client",
            np.flatnonzero(held.owners == world.rank),
        )
        shape = common_shape(held.clients, [held.names[i] for i in mine], world)
        labels = []
        if held.task.has_classes:
            labels = held.labels or common_labels(held.clients, world)

        def uncoded(parts: list[np.ndarray]) -> np.ndarray:
            y = np.concatenate(parts) if parts else held.task.join_targets([])
            return (y if held.labels or not labels else numbered(y, labels)).astype(np.float64)

        clients = held.clients
        train = examples_joined([(c.x_train, c.y_train) for c in clients], shape, uncoded, [])
        self._test = examples_joined([(c.x_test, c.y_test) for c in clients], shape, uncoded, [])
        if self.ends:
            held.task.clip_targets(train.y, self.ends)
        sizes, test_sizes = (
            world.allgather_rows(np.diff(p.starts), held.owners) for p in (train, self._test)
        )
        check_inputs(config.data, shape, test_sizes)
        shares = [np.ones(len(c.y_train)) if c.shares is None else c.shares for c in clients]
        if self.by_client:
            shares = [np.full(len(own), 1 / len(own)) for own in shares]
        self._train, self._shares = train, np.concatenate([np.zeros(0), *shares]).astype(np.float32)

        bounds = (-1, 1) if "backbone" in held.reader else held.levels
        moments = [0.0] * shape[-1], [1.0] * shape[-1]
        encoding = Encoding(
            config.data.source, labels, [*shape], *moments, config.data.crop, held.reader
        )
        if config.privacy.known == "from-data":
            encoding = self._from_data(encoding, held.task)
        else:
            encoding = replace(
                encoding,
                target=held.task.from_schema(labels, self.ends).stored(),
                bounds=list(bounds or ()) or None,
            )
        counts = scaling.spread_over(np.ones((len(sizes), encoding.task.stratum_count)), sizes)
        nothing = Examples(train.x[:0].copy(), train.y[:0].copy(), 0 * train.starts, train.folds)
        self.federation = Federation(
            names=held.names,
            owners=held.owners,
            movable=np.zeros(len(sizes), bool),
            mine=mine,
            train=nothing,
            test=self._test,
            split_keys=[],
            test_split_keys=[client.test_split_keys for client in clients],
            label_counts=counts,
            fold_counts=np.eye(FOLDS + 1, dtype=np.int64)[NEVER_HELD] * sizes[:, None],
            sizes=sizes,
            test_sizes=test_sizes,
            example_bytes=4 * int(np.prod(shape)),
            digests=[f"{size} examples" for size in sizes],
            encoding=encoding,
            usual={},
            true_groups=held.true_groups,
            notes=list(held.notes),
            tested=[] if self.by_client else held.tested,
            read=None,
            read_seconds=0.0,
        )

    def opened(
        self, ledger: Ledger, stored: dict[str, Any] | None, device: torch.device
    ) -> tuple[Federation, Vault]:
        """`stored` is the record of an earlier attempt, whose releases are used again."""
        federation, train, ends = self.federation, self._train, self.ends
        examples, sizes = (train.x, train.y, self._shares), federation.sizes
        vault = Vault(examples, sizes, federation.owners, ledger, self.world, device)
        encoding, counts = federation.encoding, federation.label_counts
        if stored:
            encoding, counts = Encoding(**stored["encoding"]), np.array(stored["label_counts"])
            vault.units = np.array(stored["units"])
        else:
            if scaling.SUBJECTS in ledger:  # every mean is over them, so they come first
                vault.units = scaling.noisy_subjects(sizes, vault)
            if scaling.MEANS in ledger:
                encoding = scaling.with_noisy_scales(
                    encoding, ends if encoding.task.is_scaled_with_inputs else None, vault
                )
            task = scaling.with_noisy_coding(encoding.task, vault)
            encoding = replace(encoding, target=task.stored())
            if scaling.COUNTS in ledger:
                counts = scaling.noisy_counts(encoding, sizes, vault)
        coded = encoding.task.encode
        # Where the ranks are trusted, the engine trains as usual, and its updates pass the vault.
        shown = train if self.by_client else federation.train
        shown = shown._replace(y=coded(shown.y), folds=np.full(len(shown.y), NEVER_HELD, np.int8))
        test = self._test._replace(y=coded(self._test.y))
        del self._train, self._shares
        return replace(
            federation, train=shown, test=test, encoding=encoding, label_counts=counts
        ), vault

    def _from_data(self, encoding: Encoding, task: type[Task]) -> Encoding:
        x, y, measured = self._train.x, self._train.y, scaling.columns_of(encoding).measured
        mean, std = np.array([encoding.mean, encoding.std])
        if count := len(measured):
            found = pooled_moments(x[..., :count].reshape(-1, count), self.world).as_float32()
            mean[:count], std[:count] = found[0], np.where(measured, found[1], 1)
        target = task.from_public_targets([y], encoding.labels, self.world).stored()
        return replace(encoding, mean=mean.tolist(), std=std.tolist(), target=target)
