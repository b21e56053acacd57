"""What has been released. It is on disk before the release is made, so a crash forgets nothing.

A row is a training row or a test row, never both, so each kind has the whole budget and a list
of its own. A protected client has both kinds, and all its releases are in the first list.

Every rank keeps its own ledger, and works out the noise from its own config. What rank 0 reads
from the run folder is checked against that config before any of it is used.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any, NoReturn

import numpy as np

from aclmpi.config.schema import PrivacyConfig
from aclmpi.distributed.world import World
from aclmpi.errors import InputError
from aclmpi.privacy.accounting import NoisySum, Release, calibrate, epsilon_of
from aclmpi.storage.folder import RunFolder
from aclmpi.storage.layout import LEDGER

# A run that was cut short before it had a plan begins again, if it spent less than this of ε.
MAX_LOST = 0.9
LOST = " (lost"
# Another version of the accountant may put the same releases this much higher.
ACCOUNTANT_TOLERANCE = 1e-4


class Ledger:
    """A run's releases, alike on every rank. Every client has the same ones, and so the same ε."""

    def __init__(
        self, config: PrivacyConfig, folder: RunFolder, world: World, splits: list[str | None]
    ) -> None:
        """Open the folder's ledger, or begin one. Every rank must call it.

        `splits` has, for each client, the fingerprint of the secret that split its rows.
        """
        self.config = config
        self.folder = folder
        self.world = world
        self.splits = splits
        self.releases: dict[str, Release] = {}
        self.test_releases: dict[str, Release] = {}
        self._kept: dict[str, dict[str, Any]] = {}

        # A run that has a plan keeps the releases that it began with.
        stored, self.is_resumed = world.on_root(self._read)
        if stored is not None:
            with world.agreement():
                self._take_over(stored)

    def __contains__(self, name: str) -> bool:
        return name in self.releases or name in self.test_releases

    def __getitem__(self, name: str) -> Release:
        return (self.releases | self.test_releases)[name]

    def plan_releases(self, wanted: Sequence[Release], *, portion: float = 1.0) -> None:
        """Give the `wanted` releases this portion of the budget that is not yet planned."""
        planned = [release.completed() for release in self.releases.values()]
        unplanned_share = 1 - sum(release.share for release in planned)
        total_share = sum(release.share for release in wanted)
        with_rest = list(wanted)
        if portion < 1:
            with_rest.append(Release("the rest", total_share * (1 / portion - 1)))
        calibrated = calibrate(with_rest, planned, self.config.epsilon, self.config.delta)
        for release in calibrated[: len(wanted)]:
            self.releases[release.release] = replace(release, share=release.share * unplanned_share)

    def plan_test_releases(self, wanted: Sequence[Release]) -> None:
        """Give the test rows' own budget, if they have one left, to the `wanted` releases."""
        if self.test_releases or self.config.unit == "client":
            return
        # An attempt that was lost may have had another split, and trained on these rows.
        lost = [release for release in self.releases.values() if LOST in release.release]
        calibrated = calibrate(wanted, lost, self.config.epsilon, self.config.delta)
        self.test_releases = {release.release: release for release in calibrated}

    def spend(self, name: str, turn: int = 0, *, sampled: bool = False) -> bool:
        """Record one turn of a release, and return whether it may be made. It may only once.

        `sampled` says that the caller draws its units at the release's rate. Every rank must
        call it.
        """
        release = self[name]
        if turn >= release.planned or (release.sampling_rate < 1 and not sampled):
            self._refuse_edited()
        is_fresh = turn >= release.count
        if not is_fresh:
            release.lost = sorted({*release.lost, turn})
        release.count = max(release.count, turn + 1)
        self._write()
        return is_fresh

    def release_once(self, name: str, release: Callable[[], NoisySum | None]) -> NoisySum | None:
        """Return what `release` gives, and keep it, so that a resumed run can have it again."""
        if name not in self._kept:
            released = release()
            if released is None:
                return None
            self._kept[name] = {"values": released.values.tolist(), "noise": released.noise}
            self._write()
        kept = self._kept[name]
        return NoisySum(np.array(kept["values"]), kept["noise"])

    def summary(self, clients: int) -> dict[str, Any]:
        """Return the entry `privacy` of results.json."""
        spent = max(epsilon_of(releases, self.config.delta) for releases in self._by_kind_of_row())
        return self._record() | {"epsilon": [spent] * clients}

    def _by_kind_of_row(self) -> list[list[Release]]:
        """Return the releases that a training row can be in, and those that a test row can."""
        training = list(self.releases.values())
        if self.config.unit == "client":
            return [[*training, *self.test_releases.values()]]
        lost = [release for release in training if LOST in release.release]
        return [training, [*lost, *self.test_releases.values()]]

    def _record(self) -> dict[str, Any]:
        return {
            "unit": self.config.unit,
            "trust": self.config.trust,
            "budget": self.config.epsilon,
            "delta": self.config.delta,
            "ledger": [asdict(release) for release in self.releases.values()],
            "test_ledger": [asdict(release) for release in self.test_releases.values()],
        }

    def _write(self) -> None:
        def write() -> None:
            self.folder.write(LEDGER, self._record() | {"splits": self.splits, "kept": self._kept})

        self.world.on_root(write)

    def _read(self) -> tuple[dict[str, Any] | None, bool]:
        if not (self.folder.has(LEDGER) or self.folder.has("run.json")):
            return None, False
        return self.folder.read(LEDGER), self.folder.has("plan.json")

    def _take_over(self, stored: dict[str, Any]) -> None:
        """Go on from an earlier attempt's ledger, once this rank has checked it."""
        promise = (stored["unit"], stored["budget"], stored["delta"])
        if promise != (self.config.unit, self.config.epsilon, self.config.delta):
            raise InputError(
                f"{self.folder.path} has spent part of another budget (unit, ε and δ: "
                f"{promise}). Undo the change, or start a new run with another --out."
            )
        earlier = self._parse(stored["ledger"])
        earlier_tests = self._parse(stored["test_ledger"])
        if not self.is_resumed:
            self._write_off([*earlier, *earlier_tests])
            return
        self._check_same_splits(stored["splits"])
        self.releases = {release.release: release for release in earlier}
        self.test_releases = {release.release: release for release in earlier_tests}
        self._kept = stored["kept"]
        for releases in self._by_kind_of_row():
            total = epsilon_of([release.completed() for release in releases], self.config.delta)
            if not total <= self.config.epsilon * (1 + ACCOUNTANT_TOLERANCE):
                self._refuse_edited()

    def _parse(self, entries: Any) -> list[Release]:
        """Return the stored releases, and refuse any that this program cannot have written."""
        try:
            releases = [Release(**entry) for entry in entries]
            are_sound = all(
                0 < release.noise < math.inf
                and 0 < release.sampling_rate <= 1
                and 0 <= release.count <= release.planned
                and isinstance(release.planned, int)
                for release in releases
            )
        except TypeError:
            self._refuse_edited()
        if not are_sound or len({release.release for release in releases}) < len(releases):
            self._refuse_edited()
        return releases

    def _write_off(self, earlier: Sequence[Release]) -> None:
        """Keep what attempts without a plan released, as spent and of no further use."""
        made = [release for release in earlier if release.count]
        for number, release in enumerate(made, 1):
            first_name, _, _ = release.release.partition(LOST)
            name = f"{first_name}{LOST} {number})"
            self.releases[name] = replace(
                release, release=name, planned=release.count, sampling_rate=1.0
            )
        lost = epsilon_of(list(self.releases.values()), self.config.delta)
        if lost > MAX_LOST * self.config.epsilon:
            raise InputError(
                f"Earlier attempts in {self.folder.path} have used up the privacy budget. A new "
                "run, in another --out, would add its own ε to theirs."
            )

    def _check_same_splits(self, stored: list[str | None]) -> None:
        """Refuse to go on where a training row of the earlier attempt may now be a test row."""
        if any(was and was != now for was, now in zip(stored, self.splits, strict=False)):
            raise InputError(
                f"{self.folder.path} held out its test rows by a secret that this host lacks, and "
                "another split would spend more than ε. Resume on the same hosts and ranks, with "
                "the same ACLMPI_DATA; or start a new run with another --out."
            )

    def _refuse_edited(self) -> NoReturn:
        raise InputError(
            f"{self.folder.path / LEDGER} does not fit the config: following it could spend more "
            f"than ε = {self.config.epsilon:g}. Restore that file, or start a new run with "
            "another --out."
        )
