"""The tree members in whole runs: what they learn, on any ranks, resumed, and served."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from outcomes import held_out
from planted import costs_of
from support import (
    ACLMPI,
    Killed,
    execute,
    largest_difference,
    read_json,
    save_config,
    stored_models,
)

import aclmpi
from aclmpi.app.cli import main
from aclmpi.methods.partial.trees import kind
from aclmpi.methods.partial.trees.work import TUNING_STEPS, TreeWork

NOISE = 0.3


def people(count=150, seed=0, rows=(2, 16)):
    """Small clients with a level and a slope each, a jump for all, and 120 shops across them."""
    rng = np.random.default_rng(seed)
    person = np.repeat(np.arange(count), rng.integers(*rows, count))
    a, b, c = rng.normal(size=(3, len(person))).round(2)
    shop = rng.integers(0, 120, len(person))
    own = rng.normal(size=count)[person] + rng.normal(size=count)[person] * a
    truth = own + 2.0 * ((b > 0) == (c > 0)) + np.sin(shop**2)
    return pd.DataFrame(
        {"person": [f"p{each}" for each in person], "a": a, "b": b, "c": c}
        | {"shop": [f"s{each}" for each in shop], "truth": truth}
        | {"y": (truth + rng.normal(0, NOISE, len(person))).round(3)}
    )


def config_for(frame, path="t.csv", steps=16, **data):
    frame.to_csv(path, index=False)
    keys = {"path": str(path), "client": "person", "label": "y", "ignore": "truth"} | data
    return {"data": keys, "methods": "auto", "train": {"steps": steps}}


def tensors_named(run, name):
    (model,) = stored_models(run).values()
    return [values for key, values in model.items() if key.endswith(f".{name}")]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The folder and the config of a finished run."""
    folder = tmp_path_factory.mktemp("trees")
    config = config_for(people(), folder / "t.csv")
    aclmpi.run(config, folder / "run")
    return folder / "run", config


def test_curves_trees_and_means_together_find_what_a_linear_model_cannot(whole):
    run, _ = whole
    blend = read_json(run, "results.json")["methods"]["auto"]["blend"]
    assert blend["shares"]["trees with curves"] > 0.8
    assert "networks" in blend["dropped"]
    assert not tensors_named(run, "group_hidden")

    # The levels, the slopes and the jump each have a variance of 1, and the shops of a half.
    rows = held_out(people(), run)
    assert np.mean((rows.prediction - rows.truth) ** 2) < 0.6
    stored = read_json(run, "results.json")["methods"]["auto"]["metrics"]["rmse"]["pooled"]
    assert np.mean((rows.prediction - rows.y) ** 2) ** 0.5 == pytest.approx(stored, rel=1e-4)


@pytest.mark.parametrize("placement", ["auto", "fixed"])
def test_two_ranks_grow_the_same_trees_as_one(whole, placement):
    run, config = whole
    words = [save_config(config), f"train.placement={placement}", "--out", "r"]
    execute(ACLMPI, "run", *words, ranks=2)
    teams = read_json("r/results.json")["schedule"]["teams"]
    assert teams["auto-curves"] == (2 if placement == "fixed" else 1)
    for name in ("split_leaves", "split_columns", "split_thresholds"):
        for one, other in zip(tensors_named(run, name), tensors_named("r", name), strict=True):
            assert len(one) > 50 and one.equal(other)
    assert largest_difference(run, "r") < 1e-3


def test_killed_trees_go_on_to_the_same_blend(whole, monkeypatch):
    run, config = whole
    real_step = TreeWork.step
    # While it tunes, while the trial grows, after the trial, and before the last refit.
    deaths = [(0, 2), (0, TUNING_STEPS + 3), (2, TUNING_STEPS + 1), (3, TUNING_STEPS + 8)]
    taken = []

    def step_or_die(work, step):
        if work.job.name == "auto-curves":
            if deaths and deaths[0] == (work._fold, step):
                deaths.pop(0)
                raise Killed
            taken.append((work._fold, step))
        real_step(work, step)

    monkeypatch.setattr(TreeWork, "step", step_or_die)
    config = config | {"train": config["train"] | {"checkpoint_seconds": 0}}
    for _ in range(len(deaths)):
        with pytest.raises(Killed):
            aclmpi.run(config, "r", resume=True)
    aclmpi.run(config, "r", resume=True)
    assert len(taken) == len(set(taken))
    assert largest_difference(run, "r") < 1e-6


