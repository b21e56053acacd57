"""Tables whose few subjects, events or kinds of column could slip past the guards."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from outcomes import config_for, sites
from support import read_json, save_config

import aclmpi
from aclmpi.app.cli import main

DISCLOSURE = {"disclosure": {"min_count": 5}}
QUICK = {"model": "mlp", "methods": "centralized", "train": {"steps": 3}}


def test_one_subjects_many_visits_make_no_category_or_word_common():
    frame = sites("regression", (1, 1), rows=120).assign(patient=lambda f: f.index // 6)
    is_rare = frame.patient == 3
    frame["diagnosis"] = np.where(is_rare, "huntington", "influenza")
    frame["note"] = np.where(is_rare, "seen by zebedee", "seen by nurse")
    frame["part"] = np.where(frame.patient % 4 == 0, "test", "train")
    data = {"subject": "patient", "text": "note", "test_column": "part"}
    aclmpi.run(config_for(frame, "regression", data=data, **DISCLOSURE, **QUICK), "r")
    stored = Path("r/run.json").read_text()
    assert "influenza" in stored and "nurse" in stored
    assert "huntington" not in stored and "zebedee" not in stored


def test_the_times_of_a_few_events_are_not_stored():
    frame = sites("survival").assign(died=lambda f: (f.index % 150 == 7).astype(int))
    with pytest.raises(aclmpi.InputError, match="Fewer than 5 training rows have an event"):
        aclmpi.run(config_for(frame, "survival", **DISCLOSURE, **QUICK))


def test_the_blends_curve_leaves_out_a_client_with_one_test_subject():
    frame = sites("regression", (1, 1), rows=120).assign(patient=lambda f: f.index // 6)
    frame["part"] = np.where((frame.patient < 6) | (frame.patient == 30), "test", "train")
    data = {"subject": "patient", "test_column": "part"}
    keys = {"methods": "auto", "train": {"steps": 4}} | DISCLOSURE
    found = aclmpi.run(config_for(frame, "regression", data=data, **keys), "r")["methods"]["auto"]
    scored, unscored = found["metrics"]["rmse"]["per_client"]
    std = read_json("r/run.json")["encoding"]["target"]["std"]
    assert unscored is None
    assert found["curves"]["test_loss"][-1][1] == pytest.approx((scored / std) ** 2 / 2, rel=1e-3)


def test_a_schema_from_data_needs_no_numeric_column():
    rows = pd.DataFrame(
        {"site": ["a", "b"] * 40, "kind": list("ppqq") * 20, "y": list("nnyy") * 20}
    )
    data = {"path": rows, "client": "site", "label": "y"}
    results = aclmpi.run({"data": data, "privacy": {"epsilon": 50, "schema": "from-data"}})
    assert aclmpi.predict(results["folder"], rows).labels == rows.y.tolist()


def test_a_protected_clients_spelling_of_a_column_is_not_stored():
    Path("d").mkdir()
    for name, header in (("a", "DOSE,y"), ("b", "dose,y")):
        Path(f"d/{name}.csv").write_text(header + "\n1,0\n2,1" * 10)
    privacy = {"epsilon": 8, "unit": "client", "schema": {"Dose": [0, 3], "y": [0, 1]}}
    aclmpi.run({"data": {"path": "d", "label": "y"}, "privacy": privacy, "fed": {"rounds": 1}}, "r")
    assert [f["name"] for f in read_json("r/run.json")["encoding"]["reader"]["features"]] == [
        "Dose"
    ]


def test_a_study_judges_guarded_runs_and_stores_no_local_error(capsys):
    frame = sites("regression")
    good = config_for(frame, "regression", **DISCLOSURE, **QUICK | {"methods": "local,centralized"})
    frame = frame.astype({"y": object})
    frame.loc[75, "y"] = "high"
    bad = config_for(frame, "regression", path="bad.csv", **DISCLOSURE, **QUICK)
    claims = [{"method": "local", "against": "centralized"}]
    experiments = {
        "good": {"config": save_config(good, "good.yaml"), "claims": claims},
        "bad": {"config": save_config(bad, "bad.yaml")},
    }
    study = save_config({"title": "T", "experiments": experiments}, "study.yaml")
    assert main(["study", study, "--seeds", "1", "--out", "s"]) == 2
    page = Path("s/results.md").read_text()
    assert any(word in page for word in ("holds", "fails", "within noise"))
    assert "line 77" in capsys.readouterr().err and "line 77" not in page
