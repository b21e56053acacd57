from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.metrics import mean_poisson_deviance
from support import save_client, save_config

import aclmpi
from aclmpi.app.cli import main
from aclmpi.tasks.count import Counts
from aclmpi.tasks.numeric import Numbers

FEATURES = ["a", "b", "c", "d"]
SLOPES = np.array([0.4, -0.3, 0.2, 0])
QUICK = {"model": "mlp", "methods": "centralized", "train": {"steps": 60}}


def visits(clients=3, rows=80, level=1.0, spread=0.0, seed=0):
    """Poisson counts with an effect for each client. `truth` is each row's mean."""
    rng, site = np.random.default_rng(seed), np.repeat(np.arange(clients), rows)
    x = rng.standard_normal((len(site), len(FEATURES))).round(3)
    truth = np.exp(level + x @ SLOPES + spread * rng.standard_normal(clients)[site])
    return pd.DataFrame(x, columns=FEATURES).assign(
        site=[f"s{number}" for number in site],
        y=rng.poisson(truth),
        truth=truth,
        part=np.resize(["test", "train", "train", "train"], len(site)),
    )


def config_for(frame, **sections):
    frame.to_csv("t.csv", index=False)
    data = {"path": "t.csv", "client": "site", "label": "y", "task": "count"}
    return {"data": data | {"ignore": "truth", "test_column": "part"}} | sections


def predict_test_rows(frame, run):
    rows = frame[frame.part == "test"].reset_index(drop=True)
    return rows.join(aclmpi.predict(run, rows).to_frame())


def test_the_loss_is_half_the_poisson_deviance_over_the_mean_and_never_overflows():
    task, counts, means = Counts(Numbers(4.0, 3.0, [])), np.array([0, 1, 7, 300]), [0.2, 3, 7, 250]
    outputs = torch.tensor(np.log(means) - np.log(4))[:, None]
    losses = task.losses(outputs, torch.from_numpy(task.encode(counts)).double())
    expected = [mean_poisson_deviance([y], [mean]) for y, mean in zip(counts, means, strict=True)]
    assert (2 * 4 * losses).tolist() == pytest.approx(expected, abs=1e-6)
    assert task.losses(torch.tensor([[500.0], [-500.0]]), torch.ones(2)).isfinite().all()


def test_auto_comes_within_three_percent_of_the_true_model_and_is_served(capsys):
    frame = visits(clients=20, rows=200, spread=0.5)
    assert main(["run", save_config(config_for(frame, methods="local,auto")), "--out", "r"]) == 0
    assert (
        "deviance" in capsys.readouterr().out and "Residuals" in Path("r/report.html").read_text()
    )
    rows = predict_test_rows(frame, "r")
    deviance = mean_poisson_deviance(rows.y, rows.prediction)
    assert deviance < 1.03 * mean_poisson_deviance(rows.y, rows.truth)

    scores = aclmpi.run("config.yaml", "r", resume=True)["methods"]["auto"]["metrics"]
    inside = rows.y.between(rows.lower, rows.upper)
    assert scores["deviance"]["pooled"] == pytest.approx(deviance, rel=1e-4)
    assert (
        scores["coverage"]["pooled"] == pytest.approx(inside.mean()) and 0.87 < inside.mean() < 0.95
    )
    ends = rows[["lower", "upper"]].to_numpy()
    assert (ends >= 0).all() and (ends % 1 == 0).all()
    assert rows.prediction.between(rows.lower, rows.upper).all()
    assert (rows.upper - rows.lower).corr(rows.prediction) > 0.8

    own = rows[rows.site == "s3"]
    assert main(["export", "r", "m.onnx", "--client", "s3"]) == 0
    inputs = {name: own[name].to_numpy(np.float32) for name in FEATURES}
    (exported,) = onnxruntime.InferenceSession("m.onnx").run(["prediction"], inputs)
    assert exported == pytest.approx(own.prediction, rel=1e-3)

    newcomer = visits(clients=1, rows=200, level=2.0, seed=1).assign(site="new")
    aclmpi.join("r", newcomer[newcomer.part == "train"], "new")
    rows = predict_test_rows(newcomer, "r")
    assert rows.prediction.sum() == pytest.approx(rows.truth.sum(), rel=0.1)


