"""Other MPI libraries, other hosts, and the commands that examine a cluster."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import (
    ACLMPI,
    BIN,
    ENVIRONMENT,
    MPIRUN,
    ROOT,
    execute,
    largest_difference,
    open_mpi,
    read_json,
    save_config,
)

import aclmpi


def test_open_mpi_trains_the_same_models(arrays):
    variables, launcher = open_mpi()
    config = save_config(arrays | {"methods": ["local", "auto"], "model": "own_models:plain"})
    done = execute(
        launcher, "-n", 2, ACLMPI, "run", config, "train.overlap=true", "--out", "r", env=variables
    )
    assert done.stderr == ""
    assert read_json("r/results.json")["environment"]["versions"]["mpi"].startswith("Open MPI")
    aclmpi.run(config, "alone")
    assert largest_difference("r", "alone") < 1e-5


def test_doctor_passes_a_sound_installation():
    said = execute(ACLMPI, "doctor").stdout
    assert "one world of 2" in said and "problem" not in said
    assert all(
        topic in said for topic in ("MPI library", "Hosts", "Threads", "GPUs", "SCS", "MOSEK")
    )


def test_doctor_names_too_many_threads_and_the_fix():
    done = execute(ACLMPI, "doctor", ranks=2, env={"OMP_NUM_THREADS": str(os.cpu_count())}, code=1)
    assert "problem Threads" in done.stdout and "lower OMP_NUM_THREADS" in done.stdout


def test_a_launcher_of_the_other_mpi_is_found_out(arrays):
    variables, _ = open_mpi()
    if Path(MPIRUN).parent != BIN:
        pytest.skip("needs the mpich wheel beside Open MPI")
    assert "does not match Open MPI" in execute(ACLMPI, "doctor", env=variables, code=1).stdout
    done = execute(ACLMPI, "run", save_config(arrays), ranks=2, env=variables, code=2)
    assert done.stderr.count("world of size 1") == 1 and not Path("runs").exists()


def test_two_hosts_with_no_folder_in_common(arrays):
    if os.geteuid() or not shutil.which("ip") or Path(MPIRUN).parent != BIN:
        pytest.skip("needs root, iproute2 and the mpich wheel")
    if subprocess.run(["unshare", "--net", "--mount", "true"]).returncode:
        pytest.skip("needs the right to make namespaces")
    config = save_config(arrays | {"methods": ["local", "aclmm", "auto"]})
    aclmpi.run(config, "alone")
    for host, clients in (("0", "025"), ("1", "134")):
        Path("hosts", host).mkdir(parents=True)
        for client in clients:
            Path(f"clients/c{client}.npz").rename(f"hosts/{host}/c{client}.npz")
    shutil.copy(config, "hosts/0/config.yaml")
    env = ENVIRONMENT | {
        "PRIVATE": str(Path("clients").absolute()),
        "HOSTS": str(Path("hosts").absolute()),
    }
    command = [
        ROOT / "benchmarks/two_hosts.sh",
        ACLMPI,
        "run",
        "clients/config.yaml",
        "--out",
        "clients/r",
    ]
    done = execute(*command, env=env)
    assert int(done.stdout.split("bytes between the hosts:")[1]) > 100_000
    assert largest_difference("alone", "hosts/0/r") < 1e-5
    assert sorted(path.name for path in Path("hosts/1").iterdir()) == ["c1.npz", "c3.npz", "c4.npz"]
