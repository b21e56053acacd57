"""`aclmpi study`: what it runs, what it skips, and what it writes."""

import csv
import shutil
import signal
import statistics
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from scipy import stats
from support import (
    ACLMPI,
    execute,
    finish,
    largest_difference,
    read_json,
    save_config,
    start,
    wait_for,
    write_clients,
)

import aclmpi
from aclmpi.app.cli import main
from aclmpi.app.study.findings import Verdict, verdict_over_seeds

STUDY = """
title: Two groups
experiments:
  blobs:
    config: config.yaml
    short: [train.steps=3]
    arms:
      main: {set: ["methods=local,centralized,aclmm"]}
      slow: {label: slow, set: [train.lr=1e-4], short: [train.batch=8]}
    published: {aclmm: 90.10 ± 1}
    claims:
      - {method: aclmm, against: centralized}
      - {method: "centralized, slow", against: local, within: 1}
  other:
    config: config.yaml
"""


@pytest.fixture
def study(arrays):
    save_config(arrays | {"plan": {"divergence": "conditional", "groups": 2}})
    Path("study.yaml").write_text(STUDY)
    return ["study", "study.yaml", "--out", "out"]


def page_rows(path="out/results.md"):
    """The first row of the page that begins with each cell."""
    lines = [line for line in Path(path).read_text().splitlines() if line.startswith("|")]
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in reversed(lines)]
    return {row[0]: row[1:] for row in cells}


def stamps():
    return {path: path.stat().st_mtime_ns for path in Path("out").glob("**/results.json")}


def test_the_tables_and_figures_are_of_the_runs(study):
    assert main([*study, "--only", "blobs"]) == 0
    runs = [read_json(f"out/blobs/main/seed-{s}/results.json")["methods"] for s in range(3)]
    scores = [100 * run["aclmm"]["accuracy"] for run in runs]
    wins = [np.greater(run["aclmm"]["per_client"], run["local"]["per_client"]) for run in runs]
    spread = f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}"
    rows = page_rows()
    assert rows["aclmm"] == [
        "2",
        "20 steps of 32",
        spread,
        "90.10 ± 1",
        f"{np.mean(wins):.0%}",
        "3",
    ]
    lead = np.mean(scores) - 100 * np.mean([run["centralized"]["accuracy"] for run in runs])
    assert rows["aclmm beats centralized"][0].startswith(f"{lead:+.1f} ± ")
    assert rows["aclmm beats centralized"][1] == "holds"
    assert rows["centralized, slow is at most 1 behind local"][1] == "fails"

    page = Path("out/results.md").read_text()
    assert "`aclmpi study study.yaml --only blobs --seeds 3` took" in page
    assert "| centralized | did not run |" in page.partition("## other")[2]
    for figure in ("accuracy", "partners", "similarity"):
        assert f"(blobs/{figure}.svg)" in page
        assert ElementTree.parse(f"out/blobs/{figure}.svg").getroot().tag.endswith("svg")
    with open("out/results.csv") as file:
        listed = [
            float(row["accuracy"]) for row in csv.DictReader(file) if row["method"] == "aclmm"
        ]
    assert listed == [run["aclmm"]["accuracy"] for run in runs]


def test_finished_runs_are_skipped_and_a_short_study_keeps_apart(study):
    assert main([*study, "--seeds", "1"]) == 0
    before = stamps()
    assert main([*study, "--seeds", "2"]) == 0
    assert len(before) == 3 and len(stamps()) == 6 and before.items() <= stamps().items()

    assert main([*study, "--seeds", "1", "--short"]) == 0
    assert len(stamps()) == 8
    assert page_rows()["centralized, slow"][1] == "3 steps of 8"
    assert page_rows()["aclmm beats centralized"][1].endswith(", at one seed")
    assert Path("out/results.md").read_text().count("**Shortened** by `train.steps=3`") == 1


def test_a_run_with_other_settings_or_data_is_neither_reused_nor_replaced(study, capsys):
    study += ["--only", "other"]
    assert main([*study, "--seeds", "1"]) == 0
    before = stamps()
    assert main([*study, "train.momentum=0.5"]) == 2
    assert "train.momentum was 0.9 and is now 0.5" in capsys.readouterr().err
    assert main([*study, "train.momentum=0.5", "--seeds", "0"]) == 0
    assert Path("out/results.csv").read_text().count("\n") == 1
    write_clients("clients", noise=0.1)
    assert main(study) == 2
    assert "the data of client 'c0' changed" in capsys.readouterr().err
    assert stamps() == before


