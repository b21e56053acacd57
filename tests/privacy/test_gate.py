"""Code that forgets privacy finds no rows, and neither a crash nor an edit spends more than ε."""

import json
from pathlib import Path

import numpy as np
import pytest
from outcomes import FEATURES, config_for, sites
from support import Killed, read_json
from tables import DATA, patients, save

import aclmpi
from aclmpi.distributed.aggregator import Content, Label, Leak
from aclmpi.privacy import vault
from aclmpi.privacy.accounting import Release, epsilon_of

SCHEMA = {"x": [-4, 6], "y": [0, 1, 2]}


def test_a_later_feature_can_neither_send_while_loading_nor_find_the_examples(arrays, monkeypatch):
    from aclmpi.data.sources import arrays as source
    from aclmpi.methods import baselines

    def forgetful_plan(statistics):
        federation = statistics.federation
        seen.extend(len(part) for rows in (federation.train, federation.test) for part in rows[:2])
        with pytest.raises(Leak):
            statistics.world.aggregator.sum(Label("sizes", Content.SIZES), np.ones(1))
        return baselines.centralized(statistics)

    seen, arrays["privacy"] = [], {"epsilon": 1, "schema": SCHEMA}
    monkeypatch.setitem(vars(baselines.CENTRALIZED), "plan", forgetful_plan)
    aclmpi.run(arrays)
    assert seen == [0, 0, 0, 0]
    monkeypatch.setattr(source, "load", lambda config, seed, world, given: world.sum(np.ones(1)))
    with pytest.raises(Leak):
        aclmpi.run(arrays)


@pytest.mark.parametrize("unit", ["example", "client"])
def test_a_run_that_is_killed_again_and_again_stays_within_its_budget(arrays, monkeypatch, unit):
    def counting(sums, deviations):
        seen.append(sums)
        if len(seen) in (1, 8, 12):  # while counting, and twice in training
            raise Killed
        return real(sums, deviations)

    seen, real = [], vault.noised
    monkeypatch.setattr(vault, "noised", counting)
    del arrays["methods"]
    arrays |= {"privacy": {"epsilon": 3, "unit": unit, "schema": SCHEMA}, "fed": {"rounds": 20}}
    for _ in range(3):
        with pytest.raises(Killed):
            aclmpi.run(arrays, "r", resume=True)
    with pytest.raises(aclmpi.InputError, match=r"privacy\.epsilon was 3"):
        aclmpi.run(arrays | {"privacy": arrays["privacy"] | {"epsilon": 9}}, "r", resume=True)
    stored = aclmpi.run(arrays, "r", resume=True)["privacy"]
    ledger, of_tests = ([Release(**e) for e in stored[key]] for key in ("ledger", "test_ledger"))
    assert sum(release.count for release in ledger + of_tests) == len(seen)
    assert epsilon_of([ledger[0], *of_tests], 1e-5) <= 3
    assert 2.99 < epsilon_of(ledger, 1e-5) <= 3
    assert ledger[0].release.endswith(" (lost 1)") and len(ledger[-1].lost) == 2
    assert "2 step(s) were lost" in Path("r/report.html").read_text()


def test_a_bad_cell_is_not_quoted():
    rows = patients()
    rows[4][2] = "a secret"
    save(rows)
    schema = {"age": [18, 99], "dose": [-1, 5], "région": ["Ost"], "smoker": ["yes", "no"]}
    with pytest.raises(aclmpi.InputError, match="line 6: column 'dose' has '…'"):
        aclmpi.run(
            {
                "data": DATA,
                "privacy": {"epsilon": 1, "schema": schema | {"outcome": ["ill", "well"]}},
            }
        )


def cut_short_in_training(config, monkeypatch):
    def failing(sums, deviations):
        calls.append(1)
        if len(calls) == 8:
            raise aclmpi.RunError("Cut short.")
        return real(sums, deviations)

    calls, real = [], vault.noised
    monkeypatch.setattr(vault, "noised", failing)
    with pytest.raises(aclmpi.RunError, match="Cut short"):
        aclmpi.run(config, "r")


@pytest.mark.parametrize(
    "edit",
    [
        {"noise": 0.01},
        {"noise": 0},
        {"noise": "little"},
        {"planned": 2000},
        {"planned": 5, "count": 5, "noise": 4.0},
        {"sampling_rate": 0.001, "noise": 1.0},
        {"count": -1},
    ],
)
def test_an_edited_ledger_is_refused_and_nothing_more_is_released(arrays, monkeypatch, edit):
    arrays["privacy"] = {"epsilon": 3, "schema": SCHEMA}
    cut_short_in_training(arrays, monkeypatch)
    ledger = read_json("r/ledger.json")
    ledger["ledger"][-1] |= edit
    Path("r/ledger.json").write_text(json.dumps(ledger))
    monkeypatch.setattr(vault, "noised", lambda *_: pytest.fail("a release was made"))
    with pytest.raises(aclmpi.InputError, match="does not fit the config"):
        aclmpi.run(arrays, "r", resume=True)


def test_a_resume_needs_the_secret_that_split_the_rows(monkeypatch):
    schema = dict.fromkeys(FEATURES, (-4, 4)) | {"y": (0, 200)}
    config = config_for(sites("regression"), "regression", privacy={"epsilon": 3, "schema": schema})
    cut_short_in_training(config, monkeypatch)
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("ACLMPI_DATA", "another-host")
        with pytest.raises(aclmpi.InputError, match="a secret that this host lacks"):
            aclmpi.run(config, "r", resume=True)
    assert aclmpi.run(config, "r", resume=True)["privacy"]["epsilon"][0] <= 3


def test_scores_that_were_released_before_a_crash_are_used_again(arrays, monkeypatch):
    arrays["privacy"] = {"epsilon": 3, "schema": SCHEMA}
    with monkeypatch.context() as crashing:
        crashing.setattr("aclmpi.app.running.run.write_results", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            aclmpi.run(arrays, "r")
    monkeypatch.setattr(vault, "noised", lambda *_: pytest.fail("a release was made"))
    assert aclmpi.run(arrays, "r", resume=True)["methods"]["centralized"]["accuracy"] is not None


def test_a_resume_is_refused_if_rows_have_changed_sides(monkeypatch):
    frame, schema = sites("regression"), dict.fromkeys(FEATURES, (-4, 4)) | {"y": (0, 200)}
    config = config_for(frame, "regression", privacy={"epsilon": 3, "schema": schema})
    cut_short_in_training(config, monkeypatch)
    frame.to_csv("t.csv", index=False, float_format="%.6f")  # the same values, with other coins
    with pytest.raises(aclmpi.InputError, match="changed, or its split did"):
        aclmpi.run(config, "r", resume=True)
    frame.to_csv("t.csv", index=False)
    assert aclmpi.run(config, "r", resume=True)["privacy"]["epsilon"][0] <= 3
