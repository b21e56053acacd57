"""The run folder: claiming it, and checking that a resumed run is the same run.

Only rank 0 touches it, so the other hosts need not see it. docs/run-folder.md has the format.
"""

import contextlib
import itertools
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from safetensors import SafetensorError
from safetensors.torch import load_file
from scipy.sparse import csr_array
from torch import Tensor

from aclmpi.config import Config, differences
from aclmpi.distributed.world import World
from aclmpi.errors import InputError, listing
from aclmpi.storage.files import atomically, locked, read_json, write_bytes, write_json, writing

FORMAT = 2
LEDGER = "ledger.json"
CONTENTS = (
    *("run.json", "config.yaml", "results.json", "plan.json", "plan.npz", "scores.npz"),
    *("models", "checkpoints", "tensorboard", "report.html", "test_rows.csv", "scaling.csv"),
    *("records.npz", LEDGER),
)
CONSTANTS = "models/constants.safetensors"
REQUIRED = {
    "run.json": ("command", "config", "clients", "label_counts", "test_sizes", "encoding"),
    "results.json": ("clients", "methods", "seconds", "environment"),
    "plan.json": ("methods",),
    LEDGER: ("unit", "budget", "delta", "ledger"),
}
# These change where or how fast a run goes, and not what it computes.
FREE_ON_RESUME = (
    "data.path",
    "fed.alignment.path",
    "train.device",
    "train.overlap",
    "train.placement",
    "train.stack",
    "train.checkpoint_seconds",
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def model_path(self, method: str, number: int) -> Path:
        return self.path / "models" / method / f"{number}.safetensors"

    def model(self, method: str, number: int) -> dict[str, Tensor]:
        return self._tensors(self.model_path(method, number))

    def constants(self) -> dict[str, Tensor]:
        """What the files of models that are not built in leave out."""
        return self._tensors(self.path / CONSTANTS) if self.has(CONSTANTS) else {}

    def _tensors(self, path: Path) -> dict[str, Tensor]:
        try:
            return load_file(path)
        except (OSError, SafetensorError):
            raise InputError(f"{path} is missing or damaged. Restore it, or run again.") from None

    def read(self, name: str) -> Any:
        stored = read_json(self.path / name)
        if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
            raise InputError(
                f"{self.path / name} is damaged, or was not written by aclmpi. Restore it from a "
                "copy, or name another folder."
            )
        if stored["format"] > FORMAT:
            raise InputError(
                f"{self.path} has format {stored['format']}, and this aclmpi reads up to "
                f"{FORMAT}. Upgrade aclmpi."
            )
        if lacking := [key for key in REQUIRED.get(name, ()) if not stored.get(key)]:
            raise InputError(
                f"{self.path / name} is damaged: it lacks '{lacking[0]}'. Restore it from a copy, "
                "or run again."
            )
        return stored

    def write(self, name: str, value: dict[str, Any]) -> None:
        write_json(self.path / name, {"format": FORMAT, **value})

    def arrays(self, name: str, prefix: str = "") -> dict[str, np.ndarray]:
        """Those arrays of an .npz file whose names start with `prefix`, named without it."""
        try:
            with (self.path / name).open("rb") as file, np.load(file) as stored:
                return {k.removeprefix(prefix): stored[k] for k in stored if k.startswith(prefix)}
        except (OSError, EOFError, ValueError, zipfile.BadZipFile):
            raise InputError(
                f"{self.path / name} is missing or damaged. Restore it, or run again."
            ) from None

    def write_arrays(self, name: str, arrays: dict[str, Any]) -> None:
        with atomically(self.path / name) as file:
            np.savez(file, **arrays)

    def model_weights(self, method: str, clients: int) -> csr_array:
        """(models, clients): the weight of each client's loss in each model."""
        parts = self.arrays("plan.npz", f"{method}/model_weights/")
        shape = (len(parts["indptr"]) - 1, clients)
        return csr_array((parts["data"], parts["indices"], parts["indptr"]), shape=shape)

    def begin(self, command: str, config: Config, data: dict[str, Any]) -> None:
        """Record what this run is. `data` describes its clients."""
        self.write("run.json", {"command": command, "config": config.as_dict(), **data})
        text = yaml.safe_dump(config.as_dict(), sort_keys=False, allow_unicode=True)
        write_bytes(self.path / "config.yaml", text.encode())

    def check_same(self, command: str, config: Config, data: dict[str, Any]) -> None:
        """Refuse to resume a run with anything but its own config and data."""
        if not self.has("run.json"):
            return
        record = self.read("run.json")
        if record["command"] != command:
            raise InputError(f"{self.path} holds a plan, not a run. Choose another --out.")
        if changes := config_changes(record, config) or _data_changes(record, data):
            raise InputError(
                f"Cannot resume {self.path}: {listing(changes)}. Undo the change, or start a "
                "new run with another --out."
            )


def _earlier_ways(stored: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """What a run did before there was a key for it, where the key's default now differs."""
    ways: dict[str, dict[str, Any]] = {"plan": {"pooling": "groups"}, "data": {}}
    if stored["data"]["source"] == "table":
        ways["data"]["min_count"] = 1
    return {s: {k: v for k, v in own.items() if k not in stored[s]} for s, own in ways.items()}


def stored_config(record: dict[str, Any]) -> Config:
    config = record["config"]
    ways = _earlier_ways(config)
    return Config.model_validate(config | {s: config[s] | own for s, own in ways.items()})


def with_stored_settings(config: Config, folder: RunFolder) -> Config:
    """Such a run also goes on in its way, unless its config says otherwise."""
    stored = folder.read("run.json")["config"] if folder.has("run.json") else None
    for name, own in _earlier_ways(stored).items() if stored else ():
        section = getattr(config, name)
        unset = {key: value for key, value in own.items() if key not in section.model_fields_set}
        config = config.model_copy(update={name: section.model_copy(update=unset)})
    return config


def config_changes(record: dict[str, Any], config: Config) -> list[str]:
    """A key that is newer than the stored run counts as having had its default."""
    changes = differences(stored_config(record).as_dict(), config.as_dict())
    return [change for change in changes if change.split()[0] not in FREE_ON_RESUME]


def _data_changes(record: dict[str, Any], data: dict[str, Any]) -> list[str]:
    old = dict(zip(record["clients"], record["digests"], strict=True))
    new = dict(zip(data["clients"], data["digests"], strict=True))
    changes = [f"client '{name}' is gone" for name in old if name not in new]
    changes += [f"client '{name}' is new" for name in new if name not in old]
    if record["encoding"]["labels"] != data["encoding"]["labels"]:
        changes.append(f"the labels were {listing(record['encoding']['labels'])}")
    if record["public"] != data["public"]:
        changes.append("the alignment file changed")
    # A table's scales are shared, so one changed cell changes every client's digest.
    readers = [d["encoding"]["reader"] for d in (record, data)]
    was, now = ({f["name"]: f for f in reader.get("features", [])} for reader in readers)
    altered = [n for n in was | now if n not in was or differences(was[n], now.get(n, {}))]
    changes += [f"column '{name}' changed" for name in altered]
    if readers[0].get("text") != readers[1].get("text"):
        changes.append("the texts changed")
    if "backbone" in readers[0] and "backbone" in readers[1]:
        if readers[0]["backbone"]["revision"] != readers[1]["backbone"]["revision"]:
            changes.append("the backbone has another revision")
        elif (
            not changes and np.ptp([d["encoding"]["mean"] for d in (record, data)], 0).max() > 1e-6
        ):
            changes.append("the images or texts changed")
    return changes or [f"the data of client '{n}' changed" for n in old if old[n] != new[n]]


def default_path(stem: str, resume: bool) -> Path:
    """runs/STEM, runs/STEM-2, ...: the first that is free, or with `resume` the last in use."""
    paths = (Path("runs", stem + (f"-{n}" if n > 1 else "")) for n in itertools.count(1))
    last = None
    while (path := next(paths)).exists():
        last = path
    return last if resume and last else path


@contextlib.contextmanager
def claim_folder(path: Path, resume: bool, world: World) -> Iterator[RunFolder]:
    """Collective: hold `path` for this job alone. If it writes nothing, no folder remains."""
    with contextlib.ExitStack() as stack:
        world.on_root(lambda: stack.enter_context(_claim(path, resume)))
        yield RunFolder(path)


@contextlib.contextmanager
def _claim(path: Path, resume: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with writing(path):
            if path.exists() and not path.is_dir():
                raise InputError(f"{path} is not a folder. Name a folder in --out.")
            created = [folder for folder in (path, *path.parents) if not folder.exists()]
            path.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(locked(path / ".lock", wait=False))
            except BlockingIOError:
                raise InputError(
                    f"Another job is using {path}. Wait for it to end, or choose another --out."
                ) from None
        stack.callback(_remove_unused, path, created)
        found = [name for name in CONTENTS if (path / name).exists()]
        if found and not {"run.json", LEDGER} & {*found}:
            raise InputError(f"{path} already holds {listing(found)}. Choose another --out.")
        if found and not resume:
            raise InputError(
                f"{path} already holds a run. Choose another --out, or go on with --resume."
            )
        yield


def _remove_unused(path: Path, created: list[Path]) -> None:
    with contextlib.suppress(OSError):
        if created and not any((path / name).exists() for name in ("run.json", LEDGER)):
            (path / ".lock").unlink(missing_ok=True)
            for folder in created:
                folder.rmdir()
