"""The job scripts, through sbatch on a real Slurm."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from support import (
    ACLMPI,
    ROOT,
    execute,
    largest_difference,
    open_mpi,
    read_json,
    save_config,
    wait_for,
)

import aclmpi

JOBS = ROOT / "jobs"


@pytest.fixture(scope="module")
def cluster():
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "munged"))):
        pytest.skip("needs root, slurm-wlm and munge")
    with tempfile.TemporaryDirectory(
        ignore_cleanup_errors=True
    ) as folder:  # sockets need a short path
        try:
            subprocess.run(
                [JOBS / "local-slurm.sh", "start", folder], check=True, stdout=subprocess.DEVNULL
            )
            yield {
                "SLURM_CONF": f"{folder}/slurm.conf",
                "ACLMPI_JOBS": str(JOBS),
                "ACLMPI": ACLMPI,
                "OUT": "r",
                "UCX_TLS": "self,sm",
            }
        finally:
            subprocess.run([JOBS / "local-slurm.sh", "stop", folder], check=True)


def submit(env, script, *arguments, options=()):
    return execute(
        "sbatch", "--parsable", "--output=log", *options, JOBS / script, *arguments, env=env
    ).stdout.strip()


def outcome(env, job):
    wait_for(lambda: not execute("squeue", "--noheader", env=env).stdout, seconds=240)
    return execute("scontrol", "show", "job", job, env=env).stdout


@pytest.mark.parametrize(
    ("library", "launcher"), [("default", "srun"), ("Open MPI", "srun"), ("default", "mpirun")]
)
def test_a_warned_job_checkpoints_requeues_and_finishes(cluster, arrays, launcher, library):
    env = cluster | {"LAUNCHER": launcher}
    if library == "Open MPI":
        variables, mpirun = open_mpi()
        env |= variables | {"PATH": f"{Path(mpirun).parent}:{os.environ['PATH']}"}
    config = save_config(arrays | {"model": "own_models:Patient", "train": {"steps": 40}})
    Path("hold").touch()
    job = submit(env, "cpu.sbatch", config)
    wait_for(Path("r/plan.json").exists)
    execute("scancel", "--batch", "--signal=USR1", job, env=env)
    wait_for(lambda: "Restarts=1" in execute("scontrol", "show", "job", job, env=env).stdout)
    Path("hold").unlink()
    assert "JobState=COMPLETED" in outcome(env, job), Path("log").read_text()
    log, where = Path("log").read_text(), read_json("r/results.json")["environment"]
    assert "Stopped by SIGUSR1" in log and "Resuming from checkpoint" in log
    assert where["ranks"] == 2 and (
        library == "default" or where["versions"]["mpi"].startswith(library)
    )
    aclmpi.run(config, "alone")
    assert largest_difference("r", "alone") < 1e-5


def test_the_array_runs_each_seed(cluster, arrays):
    job = submit(
        cluster, "seeds.sbatch", save_config(arrays), options=["--array=3,4", "--ntasks=1"]
    )
    assert outcome(cluster, job).count("JobState=COMPLETED") == 2, Path("log").read_text()
    assert [read_json(f"r/seed-{seed}/run.json")["config"]["seed"] for seed in (3, 4)] == [3, 4]


def test_the_study_script(cluster, arrays):
    job = submit(cluster, "study.sbatch", save_config(arrays), "--seeds", "1")
    assert "JobState=COMPLETED" in outcome(cluster, job), Path("log").read_text()
    assert "on 2 rank(s)" in Path("r/results.md").read_text()


def test_the_scaling_script(cluster, arrays):
    job = submit(cluster, "scale.sbatch", save_config(arrays), options=["--ntasks=2"])
    assert "JobState=COMPLETED" in outcome(cluster, job), Path("log").read_text()
    assert Path("r/scaling.csv").read_text().count("measured") == 4


def test_the_gpu_script_asks_for_cuda_and_is_not_requeued_without_it(cluster, arrays):
    options = ["--gres=none", "--ntasks-per-node=2", "--cpus-per-task=1"]
    job = submit(
        cluster | {"CUDA_VISIBLE_DEVICES": ""}, "gpu.sbatch", save_config(arrays), options=options
    )
    state = outcome(cluster, job)
    assert "JobState=FAILED" in state and "Restarts=0" in state and "ExitCode=2:0" in state
    assert Path("log").read_text().count("sees no GPU") == 1


def test_the_line_that_plan_recommends_runs(cluster, arrays):
    said = execute(ACLMPI, "plan", save_config(arrays), "methods=[local, auto]").stdout
    (line,) = (line for line in said.splitlines() if "sbatch" in line)
    Path("jobs").symlink_to(JOBS)
    job = execute("sh", "-c", line, env=cluster).stdout.split()[-1]
    assert "JobState=COMPLETED" in outcome(cluster, job)
    assert list(read_json("r/results.json")["methods"]) == ["local", "auto"]
