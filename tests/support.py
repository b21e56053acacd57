"""Small data sets, and ways to start the program."""

import ctypes.util
import gzip
import json
import os
import shutil
import struct
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import yaml
from safetensors.torch import load_file

from aclmpi.app.console import Console
from aclmpi.app.running.preparation import prepare_run
from aclmpi.config import load_config
from aclmpi.data.assembly import federate
from aclmpi.data.loading import load_clients
from aclmpi.distributed.world import World

# The round methods that reach into the engine. test_round_baselines.py has the others.
IN_ROUNDS = ["fedavg", "fedprox", "fedrep", "ifca", "fedhenn", "fedhenn-hetero"]
TESTS = Path(__file__).parent
ROOT = TESTS.parent
SHARED = ROOT.parent / "shared/data"
BIN = Path(sys.executable).parent
ACLMPI = str(BIN / "aclmpi")
# Copied before MPI starts in this process and adds variables of its own.
ENVIRONMENT = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"} | {
    "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
    "PYTHONPATH": str(TESTS),
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    # Two tests run at a time, so a rank that waits must leave its core to the others.
    "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMP_WAIT_POLICY": "passive",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
MPIRUN = shutil.which("mpirun", path=ENVIRONMENT["PATH"])


def start(*command, ranks=None, env=None):
    launcher = [MPIRUN, "-n", str(ranks)] if ranks else []
    return subprocess.Popen(
        [*launcher, *map(str, command)],
        env=ENVIRONMENT | (env or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, timeout=480):
    try:
        out, err = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        process.kill()
        raise
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def execute(*command, ranks=None, env=None, code=0):
    done = finish(start(*command, ranks=ranks, env=env))
    assert done.returncode == code, done.stdout + done.stderr
    return done


def save_config(config, path="config.yaml"):
    Path(path).write_text(yaml.safe_dump(config))
    return str(path)


def read_json(*path):
    return json.loads(Path(*path).read_text())


def stored_models(folder):
    root = Path(folder, "models")
    return {str(p.relative_to(root)): load_file(p) for p in sorted(root.glob("*/*.safetensors"))}


def largest_difference(one, other):
    """Between the stored models of two runs."""
    one, other = stored_models(one), stored_models(other)
    assert one and one.keys() == other.keys()
    differences = [(one[m][k] - other[m][k]).abs() for m in one for k in one[m]]
    return max(float(each.max()) for each in differences if each.numel())


@contextmanager
def set_up(config, *overrides):
    with prepare_run(load_config(config, overrides), World(), Console(False)) as setup:
        yield setup


def load_federation(data, seed, world):
    """The clients as a run has them, without the check of the data."""
    return federate(load_clients(data, seed, world), data, seed, world, fixed=False)


def blobs(rng, size, shift=0, classes=3, width=8, noise=0.7):
    """Class c lies around axis c. `shift` renames the classes."""
    y = rng.integers(classes, size=size)
    x = noise * rng.standard_normal((size, width)) + 2 * np.eye(width)[y]
    return x.astype(np.float32), (y + shift) % classes


def save_client(folder, name, train, test):
    Path(folder).mkdir(parents=True, exist_ok=True)
    keys = ("x_train", "y_train", "x_test", "y_test")
    np.savez(Path(folder, f"{name}.npz"), **dict(zip(keys, (*train, *test), strict=True)))


def write_clients(folder, sizes=(60, 25, 40, 50, 30, 45), shifts=(0, 0, 0, 1, 1, 1), **kind):
    rng = np.random.default_rng(0)
    for i, (size, shift) in enumerate(zip(sizes, shifts, strict=True)):
        save_client(
            folder, f"c{i}", blobs(rng, size, shift, **kind), blobs(rng, 100, shift, **kind)
        )


def write_idx(folder, train=300, test=100, suffix=".gz"):
    """Tiny files in MNIST's format. Returns the training images and labels."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for part, count in (("t10k", test), ("train", train)):
        x = rng.integers(256, size=(count, 28, 28), dtype=np.uint8)
        y = (np.arange(count) % 10).astype(np.uint8)
        for kind, array in (("images-idx3", x), ("labels-idx1", y)):
            data = (
                struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
                + array.tobytes()
            )
            path = Path(folder, f"{part}-{kind}-ubyte{suffix}")
            path.write_bytes(gzip.compress(data) if suffix else data)
    return x, y


def wait_for(condition, process=None, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, finish(process).stderr
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.001 if process else 0.2)


def open_mpi():
    """The variables that make mpi4py load the system's Open MPI, and its mpirun; or a skip."""
    launcher, library = shutil.which("mpirun.openmpi"), ctypes.util.find_library("open-pal")
    if not (launcher and library):
        pytest.skip("needs Debian's openmpi-bin")
    return {"MPI4PY_LIBMPI": "libmpi.so.40", "OMPI_MCA_btl": "self,vader"}, launcher


def write_leaf(folder, source, users, suffix=""):
    """Tiny files in LEAF's format, two to a part. Returns each part's data by user."""
    rng, written = np.random.default_rng(0), {}

    def example(user):
        if source == "femnist":
            return (rng.integers(5, size=784) / 4).tolist(), int(rng.integers(62))
        y = int(rng.integers(2))
        text = f"{('sad', 'glad')[y]} {rng.choice(['day', 'night'])}"
        return ["1", "Mon Apr 06 22:19:45 PDT 2009", "NO_QUERY", user, text, "training"], y

    for part in ("train", "test"):
        Path(folder, part).mkdir(parents=True)
        written[part] = {}
        for i in range(users):
            x, y = zip(
                *(example(f"u{i}") for _ in range(6 + i % 12 * (part == "train"))), strict=True
            )
            written[part][f"u{i}"] = {"x": list(x), "y": list(y)}
        for shard in (0, 1):
            own = dict(list(written[part].items())[shard::2])
            sizes = [len(rows["y"]) for rows in own.values()]
            data = json.dumps({"users": [*own], "num_samples": sizes, "user_data": own}).encode()
            Path(folder, part, f"{shard}.json{suffix}").write_bytes(
                gzip.compress(data) if suffix else data
            )
    return written


class Killed(BaseException):
    """Raised in a run to end it as a kill would: no `except Exception` catches it."""
