"""`python recorded.py JOBS.json` under mpirun: runs neighbouring data sets, and records them.

The noise is off. The smaller data set's run releases its exact sums. Its neighbour's run computes
its own, which are recorded, and is then handed the first run's in their place. So if nothing goes
around the vault, the two must send the same messages and store the same bytes.
"""

import dataclasses
import hashlib
import json
import pickle
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from leaks import LEAKS
from mpi4py import MPI
from mpi4py.util import pkl5
from neighbours import CASES, DATA, EPSILON

from aclmpi.app.console import Console
from aclmpi.app.running.in_python import run_here
from aclmpi.data.partitioning import secret_split
from aclmpi.distributed.world import World
from aclmpi.errors import RunError
from aclmpi.privacy import vault
from aclmpi.privacy.ledger import Ledger

RUN = Path("run")
BUFFER_VERBS = ("Allreduce", "Iallreduce", "Bcast", "Gatherv", "Sendrecv", "Alltoall")
OBJECT_VERBS = ("bcast", "allgather", "gather", "alltoall", "isend")

# A checkpoint's manifest has the time spent in training, and a hash of its own state.
CLOCKS = ("seconds", "training", "sha256")

sent = set()


def timeless(value):
    """A value as plain data, less the readings of clocks, which the promise leaves out."""
    if isinstance(value, BaseException):
        return repr(value), timeless(vars(value))
    if dataclasses.is_dataclass(value):
        value = vars(value)
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return [(repr(key), timeless(item)) for key, item in value.items() if key not in CLOCKS]
    if isinstance(value, list | tuple):
        return [timeless(item) for item in value]
    if isinstance(value, np.ndarray | torch.Tensor):
        return tuple(value.shape), hashlib.sha256(np.asarray(value).tobytes()).hexdigest()
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    return value if isinstance(value, str | bytes | int | float | None) else repr(value)


def recording(base, verbs):
    """A communicator's class that notes what this rank gives to MPI."""

    def wrap(verb):
        def call(self, *arguments, **options):
            payload = arguments[1 if arguments[0] is MPI.IN_PLACE else 0]
            is_vote_with_pace = verb == "Iallreduce" and len(payload) == 2
            is_receiving = verb == "Bcast" and self.rank > 0
            counts_mail = verb == "Alltoall"  # of which faster ranks send less
            if not (is_vote_with_pace or is_receiving or counts_mail):
                sent.add(f"{verb} {timeless(payload)}")
            return getattr(base, verb)(self, *arguments, **options)

        return call

    return type(base.__name__, (base,), {verb: wrap(verb) for verb in verbs})


def contents(folder):
    files = {}
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        name = str(path.relative_to(folder))
        if path.suffix == ".json":
            files[name] = timeless(json.loads(path.read_text()))
        elif path.suffix == ".npz":  # a zip file has a date
            files[name] = timeless(dict(np.load(path)))
        elif "tfevents" in name:  # as has each event, and the file's name
            files[f"{path.parent.relative_to(folder)} events"] = path.stat().st_size
        else:
            files[name] = path.read_bytes()
    return files


class Mechanisms:
    """Stands in for the noise in one run, and notes each release."""

    def __init__(self, replies, stop_at):
        self.replies = replies
        self.stop_at = stop_at
        self.releases = []
        self.entry = None
        self.only_total_is_protected = False

    def patches(self):
        spend, sum_once = Ledger.spend, vault.Vault._sum_with_noise_once

        def noting_spend(ledger, name, *arguments, **options):
            self.entry = ledger[name]
            return spend(ledger, name, *arguments, **options)

        def noting_sum_once(own_vault, *arguments):
            assert own_vault.ledger.config.trust == "ranks"
            with mock.patch.object(self, "only_total_is_protected", True):
                return sum_once(own_vault, *arguments)

        yield mock.patch.object(vault, "noised", self.noised)
        yield mock.patch.object(Ledger, "spend", noting_spend)
        yield mock.patch.object(vault.Vault, "_sum_with_noise_once", noting_sum_once)

    def noised(self, sums, deviations):
        place = len(self.releases)
        self.releases.append(
            {
                "name": self.entry.release,
                "noise": self.entry.noise,
                "sums": sums.double().numpy().copy(),
                "deviations": np.broadcast_to(deviations, sums.shape).copy(),
                "only_total_is_protected": self.only_total_is_protected,
            }
        )
        if place == self.stop_at:
            raise RunError("Cut short.")
        if place < len(self.replies) and self.replies[place]["sums"].shape == sums.shape:
            return torch.from_numpy(self.replies[place]["sums"].copy()).to(sums)
        return sums


def edit_ledger():
    ledger = json.loads((RUN / "ledger.json").read_text())
    for entry in ledger["ledger"]:
        entry["noise"] /= 100
    (RUN / "ledger.json").write_text(json.dumps(ledger))


def record_run(case, extra, leak, replies, world):
    def write_data():
        for folder in (DATA, RUN):
            shutil.rmtree(folder, ignore_errors=True)
        DATA.mkdir()
        return case.write(extra)

    config = world.on_root(write_data) | {"train": {"steps": 4}}
    config["privacy"]["epsilon"] = EPSILON
    mechanisms = Mechanisms(replies, case.stop_at)
    record = {"releases": mechanisms.releases, "files": {}, "errors": [], "sent": set()}
    with ExitStack() as patches:
        for patch in (*mechanisms.patches(), *(LEAKS[leak].patches() if leak else ())):
            patches.enter_context(patch)
        for attempt in range(1 if case.stop_at is None else 2):
            if attempt and case.edits_ledger:
                world.on_root(edit_ledger)
            sent.clear()
            try:
                run_here(config, RUN, world=world, console=Console.silent(), resume=attempt > 0)
            except RunError as error:
                record["errors"].append(str(error))
            record["sent"] |= sent
            world.rest()
            if world.is_root:
                record["files"] |= {f"{attempt}: {n}": held for n, held in contents(RUN).items()}
    return record


def main():
    recording_comm = recording(MPI.Intracomm, BUFFER_VERBS)
    pkl5.Intracomm = recording(pkl5.Intracomm, OBJECT_VERBS)
    plain_init = World.__init__
    World.__init__ = lambda self, comm: plain_init(self, recording_comm(comm))
    secret_split.read_secret = lambda: bytes(range(32))
    world = World(MPI.COMM_WORLD)

    records = {}
    for name, leak in json.loads(Path(sys.argv[1]).read_text()):
        case = CASES[name]
        smaller = record_run(case, 0, leak, [], world)
        extras = case.extras[:1] if leak else case.extras
        larger = [record_run(case, extra, leak, smaller["releases"], world) for extra in extras]
        records[name, leak] = [smaller, *larger]
    Path(f"records.{world.rank}").write_bytes(pickle.dumps(records))


if __name__ == "__main__":
    main()
