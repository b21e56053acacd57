"""Columns of dates, and columns with thousands of categories."""

import datetime as dt
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from support import ACLMPI, execute, load_federation, save_config

import aclmpi
from aclmpi import InputError
from aclmpi.config import DataConfig
from aclmpi.data.table.dates import DAY_FIRST, MONTH_FIRST, scan_dates
from aclmpi.distributed.world import World

DATA = {"path": "t.csv", "label": "y", "client": "site"}
ROWS = 600


def table(rows=ROWS, **columns):
    rng = np.random.default_rng(0)
    usual = {"site": np.resize(["a", "b", "c"], rows), "u": rng.normal(size=rows).round(3)}
    return pd.DataFrame(usual | {"y": rng.normal(size=rows).round(3)} | columns)


def moments(days=900, unit="min"):
    minutes = np.random.default_rng(1).integers(days * 1440, size=ROWS)
    return (pd.Timestamp("2021-01-01") + pd.to_timedelta(pd.Series(minutes), "min")).dt.floor(unit)


def loaded(frame=None, **data):
    if frame is not None:
        frame.to_csv("t.csv", index=False)
    return load_federation(DataConfig(**DATA | data), 0, World())


def feature(federation, name):
    return next((each for each in federation.encoding.features if each.name == name), None)


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("2024-03-05", "2024-03-05"),
        ("2024/3/5 7:30", "2024-03-05 07:30"),
        ("2024-03-05T18:30:15.250Z", "2024-03-05 18:30:15.25"),
        ("2024-03-05 18:30:00+05:30", "2024-03-05 18:30"),
        ("2024-03-05 18:30:00 UTC", "2024-03-05 18:30"),
        ("5 March 2024", "2024-03-05"),
        ("Tue, 05 Mar 2024 18:30:00 -0800", "2024-03-05 18:30"),
        ("March 5th, 2024, 12:15 AM", "2024-03-05 00:15"),
        ("Sept. 5, 2024 1:15pm", "2024-09-05 13:15"),
        ("05OCT2024", "2024-10-05"),
        ("5 August 2024 10:00", "2024-08-05 10:00"),
        ("5-Mar-65", "1965-03-05"),
        ("2024-03", "2024-03-01"),
        ("13:45", "1970-01-01 13:45"),
    ],
)
def test_a_date_as_people_write_it(text, meant):
    scan = scan_dates(pa.array([text], pa.large_string()), DataConfig(**DATA))
    days = (dt.datetime.fromisoformat(meant) - dt.datetime(1970, 1, 1)) / dt.timedelta(days=1)
    assert [scan.days[DAY_FIRST][0], scan.days[MONTH_FIRST][0]] == pytest.approx(
        [days] * 2, abs=1e-8
    )


def test_what_is_no_date():
    texts = ["2023-02-29", "9999-12-31", "2024-03-05 25:00", "soon", "13/13/2024", "45:30", "2024"]
    assert scan_dates(pa.array(texts, pa.large_string()), DataConfig(**DATA)).is_unreadable.all()


@pytest.mark.parametrize("form", ["%d.%m.%Y %H:%M", "%m/%d/%y %I:%M %p", "xlsx", "parquet"])
def test_every_form_of_a_date_gives_the_same_inputs(form):
    frame = table(seen=moments())
    expected = loaded(frame).train.x
    if form == "xlsx":
        frame.to_excel("t.xlsx", index=False)
    elif form == "parquet":
        frame.assign(seen=frame.seen.dt.tz_localize("Asia/Tokyo")).to_parquet("t.parquet")
    else:
        frame.assign(seen=frame.seen.dt.strftime(form)).to_csv("t.csv", index=False)
    found = loaded(path="t.csv" if "%" in form else f"t.{form}")
    np.testing.assert_allclose(found.train.x, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("dates", "parts"),
    [
        (moments(), ["trend", "season", "weekday", "hour"]),
        (moments(days=60, unit="D"), ["trend", "weekday"]),
        (moments().dt.strftime("%Y-%m-01"), ["trend", "season"]),
        (moments().dt.strftime("%H:%M"), ["hour"]),
    ],
)
def test_a_date_has_the_cycles_that_vary(dates, parts):
    assert feature(loaded(table(seen=dates)), "seen").date_parts == parts


def test_an_order_that_no_cell_proves_is_refused_or_settled():
    frame = table(seen=np.resize(["01/02/2020", "01/04/2020", "01/06/2020", "01/08/2020"], ROWS))
    with pytest.raises(InputError, match=r"line 2: column 'seen' .* day or the month first"):
        loaded(frame)
    assert feature(loaded(dates="day-first"), "seen").std > 50
    assert feature(loaded(dates="month-first"), "seen").std < 3
    assert feature(loaded(dates="ignore"), "seen") is None
    frame.loc[[5, 6, 7], "seen"] = ["13/01/2020", "14/01/2020", "01/13/2020"]
    with pytest.raises(InputError, match=r"line 9: .* month-first, but other cells are day-first"):
        loaded(frame)


def test_a_few_cells_that_are_no_dates_are_missing_and_named():
    seen = moments(unit="D").astype(str)
    seen[3] = "unknown"
    assert any(
        "no dates count as missing: line 5" in note for note in loaded(table(seen=seen)).notes
    )


