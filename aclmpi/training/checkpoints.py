"""Checkpoints: how far each method has come, and the models that are being trained.

A checkpoint is a folder that appears by one rename, with a checksum for each file. It names no
rank, so a run resumes on any number of them.
"""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file, save

from aclmpi.errors import InputError, RunError
from aclmpi.parallel.world import World
from aclmpi.results.files import checksum, write_bytes, write_json, writing
from aclmpi.results.folder import RunFolder
from aclmpi.training.cohort import State

PHASES = ("train", "communication", "evaluate", "store")


@dataclass
class Outcome:
    """One method's results so far, the same on every rank."""

    hits: np.ndarray  # whether each test example, in order of client, was classified rightly
    losses: np.ndarray  # the training loss, summed over the steps of each point of the curve
    accuracies: np.ndarray  # at each evaluation
    stored: dict[int, str] = field(default_factory=dict)  # finished models' checksums
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    groups: list[int] | None = None  # where training itself decides them


@dataclass
class Progress:
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    method: str | None = None  # the method whose `models` have taken `step` steps
    models: list[int] = field(default_factory=list)
    step: int = 0
    seconds: float = 0.0


def collect(
    world: World, states: Iterable[tuple[int, State]], path_of: Callable[[int], Path]
) -> dict[int, str]:
    """Collective: rank 0 writes every rank's states, one at a time. Returns their checksums."""
    checksums: dict[int, str] = {}
    failures: list[RunError] = []

    def write(number: int, data: bytes) -> None:
        try:
            if not failures:
                checksums[number] = write_bytes(path_of(number), data)
        except RunError as error:
            failures.append(error)  # the other ranks are still sending

    for number, state in states:
        if world.is_root:
            write(number, save(state))
        else:
            world.send((number, save(state)), 0)
    if world.is_root:
        for rank in range(1, world.size):
            while (message := world.receive(rank)) is not None:
                write(*message)
    else:
        world.send(None, 0)
    with world.agreement():
        if failures:
            raise failures[0]
    return world.broadcast(checksums)


class Checkpoints:
    """Keeps the newest two. Every method is collective."""

    def __init__(self, folder: RunFolder, world: World) -> None:
        self.folder, self.world = folder, world
        self.root = folder.path / "checkpoints"
        self._latest: Path | None = None

    def save(self, progress: Progress, snapshots: Iterable[tuple[int, State]] = ()) -> None:
        draft = self.root / ".partial"
        self.world.on_root(partial(shutil.rmtree, draft, ignore_errors=True))
        try:
            checksums = collect(self.world, snapshots, partial(_snapshot_path, draft))
            self.world.on_root(partial(self._commit, draft, progress, checksums))
        finally:
            if self.world.is_root:
                shutil.rmtree(draft, ignore_errors=True)

    def load(self) -> tuple[Progress, list[str]]:
        """The newest whole checkpoint, or a fresh start; and what the user should know."""
        return self.world.on_root(self._load)

    def snapshot(self, number: int) -> State:
        """Of a model that the loaded checkpoint was training."""
        return self.world.on_root(lambda: load_file(_snapshot_path(self._latest or Path(), number)))

    def _all(self) -> list[Path]:
        return sorted(self.root.glob("[0-9]" * 8))

    def _commit(self, draft: Path, progress: Progress, checksums: dict[int, str]) -> None:
        arrays = {
            f"{method}/{name}": getattr(outcome, name)
            for method, outcome in progress.outcomes.items()
            for name in ("hits", "losses", "accuracies")
        }
        RunFolder(draft).write_arrays("outcomes.npz", arrays)
        files = {_snapshot_path(draft, n).name: value for n, value in checksums.items()}
        outcomes = {
            method: {
                "stored": list(outcome.stored.items()),
                "seconds": outcome.seconds,
                "groups": outcome.groups,
            }
            for method, outcome in progress.outcomes.items()
        }
        state = vars(progress) | {"outcomes": outcomes}
        body = {"state": state, "files": files | {"outcomes.npz": checksum(draft / "outcomes.npz")}}
        write_json(draft / "manifest.json", {"sha256": _digest(body), **body})
        older = self._all()
        target = self.root / f"{int(older[-1].name) + 1 if older else 1:08}"
        with writing(target):
            draft.rename(target)
        for path in older:
            if path != self._latest:
                shutil.rmtree(path, ignore_errors=True)
        self._latest = target

    def _load(self) -> tuple[Progress, list[str]]:
        notes = []
        for path in reversed(self._all()):
            if (progress := _read(path)) is None:
                notes.append(f"Checkpoint {path.name} is damaged, so what came before it is used.")
                continue
            self._latest = path
            for method, outcome in list(progress.outcomes.items()):
                paths = {self.folder.model_path(method, n): c for n, c in outcome.stored.items()}
                if any(checksum(file) != expected for file, expected in paths.items()):
                    notes.append(f"A model of {method} is damaged, so {method} starts again.")
                    del progress.outcomes[method]
                    # Its new checkpoints displace the one with the unfinished method's models.
                    progress.outcomes.pop(progress.method or "", None)
                    progress.method = None
            where = f", at step {progress.step} of {progress.method}" if progress.method else ""
            return progress, [*notes, f"Resuming from checkpoint {path.name}{where}."]
        return Progress(), notes


def _snapshot_path(folder: Path, number: int) -> Path:
    return folder / f"model-{number}.safetensors"


def _digest(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body).encode()).hexdigest()


def _read(path: Path) -> Progress | None:
    try:
        body = json.loads((path / "manifest.json").read_bytes())
        if body.pop("sha256") != _digest(body):
            return None
        if any(checksum(path / name) != value for name, value in body["files"].items()):
            return None
        outcomes = {
            method: Outcome(
                **RunFolder(path).arrays("outcomes.npz", f"{method}/"),
                stored=dict(outcome["stored"]),
                seconds=outcome["seconds"],
                groups=outcome["groups"],
            )
            for method, outcome in body["state"]["outcomes"].items()
        }
        return Progress(**body["state"] | {"outcomes": outcomes})
    except (OSError, ValueError, KeyError, TypeError, AttributeError, InputError):
        return None
