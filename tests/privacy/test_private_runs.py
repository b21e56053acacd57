import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from outcomes import FEATURES, config_for, sites
from support import largest_difference, read_json, save_config, write_clients
from tables import DATA, patients, save

import aclmpi
from aclmpi.app.cli import main
from aclmpi.config import load_config

SCHEMA = {"x": [-4, 6], "y": [0, 1, 2]}


@pytest.fixture
def seeded_noise(monkeypatch):
    """So that no rare draw fails a test."""
    rng = np.random.default_rng(0)

    def noised(sums, deviations):
        return sums + torch.from_numpy(rng.standard_normal(sums.shape) * deviations).to(sums)

    monkeypatch.setattr("aclmpi.privacy.vault.noised", noised)
    monkeypatch.setattr("aclmpi.data.partitioning.secret_split.read_secret", lambda: bytes(32))


def test_two_runs_with_one_seed_differ(arrays):
    for out in "ab":
        aclmpi.run(arrays | {"privacy": {"epsilon": 3, "schema": SCHEMA}}, out)
    assert largest_difference("a", "b") > 0


def test_groups_with_permuted_labels_are_found_and_no_others(arrays, seeded_noise):
    write_clients("clients", [1000] * 18, [i // 6 for i in range(18)])
    config = {
        "data": arrays["data"],
        "privacy": {"epsilon": 3, "schema": SCHEMA},
        "train": {"steps": 15},
    }
    both = aclmpi.run(
        config | {"methods": ["auto", "aclmm"], "plan": {"divergence": "conditional"}}, "r"
    )
    for method in both["methods"].values():
        assert method["groups"] == [i // 6 for i in range(18)] and method["accuracy"] > 0.93
    write_clients("clients", [1000] * 18, [0] * 18)
    assert aclmpi.run(config)["methods"]["auto"]["models"] == 1


@pytest.mark.parametrize("task", ["regression", "survival"])
def test_numbers_and_times_with_groups_and_each_clients_intercept(task, seeded_noise):
    frame = sites(task, rows=2000, shifts=(0.6, -0.6, 0.6, -0.6))
    schema = dict.fromkeys(FEATURES, (-4, 4)) | {"y": (0, 200 if task == "regression" else 400)}
    results = aclmpi.run(config_for(frame, task, privacy={"epsilon": 8, "schema": schema}), "r")
    assert results["methods"]["auto"]["groups"] == [0, 0, 1, 1]
    fresh = sites(task, rows=500, seed=1, shifts=(0.6, -0.6, 0.6, -0.6))
    said = fresh.join(aclmpi.predict("r", fresh).to_frame())
    assert (
        np.corrcoef(said["truth"], said["risk" if task == "survival" else "prediction"])[0, 1]
        > 0.96
    )
    if task == "regression":
        assert 0.86 < said["y"].between(said["lower"], said["upper"]).mean() < 0.95


def test_a_subject_weighs_no_more_than_one_example(monkeypatch):
    released = []
    monkeypatch.setattr(
        "aclmpi.privacy.vault.noised", lambda sums, _: released.append(sums) or sums
    )
    frame = sites("regression", (1, 1), rows=60).assign(
        patient=lambda f: f.index % 12, part="train"
    )
    frame.loc[frame["patient"] == 11, "part"] = "test"
    privacy = {"epsilon": 1, "schema": dict.fromkeys([*FEATURES, "y"], (-4, 200))}
    data = {"subject": "patient", "test_column": "part"}
    aclmpi.run(config_for(frame, "regression", data=data, privacy=privacy))
    assert float(released[0].sum()) == pytest.approx(11, rel=1e-4)  # each is at both sites
    assert all(float(torch.atleast_2d(sums).sum(0).norm()) <= 11.001 for sums in released)


def test_clients_as_the_unit_learn_and_nothing_of_one_is_stored(arrays, seeded_noise):
    write_clients("clients", [12] * 150, [0] * 150)
    config = {"data": arrays["data"], "privacy": {"epsilon": 8, "unit": "client", "schema": SCHEMA}}
    found = aclmpi.run(config | {"fed": {"rounds": 10}}, "r")["methods"]["fedavg"]
    assert found["accuracy"] > 0.85 and len(found["per_client"]) == 1
    assert read_json("r/run.json")["clients"] == ["all clients"]
    assert not any(b"c149" in file.read_bytes() for file in Path("r").glob("*.json"))
    assert "one whole client" in Path("r/report.html").read_text()
    assert len(aclmpi.predict("r", "clients/c1.npz", "c1").labels) == 100


def test_without_a_schema_the_template_can_be_filled_in_and_plan_states_the_promise(capsys):
    save(patients(300))
    config = save_config({"data": DATA, "privacy": {"epsilon": 2, "delta": 0.01}})
    assert main(["run", config]) == 2 and not Path("runs").exists()
    template = yaml.safe_load(capsys.readouterr().err.partition("\n\n")[2])["privacy"]["schema"]
    assert template == {name: [] for name in ("age", "dose", "région", "smoker", "outcome")}
    template |= {
        "age": [18, 99],
        "dose": [-1, 5],
        "smoker": ["no", "yes"],
        "outcome": ["well", "ill"],
    }
    assert main(["plan", config, f"privacy.schema={json.dumps(template)}"]) == 0
    said = capsys.readouterr().out
    for words in ("at least 1/n", "private at ε = 2", "whoever gets the run", "would go to: sizes"):
        assert words in said
    assert main(["run", config, "privacy.schema=from-data", "--out=r"]) == 0
    assert "The schema came from the data" in Path("r/report.html").read_text()
    with pytest.raises(aclmpi.InputError, match="is private"):
        aclmpi.join("r", "t.csv", "new")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("privacy.epsilon=0", "privacy.epsilon is '0'"),
        ("privacy.delta=1", "privacy.delta"),
        ("methods=fedhenn", "fedhenn cannot be made private"),
        ("methods=fedavg", "with unit 'example'"),
        ("plan.capacity=auto", "plan.capacity: auto"),
        ("plan.features=learned", "plan.features: learned"),
        ("plan.divergence=own_plugins:MeanOfFirstClass", "plan.divergence"),
        ("train.patience=3", "train.patience"),
        ("train.placement=auto", "train.placement"),
        ("data.evaluate=validation", "data.evaluate"),
    ],
)
def test_what_would_break_the_promise_is_refused_before_data_is_read(setting, message, capsys):
    config = {"data": {"source": "arrays", "path": "nowhere"}, "privacy": {"epsilon": 1}}
    assert main(["run", save_config(config), setting]) == 2 and message in capsys.readouterr().err


def test_batch_norm_is_refused_before_anything_is_spent_and_other_models_train(
    arrays, seeded_noise
):
    arrays["privacy"] = {"epsilon": 100, "schema": SCHEMA}
    with pytest.raises(aclmpi.InputError, match="BatchNorm"):
        aclmpi.run(arrays | {"model": "own_models:normalised"}, "r")
    assert not Path("r").exists()
    found = aclmpi.run(
        arrays | {"model": "own_models:plain", "methods": "local", "train": {"steps": 40}}
    )
    assert found["methods"]["local"]["accuracy"] > 0.8


@pytest.mark.parametrize(
    ("data", "trust"),
    [
        ({"path": "t.csv", "label": "y", "client": "site"}, "ranks"),
        ({"path": "sites", "label": "y"}, "host"),
        ({"source": "arrays", "path": "sites"}, "host"),
        ({"source": "digits"}, "ranks"),
    ],
)
def test_ranks_are_trusted_by_default_where_each_reads_all_clients(data, trust):
    assert load_config({"data": data, "privacy": {"epsilon": 1}}).trust == trust
    assert load_config({"data": data, "privacy": {"epsilon": 1, "trust": "Host"}}).trust == "host"
