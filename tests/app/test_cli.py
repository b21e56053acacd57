import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ACLMPI, ROOT, execute, read_json, save_config, stored_models

import aclmpi
from aclmpi.app.cli import main


def test_the_default_job_on_two_ranks():
    done = execute(ACLMPI, "run", ROOT / "configs/default.yaml", ranks=2)
    assert done.stderr == "" and done.stdout.count("Open runs/default/report.html") == 1
    results = read_json("runs/default/results.json")
    methods = results["methods"]
    assert results["format"] == 5 and {"total", "plan", "train"} <= results["seconds"].keys()
    for name in ("aclmm", "aclc", "auto"):
        assert methods[name]["groups"] == [0] * 4 + [1] * 4 + [2] * 4
        assert methods[name]["accuracy"] == pytest.approx(np.mean(methods[name]["per_client"]))
        assert methods[name]["accuracy"] > max(
            methods[m]["accuracy"] for m in ("local", "centralized")
        )
    assert len(stored_models("runs/default")) >= sum(
        method["models"] for method in methods.values()
    )


def test_plan_writes_groups_and_weights_but_no_model(arrays, capsys):
    config = save_config(arrays | {"methods": ["aclmm"], "plan": {"divergence": "conditional"}})
    assert main(["plan", config, "--out", "p", "plan.groups=2", "plan.weights=conic"]) == 0
    assert "{c0, c1, c2} {c3, c4, c5}" in capsys.readouterr().out
    assert read_json("p/results.json")["methods"] == {
        "aclmm": {"groups": [0, 0, 0, 1, 1, 1], "models": 2}
    }
    plan = read_json("p/plan.json")["methods"]["aclmm"]
    assert plan["status"] == "optimal" and plan["modularity"] <= plan["bound"] + 1e-3
    with np.load("p/plan.npz") as stored:
        expected = aclmpi.optimal_weights(stored["divergence"], [60, 25, 40, 50, 30, 45], 6)
        np.testing.assert_allclose(stored["weights"], expected, atol=1e-4)
    assert not Path("p/models").exists()


def test_a_client_left_out_of_its_own_model_is_told(arrays, capsys):
    config = save_config(arrays | {"methods": ["aclmm"], "plan": {"capacity": 0.01, "groups": 2}})
    assert main(["plan", config, "--out", "p"]) == 0
    plan = read_json("p/plan.json")["methods"]["aclmm"]
    assert len(plan["without_own_data"]) == 4 == len(plan["bad_clients"])
    assert "own data did not shape" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train.stpes=3"], "Did you mean 'steps'"),
        (["methods=[aclm]"], "Did you mean 'aclmm'"),
        (["methods=[local, local]"], "listed twice"),
        (["methods=aclc", "plan.groups=7"], "only 6 clients"),
        (["methods=true-groups"], "needs planted groups"),
        (["data.path=nowhere"], "does not exist"),
        (["train.augment=flip"], "changes images"),
        (["data.crop=3"], "Crop only images"),
        (["--out", "config.yaml/below"], "Cannot write"),
        (["--outt", "x"], "Unknown argument --outt"),
    ],
)
def test_a_mistake_gives_one_line_and_leaves_nothing(arrays, capsys, arguments, message):
    assert main(["run", save_config(arrays), *arguments]) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1
    assert not Path("runs").exists()


def test_a_mistake_that_one_rank_meets_prints_once(arrays):
    Path("clients/c3.npz").write_bytes(Path("clients/c3.npz").read_bytes()[:-9])
    done = execute(sys.executable, "-m", "aclmpi", "run", save_config(arrays), ranks=3, code=2)
    assert done.stderr.count("c3.npz is truncated") == 1
    assert "Traceback" not in done.stderr and "Abort" not in done.stderr


def test_a_run_is_never_overwritten(arrays, capsys):
    config = save_config(arrays)
    assert main(["run", config]) == main(["run", config]) == 0
    assert sorted(path.name for path in Path("runs").iterdir()) == ["config", "config-2"]
    before = Path("runs/config/results.json").read_bytes()
    for command in ("run", "plan"):
        assert main([command, config, "--out", "runs/config"]) == 2
        assert "already holds a run" in capsys.readouterr().err
    assert main(["run", config, "--out", ".", "--resume"]) == 2
    assert Path("runs/config/results.json").read_bytes() == before


def test_worlds_of_size_one_are_explained_before_anything_is_written(arrays):
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"}
    assert "srun --mpi=" in execute(ACLMPI, "run", save_config(arrays), env=step, code=2).stderr
    assert not Path("runs").exists()


def test_the_job_runs_from_a_wheel_outside_the_checkout(arrays):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "tests")
    shutil.copytree(ROOT, "source", ignore=ignored)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "./source"], check=True)
    subprocess.run(
        [*pip, "install", "--no-deps", "--target", "site", *Path().glob("*.whl")], check=True
    )
    env = {"PYTHONPATH": str(Path("site").absolute())}
    where = execute(sys.executable, "-c", "import aclmpi; print(aclmpi.__file__)", env=env).stdout
    assert where.startswith(env["PYTHONPATH"])
    execute("site/bin/aclmpi", "run", save_config(arrays), "--out", "r", ranks=2, env=env)
    assert read_json("r/results.json")["environment"]["ranks"] == 2
