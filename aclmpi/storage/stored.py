"""Reading a finished run."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from aclmpi.errors import InputError
from aclmpi.storage.folder import RunFolder, stored_config


class StoredRun(RunFolder):
    def __init__(self, path: str | os.PathLike[str], results: dict[str, Any] | None = None) -> None:
        """`results` are those of a run that is about to be called finished."""
        super().__init__(Path(path))
        if not self.has("run.json"):
            raise InputError(f"{path} holds no run. Name a folder that 'aclmpi run' wrote.")
        if not (results or self.has("results.json")):
            raise InputError(f"{path} is not finished. Complete it with 'aclmpi run --resume'.")
        self.record, self.results = self.read("run.json"), results or self.read("results.json")
        self.clients: list[str] = self.results["clients"]
        self.methods: dict[str, Any] = self.results["methods"]
        self.trained: bool = self.record["command"] == "run"
        with self._sound("run.json"):
            self.config = stored_config(self.record)
        with self._sound("results.json"):
            if self.clients != self.record["clients"]:
                raise ValueError("its clients are not those of run.json")
            for name in (*self.config.methods, *self.methods):
                found = self.methods[name]
                if len(found["groups"]) != len(self.clients):
                    raise ValueError(f"the groups of {name} are not one for each client")
                if set(found["groups"]) != set(range(found["models"])):
                    raise ValueError(f"the groups of {name} are not its models")
                if self.trained and not found.keys() & {"metrics", "per_client"}:
                    raise KeyError("metrics")

    @contextmanager
    def _sound(self, name: str) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            why = f"it lacks {error}" if isinstance(error, KeyError) else str(error).split("\n")[0]
            raise InputError(
                f"{self.path / name} is damaged: {why}. Restore it from a copy, or run again."
            ) from None

    @cached_property
    def plans(self) -> dict[str, Any]:
        return self.read("plan.json")["methods"]

    @cached_property
    def label_counts(self) -> np.ndarray:
        return np.array(self.record["label_counts"])

    def groups(self, method: str) -> np.ndarray:
        """Each client's. A group with several architectures has a model for each."""
        return np.array(self.plans[method].get("partners", self.methods[method]["groups"]))

    def pools_in_part(self, method: str) -> bool:
        return self.plans[method].get("pooling") == "partial"

    def joined_name(self, client: str) -> str:
        """The file of a client that joined later. No name can lead out of the folder."""
        digest = hashlib.sha256(client.encode(errors="backslashreplace")).hexdigest()[:12]
        plain = re.sub(r"[^A-Za-z0-9]+", "-", client)[:40].strip("-") or "client"
        return f"joined/{plain}-{digest}.json"

    def joined(self) -> dict[str, Any]:
        files = sorted((self.path / "joined").glob("[!.]*.json"))
        return {
            record["client"]: record for record in (self.read(f"joined/{f.name}") for f in files)
        }
