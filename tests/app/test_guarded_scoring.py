"""Under disclosure, clients score themselves: the same scores, with no record sent or stored."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import ACLMPI, execute, save_config

import aclmpi
from aclmpi.storage.stored import StoredRun
from aclmpi.tasks import metrics
from aclmpi.tasks.client_summaries import (
    ClientRecords,
    gains_entry,
    metric_entry,
    summarise_gain,
    summarise_metric,
)
from aclmpi.tasks.gains import paired_gains
from aclmpi.tasks.registry import stored_task
from aclmpi.tasks.scores import Scores

DISCLOSURE = {"disclosure": {"min_count": 5}}


@pytest.mark.parametrize("by_subject", [False, True])
def test_clients_summaries_add_up_to_what_all_records_give(by_subject):
    task = stored_task(["a", "b"], {"task": "classification"})
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(90) % 2
    ours, theirs = (
        np.column_stack([task.records(torch.randn(90, 2, generator=generator), y), np.zeros(90)])
        for _ in range(2)
    )
    sizes = np.array([20, 30, 40])
    subjects = np.concatenate([np.arange(size) // 3 for size in sizes]) if by_subject else None
    tests = metrics.TestSet(sizes, subjects)

    def clients(records):
        parts = zip(tests.parts(records), tests.subjects_by_client(), strict=True)
        return [ClientRecords(records=part, subjects=own) for part, own in parts]

    for metric in task.metrics:
        expected = metrics.summary(metric, ours, tests)
        each = [summarise_metric(metric, client) for client in clients(ours)]
        found = metric_entry(metric, each, pooled=expected["pooled"])
        assert list(found) == list(expected)
        for key, value in expected.items():
            np.testing.assert_allclose(found[key], value)

        gains = paired_gains(metric, ours, theirs, tests)
        pairs = zip(clients(ours), clients(theirs), strict=True)
        found = gains_entry([summarise_gain(metric, *pair) for pair in pairs])
        np.testing.assert_allclose([found["mean"], found["margin"]], [gains.mean, gains.margin])
        np.testing.assert_allclose(found["intervals"], np.column_stack([gains.low, gains.high]))


@pytest.fixture
def config(arrays):
    """The last client has four test examples."""
    last = dict(np.load("clients/c5.npz"))
    np.savez("clients/c5.npz", **last | {key: last[key][:4] for key in ("x_test", "y_test")})
    train = {"steps": 8, "placement": "fixed", "checkpoint_seconds": 0}
    return arrays | {"methods": ["local", "centralized"], "train": train}


def test_scores_and_gains_on_two_ranks_are_those_of_an_open_run(config):
    execute(ACLMPI, "run", save_config(config | DISCLOSURE), "--out", "guarded", ranks=2)
    aclmpi.run(config, "open")
    guarded, plain = (Scores(StoredRun(name)) for name in ("guarded", "open"))
    assert plain.has_records and not guarded.has_records
    for method in config["methods"]:
        for metric in guarded.task.metrics:
            found = guarded.merits(method, metric)
            np.testing.assert_allclose(found[:5], plain.merits(method, metric)[:5], atol=2e-3)
            assert np.isnan(found[5])
    found, expected = (scores.gains("centralized", "local") for scores in (guarded, plain))
    for part in ("gain", "low", "high"):
        np.testing.assert_allclose(getattr(found, part)[:5], getattr(expected, part)[:5], atol=2e-3)
    assert not Path("guarded/scores.npz").exists()
    assert set(np.load("guarded/records.npz")) == {"local/errors", "centralized/errors"}


def test_no_checkpoint_has_a_record_and_a_resumed_run_scores_the_stored_models(config, monkeypatch):
    config |= DISCLOSURE
    with monkeypatch.context() as patch:
        patch.setattr("aclmpi.app.running.run.score_run", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            aclmpi.run(config, "r")
    arrays = np.load(max(Path("r/checkpoints").glob("0*/outcomes.npz")))
    assert arrays["local/records"].size == arrays["centralized/records"].size == 0

    results = aclmpi.run(config, "r", resume=True)
    answers = aclmpi.predict("r", "clients/c2.npz", "c2", "local").labels
    accuracy = np.mean(answers == np.load("clients/c2.npz")["y_test"])
    assert results["methods"]["local"]["per_client"][2] == pytest.approx(accuracy)


def test_a_blend_of_numbers_is_scored_as_it_predicts_and_keeps_no_small_count():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"site": np.arange(240) % 3, "x": rng.normal(size=240).round(2)})
    table["y"] = (table.x + table.site + rng.normal(size=240)).round(2)
    table["part"] = np.where(np.arange(240) < 60, "test", "train")
    table.to_csv("t.csv", index=False)
    data = {"path": "t.csv", "client": "site", "label": "y", "test_column": "part"}
    config = {"data": data, "methods": ["local", "auto"], "train": {"steps": 6}}
    results = aclmpi.run(config | DISCLOSURE, "r")

    for method, entry in results["methods"].items():
        found = aclmpi.predict("r", "t.csv", method=method).to_frame()[:60]
        tested = table[:60]
        rmse = ((found.prediction - tested.y) ** 2).groupby(tested.site).mean() ** 0.5
        covered = tested.y.between(found.lower, found.upper).groupby(tested.site).mean()
        assert entry["metrics"]["rmse"]["per_client"] == pytest.approx(rmse.tolist(), rel=1e-4)
        assert entry["metrics"]["coverage"]["per_client"] == pytest.approx(covered.tolist())
        counts = np.load("r/records.npz")[f"{method}/errors"]
        assert counts.any() and counts[counts > 0].min() >= 5
    assert not Path("r/test_rows.csv").exists()


def test_a_private_runs_noisy_scores_are_near_those_of_its_predictions(arrays):
    privacy = {"epsilon": 500, "schema": {"x": [-6, 6], "y": ["0", "1", "2"]}}
    config = {"methods": ["local", "centralized"], "model": "own_models:plain", "privacy": privacy}
    results = aclmpi.run(arrays | config | {"train": {"steps": 8, "lr": 0.1}}, "r")
    scores = Scores(StoredRun("r"))
    for method, entry in results["methods"].items():
        noises = scores.client_noises(method, scores.first)
        assert ((noises > 0) & (noises < 0.02)).all()
        for client, name in enumerate(results["clients"]):
            answers = aclmpi.predict("r", f"clients/{name}.npz", name, method).labels
            truth = np.load(f"clients/{name}.npz")["y_test"].astype(str)
            accuracy = np.mean(np.array(answers, str) == truth)
            assert entry["per_client"][client] == pytest.approx(accuracy, abs=6 * noises[client])
    assert np.isfinite(scores.gains("centralized", "local").margin)
    assert scores.tests.sizes == pytest.approx([100] * 6, abs=10)
    assert not Path("r/scores.npz").exists()
