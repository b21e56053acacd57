"""`scale` and the estimates of `plan`. How close they come is measured in benchmarks/."""

from pathlib import Path

import pandas as pd
import pytest
from planted import costs_of
from support import ACLMPI, execute, read_json, save_config

from aclmpi.app.cli import main


def test_scale_times_a_whole_config_with_a_round_based_method(arrays):
    config = save_config(
        arrays | {"methods": ["auto", "fedrep"], "fed": {"share": 0.5, "epochs": 1}}
    )
    said = execute(ACLMPI, "scale", config, "--ranks", "1,2", "--out", "s").stdout
    rows = pd.read_csv("s/scaling.csv").set_index(["study", "ranks"])
    measured, seconds = rows[rows.kind == "measured"], rows.seconds
    assert measured.batch.tolist() == [32, 32, 32, 64] and "auto, fedrep" in said
    assert rows.speed_up["strong", 2] == pytest.approx(seconds["strong", 1] / seconds["strong", 2])
    assert ((rows.seconds_low < seconds) & (seconds < rows.seconds_high)).all()
    assert (rows.waiting >= 0).all() and rows.communication["strong", 2] > 0
    assert Path("s/scaling.png").read_bytes().startswith(b"\x89PNG")
    assert sorted(path.name for path in Path("s").glob("[!.]*")) == ["scaling.csv", "scaling.png"]


def test_plan_recommends_the_most_ranks_that_are_well_used(arrays, monkeypatch, capsys):
    monkeypatch.setattr("aclmpi.app.estimating.estimate.measure", costs_of)
    config = save_config(arrays | {"model": "own_models:plain"}, "my config.yaml")
    assert main(["plan", config, "methods=local", "train.steps=600", "--out", "p"]) == 0
    estimate = read_json("p/results.json")["estimate"]
    seconds = {row["ranks"]: row["seconds"] for row in estimate["by_ranks"]}
    assert [seconds[n] for n in (1, 2, 4)] == pytest.approx([3600, 1800, 900], abs=20)
    assert estimate["as_launched"]["seconds"] == pytest.approx(seconds[1])
    best = estimate["recommended"]
    assert seconds[1] / best["seconds"] / best["ranks"] >= 0.7
    assert all(seconds[1] / s / n < 0.7 for n, s in seconds.items() if n > best["ranks"])
    said = capsys.readouterr().out
    assert f"sbatch --ntasks={best['ranks']} --mem-per-cpu=" in said
    assert "jobs/cpu.sbatch 'my config.yaml' methods=local train.steps=600\n" in said
