"""Checks that every rank runs: `mpirun -n 3 python on_ranks.py NAME ...`."""

import builtins
import io
import itertools
import json
import os
import shutil
import signal
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from planted import slow_steps
from reference import job_of, trained, trainer_of
from scipy.sparse import csr_array
from support import IN_ROUNDS, largest_difference, load_federation, set_up, write_clients, write_idx

import aclmpi
from aclmpi.app.console import Console
from aclmpi.app.running.preparation import prepare_run
from aclmpi.config import load_config
from aclmpi.data.table.numbers import scan_numbers
from aclmpi.distributed.devices import claim_device, usable_cores
from aclmpi.distributed.guard import guard
from aclmpi.distributed.mailbox import mailbox
from aclmpi.distributed.reducer import connect
from aclmpi.distributed.shards import Sharded
from aclmpi.distributed.teams import Team, form_teams
from aclmpi.distributed.world import World
from aclmpi.engine.loop import Loop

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
    reducer = connect(world, torch.device("cpu"))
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
        with form_teams([(0, 2)], Team.of(reducer)) as team:
            found = torch.tensor([world.rank + 1.0])
            team.reducer.sum(found)
            assert found == [4, 2, 4][world.rank]
            assert world.rank == 1 or team.reducer.route == route
    reducer.close()


def gradients(world):
    """Saves this rank's models, for the test to compare with plain PyTorch."""
    world.chunk_bytes = 200
    for number, (pinned, sharded, overrides) in enumerate(
        json.loads(Path("cases.json").read_text())
    ):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("aclmpi.engine.stepwise.work.MIN_SHARDED", 1 if sharded else 10**9)
            with prepare_run(load_config(ARRAYS, overrides), world, Console(False)) as setup:
                trainer = trained(setup, 20, pinned=pinned)
        assert isinstance(trainer.layout, Sharded) == sharded
        whole = (2 + len(trainer.trainer.optimiser.state)) * trainer.stack.parameters.nbytes
        assert trainer.model_bytes() < 0.8 * whole if sharded else trainer.model_bytes() == whole
        torch.save(
            [m.state_dict() for m in trainer.stack.models], f"case{number}-rank{world.rank}.pt"
        )


def mail(world):
    """Large messages in a ring and to rank 0, with more on its way than a sender may have."""
    arrived = []
    with pytest.MonkeyPatch.context() as patch, mailbox(world, arrived.append) as box:
        patch.setattr("aclmpi.distributed.mailbox.MAX_UNSENT_BYTES", 2**20)
        for number in range(20):
            for to in (0, (world.rank + 1) % 3):
                box.post(to, (world.rank, number, bytes([number]) * 2**19), 2**19)
        box.flush()
    senders = [0, 1, 2] * world.is_root + [(world.rank - 1) % 3]
    assert sorted(m[:2] for m in arrived) == sorted((s, n) for s in senders for n in range(20))
    assert all(data == bytes([number]) * 2**19 for _, number, data in arrived)


def local_steps(world):
    """Three steps apart and one weighted mean, against each rank's own plain SGD."""
    overrides = ["train.local_steps=3", "train.schedule=constant", "model=own_models:plain"]
    with set_up(ARRAYS, *overrides) as setup:
        alpha = setup.data.federation.sizes / setup.data.federation.sizes.sum()
        trainer = trainer_of(
            setup, job_of(np.zeros(6, int), csr_array(alpha[None]), 3, 0.05), [0], True
        )
        share = alpha[setup.data.federation.mine].sum()
        optimizer = torch.optim.SGD(setup.architectures.templates[0].parameters(), 0.05, 0.9)
        for step in range(3):
            trainer.step(step)
            rows = trainer.batches.at(step).rows[0]
            logits = setup.architectures.templates[0](setup.data.inputs(setup.data.train, rows))
            loss = torch.nn.functional.cross_entropy(
                logits, setup.data.train.y[rows], reduction="sum"
            )
            optimizer.zero_grad()
            (loss / 32 / share).backward()
            optimizer.step()
    own = torch.nn.utils.parameters_to_vector(
        setup.architectures.templates[0].parameters()
    ).detach()
    torch.testing.assert_close(trainer.stack.parameters[0], sum(world.allgather(share * own)))


def batch_norm(world):
    with set_up(ARRAYS, "model=own_models:input_statistics", "train.batch=60") as setup:
        trainer = trainer_of(
            setup, job_of(np.zeros(6, int), csr_array(np.full((1, 6), 1 / 6)), 5, 0.05), [0]
        )
        expected = torch.zeros(8)
        for step in range(5):
            trainer.step(step)
            x = setup.data.inputs(setup.data.train, trainer.batches.at(step).rows[0])
            expected = (expected + torch.cat(world.allgather(x)).mean(0)) / 2
    layer = trainer.stack.models[0][0]
    torch.testing.assert_close(layer.running_mean, expected)
    assert layer.num_batches_tracked == 5
    assert len({tuple(v.tolist()) for v in world.allgather(layer.running_var)}) == 1
    with set_up(ARRAYS, "model=own_models:normalised", "train.batch=3") as setup:
        assert trained(setup, 10, pinned=True).stack.parameters.isfinite().all()


