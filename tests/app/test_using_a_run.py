import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import ACLMPI, ROOT, blobs, execute, read_json, save_client, save_config
from tables import DATA, HEADER, patients, save
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import aclmpi
from aclmpi.app.cli import main

HOSPITALS = ["<script>alert(1)</script>", "../x", "=1+1", "North"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    rows = patients(240, HOSPITALS, contrary=HOSPITALS[2:])
    save([[*row[:-1], row[-1].replace("ill", "@ill")] for row in rows], path=folder / "t.csv")
    config = {
        "data": DATA | {"path": str(folder / "t.csv")},
        "methods": ["local", "centralized", "aclmm", "auto"],
        "train": {"steps": 100, "label_prior": True},
    }
    aclmpi.run(config, folder / "run")
    return folder


@pytest.fixture
def run(trained):
    shutil.copy(trained / "t.csv", "t.csv")
    return shutil.copytree(trained / "run", "moved")


def check_reproduced(folder, table, label):
    """Each client's accuracy, from predictions for the lines that the run held out."""
    results, truth = read_json(folder, "results.json"), pd.read_csv(table)[label].tolist()
    held = set(pd.read_csv(Path(folder, "test_rows.csv")).line)
    for method, reported in results["methods"].items():
        found = aclmpi.predict(folder, table, method=method)
        hits = {name: [] for name in results["clients"]}
        for line, client, predicted in zip(found.ids, found.clients, found.labels, strict=True):
            if line in held:
                hits[client].append(predicted == truth[line - 2])
        assert [np.mean(own) for own in hits.values()] == reported["per_client"]


def test_predictions_reproduce_the_reported_accuracy(run):
    check_reproduced(run, "t.csv", "outcome")


@pytest.mark.parametrize(
    ("file", "label", "client", "keys"),
    [
        ("heart/heart_disease_uci.csv", "num", "dataset", []),
        ("har/har.csv.gz", "activity", "subject", ["plan.pooling=groups", "train.steps=20"]),
    ],
)
def test_real_tables_on_two_ranks(shared_data, file, label, client, keys):
    data = {"path": str(shared_data / file), "label": label, "client": client}
    execute(ACLMPI, "run", config := save_config({"data": data}), *keys, "--out", "r", ranks=2)
    assert list(read_json("r/results.json")["methods"]) == ["local", "centralized", "auto"]
    check_reproduced("r", shared_data / file, label)
    assert main(["plan", config, "methods=auto", *keys, "--out", "one"]) == 0
    for key in ("digests", "encoding"):
        assert read_json("one/run.json")[key] == read_json("r/run.json")[key]
    groups = [
        read_json(folder, "plan.json")["methods"]["auto"]["groups"] for folder in ("one", "r")
    ]
    assert groups[0] == groups[1]


def test_names_and_labels_stay_text_in_csv(run, capsys):
    assert main(["predict", run, "t.csv", "--out", "p.csv"]) == 0
    for path in ("p.csv", f"{run}/test_rows.csv"):
        cells = {cell for row in csv.reader(Path(path).read_text().splitlines()) for cell in row}
        assert "'=1+1" in cells and not any(cell.startswith(("=", "@")) for cell in cells)
    frame = pd.read_csv("p.csv")
    assert list(frame) == ["line", "client", "prediction", "p(@ill)", "p(well)"]
    np.testing.assert_allclose(frame["p(@ill)"] + frame["p(well)"], 1, atol=1e-5)
    assert ((frame.prediction == "well") == (frame["p(well)"] > 0.5)).all()
    assert main(["predict", run, "t.csv", "--out", "p.csv"]) == 2
    assert "p.csv exists" in capsys.readouterr().err


def test_new_rows_need_only_the_features_in_any_order(run):
    save(
        [["FALSE", "Mars", "4.9", ""], ["true", "Ost", "-0.5", "50"]],
        ["Smoker", "région", "dose", "age"],
        "n.csv",
    )
    found = aclmpi.predict(run, "n.csv", "../x")
    assert found.labels == ["@ill", "well"] and "did not see Mars" in found.notes[0]
    assert aclmpi.predict(run, "n.csv", "north").labels == ["well", "@ill"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["moved", "t.csv", "--client", "Nort"], "Did you mean 'North'"),
        (["moved", "t.csv", "--method", "aclc"], "no method 'aclc'"),
        (["moved", "nowhere.csv"], "Cannot read nowhere.csv"),
        (["moved", "few.csv", "--client", "North"], "no column 'age'"),
        (["moved", "unnamed.csv"], "--client"),
        (["nowhere", "t.csv"], "holds no run"),
    ],
)
def test_mistakes_in_predict(run, capsys, arguments, message):
    save([row[2:] for row in patients(3)], HEADER[2:], "few.csv")
    save([row[1:] for row in patients(3)], HEADER[1:], "unnamed.csv")
    assert main(["predict", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_a_damaged_model_and_a_newer_format_are_refused(run):
    Path(run, "models/auto/0.safetensors").write_bytes(b"123")
    with pytest.raises(aclmpi.InputError, match=r"0\.safetensors is missing or damaged"):
        aclmpi.predict(run, "t.csv")
    Path(run, "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(aclmpi.InputError, match="Upgrade aclmpi"):
        aclmpi.predict(run, "t.csv")


@pytest.mark.parametrize(("name", "like"), [("../../new", "../x"), ("=2", "North")])
def test_join_places_a_client_and_harms_nothing(run, name, like):
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    rows = patients(40, [name], contrary=["=2"], seed=1)
    save([[*row[:-1], row[-1].replace("ill", "@ill")] for row in rows], path="n.csv")
    assert main(["join", run, "n.csv", "--client", name]) == 0
    results = read_json(run, "results.json")
    (added,) = Path(run, "joined").glob("*.json")
    expected = results["methods"]["auto"]["groups"][results["clients"].index(like)]
    assert read_json(added)["models"]["auto"] == expected
    assert all(path.read_bytes() == data for path, data in before.items())
    labels = aclmpi.predict(run, "n.csv", name).labels
    assert np.mean([a.lstrip("@") == row[-1] for a, row in zip(labels, rows, strict=True)]) > 0.8
    with pytest.raises(aclmpi.InputError, match="already a client"):
        aclmpi.join(run, "n.csv", name)
    with pytest.raises(aclmpi.InputError, match="joined later"):
        aclmpi.predict(run, "n.csv", name, "local")


def test_join_refuses_a_label_that_the_run_lacks(run):
    save(patients(10, ["new"]), path="n.csv")
    with pytest.raises(aclmpi.InputError, match=r"has 'ill'.*knows the labels"):
        aclmpi.join(run, "n.csv", "new")


@pytest.mark.parametrize(
    "plan", [{"divergence": "joint"}, {"divergence": "conditional", "features": "learned"}]
)
def test_join_by_each_kind_of_summary(arrays, plan):
    results = aclmpi.run(
        arrays | {"methods": ["aclmm", "aclc"], "plan": plan | {"groups": 2, "capacity": 3}}, "r"
    )
    assert results["methods"]["aclmm"]["groups"] == [0, 0, 0, 1, 1, 1]
    for shift in (0, 1):
        save_client("new", shift, *[blobs(np.random.default_rng(9), 20, shift)] * 2)
        assert aclmpi.join("r", f"new/{shift}.npz", f"n{shift}")["models"] == {
            "aclmm": shift,
            "aclc": shift,
        }


def test_the_manuals_plain_pytorch_gives_the_same_probabilities(arrays):
    aclmpi.run(arrays | {"methods": "auto", "train": {"steps": 20}}, "runs/mine")
    (code,) = re.findall(
        r"```python\n(import json.*?)```", (ROOT / "docs/using-a-run.md").read_text(), re.S
    )
    x = torch.from_numpy(np.load("clients/c4.npz")["x_test"])
    scope = {"x": x, "client": "c4"}
    exec(code, scope)
    expected = aclmpi.predict("runs/mine", "clients/c4.npz", "c4").probabilities
    np.testing.assert_allclose(scope["probabilities"].detach(), expected, atol=1e-6)
    logits = aclmpi.load_model("runs/mine", "c4")(scope["inputs"])
    np.testing.assert_allclose(logits.softmax(1).detach(), expected, atol=1e-6)


def test_tensorboard_reads_the_curves(run):
    log, auto = (
        EventAccumulator(f"{run}/tensorboard/auto").Reload(),
        read_json(run, "results.json")["methods"]["auto"],
    )
    losses, last = log.Scalars("train/loss"), log.Scalars("test/accuracy")[-1]
    assert (
        losses[-1].step == last.step == auto["curves"]["loss"][-1][0]
        and losses[-1].value < losses[0].value
    )
    assert last.value == pytest.approx(auto["accuracy"], abs=1e-4)
