"""What the engine must keep to itself under `privacy` and `disclosure`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from planted import costs_of
from support import blobs, read_json, save_client, save_config, write_clients

import aclmpi
from aclmpi.app.cli import main
from aclmpi.engine.rounds.hosted import HostedClients
from aclmpi.privacy import vault

SCHEMA = {"x": [-6, 6], "y": [0, 1, 2]}
BY_CLIENT = {"epsilon": 8, "unit": "client", "schema": SCHEMA}
DISCLOSURE = {"min_count": 5}


def updates_by_name(config, out):
    """What each client of a private run trains in its one round, if all are drawn."""
    found, real = {}, HostedClients.train

    def train(self, *arguments):
        for update in real(self, *arguments):
            found[self.settings.data.federation.names[update.client]] = update.weights.clone()
            yield update

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(HostedClients, "train", train)
        patch.setattr(vault, "noised", lambda sums, deviations: sums * 0 + 1)
        patch.setattr(vault, "draw_sample", lambda count, rate: np.ones(count, bool))
        aclmpi.run(config, out)
    return found


@pytest.mark.parametrize("model", ["mlp", "own_models:with_dropout"])
def test_removing_a_client_changes_no_other_clients_update(arrays, model):
    fed = {"rounds": 1, "epochs": 2}
    config = arrays | {"methods": "fedavg", "model": model, "fed": fed, "privacy": BY_CLIENT}
    with_all = updates_by_name(config, "all")
    Path("clients/c0.npz").unlink()
    without_first = updates_by_name(config, "fewer")
    assert sorted(without_first) == ["c1", "c2", "c3", "c4", "c5"]
    for name, weights in without_first.items():
        assert torch.equal(weights, with_all[name])


def test_the_test_curve_leaves_out_a_client_with_few_test_rows():
    write_clients("clients", sizes=(60, 40), shifts=(0, 0))
    rng = np.random.default_rng(1)
    save_client("clients", "few", blobs(rng, 30), blobs(rng, 4, shift=1))  # which are all missed
    config = {"data": {"source": "arrays", "path": "clients"}, "methods": "centralized"}
    results = aclmpi.run(config | {"train": {"steps": 40}, "disclosure": DISCLOSURE}, "r")
    method = results["methods"]["centralized"]
    _, last_point = method["curves"]["accuracy"][-1]
    assert last_point == pytest.approx(np.mean(method["per_client"][:2]), abs=1e-4)
    assert results["schedule"]["ranks"][0]["examples"] == 0


def test_the_test_curve_leaves_out_a_client_with_few_test_subjects():
    """Site c has five patients of 40 rows each, whose outcomes follow the opposite rule."""
    site = np.repeat(["a", "b", "c"], [400, 400, 200])
    patient = np.where(site == "c", 1000 + np.arange(1000) // 40, np.arange(1000) // 2)
    dose = np.random.default_rng(0).normal(size=1000).round(3)
    ill = np.where((dose > 0) != (site == "c"), "ill", "well")
    rows = pd.DataFrame({"site": site, "patient": patient, "dose": dose, "ill": ill})
    rows.to_csv("t.csv", index=False)
    data = {"path": "t.csv", "client": "site", "subject": "patient", "label": "ill"}
    config = {"data": data, "methods": "centralized", "train": {"steps": 40}}
    method = aclmpi.run(config | {"disclosure": DISCLOSURE}, "r")["methods"]["centralized"]
    *shown, hidden = method["per_client"]
    _, last_point = method["curves"]["accuracy"][-1]
    assert hidden is None and last_point == pytest.approx(np.mean(shown), abs=1e-4)


def test_fedhenn_runs_under_disclosure_on_public_examples(arrays):
    np.save("public.npy", np.random.default_rng(0).normal(size=(20, 8)))
    fed = {"rounds": 1, "epochs": 1, "share": 0.5, "alignment": {"path": "public.npy"}}
    methods = ["fedhenn", "fedhenn-hetero"]
    aclmpi.run(arrays | {"methods": methods, "fed": fed, "disclosure": DISCLOSURE}, "r")
    contents = {entry["content"] for entry in read_json("r/disclosures.json")["values"]}
    assert "model" in contents and "per row" not in contents


def test_a_plan_under_disclosure_lists_what_left_the_clients(arrays, monkeypatch):
    monkeypatch.setattr("aclmpi.app.estimating.estimate.measure", costs_of)
    config = save_config(arrays | {"methods": "local", "disclosure": DISCLOSURE})
    assert main(["plan", config, "--out", "p"]) == 0
    assert "counts" in {entry["content"] for entry in read_json("p/disclosures.json")["values"]}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"methods": "fedhenn"}, "fedhenn would send clients' raw examples"),
        ({"methods": "fedhenn-hetero"}, "fedhenn-hetero would send clients' raw examples"),
        ({"plan": {"divergence": "mine:distance"}}, "mine:distance is a plug-in"),
        ({"train": {"placement": "auto"}}, "train.placement: auto"),
    ],
)
def test_disclosure_refuses_before_any_data_is_read(config, message):
    absent = {"data": {"source": "arrays", "path": "absent"}, "disclosure": DISCLOSURE}
    with pytest.raises(aclmpi.InputError, match=f"Under disclosure, .*{message}"):
        aclmpi.run(absent | config, "r")


@pytest.mark.parametrize(
    ("data", "privacy", "message"),
    [({}, {"trust": "host"}, "privacy.trust: host"), ({"expect": ["a"]}, {}, "data.expect")],
)
def test_protecting_whole_clients_refuses_before_any_data_is_read(data, privacy, message):
    data = {"source": "arrays", "path": "absent"} | data
    with pytest.raises(aclmpi.InputError, match=f"Under privacy, {message}"):
        aclmpi.run({"data": data, "methods": "fedavg", "privacy": BY_CLIENT | privacy}, "r")