def test_a_newcomer_gets_a_curve_and_its_model_is_exported(whole):
    run, _ = whole
    new = people(1, seed=1, rows=(260, 261)).assign(person="new")
    new = new.assign(y=new.y + 2 * new.a, truth=new.truth + 2 * new.a)
    new[:40].to_csv("few.csv", index=False)
    new[40:].to_csv("more.csv", index=False)
    run = shutil.copytree(run, "r")
    aclmpi.join(run, "few.csv", "new")
    predicted = aclmpi.predict(run, "more.csv").to_frame().prediction.to_numpy()
    assert np.mean((predicted - new.truth[40:]) ** 2) < 0.5

    assert main(["export", "r", "new.onnx", "--client", "new"]) == 0
    columns = {name: new[name][40:].to_numpy(np.float32) for name in "abc"}
    columns["shop"] = new.shop[40:].to_numpy(object)
    (exported,) = onnxruntime.InferenceSession("new.onnx").run(None, columns)
    np.testing.assert_allclose(exported, predicted, atol=1e-4)


@pytest.mark.parametrize("task", ["classification", "count", "survival"])
def test_trees_find_a_jump_in_classes_counts_and_times(task):
    frame = people(6, rows=(150, 151)).drop(columns="shop")
    rng = np.random.default_rng(1)
    is_high = (frame.b > 0) == (frame.c > 0)
    rates = np.where(is_high, 20.0, 2.0)
    keys = {"task": task}
    if task == "classification":
        frame["y"] = np.where(is_high, "high", np.where(frame.a > 0, "left", "right"))
    elif task == "count":
        frame["y"] = rng.poisson(rates)
    else:
        frame = frame.assign(y=rng.exponential(1 / rates).clip(max=0.8).round(4))
        frame["died"] = (frame.y < 0.8).astype(int)
        keys["event"] = "died"
    results = aclmpi.run(config_for(frame, **keys), "r")["methods"]["auto"]

    assert results["blend"]["shares"]["linear"] < 0.2
    metric, least, most = {
        "classification": ("accuracy", 0.9, 100),
        "count": ("deviance", 0.7, 3),  # Poisson noise alone gives about 1, and one mean about 9
        "survival": ("concordance", 0.66, 0.8),  # the true rates give about 0.71
    }[task]
    assert least < results["metrics"][metric]["pooled"] < most


def test_under_disclosure_small_clients_have_nothing_of_their_own():
    frame = people(40, rows=(2, 30)).drop(columns="shop")
    config = config_for(frame, steps=4) | {"disclosure": {"min_count": 8}}
    execute(ACLMPI, "run", save_config(config), "--out", "r", ranks=2)

    sizes = frame.person.value_counts()[read_json("r/run.json")["clients"]].to_numpy()
    for name in ("own_curves", "own_profiles"):
        own = torch.cat([each.flatten(1) for each in tensors_named("r", name)], 1)
        assert not own[sizes < 8].any() and own[sizes > 20].any(1).all()
    assert (
        "a tree's sums of gradients and rows in each bin" in Path("r/disclosures.json").read_text()
    )


def test_plan_counts_every_fold_of_both_members(whole, monkeypatch):
    # A step then takes a second for each row.
    monkeypatch.setattr("aclmpi.app.estimating.estimate.measure", costs_of)
    _, config = whole
    seconds = []
    for steps in (5, 10):
        monkeypatch.setattr(kind, "USUAL_STEPS", steps)
        assert main(["plan", save_config(config), "--out", str(steps)]) == 0
        seconds.append(read_json(str(steps), "results.json")["estimate"]["as_launched"]["seconds"])
    rows = np.sum(read_json("5/run.json")["label_counts"])
    assert seconds[1] - seconds[0] == pytest.approx(2 * 4 * 5 * rows, rel=0.01)
