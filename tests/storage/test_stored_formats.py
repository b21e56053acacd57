"""Run folders as each format stored them. Never regenerate them: they stand for users' runs.

A sample is named for the format of its checkpoints. Its run folder has format 1 in the samples 1
and 2, format 2 in the samples 3, format 3 in the samples 4, and format 4 in the samples 5, but
for format-5-crossing, which has format 5.
"""

import hashlib
import json
import shutil
import sys
from pathlib import Path
from unittest.mock import ANY

import pandas as pd
import pytest
from support import ACLMPI, TESTS, execute, largest_difference, read_json

import aclmpi
from aclmpi.app.cli import main
from aclmpi.config import load_config
from aclmpi.storage.stored import StoredRun
from aclmpi.tasks.scores import Scores

TABLE_SAMPLES = ["format-3-classes", "format-3-numbers", "format-3-times"]
TABLE_SAMPLES += ["format-4-classes", "format-4-partial", "format-4-disclosure"]
TABLE_SAMPLES += ["format-5-blend", "format-5-hazards", "format-5-crossing"]
FROZEN_SAMPLES = ["format-3-frozen", "format-4-frozen"]


@pytest.fixture(params=["format-1", "format-2"])
def stored(request):
    shutil.copytree(TESTS / "stored" / request.param, ".", dirs_exist_ok=True)


def test_a_finished_run_predicts_joins_and_reports(stored):
    expected = pd.read_csv("expected.csv")
    found = aclmpi.predict("finished", "t.csv")
    assert found.labels == expected.prediction.tolist()
    assert found.probabilities[:, 0] == pytest.approx(expected["p(ill)"], abs=1e-5)
    assert len(aclmpi.predict("finished", "new.csv", "Joined").labels) == 30
    assert aclmpi.join("finished", "new.csv", "Again")["models"]["auto"] == 0  # East and West
    assert main(["report", "finished"]) == 0
    assert "should train in 2 groups" in Path("finished/report.html").read_text()


def test_an_interrupted_run_goes_on_from_its_checkpoint(stored, capsys):
    assert main(["run", "config.yaml", "--out", "interrupted", "--resume"]) == 0
    assert "at step 20 of auto" in capsys.readouterr().out
    assert largest_difference("interrupted", "finished") < 1e-5
    resumed, finished = (
        read_json(run, "results.json")["methods"] for run in ("interrupted", "finished")
    )
    assert resumed["auto"]["groups"] == finished["auto"]["groups"]
    assert resumed["auto"]["accuracy"] == pytest.approx(finished["auto"]["accuracy"], abs=0.02)


@pytest.mark.parametrize("sample", ["format-1-rounds", "format-2-rounds"])
def test_interrupted_rounds_go_on_with_each_clients_own_weights_on_two_ranks(sample):
    shutil.copytree(TESTS / "stored" / sample, ".", dirs_exist_ok=True)
    shutil.copy(TESTS / "stored/format-1/t.csv", ".")
    done = execute(ACLMPI, "run", "config.yaml", "--out", "interrupted", "--resume", ranks=2)
    assert "at step 3 of fedrep" in done.stdout
    aclmpi.run("config.yaml", "unbroken")
    assert largest_difference("interrupted", "unbroken") < 1e-5


def predicts(run, data, expected):
    found = aclmpi.predict(run, data).to_frame()
    pd.testing.assert_frame_equal(
        found, pd.read_csv(expected), check_dtype=False, rtol=1e-4, atol=1e-5
    )


def test_partial_pooling_predicts_for_old_and_joined_clients_and_resumes():
    shutil.copytree(TESTS / "stored/format-3-partial", ".", dirs_exist_ok=True)
    predicts("finished", "t.csv", "expected.csv")
    predicts("finished", "new.csv", "expected-new.csv")
    assert main(["report", "finished"]) == 0
    aclmpi.run("config.yaml", "interrupted", resume=True)
    predicts("interrupted", "t.csv", "expected.csv")