@pytest.mark.parametrize("value", [-1, 2.5, "2,5"])
def test_a_count_that_is_negative_or_fractional_is_refused_with_its_line(value):
    frame = visits().astype({"y": object})
    frame.loc[7, "y"] = value
    with pytest.raises(aclmpi.InputError, match=r"line 9.*A count is a whole number from 0 up"):
        aclmpi.run(config_for(frame), "r")
    assert not Path("r").exists()


def test_arrays_and_image_folders_carry_counts_and_refuse_others():
    frame = visits(clients=1, rows=300)
    x, y = frame[FEATURES].to_numpy(), frame.y.to_numpy()
    arrays = {"data": {"source": "arrays", "path": "d", "task": "count"}} | QUICK
    save_client("d", "one", (x, y), (x, y))
    assert aclmpi.run(arrays, "r")["metric"] == "deviance"
    assert np.corrcoef(aclmpi.predict("r", "d/one.npz", "one").labels, frame.truth)[0, 1] > 0.8
    for wrong, words in ((y - 100, "a negative count"), (y + 0.5, "a fraction")):
        save_client("d", "one", (x, wrong), (x, y))
        with pytest.raises(aclmpi.InputError, match=f"y_train has {words}.* in row 0"):
            aclmpi.run(arrays)

    for count, number in np.ndindex(3, 4):
        Path(f"i/one/{count}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 60 * count + number).save(f"i/one/{count}/{number}.png")
    images = {"data": {"source": "images", "path": "i", "task": "count", "image_size": 8}} | QUICK
    assert aclmpi.run(images)["task"] == "count"
    Path("i/one/2").rename("i/one/2.5")
    with pytest.raises(aclmpi.InputError, match=r"'2\.5' cannot name a target\. A count is"):
        aclmpi.run(images)


def test_counts_are_never_inferred():
    config = config_for(visits(level=4), **QUICK)
    del config["data"]["task"]
    assert aclmpi.run(config)["task"] == "regression"


def test_the_regressor_predicts_counts():
    frame = visits(rows=200)
    model = aclmpi.Regressor(config={"data": {"task": "count"}, "model": "mlp"})
    predicted = model.fit(frame[FEATURES], frame.y).predict(frame[FEATURES])
    assert predicted.min() > 0 and np.corrcoef(predicted, frame.truth)[0, 1] > 0.9


@pytest.mark.parametrize("guard", ["privacy", "disclosure"])
def test_counts_are_learnt_and_scored_where_rows_are_guarded(guard, monkeypatch):
    rng = np.random.default_rng(0)
    monkeypatch.setattr(
        "aclmpi.privacy.vault.noised",
        lambda sums, noise: sums + torch.from_numpy(rng.normal(size=sums.shape) * noise).to(sums),
    )
    frame = visits(clients=4, rows=1000, spread=0.3)
    sections = {
        "privacy": {"epsilon": 8, "schema": dict.fromkeys(FEATURES, (-4, 4)) | {"y": (0, 40)}},
        "disclosure": {"min_count": 5},
    }
    config = config_for(frame, methods="auto", train={"steps": 40}, **{guard: sections[guard]})
    scores = aclmpi.run(config, "r")["methods"]["auto"]["metrics"]
    rows = predict_test_rows(frame, "r")
    deviance = mean_poisson_deviance(rows.y, rows.prediction)
    assert deviance < 1.1 * mean_poisson_deviance(rows.y, rows.truth)
    assert scores["deviance"]["pooled"] == pytest.approx(deviance, rel=0.1)
    assert rows.y.between(rows.lower, rows.upper).mean() > 0.85
