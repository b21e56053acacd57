"""What has been released. It is on disk before the release is made, so a crash forgets nothing."""

from dataclasses import asdict, replace
from typing import Any

from aclmpi.config.schema import PrivacyConfig
from aclmpi.distributed.world import World
from aclmpi.errors import InputError
from aclmpi.privacy.accounting import Release, calibrated, epsilon_of
from aclmpi.storage.folder import LEDGER, RunFolder

# A run that was cut short before it had a plan begins again, if it spent less than this of ε.
MAX_LOST = 0.9


class Ledger:
    """Alike on every rank. Every client has the same releases, and so the same ε."""

    def __init__(
        self, config: PrivacyConfig, wanted: list[Release], folder: RunFolder, world: World
    ) -> None:
        """Collective. A run that has a plan keeps the releases that it began with."""
        self.config, self.folder, self.world = config, folder, world
        self.releases = {r.release: r for r in world.on_root(lambda: self._opened(wanted))}

    def __contains__(self, name: str) -> bool:
        return name in self.releases

    def __getitem__(self, name: str) -> Release:
        return self.releases[name]

    def spend(self, name: str, turn: int = 0) -> bool:
        """Collective: whether this one of a release's turns may be made. It may only once."""
        release = self.releases[name]
        assert turn < release.planned
        if not (fresh := turn >= release.count):
            release.lost = sorted({*release.lost, turn})
        release.count = max(release.count, turn + 1)
        self.world.on_root(lambda: self.folder.write(LEDGER, self._record()))
        return fresh

    def summary(self, clients: int) -> dict[str, Any]:
        """For results.json."""
        spent = epsilon_of(list(self.releases.values()), self.config.delta)
        return self._record() | {"epsilon": [spent] * clients}

    def _record(self) -> dict[str, Any]:
        promise = {
            "unit": self.config.unit,
            "budget": self.config.epsilon,
            "delta": self.config.delta,
        }
        return promise | {"ledger": [asdict(release) for release in self.releases.values()]}

    def _opened(self, wanted: list[Release]) -> list[Release]:
        config, earlier = self.config, []
        if self.folder.has(LEDGER) or self.folder.has("run.json"):
            stored = self.folder.read(LEDGER)
            promise = stored["unit"], stored["budget"], stored["delta"]
            if promise != (config.unit, config.epsilon, config.delta):
                raise InputError(
                    f"{self.folder.path} has spent part of another budget (unit, ε and δ: "
                    f"{promise}). Undo the change, or start a new run with another --out."
                )
            earlier = [Release(**entry) for entry in stored["ledger"]]
        if self.folder.has("plan.json"):
            return earlier
        lost = [
            replace(
                r, release=f"{r.release.partition(' (lost')[0]} (lost {i + 1})", planned=r.count
            )
            for i, r in enumerate(r for r in earlier if r.count)
        ]
        if epsilon_of(lost, config.delta) > MAX_LOST * config.epsilon:
            raise InputError(
                f"Earlier attempts in {self.folder.path} have used up the privacy budget. A new "
                "run, in another --out, would add its own ε to theirs."
            )
        left = 1 - sum(release.share for release in lost)
        fresh = calibrated(wanted, lost, config.epsilon, config.delta)
        return lost + [replace(release, share=release.share * left) for release in fresh]
