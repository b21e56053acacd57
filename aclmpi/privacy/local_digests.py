"""Noticing that a private run's data has changed between attempts, with no hash in its folder.

A changed row may fall on the other side of the split, and so be in both budgets. A hash in the
run folder would itself tell two data sets apart, so each host keeps its own, in the data home.
"""

import contextlib
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from aclmpi.data.home import data_home
from aclmpi.errors import InputError, RunError, listing
from aclmpi.storage.files import write_bytes

FOLDER = "private-runs"


def keep_digests(run: Path, digests: Mapping[str, str], *, rank: int) -> None:
    """Keep the digests of this rank's clients, by name, unless the data home is read-only."""
    folder = _folder_of(run)
    with contextlib.suppress(OSError, RunError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_bytes(folder / f"{rank}.json", json.dumps(digests).encode())


def check_digests(run: Path, digests: Mapping[str, str]) -> None:
    """Refuse clients whose rows are not those that this host kept the digests of."""
    kept: dict[str, set[str]] = {}
    for file in _folder_of(run).glob("*.json"):
        for name, digest in json.loads(file.read_bytes()).items():
            kept.setdefault(name, set()).add(digest)
    changed = [name for name in digests if name in kept and digests[name] not in kept[name]]
    if changed:
        raise InputError(
            f"Cannot resume {run}: the data of client {listing(changed)} changed, or its split "
            "did, and going on could spend more than ε. Restore the files, or start a new run "
            "with another --out."
        )


def _folder_of(run: Path) -> Path:
    name = hashlib.sha256(bytes(run.resolve())).hexdigest()[:16]
    return data_home() / FOLDER / name