def test_a_private_run_predicts_and_resumes_within_its_budget():
    shutil.copytree(TESTS / "stored/format-3-private", ".", dirs_exist_ok=True)
    predicts("finished", "t.csv", "expected.csv")
    assert main(["report", "finished"]) == 0
    before = read_json("interrupted/ledger.json")["ledger"]
    after = aclmpi.run("config.yaml", "interrupted", resume=True)["privacy"]
    assert [entry["noise"] for entry in before] == [entry["noise"] for entry in after["ledger"]]
    assert 4.99 < after["epsilon"][0] <= 5


def unpack(sample):
    shutil.copytree(TESTS / "stored" / sample, ".", dirs_exist_ok=True)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("sample", TABLE_SAMPLES)
def test_a_table_run_of_each_task_predicts_joins_and_resumes_as_it_did(sample):
    unpack(sample)
    before = contents("finished")
    predicts("finished", "t.csv", "expected.csv")
    predicts("finished", "new.csv", "expected-new.csv")
    assert contents("finished") == before

    shutil.rmtree("finished/joined")
    aclmpi.join("finished", "new.csv", "Joined")
    predicts("finished", "new.csv", "expected-new.csv")

    resumed = aclmpi.run("config.yaml", "interrupted", resume=True)
    predicts("interrupted", "t.csv", "expected.csv")
    stored = read_json("finished/results.json")
    for method, results in stored["methods"].items():
        expected = results["metrics"][stored["metric"]]["per_client"]
        found = resumed["methods"][method]["metrics"][stored["metric"]]["per_client"]
        assert found == pytest.approx(expected, rel=1e-3)


def test_a_client_joins_a_stored_blend_under_the_priors_that_it_stored():
    unpack("format-3-partial")
    shutil.rmtree("finished/joined")
    aclmpi.join("finished", "new.csv", "Joined")
    found = aclmpi.predict("finished", "new.csv").labels
    assert found == pytest.approx(pd.read_csv("expected-new.csv").prediction.tolist(), rel=1e-3)


@pytest.mark.parametrize("sample", FROZEN_SAMPLES)
def test_random_frozen_tensors_are_those_of_the_stored_run(sample, monkeypatch):
    unpack(sample)
    monkeypatch.delitem(sys.modules, "frozen_nets", raising=False)
    predicts("finished", "t.csv", "expected.csv")
    aclmpi.run("config.yaml", "interrupted", resume=True)
    predicts("interrupted", "t.csv", "expected.csv")


def test_a_network_that_was_trained_through_its_softmax_is_served_through_it():
    unpack("format-1-softmax")
    predicts("finished", "t.csv", "expected.csv")
    predicts("finished", "new.csv", "expected-new.csv")


def test_format_1_opens_with_the_keys_and_arrays_of_a_run_of_today():
    unpack("format-1")
    today = aclmpi.run(load_config("config.yaml", ["plan.pooling=groups"]).as_dict(), "today")
    old, new = StoredRun("finished"), StoredRun("today")
    assert old.record.keys() == new.record.keys()
    assert old.record["encoding"] == new.record["encoding"] | {"reader": ANY}
    assert old.results["environment"].keys() == today["environment"].keys()
    old_metrics, new_metrics = (run.methods["auto"]["metrics"] for run in (old, new))
    assert list(old_metrics) == list(new_metrics)
    assert old_metrics["auroc"].keys() == new_metrics["auroc"].keys()
    assert (old_metrics["accuracy"]["mean"], old_metrics["auroc"]["mean"]) == (0.925, None)
    assert Scores(old).records("auto").shape == Scores(new).records("auto").shape


