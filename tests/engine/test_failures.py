"""Real jobs under mpirun that are signalled, killed, or run out of disk."""

import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from support import ACLMPI, execute, finish, largest_difference, save_config, start, wait_for

import aclmpi
from aclmpi.app.cli import main


@pytest.fixture
def command(arrays):
    train = {"steps": 80, "checkpoint_seconds": 0}
    config = arrays | {
        "model": "own_models:Faulty",
        "methods": ["centralized", "aclc"],
        "train": train,
    }
    return [ACLMPI, "run", save_config(config), "--resume", "--out"]


def checkpoints(out="r"):
    return sorted(Path(out).glob("checkpoints/0*/manifest.json"))


@pytest.mark.parametrize("fault", ["raise", "SIGKILL", "SIGTERM"])
def test_one_ranks_end_is_everyones(command, fault, capsys):
    # With its clients fixed, the faulty rank has work whatever the timings say.
    process = start(*command, "r", "train.placement=fixed", ranks=2, env={"FAULT": fault})
    wait_for(checkpoints, process)
    ranks = psutil.Process(process.pid).children(recursive=True)
    done = finish(process)
    assert not psutil.wait_procs(ranks, timeout=1)[1] or all(
        p.status() == "zombie" for p in ranks if p.is_running()
    )
    assert done.returncode != 0 and time.time() - float(Path("fault-time").read_text()) < 10
    assert done.stderr.count("aclmpi:") == (fault != "SIGKILL")
    assert done.stderr.count("ZeroDivisionError: planted fault") == (fault == "raise")
    assert done.stderr.count("Stopped by SIGTERM") == (fault == "SIGTERM")

    aclmpi.run("config.yaml", "whole")
    assert main([*command[1:], "r"]) == 0 and "Resuming from" in capsys.readouterr().out
    assert largest_difference("whole", "r") < 1e-5


def test_a_killed_job_resumes_bit_for_bit_and_holds_its_folder_until_then(command):
    execute(*command, "whole", ranks=2)
    process = start(*command, "r", ranks=2)
    wait_for(
        lambda: Path("r/models/centralized").exists() and Path("r/checkpoints/.partial").exists(),
        process,
    )
    ranks = psutil.Process(process.pid).children(recursive=True)
    for rank in ranks:
        rank.suspend()
    with pytest.raises(aclmpi.InputError, match="Another job"):
        aclmpi.run("config.yaml", "r", resume=True)
    for rank in reversed(ranks):
        rank.send_signal(signal.SIGKILL)
    assert finish(process).returncode != 0
    assert "Resuming from checkpoint" in execute(*command, "r", ranks=2).stdout
    assert largest_difference("whole", "r") == 0


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("needs the right to mount a small file system")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_ends_the_job_and_keeps_the_last_checkpoint(command, small_disk):
    out = small_disk / "r"
    process = start(*command, out, "train.steps=400", ranks=2)
    wait_for(lambda: checkpoints(out), process)
    began, filler = time.monotonic(), os.open(small_disk / "filler", os.O_WRONLY | os.O_CREAT)
    while process.poll() is None and time.monotonic() - began < 10:  # pruning keeps freeing room
        try:
            os.write(filler, bytes(2**20))
        except OSError:
            time.sleep(0.001)
    os.close(filler)
    assert process.poll() is not None
    done = finish(process)
    assert done.returncode == 1 and done.stderr.count("No space left") == 1
    assert "Traceback" not in done.stderr
    (small_disk / "filler").unlink()
    said = execute(*command, out, "train.steps=400", "train.checkpoint_seconds=60").stdout
    assert "Resuming from checkpoint" in said and "damaged" not in said