def test_dates_are_learnt_and_served():
    seen = moments()
    y = (seen - seen.min()).dt.days / 300 + 2 * (seen.dt.day_of_week >= 5)
    y += np.sin(2 * np.pi * seen.dt.day_of_year / 365) + np.cos(2 * np.pi * seen.dt.hour / 24)
    table(seen=seen.dt.strftime("%d/%m/%Y %H:%M"), y=y).to_csv("t.csv", index=False)
    results = aclmpi.run({"data": DATA, "methods": "centralized"}, "r")
    assert results["methods"]["centralized"]["metrics"]["r2"]["mean"] > 0.95

    # Only training can tell that the first is 3 April, a Sunday.
    new = pd.DataFrame({"site": "a", "u": 0, "seen": ["03/04/2022 12:00", "2022-04-03T12:00"]})
    answers = aclmpi.predict("r", new)
    assert answers.labels[0] == answers.labels[1]
    assert not answers.notes
    (note,) = aclmpi.predict("r", new.assign(seen="2024-01-01")).notes
    assert "past the end" in note and "'seen' is about 2024-01-01" in note


def test_a_private_run_reads_the_dates_that_its_schema_declares():
    table(seen=moments(unit="D")).to_csv("t.csv", index=False)
    schema = {"u": [-4, 4], "y": [-4, 4], "seen": ["2021-01-01", "2023-12-31"]}
    config = {"data": DATA, "methods": "centralized", "train": {"steps": 5}}
    aclmpi.run(config | {"privacy": {"epsilon": 5, "schema": schema}}, "r")
    encoding = json.loads(Path("r/run.json").read_text())["encoding"]
    seen, _ = encoding["reader"]["features"]
    assert (seen["date_parts"], seen["std"]) == (["trend", "season", "weekday"], 547)
    assert (encoding["target"]["lowest"], encoding["target"]["highest"]) == (-4, 4)


def albums(rows=3000):
    """Most titles occur once, and some a few times."""
    return np.array([f"Album {n}" for n in np.random.default_rng(2).integers(2 * rows, size=rows)])


def test_every_training_value_of_many_has_a_code_that_plain_models_do_not_see():
    frame = table(3000, album=albums(), tested=np.arange(3000) % 4 == 0)
    found = loaded(frame, test_column="tested")
    album = feature(found, "album")
    assert set(album.values) == set(frame.album[~frame.tested].str.lower())

    tested = frame[frame.tested].sort_values("site", kind="stable").album.str.lower()
    expected = [album.values.index(key) + 1 if key in album.values else 0 for key in tested]
    x = torch.from_numpy(found.test.x)
    assert found.encoding.prepare(x, with_codes=True)[:, -1].tolist() == expected
    assert found.encoding.prepare(x).shape[1:] == found.encoding.input_shape == (101,)
    assert len(feature(loaded(max_categories=150, ignore="tested"), "album").values) == 150


def test_identifiers_and_remarks_stay_out():
    numbers = np.random.default_rng(3).integers(400, size=3000)
    unique = [f"x{n}" for n in range(3000)]
    remarks = np.where(numbers < 150, "none", unique)
    frame = table(3000, code=unique, remark=remarks, patient_id=numbers, product_id=numbers)
    found = loaded(frame)
    assert [each.name for each in found.encoding.features] == ["product_id", "u"]
    assert [column.name for column in found.encoding.coded_columns] == ["product_id"]
    assert "Left out as identifiers or free text: code, remark." in found.notes


def test_the_features_are_the_same_on_two_ranks():
    frame = table(3000, album=albums(), seen=np.resize(moments().dt.strftime("%d/%m/%Y"), 3000))
    frame.loc[[10, 11, 12], "u"] = 99999
    found = loaded(frame)
    config = {"data": DATA, "methods": "centralized", "train": {"steps": 1}}
    execute(ACLMPI, "plan", save_config(config), "--out", "p", ranks=2)
    stored = json.loads(Path("p/run.json").read_text())
    assert stored["encoding"]["reader"] == found.encoding.reader
    assert stored["digests"] == found.digests


def test_an_export_agrees_on_dates_codes_wild_cells_and_large_numbers():
    onnxruntime = pytest.importorskip("onnxruntime")
    rng = np.random.default_rng(4)
    seen = moments() - pd.DateOffset(years=52)  # on both sides of 1970
    seen[7] = pd.NaT
    stamps = 1_700_000_000 + rng.integers(3000, size=ROWS)
    shops = [f"Shop {n}" for n in rng.integers(150, size=ROWS)]
    frame = table(seen=seen, stamp=stamps, shop=shops, y=(stamps - stamps.min()) / 100)
    frame.loc[[1, 2, 3], "u"] = 99999
    frame.to_csv("t.csv", index=False)
    aclmpi.run({"data": DATA, "methods": "centralized", "train": {"steps": 50}}, "r")
    said = execute(ACLMPI, "export", "r", "m.onnx", "--client", "a").stdout
    assert "Give stamp as float64" in said and "Give seen as float64 seconds" in said

    columns = {
        "seen": (seen - pd.Timestamp(0)).dt.total_seconds().to_numpy(),
        "stamp": stamps.astype(np.float64),
        "shop": np.array(shops, object),
        "u": frame.u.to_numpy(np.float32),
    }
    exported = onnxruntime.InferenceSession("m.onnx").run(["prediction"], columns)[0]
    np.testing.assert_allclose(exported, aclmpi.predict("r", "t.csv", "a").labels, atol=1e-3)