@pytest.mark.parametrize("name", ["run.json", "results.json", "plan.json"])
def test_a_run_of_a_newer_format_gets_one_clear_error(name, capsys):
    unpack("format-3-classes")
    Path("finished", name).write_text(json.dumps({"format": 6}))
    assert main(["predict", "finished", "t.csv"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("finished has format 6, and this aclmpi reads up to 5. Upgrade aclmpi.")


def test_a_checkpoint_of_a_newer_format_is_refused_and_kept():
    unpack("format-3-classes")
    (path,) = Path("interrupted/checkpoints").glob("*/manifest.json")
    manifest = {"format": 6, "files": {}}
    digest = hashlib.sha256(json.dumps(manifest).encode()).hexdigest()
    path.write_text(json.dumps({"sha256": digest} | manifest))
    before = contents("interrupted/checkpoints")
    with pytest.raises(aclmpi.InputError, match=r"written by a newer aclmpi\. Upgrade"):
        aclmpi.run("config.yaml", "interrupted", resume=True)
    assert contents("interrupted/checkpoints") == before


def test_a_file_that_cannot_be_migrated_is_called_damaged():
    unpack("format-1")
    results = read_json("finished/results.json")
    del results["methods"]["auto"]["per_client"]
    Path("finished/results.json").write_text(json.dumps(results))
    with pytest.raises(aclmpi.InputError, match=r"results\.json is damaged: it lacks 'per_client'"):
        StoredRun("finished")


def test_an_earlier_private_run_warns_and_works_without_the_files_that_it_names():
    unpack("format-3-private")
    warning = " ".join(StoredRun("finished").record["warnings"])
    for name in ("scores.npz", "records.npz", "test_rows.csv"):
        assert name in warning
        Path("finished", name).unlink()
    predicts("finished", "t.csv", "expected.csv")
    assert main(["report", "finished"]) == 0
    assert "gives away more than" in Path("finished/report.html").read_text()


def test_a_run_that_named_its_protected_clients_opens_and_resumes_as_one_client():
    unpack("format-3-clients")
    expected = pd.read_csv("expected.csv")
    found = aclmpi.predict("finished", "t.csv").to_frame()
    for column in ("prediction", "lower", "upper"):
        assert found[column].tolist() == pytest.approx(expected[column].tolist(), rel=1e-5)
    assert main(["report", "finished"]) == 0
    assert "North" not in Path("finished/report.html").read_text()

    resumed = aclmpi.run("config.yaml", "interrupted", resume=True)
    assert resumed["clients"] == ["all clients"]
    assert 7.9 < resumed["privacy"]["epsilon"][0] <= 8
    assert aclmpi.predict("interrupted", "t.csv").to_frame().prediction.notna().all()


@pytest.mark.parametrize("sample", ["format-4-rounds", "format-5-states"])
def test_rounds_go_on_to_the_stored_models(sample):
    unpack(sample)
    predicts("finished", "t.csv", "expected.csv")
    aclmpi.run("config.yaml", "interrupted", resume=True)
    assert largest_difference("interrupted", "finished") < 1e-5


def test_a_private_run_of_format_4_predicts_and_resumes_within_its_budget():
    unpack("format-4-private")
    predicts("finished", "t.csv", "expected.csv")
    assert not StoredRun("finished").record["warnings"]
    before = read_json("interrupted/ledger.json")["ledger"]
    after = aclmpi.run("config.yaml", "interrupted", resume=True)["privacy"]
    assert [entry["noise"] for entry in before] == [entry["noise"] for entry in after["ledger"]]
    assert 7.9 < after["epsilon"][0] <= 8


def test_a_method_is_added_to_a_blend_of_an_earlier_format_which_predicts_as_it_did():
    unpack("format-3-partial")
    config = load_config("config.yaml", ["methods=linear"]).model_dump(
        mode="json", by_alias=True, exclude_unset=True
    )
    assert aclmpi.run(config, "finished", add=True)["methods"].keys() >= {"auto", "linear"}
    predicts("finished", "t.csv", "expected.csv")
    predicts("finished", "new.csv", "expected-new.csv")
