"""Run folders as each format stored them. Never regenerate them: they stand for users' runs."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from support import ACLMPI, TESTS, execute, largest_difference, read_json

import aclmpi
from aclmpi.app.cli import main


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
