"""Checkpoints: how far each method has come, and the models that are being trained.

A checkpoint is a folder that appears by one rename, with a checksum for each file. Each model in
it has a step of its own and no rank, so a run resumes on any number of them. This is rank 0's.
"""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from aclmpi.engine.jobs import SHARED
from aclmpi.engine.recording.progress import Outcome, Progress, Snapshot
from aclmpi.errors import InputError
from aclmpi.storage.files import checksum, write_bytes, write_json, writing
from aclmpi.storage.folder import RunFolder

FORMAT = 3
# An outcome's arrays, and their names in outcomes.npz.
ARRAYS = {"records": "hits", "losses": "losses", "scores": "accuracies", "errors": "errors"}


class Checkpoints:
    """Keeps the newest two."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.root = folder, folder.path / "checkpoints"
        self._draft = self.root / ".partial"
        self._latest: Path | None = None
        self._latest_format = FORMAT
        self._files: dict[str, str] = {}
        self._running: dict[str, dict[int, int]] = {}

    def discard_draft(self) -> None:
        shutil.rmtree(self._draft, ignore_errors=True)
        self._files, self._running = {}, {}

    def add(self, snapshot: Snapshot) -> None:
        """To the draft. Several ranks may bring the same one."""
        if (name := _file_name(snapshot.job, snapshot.number, FORMAT)) not in self._files:
            self._files[name] = write_bytes(self._draft / name, snapshot.data)
            self._running.setdefault(snapshot.job, {})[snapshot.number] = snapshot.step

    def commit(self, progress: Progress) -> None:
        arrays = {
            f"{method}/{stored}": getattr(outcome, name)
            for method, outcome in progress.outcomes.items()
            for name, stored in ARRAYS.items()
        }
        RunFolder(self._draft).write_arrays("outcomes.npz", arrays)
        outcomes = {
            method: {"stored": list(o.stored.items()), "seconds": o.seconds, "groups": o.groups}
            for method, o in progress.outcomes.items()
        }
        running = {job: list(steps.items()) for job, steps in self._running.items()}
        body = {
            "format": FORMAT,
            "state": vars(progress) | {"outcomes": outcomes, "running": running},
            "files": self._files | {"outcomes.npz": checksum(self._draft / "outcomes.npz")},
        }
        write_json(self._draft / "manifest.json", {"sha256": _digest(body), **body})
        older = self._all()
        target = self.root / f"{int(older[-1].name) + 1 if older else 1:08}"
        with writing(target):
            self._draft.rename(target)
        for path in older:
            if path != self._latest:
                shutil.rmtree(path, ignore_errors=True)
        self._latest, self._latest_format = target, FORMAT

    def load(self) -> tuple[Progress, list[str]]:
        """The newest whole checkpoint, or a fresh start; and what the user should know."""
        notes = []
        for path in reversed(self._all()):
            if (found := _read(path)) is None:
                notes.append(f"Checkpoint {path.name} is damaged, so what came before it is used.")
                continue
            self._latest, (progress, self._latest_format) = path, found
            for method, outcome in list(progress.outcomes.items()):
                paths = {self.folder.model_path(method, n): c for n, c in outcome.stored.items()}
                if any(checksum(file) != expected for file, expected in paths.items()):
                    notes.append(f"A model of {method} is damaged, so {method} starts again.")
                    del progress.outcomes[method]
                    progress.running.pop(method, None)
            steps = [f"{max(own.values())} of {job}" for job, own in progress.running.items()]
            where = f", at step {' and '.join(steps)}" if steps else ""
            return progress, [*notes, f"Resuming from checkpoint {path.name}{where}."]
        return Progress(), notes

    def snapshot(self, job: str, number: int, step: int) -> Snapshot:
        """From the checkpoint that was loaded."""
        assert self._latest
        path = self._latest / _file_name(job, number, self._latest_format)
        return Snapshot(job, number, step, path.read_bytes())

    def _all(self) -> list[Path]:
        return sorted(self.root.glob("[0-9]" * 8))


def _file_name(job: str, number: int, version: int) -> str:
    return f"{job + '.' if version > 1 else 'model-'}{number}.safetensors"


def _digest(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body).encode()).hexdigest()


def _migrated(body: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had one method in training, with all its models at one step."""
    old = body["state"]
    numbers = old["models"] + [SHARED] * (_file_name("", SHARED, 1) in body["files"])
    spent = [outcome["seconds"] for outcome in old["outcomes"].values()]
    return {
        "outcomes": old["outcomes"],
        "running": {old["method"]: [(n, old["step"]) for n in numbers]} if old["method"] else {},
        "seconds": old["seconds"],
        "training": sum(each["train"] + each["evaluate"] + each["store"] for each in spent),
    }


def _read(path: Path) -> tuple[Progress, int] | None:
    try:
        body = json.loads((path / "manifest.json").read_bytes())
        if body.pop("sha256") != _digest(body):
            return None
        if any(checksum(path / name) != value for name, value in body["files"].items()):
            return None
        if (version := body.get("format", 1)) <= FORMAT:
            return _progress(path, body["state"] if version > 1 else _migrated(body)), version
    except (OSError, ValueError, KeyError, TypeError, AttributeError, InputError):
        return None
    raise InputError(f"{path} was written by a newer aclmpi. Upgrade aclmpi.")


def _progress(path: Path, state: dict[str, Any]) -> Progress:
    outcomes = {}
    for method, outcome in state["outcomes"].items():
        arrays = {"errors": np.zeros(0)} | RunFolder(path).arrays("outcomes.npz", f"{method}/")
        outcomes[method] = Outcome(
            **{name: arrays[stored] for name, stored in ARRAYS.items()},
            stored=dict(outcome["stored"]),
            seconds=outcome["seconds"],
            groups=outcome["groups"],
        )
    running = {job: dict(steps) for job, steps in state["running"].items()}
    return Progress(outcomes, running, state.get("teams", {}), state["seconds"], state["training"])
