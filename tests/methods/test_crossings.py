"""Columns whose values together mark rows with an effect in common, as year, month and day do."""

import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from outcomes import held_out
from support import ACLMPI, Killed, execute, largest_difference, save_config, stored_models

import aclmpi
from aclmpi.app.cli import main
from aclmpi.distributed.world import World
from aclmpi.methods.partial.trees.crossing import VARIANCES, find_crossing
from aclmpi.methods.partial.trees.newton import Quadratic, approximate_loss
from aclmpi.methods.partial.trees.work import STEPS_BEFORE_CROSSING, TUNING_STEPS, TreeWork
from aclmpi.tasks.classification import Classification

BIN_COUNTS = np.array([4, 9, 12, 2, 7, 100])


def random_bins(rng, rows):
    return (rng.random((len(BIN_COUNTS), rows)) * BIN_COUNTS[:, None]).astype(np.int8)


def crossing_of(bins, residuals, precisions):
    loss = Quadratic(residuals=residuals[None], precisions=precisions[None])
    return find_crossing(bins, BIN_COUNTS, loss, World().aggregator)


def test_the_planted_columns_are_found_with_their_marginal_likelihood():
    rng = np.random.default_rng(0)
    bins = random_bins(rng, 1200)
    weights = rng.uniform(0.5, 2, 1200)
    effects = 1.5 * rng.normal(size=(4, 12, 7))[bins[0], bins[2], bins[4]]
    residuals = effects + rng.normal(size=1200) / np.sqrt(weights)
    found = crossing_of(bins, residuals, weights)
    assert found.columns == (0, 2, 4)
    assert found.variances[0] == VARIANCES[np.abs(np.log(VARIANCES / 1.5**2)).argmin()]

    def log_likelihood(variance):
        share_a_cell = (bins[[0, 2, 4], :, None] == bins[[0, 2, 4], None, :]).all(0)
        shape = np.diag(1 / weights) + variance * share_a_cell
        noise = residuals @ np.linalg.solve(shape, residuals) / len(residuals)
        return -np.linalg.slogdet(noise * shape).logabsdet / 2  # the rest is a constant

    gain = log_likelihood(found.variances[0]) - log_likelihood(0)
    assert found.gain == pytest.approx(gain / 1200)


@pytest.mark.parametrize("kind", ["noise", "heavy tails", "few cells", "rare class"])
def test_nothing_is_found_where_trees_would_do(kind):
    rng = np.random.default_rng(1)
    bins = random_bins(rng, 3000)
    residuals, precisions = rng.normal(size=3000), np.ones(3000)
    if kind == "heavy tails":
        residuals = rng.standard_t(2, 3000)
    elif kind == "few cells":
        residuals += 2 * rng.normal(size=(4, 9))[bins[0], bins[1]]
    elif kind == "rare class":
        logits = torch.from_numpy(rng.normal(-3, 1.5, 3000))
        labels = torch.from_numpy(rng.random(3000) > logits.sigmoid().numpy()).long()
        outputs = torch.stack([logits, torch.zeros(3000)], 1)
        (residuals,), (precisions,) = approximate_loss(Classification([0, 1]), outputs, labels)
    assert crossing_of(bins, residuals, precisions) is None


def readings(seed=0):
    """Five stations on 480 days. Each day has an effect of variance 1, and the noise has 0.09."""
    rng = np.random.default_rng(seed)
    station, year, month, day = np.indices((5, 4, 12, 10)).reshape(4, -1)
    wind = rng.normal(size=len(day)).round(2)
    truth = np.random.default_rng(9).normal(size=(4, 12, 10))[year, month, day] + wind + station / 4
    return pd.DataFrame(
        {"station": [f"s{each}" for each in station], "year": 2020 + year, "month": 1 + month}
        | {"day": 1 + day, "wind": wind, "truth": truth}
        | {"y": (truth + rng.normal(0, 0.3, len(day))).round(3)}
    )


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The folder and the config of a finished run."""
    folder = tmp_path_factory.mktemp("crossings")
    readings().to_csv(folder / "t.csv", index=False)
    data = {"path": str(folder / "t.csv"), "client": "station", "label": "y", "ignore": "truth"}
    config = {"data": data, "methods": "auto", "train": {"steps": 4}}
    aclmpi.run(config, folder / "run")
    return folder / "run", config


def has_cells(run):
    return any("cell_means" in name for model in stored_models(run).values() for name in model)


def test_a_blend_learns_each_days_effect(whole):
    run, _ = whole
    assert has_cells(run)
    rows = held_out(readings(), run)
    assert np.mean((rows.prediction - rows.truth) ** 2) < 0.1


def test_two_ranks_that_keep_their_rows_find_the_same(whole):
    run, config = whole
    execute(ACLMPI, "run", save_config(config), "train.placement=fixed", "--out", "r", ranks=2)
    assert largest_difference(run, "r") < 1e-3


def test_a_killed_run_keeps_its_crossing(whole, monkeypatch):
    run, config = whole
    real_step = TreeWork.step
    deaths = [STEPS_BEFORE_CROSSING, STEPS_BEFORE_CROSSING + 1, TUNING_STEPS + 1]

    def step_or_die(work, step):
        if work.job.name == "auto-curves" and deaths and deaths[0] == step:
            deaths.pop(0)
            raise Killed
        real_step(work, step)

    monkeypatch.setattr(TreeWork, "step", step_or_die)
    config = config | {"train": config["train"] | {"checkpoint_seconds": 0}}
    for _ in range(len(deaths)):
        with pytest.raises(Killed):
            aclmpi.run(config, "r", resume=True)
    aclmpi.run(config, "r", resume=True)
    assert largest_difference(run, "r") < 1e-6


def test_a_new_station_gets_the_days_effects_and_so_does_its_export(whole):
    run = shutil.copytree(whole[0], "r")
    new = (
        readings(seed=1)
        .query("station == 's2'")
        .assign(station="new")
        .sample(frac=1, random_state=0)
    )
    new[:40].to_csv("few.csv", index=False)
    new[40:].to_csv("more.csv", index=False)
    aclmpi.join(run, "few.csv", "new")
    predicted = aclmpi.predict(run, "more.csv").to_frame().prediction.to_numpy()
    assert np.mean((predicted - new.truth[40:]) ** 2) < 0.1

    assert main(["export", "r", "new.onnx", "--client", "new"]) == 0
    names = ("year", "month", "day", "wind")
    columns = {name: new[name][40:].to_numpy(np.float32) for name in names}
    (exported,) = onnxruntime.InferenceSession("new.onnx").run(None, columns)
    np.testing.assert_allclose(exported, predicted, atol=1e-4)


def test_under_disclosure_no_cell_gets_a_mean(whole):
    aclmpi.run(whole[1] | {"disclosure": {"min_count": 5}}, "r")
    assert not has_cells("r")
