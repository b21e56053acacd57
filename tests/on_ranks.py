"""Checks that every rank runs: `mpirun -n 3 python on_ranks.py NAME ...`."""

import builtins
import io
import json
import os
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from reference import trained
from scipy.sparse import csr_array
from support import bench_for, write_clients, write_idx

import aclmpi
from aclmpi.methods import IN_ROUNDS
from aclmpi.config import load_config
from aclmpi.data import load_federation
from aclmpi.distributed.devices import claim_device, usable_cores
from aclmpi.distributed.guard import guard
from aclmpi.distributed.reducer import Reducer
from aclmpi.distributed.world import World
from aclmpi.engine.stepwise import Job, Wave

ARRAYS = {"data": {"source": "arrays", "path": "clients"}}


def chunked_messages(world):
    world.chunk_bytes = 40
    owners = np.array([2, 0, 0, 2, 0, 2, 2, 0, 0])
    whole = np.arange(54.0).reshape(9, 2, 3)
    assert (world.allgather_rows(whole[owners == world.rank], owners) == whole).all()
    assert (world.sum(whole.copy()) == 3 * whole).all()
    assert (world.sum(whole.copy()[:, :, ::2]) == 3 * whole[:, :, ::2]).all()


def awkward_tensors(world):
    world.chunk_bytes = 40
    reducer = Reducer(world, torch.device("cpu"))
    for route in ("host", "gloo"):
        if route == "gloo":  # the code that NCCL takes, on a backend that needs no GPU
            os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
            reducer.join_process_group("gloo")
        for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.int64):
            base = torch.arange(24).view(4, 6).to(dtype)
            for pick in (lambda t: t, lambda t: t.T, lambda t: t[:, ::2]):
                blocking, started = (pick(base * (world.rank + 1)) for _ in range(2))
                reducer.sum(blocking)
                reducer.start_sum(started)
                reducer.finish()
                assert torch.equal(blocking, pick(base) * 6) and torch.equal(started, blocking)
    reducer.close()


def gradients(world):
    """Saves this rank's models, for the test to compare with plain PyTorch."""
    for number, overrides in enumerate(json.loads(Path("cases.json").read_text())):
        with bench_for(ARRAYS, *overrides) as bench:
            wave = trained(bench, 20)
        states = {n: m.state_dict() for n, m in zip(wave.models, wave.cohort.models, strict=True)}
        torch.save(states, f"case{number}-rank{world.rank}.pt")


def local_steps(world):
    """Three steps apart and one weighted mean, against each rank's own plain SGD."""
    overrides = ["train.local_steps=3", "train.schedule=constant", "model=own_models:plain"]
    with bench_for(ARRAYS, *overrides) as bench:
        alpha = bench.federation.sizes / bench.federation.sizes.sum()
        wave = Wave(bench, Job("t", np.zeros(6, int), csr_array(alpha[None]), 3, 0.05), [0])
        share = alpha[bench.federation.mine].sum()
        optimizer = torch.optim.SGD(bench.model.parameters(), 0.05, 0.9)
        for step in range(3):
            wave.step(step)
            rows = wave.batches.at(step).rows[0]
            logits = bench.model(bench.inputs(bench.train, rows))
            loss = torch.nn.functional.cross_entropy(logits, bench.train.y[rows], reduction="sum")
            optimizer.zero_grad()
            (loss / 32 / share).backward()
            optimizer.step()
    own = torch.nn.utils.parameters_to_vector(bench.model.parameters()).detach()
    torch.testing.assert_close(wave.cohort.parameters[0], sum(world.allgather(share * own)))


def batch_norm(world):
    with bench_for(ARRAYS, "model=own_models:input_statistics", "train.batch=60") as bench:
        wave = Wave(
            bench, Job("t", np.zeros(6, int), csr_array(np.full((1, 6), 1 / 6)), 5, 0.05), [0]
        )
        expected = torch.zeros(8)
        for step in range(5):
            wave.step(step)
            x = bench.inputs(bench.train, wave.batches.at(step).rows[0])
            expected = (expected + torch.cat(world.allgather(x)).mean(0)) / 2
    layer = wave.cohort.models[0][0]
    torch.testing.assert_close(layer.running_mean, expected)
    assert layer.num_batches_tracked == 5
    assert len({tuple(v.tolist()) for v in world.allgather(layer.running_var)}) == 1
    with bench_for(ARRAYS, "model=own_models:normalised", "train.batch=3") as bench:
        assert trained(bench, 10).cohort.parameters.isfinite().all()


def thousands_of_groups(world):
    """3,000 models that all need every rank: more than an MPI library has communicators."""
    with bench_for(ARRAYS, "model.hidden=[]") as bench:
        job = Job("t", np.zeros(6, int), csr_array(np.full((3000, 6), 1 / 6)), 1, 0.05)
        for first in range(0, 3000, 60):
            wave = Wave(bench, job, list(range(first, first + 60)))
            wave.step(0)
            assert wave.shared == 60
    assert len(set(world.allgather(float(wave.cohort.parameters.sum())))) == 1


def own_files_only(world):
    opened, real = [], io.open
    io.open = builtins.open = lambda path, *a, **k: (
        opened.append(Path(path)),
        real(path, *a, **k),
    )[1]
    federation = load_federation(load_config(ARRAYS).data, 0, world)
    io.open = builtins.open = real
    assert sorted(p.stem for p in opened if p.suffix == ".npz") == [
        f"c{i}" for i in federation.mine
    ]
    assert len(federation.mine) == 2


def own_share_of_memory(world):
    world.on_root(lambda: write_idx("mnist", train=60_000, suffix="") and None)
    config = load_config(
        {"data": {"source": "mnist", "path": "mnist", "clients": 30, "samples": 60_000}}
    )

    def peak(ranks):
        tracemalloc.start()
        load_federation(config.data, 0, ranks)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(world) < 0.45 * peak(World(world.mpi.COMM_SELF))


def shared_cores(world):
    with claim_device(world, "cpu"):
        cores = set().union(*world.allgather(usable_cores()))
        assert sum(world.allgather(torch.get_num_threads())) <= max(len(cores), world.size)


def idle_ranks_and_labels(world):
    world.on_root(lambda: write_clients("two", sizes=(30, 40), shifts=(0, 1)))
    methods = [
        "local",
        "centralized",
        "finetuned",
        "personalized",
        "aclmm",
        "aclc",
        "auto",
        *IN_ROUNDS,
    ]
    config = {
        "data": {"source": "arrays", "path": "two"},
        "methods": methods,
        "train": {"steps": 20},
    }
    aclmpi.run(
        config | {"plan": {"features": "learned", "groups": 2}, "fed": {"rounds": 3, "epochs": 1}},
        "three-ranks",
    )


def one_clients_nan(world):
    if world.is_root:
        stored = dict(np.load("clients/c4.npz"))
        stored["x_train"][:, -1] = 1000
        np.savez("clients/c4.npz", **stored)
    world.rest()
    for method in ("local", "centralized"):
        with pytest.raises(aclmpi.InputError, match="client 'c4' is NaN"):
            aclmpi.run(ARRAYS | {"model": "own_models:Rooted", "methods": method})


def run_configs(world):
    for out, config in json.loads(Path("configs.json").read_text()).items():
        aclmpi.run(config, f"{out}-{world.size}")


if __name__ == "__main__":
    with guard(World()):
        for name in sys.argv[1:]:
            globals()[name](World())
            if World().is_root:
                print("passed", name, flush=True)
