"""`python recorded.py CONFIG ...` under mpirun: runs each with the mechanisms' outputs held equal,
and keeps every message that this rank gives to MPI, less the readings of clocks."""

import dataclasses
import hashlib
import itertools
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from mpi4py import MPI
from mpi4py.util import pkl5

from aclmpi.app.console import Console
from aclmpi.app.running.in_python import run_here
from aclmpi.distributed.world import World
from aclmpi.privacy import vault

sent = set()


def timeless(value):
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return [(k, timeless(v)) for k, v in value.items() if k != "seconds"]
    if isinstance(value, list | tuple):
        return [timeless(item) for item in value]
    if isinstance(value, np.ndarray | torch.Tensor):
        return hashlib.sha256(np.array(value).tobytes()).hexdigest()
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    return value if isinstance(value, str | bytes | int | float | None) else repr(value)


def recording(base, names):
    def wrapped(name):
        def call(self, *arguments):
            payload = arguments[1 if arguments[0] is MPI.IN_PLACE else 0]
            # A team's vote on whether to pause also has its pace, and a receiver has no payload.
            vote = name == "Iallreduce" and len(payload) == 2
            if not (vote or (name == "Bcast" and self.rank) or name == "Alltoall"):
                sent.add(f"{name} {timeless(payload)}")
            return getattr(base, name)(self, *arguments)

        return call

    return {name: wrapped(name) for name in names}


BUFFERS = ("Allreduce", "Iallreduce", "Bcast", "Gatherv", "Sendrecv", "Alltoall")
Comm = type("Comm", (MPI.Intracomm,), recording(MPI.Intracomm, BUFFERS))
OBJECTS = ("bcast", "allgather", "gather", "alltoall", "isend")
pkl5.Intracomm = type("Objects", (pkl5.Intracomm,), recording(pkl5.Intracomm, OBJECTS))
plain_init = World.__init__
World.__init__ = lambda self, comm: plain_init(self, Comm(comm))


def held_equal(sums, _):
    drawn = np.random.default_rng([next(turns), world.rank]).standard_normal(sums.shape)
    return torch.from_numpy(drawn).to(sums)


vault.noised, world = held_equal, World(MPI.COMM_WORLD)
for config in map(Path, sys.argv[1:]):
    for variant in ("one", "other"):
        if world.is_root:
            shutil.rmtree(config.stem, ignore_errors=True)
            shutil.copytree(f"{config.stem}-{variant}", config.stem)
        world.rest()
        turns = itertools.count()
        sent.clear()
        run_here(config, Path("run"), world=world, console=Console.silent())
        Path(f"{config.stem}-{variant}.{world.rank}").write_bytes(pickle.dumps(sent))
        if world.is_root:
            Path("run").rename(f"{config.stem}-{variant}-run")
