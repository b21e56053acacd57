"""Tables with several rows a patient, and columns that would flatter the scores."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import set_up
from tables import DATA, loaded

import aclmpi


def visits(patients=120, each=6):
    """A patient's measurements identify them, and say nothing of their outcome."""
    rng = np.random.default_rng(0)
    who = np.repeat(np.arange(patients), each)
    values = rng.normal(size=(patients, 12))[who] + 0.05 * rng.normal(size=(len(who), 12))
    frame = pd.DataFrame(values.round(3)).add_prefix("m")
    frame["patient_id"] = [f"P{number}" for number in who]
    frame["hospital"] = np.where(rng.random(len(who)) < 0.1, "C", np.where(who % 2, "A", "B"))
    frame["outcome"] = rng.choice(["ill", "well"], patients)[who]
    return frame


def warnings(frame, **data):
    frame.to_csv("t.csv", index=False)
    return [note for note in loaded(**data).notes if note.startswith("Warning")]


def test_a_split_by_rows_is_flattered_and_warned_of_and_one_by_subjects_is_not():
    (frame := visits()).to_csv("t.csv", index=False)
    config = {"data": DATA, "methods": "centralized", "train": {"steps": 300}}
    by_rows = aclmpi.run(config, "rows")
    by_subjects = aclmpi.run(config | {"data": DATA | {"subject": "Patient ID"}}, "subjects")
    assert by_rows["methods"]["centralized"]["accuracy"] > 0.85
    assert by_subjects["methods"]["centralized"]["accuracy"] < 0.7
    assert sum("'patient_id' looks like an identifier" in note for note in by_rows["notes"]) == 1
    assert not any("Warning" in note for note in by_subjects["notes"])
    tested = frame.index.isin(pd.read_csv("subjects/test_rows.csv").line - 2)
    assert not set(frame.patient_id[tested]) & set(frame.patient_id[~tested])
    assert 0.15 < tested.mean() < 0.35
    frame.drop(columns="patient_id").to_csv("new.csv", index=False)
    assert len(aclmpi.predict("subjects", "new.csv").labels) == len(frame)


def test_validation_and_folds_keep_a_subject_together_and_never_see_a_test_subject():
    frame = visits()
    frame["m0"] = frame.patient_id.str[1:].astype(int) + 0.5  # so that an input names its patient
    frame.to_csv("t.csv", index=False)

    def parts(evaluate):
        with set_up({"data": DATA | {"subject": "patient_id", "evaluate": evaluate}}) as setup:
            found = setup.data.federation
            scale = found.encoding.reader["features"][0]
            who = [
                (p.x[:, 0] * scale["std"] + scale["mean"]).astype(int)
                for p in (found.train, found.test)
            ]
            statistics = setup.statistics(print)
            statistics._random_features = lambda rows: who[0][rows]
            return *map(set, who), statistics.draw_sample()

    (train, test, sample), (fitted, validation, _) = parts("test"), parts("validation")
    assert (
        validation and not fitted & validation and fitted | validation == train and not train & test
    )
    folds = pd.Series(sample.folds).groupby(sample.features)
    assert folds.nunique().max() == 1 and folds.first().nunique() == 4


@pytest.mark.parametrize("folder", [False, True])
def test_a_client_of_one_subject_trains_on_it_and_no_other_client_tests_on_it(folder):
    frame = visits(40, 2).assign(hospital=[name for i in range(40) for name in (f"own{i}", "all")])
    frame = pd.concat([frame, visits(80, 1)[40:].assign(hospital="all")])
    frame.to_csv("t.csv", index=False)
    Path("d").mkdir()
    for name, own in frame.groupby("hospital"):
        own.drop(columns="hospital").to_csv(f"d/{name}.csv", index=False)
    found = loaded(subject="patient_id", **({"path": "d", "client": None} if folder else {}))
    assert found.sizes[1:].tolist() == [1] * 40 and found.test_sizes[0] > 0
    first_free = 42 if folder else 82
    assert all(line >= first_free for _, _, lines in found.tested for line in lines)


@pytest.mark.parametrize(
    ("change", "data", "message"),
    [
        ({"patient_id": ["", *["P1"] * 719]}, {}, "line 2: .* Name a subject"),
        (
            {"part": ["test", *["train"] * 719]},
            {"test_column": "part"},
            "line 3: .*'P0' in a training",
        ),
        ({}, {"subject": "patient"}, "Did you mean 'patient_id'"),
        ({}, {"subject": "hospital"}, "must be different columns"),
    ],
)
def test_mistakes_with_subjects(change, data, message):
    visits().assign(**change).to_csv("t.csv", index=False)
    with pytest.raises(aclmpi.InputError, match=message):
        loaded(**{"subject": "patient_id"} | data)


def test_only_a_column_that_gives_the_label_away_is_named():
    frame, rng = visits(600, 1), np.random.default_rng(1)
    ill = frame.outcome == "ill"
    frame["strong"] = (2 * ill + rng.normal(size=600)).round(2)
    frame["age"] = rng.integers(20, 90, 600)
    assert warnings(frame) == []
    leaks = {
        "ward": np.where(ill, "intensive", "home"),
        "days": np.where(ill, rng.integers(1, 9, 600), np.nan),
    }
    for name, values in leaks.items():
        (note,) = warnings(frame.assign(**{name: values}))
        assert f"'{name}' alone all but gives the label away" in note
        assert warnings(frame.assign(**{name: values}), ignore=[name]) == []


def test_the_recording_that_gives_a_real_label_away_is_named(shared_data):
    notes = loaded(path=shared_data / "tables/vehicle.csv.gz", label="aav", client="sensor").notes
    assert [note.split("'")[1] for note in notes if note.startswith("Warning")] == ["run"]
