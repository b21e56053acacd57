import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from outcomes import config_for, sites
from support import Killed, largest_difference, read_json, save_config
from tables import DATA, patients, save

import aclmpi
from aclmpi.app.cli import main
from aclmpi.engine.rounds.work import RoundWork
from aclmpi.engine.stepwise.work import StepwiseWork
from aclmpi.methods.registry import METHODS


@pytest.fixture
def config(arrays):
    train = {"steps": 12, "finetune_steps": 6, "evaluations": 3, "checkpoint_seconds": 0}
    return arrays | {
        "methods": ["centralized", "local"],
        "model": "own_models:normalised",
        "train": train,
    }


def cut_short(config, after, out="r", how=None):
    """Run, or resume, until `after` steps have been taken."""
    taken = []

    def step(real, *arguments):
        if len(taken) == after and how is None:
            raise Killed
        taken.append(real(*arguments))
        if len(taken) == after and how:
            os.kill(os.getpid(), how)
        return taken[-1]

    with pytest.MonkeyPatch.context() as patch:
        for work in (StepwiseWork, RoundWork):
            patch.setattr(work, "step", lambda *arguments, real=work.step: step(real, *arguments))
        try:
            aclmpi.run(config, out, resume=True)
        except Killed:
            return False
    return True


def check_same(config, out="r"):
    whole, resumed = aclmpi.run(config, "whole"), aclmpi.run(config, out, resume=True)
    assert largest_difference("whole", out) == 0
    for name, method in whole["methods"].items():
        assert resumed["methods"][name]["per_client"] == method["per_client"]
        for curve, points in method["curves"].items():
            np.testing.assert_allclose(resumed["methods"][name]["curves"][curve], points, atol=1e-4)
    assert not Path(out, "checkpoints").exists()


def test_every_method_resumes_bit_for_bit(config, monkeypatch):
    monkeypatch.setattr("aclmpi.engine.architectures.MAX_STACK", 4)
    data = {
        "source": "digits",
        "clients": 6,
        "samples": 300,
        "shift": {"kind": "rotation", "groups": 2},
    }
    config |= {
        "data": data | {"crop": 7},
        "model": "mlp",
        "methods": sorted(METHODS.keys() - {"given", "fedbn", "linear"}),
    }
    config |= {"plan": {"groups": 2}, "fed": {"rounds": 9, "share": 0.5, "epochs": 1}}
    attempts = 1
    while not cut_short(config, 7):
        attempts += 1
    assert attempts > len(METHODS)
    check_same(config)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_batch_norm_dropout_and_local_steps_resume(config, optimizer):
    config["train"] |= {"local_steps": 2, "optimizer": optimizer}
    assert not cut_short(config, 7) and not cut_short(config, 9)
    check_same(config)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_checkpoints_and_stops(config, number):
    config["train"] |= {"checkpoint_seconds": 1000}
    with pytest.raises(aclmpi.RunError, match=f"Stopped by {number.name}.*--resume"):
        cut_short(config, 1, how=number)
    (manifest,) = Path("r/checkpoints").glob("*/manifest.json")
    assert read_json(manifest)["state"]["running"] == {"centralized": [[0, 1]]}
    check_same(config)


@pytest.mark.parametrize("file", ["manifest.json", "outcomes.npz", "local.0.safetensors"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(config, file, capsys):
    cut_short(config, 17)
    older, newest = sorted(Path("r/checkpoints").iterdir())
    data = (newest / file).read_bytes()
    (newest / file).write_bytes(
        data.replace(b"  5\n", b"  6\n") if "json" in file else data[:-1] + b"?"
    )
    assert main(["run", save_config(config), "--out", "r", "--resume"]) == 0
    said = capsys.readouterr().out
    assert f"{newest.name} is damaged" in said and f"{older.name}, at step 4 of local" in said
    check_same(config)


def test_a_damaged_finished_model_is_trained_again(config):
    cut_short(config, 17)
    Path("r/models/centralized/0.safetensors").write_bytes(b"")
    assert not cut_short(config, 3)
    check_same(config)


def test_a_changed_config_or_changed_data_is_refused_by_name(config):
    cut_short(config, 5)
    with pytest.raises(aclmpi.InputError, match=r"train\.lr was 0\.02 and is now 0\.1"):
        aclmpi.run(config | {"train": config["train"] | {"lr": 0.1}}, "r", resume=True)
    whole, stored = Path("clients/c2.npz").read_bytes(), dict(np.load("clients/c2.npz"))
    stored["x_train"][3, 3] += 0.001
    np.savez("clients/c2.npz", **stored)
    with pytest.raises(aclmpi.InputError, match="the data of client 'c2' changed"):
        aclmpi.run(config, "r", resume=True)
    Path("clients/c2.npz").unlink()
    with pytest.raises(aclmpi.InputError, match="client 'c2' is gone"):
        aclmpi.run(config, "r", resume=True)
    Path("clients/c2.npz").write_bytes(whole)
    config["data"]["path"] = str(Path("clients").rename("staged elsewhere"))
    check_same(config)


def test_a_changed_table_is_refused_by_column(config):
    save(rows := patients())
    config["data"] = DATA
    cut_short(config, 5)
    save([[row[0], row[1], row[2] + "1", *row[3:]] for row in rows])
    with pytest.raises(aclmpi.InputError, match="column 'dose' changed"):
        aclmpi.run(config, "r", resume=True)


def test_a_second_job_on_the_folder_is_refused(config):
    cut_short(config, 5)
    with FileLock("r/.lock"), pytest.raises(aclmpi.InputError, match="Another job is using r"):
        aclmpi.run(config, "r", resume=True)


def test_resuming_a_finished_run_trains_nothing(config):
    aclmpi.run(config, "r")
    before = json.loads(Path("r/results.json").read_text())
    assert cut_short(config, 0) and read_json("r/results.json") == before


@pytest.mark.parametrize("after", [10, 40])
def test_early_stopping_intervals_and_a_blend_survive_a_kill(after):
    train = {"steps": 16, "patience": 2, "checkpoint_seconds": 0.02}
    frame = sites("regression", rows=40)
    config = config_for(frame, "regression", train=train, plan={"baselines": "plain"})
    assert not cut_short(config, after)
    resumed, whole = aclmpi.run(config, "r", resume=True), aclmpi.run(config, "whole")
    assert largest_difference("whole", "r") == 0
    assert [m["metrics"] for m in resumed["methods"].values()] == [
        m["metrics"] for m in whole["methods"].values()
    ]