def test_on_two_ranks_an_experiment_without_data_leaves_the_others_to_run(study):
    entries = yaml.safe_load(STUDY)["experiments"]
    lacking = {"config": save_config({"data": "femnist"}, "lacking.yaml")}
    Path("study.yaml").write_text(
        yaml.safe_dump({"experiments": {"lacking": lacking, "other": entries["other"]}})
    )
    done = execute(ACLMPI, *study, "--seeds", "2", ranks=2, code=2)
    assert done.stderr.count("cannot download femnist") == 1
    assert "**Stopped:**" in Path("out/results.md").read_text()
    aclmpi.run(yaml.safe_load(Path("config.yaml").read_text()) | {"seed": 1}, "alone")
    assert largest_difference("out/other/main/seed-1", "alone") < 1e-5


def test_a_stopped_study_goes_on_from_its_checkpoint(arrays):
    config = save_config(arrays | {"model": "own_models:Patient", "train": {"steps": 40}})
    Path("hold").touch()
    process = start(ACLMPI, "study", config, "--seeds", "1")
    wait_for(Path("runs/config-study/config/main/seed-0/plan.json").exists, process)
    process.send_signal(signal.SIGUSR1)
    assert "Stopped by SIGUSR1" in finish(process).stderr
    Path("hold").unlink()
    assert "Resuming from checkpoint" in execute(ACLMPI, "study", config, "--seeds", "1").stdout
    assert page_rows("runs/config-study/results.md")["centralized"][-1] == "1"


def test_a_study_folder_can_be_moved(study):
    assert main([*study, "--seeds", "1"]) == 0
    page = Path("out/results.md").read_text()
    shutil.move("out", "elsewhere")
    assert main(["study", "study.yaml", "--out", "elsewhere", "--seeds", "0"]) == 0
    assert Path("elsewhere/results.md").read_text() == page


def test_the_verdict_is_a_paired_t_test_with_a_floor():
    leads = np.array([1.0, 2.5, 1.9])
    low, high = stats.ttest_1samp(leads, 0).confidence_interval()
    found = verdict_over_seeds(leads, np.zeros(3), within=0)
    assert (found.lead - found.margin, found.lead + found.margin) == pytest.approx((low, high))
    assert [verdict_over_seeds(leads, np.zeros(3), within=w).conclusion for w in (0, 1)] == [
        "within noise",
        "holds",
    ]
    assert verdict_over_seeds(np.ones(4), np.full(4, 3.0), within=0) == Verdict(
        1, 1.5, "within noise"
    )
    assert verdict_over_seeds(np.array([-4.0]), np.array([2.0]), within=1) == Verdict(
        -4, 2, "fails"
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("claims:", "claim:", "unknown key 'claim'. Did you mean 'claims'?"),
        ("{aclmm: 90", "{aclm: 90", "no arm makes the row 'aclm'. Did you mean 'aclmm'?"),
        ("label: slow, ", "", "two arms make the row 'centralized'"),
        ("train.lr=1e-4", "train.rl=1", "experiment blobs: config.yaml: unknown key 'train.rl'"),
        ("  other:", "  ../other:", "'experiments.../other' names a folder"),
        ("other:\n    config: config.yaml", "other:", "'experiments.other.config' is required"),
        ("within: 1", "within: near", "claims.1.within: expected a valid number"),
        ('"methods=local,centralized,aclmm"', "methods=local,aclmm", "is not KEY=VALUE"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(study, capsys, old, new, message):
    Path("study.yaml").write_text(STUDY.replace(old, new))
    assert main(study) == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_the_commands_point_to_each_other(study, capsys):
    assert main([*study, "--only", "blob"]) == 2
    assert "Did you mean 'blobs'?" in capsys.readouterr().err
    assert main(["run", "study.yaml"]) == 2
    assert "Start it with 'aclmpi study'" in capsys.readouterr().err
