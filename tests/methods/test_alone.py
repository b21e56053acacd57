"""Fair baselines: each client's own regressions, a blend for all, and the label prior."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge, RidgeCV
from support import ACLMPI, Killed, execute, largest_difference, read_json, save_config

import aclmpi
from aclmpi.app.serving.export.model import export
from aclmpi.app.serving.served_run import ServedRun
from aclmpi.config import load_config
from aclmpi.config.defaults import with_defaults
from aclmpi.methods.alone import ridge
from aclmpi.methods.alone.kind import STEPS
from aclmpi.methods.alone.ridge import Batch, fit_ridge
from aclmpi.methods.alone.work import AloneWork
from aclmpi.storage.stored import StoredRun
from aclmpi.tasks.classification import Classification
from aclmpi.tasks.count import Counts
from aclmpi.tasks.numeric import Numbers
from aclmpi.tasks.regression import Regression

UNSCALED = Numbers(mean=0.0, std=1.0, quartiles=[])
DATA = {"path": "t.csv", "client": "site", "label": "y"}


def fit(task, x, y, penalty, subjects=None):
    """Fit one client, with five rows of padding."""
    size = len(x)
    design = np.pad(np.column_stack([np.ones(size), x]), ((0, 5), (0, 0)))
    batch = Batch(
        design=torch.from_numpy(design)[None],
        targets=torch.from_numpy(np.pad(y, (0, 5)))[None],
        is_row=(torch.arange(size + 5) < size).double()[None],
        subjects=torch.arange(size + 5)[None] if subjects is None else subjects[None],
    )
    start = torch.zeros(1, design.shape[1], task.width, dtype=torch.float64)
    weights, left_out = fit_ridge(task, batch, penalty, start)
    return weights[0].numpy(), left_out[0, :size].numpy()


@pytest.fixture
def x():
    return np.random.default_rng(0).normal(size=(60, 4))


def test_a_number_and_its_left_out_outputs_are_those_of_refitting(x):
    y = x[:, 0] + np.random.default_rng(1).normal(size=60)
    weights, left_out = fit(Regression(UNSCALED), x, y, 5.0)
    np.testing.assert_allclose(weights[1:, 0], Ridge(5.0).fit(x, y).coef_, atol=1e-6)
    refitted = [
        Ridge(5.0).fit(np.delete(x, row, 0), np.delete(y, row)).predict(x[[row]])[0]
        for row in range(60)
    ]
    np.testing.assert_allclose(left_out[:, 0], refitted, atol=1e-6)


def test_a_subjects_rows_are_left_out_together(x):
    subjects = np.arange(60) // 3
    x, y = x[subjects], np.random.default_rng(1).normal(size=60)
    padded = torch.from_numpy(np.append(subjects, [0] * 5))
    _, left_out = fit(Regression(UNSCALED), x, y, 1.0, padded)
    for subject in range(3):
        own = subjects == subject
        refitted = Ridge(1.0).fit(x[~own], y[~own]).predict(x[own])
        np.testing.assert_allclose(left_out[own, 0], refitted, atol=1e-5)


@pytest.mark.parametrize("classes", [2, 4])
def test_classes_are_those_of_logistic_regression(x, classes, monkeypatch):
    monkeypatch.setattr(ridge, "INTERCEPT_PRECISION", 1e-4)
    y = (x[:, :classes] + np.random.default_rng(1).gumbel(size=(60, classes))).argmax(1)
    weights, _ = fit(Classification(list(range(classes))), x, y, 2.0)
    # For two classes it has one logit, which is the difference of the two here.
    theirs = LogisticRegression(C=1.0 if classes == 2 else 0.5, tol=1e-8).fit(x, y)
    chances = torch.from_numpy(weights[0] + x @ weights[1:]).softmax(1)
    np.testing.assert_allclose(chances, theirs.predict_proba(x), atol=0.03)


def test_counts_are_those_of_poisson_regression(x, monkeypatch):
    monkeypatch.setattr(ridge, "INTERCEPT_PRECISION", 1e-4)
    y = np.random.default_rng(1).poisson(np.exp(x[:, 0])).astype(float)
    weights, _ = fit(Counts(Numbers(mean=1.0, std=1.0, quartiles=[])), x, y, 3.0)
    theirs = PoissonRegressor(alpha=3.0 / 60).fit(x, y)
    np.testing.assert_allclose(weights[1:, 0], theirs.coef_, atol=0.02)


def sites(sizes=(400, 60, 60, 12, 3, 1)):
    """Each site has a slope of its own on u, and all have the same curve in v."""
    rng = np.random.default_rng(0)
    site = np.repeat(np.arange(len(sizes)), sizes)
    frame = pd.DataFrame(rng.normal(size=(len(site), 3)).round(3), columns=["u", "v", "w"])
    y = (site - 2) * frame.u + frame.v.abs() + 0.3 * rng.normal(size=len(site))
    return frame.assign(site=[f"s{number}" for number in site], y=y.round(3))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    sites().to_csv(folder / "t.csv", index=False)
    config = {"data": DATA | {"path": str(folder / "t.csv")}, "methods": ["local"]}
    return folder, config, aclmpi.run(config, out=folder / "run")


def test_local_matches_ridge_at_small_sites_and_finds_a_curve_at_a_large_one(trained):
    folder, _, results = trained
    assert results["methods"]["local"]["groups"] == list(range(6))
    frame = sites()
    frame["said"] = aclmpi.predict(folder / "run", folder / "t.csv").to_frame()["prediction"]
    is_test = frame.index.isin(pd.read_csv(folder / "run/test_rows.csv").line - 2)
    for site, most in (("s0", 0.5), ("s1", 1.1), ("s2", 1.1)):
        train, test = (frame[(frame.site == site) & rows] for rows in (~is_test, is_test))
        reference = RidgeCV().fit(train[["u", "v", "w"]], train.y).predict(test[["u", "v", "w"]])
        assert np.mean((test.said - test.y) ** 2) < most * np.mean((reference - test.y) ** 2)
    assert 0.8 < results["methods"]["local"]["metrics"]["coverage"]["per_client"][0] <= 0.98


def test_a_clients_module_is_its_own_and_is_exported(trained):
    onnxruntime = pytest.importorskip("onnxruntime")
    folder, _, _ = trained
    rows = sites().query("site == 's1'")[:5]
    rows.to_csv("new.csv", index=False)
    said = aclmpi.predict(folder / "run", "new.csv").to_frame()["prediction"]
    assert aclmpi.load_model(folder / "run", "s1").network.own_slopes.shape[0] == 1

    export(ServedRun(StoredRun(folder / "run")), Path("s1.onnx"), client="s1", method="local")
    session = onnxruntime.InferenceSession("s1.onnx")
    feed = {each.name: rows[each.name].to_numpy(np.float32) for each in session.get_inputs()}
    np.testing.assert_allclose(session.run(None, feed)[0], said, atol=1e-4)


def test_a_killed_run_ends_the_same_on_three_ranks(trained):
    folder, config, _ = trained
    config = config | {"train": {"checkpoint_seconds": 0}}
    real_step = AloneWork.step

    def step_or_die(work, number):
        if number == STEPS - 1:
            raise Killed
        real_step(work, number)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(AloneWork, "step", step_or_die)
        aclmpi.run(config, out="three")
    done = execute(ACLMPI, "run", save_config(config), "--out", "three", "--resume", ranks=3)
    assert f"{STEPS - 1} of local" in done.stdout
    assert largest_difference(folder / "run", "three") < 1e-6


def test_under_disclosure_a_small_client_has_no_weights():
    sites().to_csv("t.csv", index=False)
    aclmpi.run({"data": DATA, "methods": ["local"], "disclosure": {"min_count": 5}}, out="run")
    assert not aclmpi.load_model("run", "s4").network.own_slopes.any()
    assert aclmpi.load_model("run", "s1").network.own_slopes.any()


def test_local_ranks_times_to_an_event():
    frame = sites(sizes=(150, 150))
    times = np.random.default_rng(1).exponential(np.exp(-1.5 * frame.u))
    frame.assign(y=times.clip(max=2), event=(times < 2) * 1).to_csv("t.csv", index=False)
    results = aclmpi.run({"data": DATA | {"event": "event"}, "methods": ["local"]}, out="run")
    assert results["methods"]["local"]["metrics"]["concordance"]["mean"] > 0.7


def test_centralized_is_a_blend_that_answers_all_clients_alike():
    sites(sizes=(60, 60)).to_csv("t.csv", index=False)
    config = {"data": DATA, "methods": ["centralized"], "train": {"steps": 5}}
    assert "blend" in aclmpi.run(config, out="run")["methods"]["centralized"]
    sites()[:20].drop(columns="site").to_csv("new.csv", index=False)
    first, second = (aclmpi.predict("run", "new.csv", client=name) for name in ("s0", "s1"))
    np.testing.assert_allclose(first.to_frame().prediction, second.to_frame().prediction)


@pytest.mark.parametrize(
    ("keys", "baselines"),
    [
        ({}, "matched"),
        ({"train": {"steps": 5}}, "matched"),
        ({"model": "mlp"}, "plain"),
        ({"train": {"lr": 0.1}}, "plain"),
        ({"train": {"label_prior": False}}, "plain"),
        ({"model": "mlp", "plan": {"baselines": "matched"}}, "matched"),
    ],
)
def test_a_config_that_names_a_model_keeps_plain_baselines(keys, baselines):
    config = load_config({"data": DATA, **keys})
    settled = with_defaults(config, (3,), np.full((2, 2), 10), Classification.defaults)
    assert settled.plan.baselines == baselines


@pytest.mark.parametrize(("keys", "is_shared"), [({}, True), ({"model": "mlp"}, False)])
def test_the_baselines_get_the_label_prior_that_auto_chose(keys, is_shared):
    data = {"source": "digits", "clients": 8, "split": {"kind": "dirichlet", "alpha": 0.2}}
    aclmpi.run({"data": data, "train": {"steps": 3}, **keys}, out="run")
    plans = read_json("run/plan.json")["methods"]
    assert plans["auto"]["label_prior"]
    assert plans["centralized"]["label_prior"] == plans["local"]["label_prior"] == is_shared
