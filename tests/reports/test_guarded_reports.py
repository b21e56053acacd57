"""What a run under privacy or disclosure says of itself, and how it is served."""

import html
import re
from pathlib import Path

import numpy as np
import pytest
from support import read_json, save_config, write_clients
from tables import DATA, patients, save

import aclmpi
from aclmpi.app.cli import main

ARRAYS = {"source": "arrays", "path": "d"}
PRIVACY = {"epsilon": 20, "schema": {"x": [-4, 6], "y": [0, 1, 2]}}
FEW_STEPS = {"steps": 5}


def report_text(folder):
    return html.unescape(Path(folder, "report.html").read_text())


def disclosed_values(page):
    table = re.search(r'<table id="disclosures">(.*?)</table>', page, re.DOTALL)[1]
    return re.findall(r'<tr><td class="text">(.*?)</td>', table)


@pytest.mark.parametrize(
    ("trust", "promise"),
    [("host", "from other ranks and whoever gets"), ("ranks", "The ranks are trusted")],
)
def test_a_private_report_gives_its_noise_and_whom_it_trusts(trust, promise, capsys):
    write_clients("d", sizes=(300, 300), shifts=(0, 0))
    config = {"data": ARRAYS, "methods": ["local", "centralized"], "train": FEW_STEPS}
    save_config(config | {"privacy": PRIVACY | {"trust": trust}})
    assert main(["run", "config.yaml", "--out", "r"]) == 0

    said, page = capsys.readouterr().out, report_text("r")
    assert promise in said and promise in page
    assert re.search(r"2 clients, about [\d,]+ training examples", said)
    accuracy = read_json("r/results.json")["methods"]["centralized"]["metrics"]["accuracy"]
    noise = f"{100 * accuracy['noise']['mean']:.1f}"
    assert accuracy["noise"]["mean"] > 0
    assert re.search(rf"centralized +1 +{accuracy['mean']:.1%} +{noise} ", said)
    assert f"noise {noise} points" in page and "Train (noisy)" in page
    assert "ROC curve" not in page and "are left out" in page
    listed = [entry["value"] for entry in read_json("r/disclosures.json")["values"]]
    assert listed and disclosed_values(page) == listed


def test_a_run_that_protects_clients_names_none_and_serves_any(capsys):
    write_clients("d")
    save_config({"data": ARRAYS, "fed": {"rounds": 2}, "privacy": PRIVACY | {"unit": "client"}})
    assert main(["run", "config.yaml", "--out", "r"]) == 0

    page = report_text("r")
    assert "all clients train one model together" in page and "Who trains with whom" not in page
    shown = re.sub(r"base64,[^\"]*|<style>.*</style>", "", page, flags=re.DOTALL)
    assert not re.search(r"\bc[0-5]\b", shown + capsys.readouterr().out)
    unnamed = aclmpi.predict("r", "d/c0.npz")
    named = aclmpi.predict("r", "d/c0.npz", "anyone")
    assert set(named.clients) == {"anyone"} and not named.notes
    np.testing.assert_array_equal(unnamed.probabilities, named.probabilities)


def test_a_private_study_finds_its_own_runs_and_judges_claims(capsys):
    write_clients("d", sizes=(300, 300), shifts=(0, 1))
    save_config({"data": ARRAYS, "methods": ["local", "centralized"], "privacy": PRIVACY})
    claims = [{"method": "local", "against": "centralized"}]
    save_config({"experiments": {"e": {"config": "config.yaml", "claims": claims}}}, "study.yaml")
    for _ in range(2):
        assert main(["study", "study.yaml", "--seeds", "1", "--out", "s"]) == 0
    assert "seed-0 is done." in capsys.readouterr().out
    page = Path("s/results.md").read_text()
    assert "| Noise |" in page and "did not run" not in page
    assert "holds, at one seed" in page


def test_under_disclosure_the_report_promises_little_and_join_stores_no_small_count():
    save(patients(180))
    config = {"data": DATA, "methods": ["local", "auto"], "train": FEW_STEPS}
    aclmpi.run(config | {"disclosure": {"min_count": 5}}, "r")
    page = report_text("r")
    assert "no mathematical guarantee" in page and "Train (rounded)" in page
    assert "ROC curve" not in page and disclosed_values(page)

    rows = patients(60, ["Ost"], seed=1)
    common = [row for row in rows if row[-1] == rows[0][-1]]
    rare = [row for row in rows if row[-1] != rows[0][-1]]
    save(common[:7] + rare[:1], path="new.csv")
    aclmpi.join("r", "new.csv", "Ost")
    (file,) = Path("r/joined").glob("*.json")
    assert sorted(read_json(file)["label_counts"]) == [0, 7]

    save(patients(4, ["Tiny"], seed=2), path="tiny.csv")
    with pytest.raises(aclmpi.InputError, match="fewer than 5 examples"):
        aclmpi.join("r", "tiny.csv", "Tiny")
