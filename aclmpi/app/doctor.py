"""What this installation has, and what would stop or slow a job."""

import os
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from importlib.metadata import version
from typing import NamedTuple

import torch

from aclmpi.distributed.devices import claim_device, has_fast_bf16, usable_cores
from aclmpi.distributed.launch import find_mpirun, launcher
from aclmpi.distributed.reducer import connect
from aclmpi.distributed.world import World
from aclmpi.errors import InputError, listing
from aclmpi.planning.grouping.solvers import MOSEK_FIX, mosek_problem, solve
from aclmpi.version import VERSION


class Finding(NamedTuple):
    level: str  # ok, note or problem
    topic: str
    text: str
    fix: str = ""


def examine(world: World) -> list[Finding]:
    """Collective."""
    library, release = world.mpi.get_vendor()
    found = [
        Finding(
            "ok",
            "MPI library",
            f"{library} {'.'.join(map(str, release))}, mpi4py {version('mpi4py')}",
        )
    ]
    found.append(world.on_root(lambda: _launcher(world, library)))
    found += _hosts(world)
    try:
        with claim_device(world, "auto") as device:
            found += [_threads(world), *_gpus(world, device)]
    except InputError as error:
        found.append(Finding("problem", "GPUs", *str(error).split(". ", 1)))
    return found + world.on_root(lambda: list(_solvers()))


def _launcher(world: World, library: str) -> Finding:
    if world.size > 1:
        name = (launcher() or ("the launcher",))[0]
        return Finding("ok", "Launcher", f"{name} started one world of {world.size}, so it matches")
    fix = f"Put the mpirun of {library} first on PATH, or set MPI4PY_LIBMPI to the other library."
    if launcher():
        return Finding("note", "Launcher", "one rank cannot show a mismatch", "Start 2 or more.")
    if (mpirun := find_mpirun(beside_python=False)) is None:
        return Finding(
            "problem",
            "Launcher",
            "there is no mpirun on PATH",
            "Activate the virtual environment, or load your site's MPI module.",
        )
    probe = "from mpi4py import MPI; print('size', MPI.COMM_WORLD.size)"
    try:
        done = subprocess.run(
            [mpirun, "-n", "2", sys.executable, "-c", probe],
            env=os.environ,  # Python's copy lacks what MPI's start added to this process
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=60,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return Finding("problem", "Launcher", f"{mpirun} did not start 2 ranks ({error})", fix)
    if done.returncode == 0 and done.stdout.count("size") == done.stdout.count("2") == 2:
        return Finding("ok", "Launcher", f"{mpirun} starts one world of 2, so it matches")
    if "allow-run-as-root" in done.stderr:
        fix = (
            "Set OMPI_ALLOW_RUN_AS_ROOT=1 and OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1, or be another user."
        )
        return Finding("problem", "Launcher", f"{mpirun} refuses to run as root", fix)
    if "not enough slots" in done.stderr:
        return Finding(
            "note",
            "Launcher",
            f"{mpirun} has a slot for one rank only",
            "Use --oversubscribe for more.",
        )
    what = "started separate worlds of 1" if done.returncode == 0 else "failed to start 2 ranks"
    return Finding("problem", "Launcher", f"{mpirun} {what}: it does not match {library}", fix)


def _hosts(world: World) -> Iterator[Finding]:
    hosts = Counter(world.allgather(socket.gethostname()))
    yield Finding(
        "ok",
        "Hosts",
        listing([f"{name} ({n} rank{'s' * (n > 1)})" for name, n in hosts.items()], 8),
    )
    mine = f"aclmpi {VERSION}, torch {version('torch')}, numpy {version('numpy')}"
    if len(versions := set(world.allgather(mine))) > 1:
        yield Finding(
            "problem",
            "Versions",
            " against ".join(sorted(versions)),
            "Use one environment on all hosts.",
        )
    else:
        yield Finding("ok", "Versions", mine)


def _threads(world: World) -> Finding:
    _, here = world.on_this_host((torch.get_num_threads(), usable_cores()))
    load = (sum(threads for threads, _ in here), len(set().union(*(cores for _, cores in here))))
    threads, cores = max(world.allgather(load), key=lambda pair: pair[0] / pair[1])
    text = f"{torch.get_num_threads()} a rank; {threads} on the {cores} cores of the busiest host"
    if threads > cores:
        return Finding(
            "problem", "Threads", text, "Start fewer ranks on a host, or lower OMP_NUM_THREADS."
        )
    if threads < (present := os.cpu_count() or 1) and "SLURM_JOB_ID" not in os.environ:
        return Finding(
            "note",
            "Threads",
            f"{text}; this host has {present}",
            "To use all, unset OMP_NUM_THREADS, and give Open MPI '--bind-to none'.",
        )
    return Finding("ok", "Threads", text)


def _gpus(world: World, device: torch.device) -> Iterator[Finding]:
    reducer = connect(world, device)
    ones = torch.ones(1000, device=device)
    reducer.sum(ones)
    reducer.close()
    if not all(world.allgather(bool((ones == world.size).all()))):
        yield Finding(
            "problem",
            "Reduction",
            f"a sum by {reducer.route} came out wrong",
            "Set ACLMPI_REDUCE=host.",
        )
    gpus = world.allgather(
        str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    )
    if not any(gpus):
        if os.path.exists("/dev/nvidia0") and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
            yield Finding(
                "problem",
                "GPUs",
                "this host has one, and PyTorch cannot use it",
                f"Ask the scheduler for it. This PyTorch needs a driver for CUDA "
                f"{torch.version.cuda}; an older one needs another build (see pytorch.org).",
            )
        else:
            yield Finding("ok", "GPUs", "none, so training runs on the CPU")
    elif world.size > 1 and os.environ.get("SLURM_GPUS_PER_TASK") and reducer.route == "nccl":
        yield Finding(
            "problem",
            "GPUs",
            "--gpus-per-task hides the neighbours' GPUs from NCCL",
            "Ask for GPUs by node, as jobs/gpu.sbatch does.",
        )
    elif None in gpus or len(set(gpus)) < len(gpus):
        yield Finding(
            "problem",
            "GPUs",
            f"{len(set(gpus) - {None})} for {world.size} ranks",
            "Start one rank for each GPU.",
        )
    else:
        yield Finding(
            "ok",
            "GPUs",
            f"one {torch.cuda.get_device_name(device)} a rank; sums go by {reducer.route}",
        )
    native = all(world.allgather(has_fast_bf16(device)))
    yield Finding(
        "ok", "bf16", "native" if native else "not native, so train.precision: bf16 runs as fp32"
    )


def _solvers() -> Iterator[Finding]:
    import cvxpy

    x = cvxpy.Variable()
    status = solve(cvxpy.Problem(cvxpy.Minimize(x), [x >= 1]), "scs", 1e-6)
    if status == "optimal":
        yield Finding("ok", "SCS", f"{version('scs')} solves")
    else:
        yield Finding(
            "problem",
            "SCS",
            f"a trivial problem ended as {status}",
            "Run 'pip install --force-reinstall scs'.",
        )
    if problem := mosek_problem():
        yield Finding("note", "MOSEK", f"it {problem}, so SCS is used", f"{MOSEK_FIX}.")
    else:
        yield Finding("ok", "MOSEK", "licensed")