def thousands_of_teams(world):
    """More than an MPI library has communicators."""
    everyone = Team.of(connect(world, torch.device("cpu")))
    for number in range(2100):
        ranks = [(0, 1), (0, 2), (1, 2)][number % 3]
        with form_teams([ranks], everyone) as team:
            assert team.world.size == (2 if world.rank in ranks else 1)


def own_files_only(world):
    opened, real = [], io.open
    io.open = builtins.open = lambda path, *a, **k: (
        opened.append(Path(path)),
        real(path, *a, **k),
    )[1]
    federation = load_federation(load_config(ARRAYS).data, 0, world)
    io.open = builtins.open = real
    assert sorted({p.stem for p in opened if p.suffix == ".npz"}) == [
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


def _loaded_or_error(data, world):
    try:
        return load_federation(data, 0, world)
    except aclmpi.InputError as error:
        return str(error.withheld())  # as all ranks have it


def tables_in_shares(world):
    """Each CSV file here, parsed in shares, against one process that parses it whole."""
    alone = World(world.mpi.COMM_SELF)
    for path, subject in itertools.product(sorted(Path().glob("*.csv")), [None, "patient"]):
        keys = {"path": str(path), "label": "outcome", "client": "hospital", "subject": subject}
        data = load_config({"data": keys}).data
        whole = _loaded_or_error(data, alone)
        scanned = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("aclmpi.data.table.layouts.MIN_CELLS_FOR_SHARES", 0)
            patch.setattr(
                "aclmpi.data.table.columns.scan_numbers",
                lambda cells, *a, seen=scanned, **k: (
                    seen.append(len(cells)) or scan_numbers(cells, *a, **k)
                ),
            )
            shared = _loaded_or_error(data, world)
        if isinstance(whole, str):
            assert shared == whole
            if world.is_root:
                print("refused", path.stem, flush=True)
            continue
        assert shared.notes == whole.notes and shared.digests == whole.digests, path
        assert shared.encoding.reader == whole.encoding.reader, path
        shared.borrow(np.arange(len(shared.names)))  # which compares the digests again
        if path.stem in ("plain", "dates"):
            assert scanned.count(120) <= 1  # the label, for the rows that lack one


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
        with slow_steps(), pytest.raises(aclmpi.InputError, match="client 'c4' is NaN"):
            aclmpi.run(ARRAYS | {"model": "own_models:Rooted", "methods": method})


def different_copies(world):
    """Rank 1 comes to read a client that changed after its owner had read it."""
    world.on_root(lambda: write_clients("changing"))
    with set_up({"data": {"source": "arrays", "path": "changing"}}) as setup:
        world.on_root(lambda: write_clients("changing", noise=0.8))
        with pytest.raises(aclmpi.InputError, match=r"different data for client 'c\d'"):
            setup.data.borrow(np.arange(6))


def every_source_can_be_borrowed(world):
    """What a rank borrows is checked against its owner's hash, so any difference would raise."""
    for name, data in json.loads(Path("sources.json").read_text()).items():
        config = {"data": data, "methods": ["centralized"], "model": "mlp", "train": {"steps": 8}}
        with set_up(config) as setup:
            federation = setup.data.federation
            assert len(federation.mine) < len(federation.names)
            setup.data.borrow(np.arange(len(federation.names)))
            assert len(federation.train.y) == federation.sizes.sum(), name
            assert len(federation.test.y) == federation.test_sizes.sum(), name


def interrupted_teams(world):
    """Stopped again and again, at steps that differ between the ranks."""
    for name, config in json.loads(Path("interrupted.json").read_text()).items():
        with slow_steps():
            whole = aclmpi.run(config, f"{name}-whole")
            attempts = 0
            while not stopped_after(3 + 2 * world.rank + attempts, config, name):
                attempts += 1
                if attempts == 2:
                    world.on_root(lambda name=name: shutil.copytree(name, f"{name}-stopped"))
        resumed = json.loads(Path(name, "results.json").read_text())
        assert attempts > 2 and largest_difference(name, f"{name}-whole") == 0
        for method, found in whole["methods"].items():
            assert resumed["methods"][method]["per_client"] == found["per_client"]
            for curve, points in found["curves"].items():
                np.testing.assert_allclose(
                    resumed["methods"][method]["curves"][curve], points, atol=1e-4
                )


def stopped_after(steps, config, out):
    """Whether the run finished, with a signal to this rank after so many of its steps."""
    taken, real = itertools.count(1), Loop._poll

    def pauses(*arguments):
        if next(taken) == steps:
            os.kill(os.getpid(), signal.SIGUSR1)
        return real(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Loop, "_poll", pauses)
        patch.setattr("aclmpi.engine.loop.POLL_SECONDS", 0)
        try:
            aclmpi.run(config, out, resume=True)
        except aclmpi.RunError as error:
            assert "Stopped by SIGUSR1" in str(error)
            return False
    return True


def run_configs(world):
    for out, config in json.loads(Path("configs.json").read_text()).items():
        with slow_steps():
            aclmpi.run(config, f"{out}-{world.size}")


if __name__ == "__main__":
    with guard(World()), pytest.MonkeyPatch.context() as outer:
        outer.setattr("aclmpi.reports.pages.write_report", lambda runs, path: None)  # slow
        for name in sys.argv[1:]:
            globals()[name](World())
            if World().is_root:
                print("passed", name, flush=True)
