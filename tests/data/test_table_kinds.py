"""Workbooks, Parquet layouts, encodings and spellings that are easy to misread."""

import gzip
import os
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from support import ACLMPI, execute, save_config
from tables import DATA, HEADER, as_text, loaded, patients, same_as_clean, save

import aclmpi
from aclmpi import InputError
from aclmpi.data.table import limits

ROWS = patients()
QUICK = {"methods": "centralized", "train": {"steps": 30}}


def workbook(rows, *merged):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    return book


def trained(**data):
    aclmpi.run({"data": DATA | data} | QUICK, "r")


def chances(path):
    return aclmpi.predict("r", path, "Nord").probabilities


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("gb18030", ["医院", "年龄", "结果", "北京", "上海", "患病", "健康"]),
        ("cp932", ["病院", "年齢", "結果", "東京", "おおさか", "陽性", "陰性"]),
        ("cp1251", ["больница", "возраст", "исход", "Москва", "Пермь", "болен", "здоров"]),
        ("cp1252", ["hôpital", "âge", "résultat", "Besançon", "Köln", "décédé", "guéri"]),
        ("utf-32", ["病院", "âge", "исход", "Köln", "東京", "болен", "guéri"]),
        ("utf-8", ["病院", "âge", "исход", "Köln", "東京", "болен", "guéri"]),
    ],
)
def test_a_table_in_the_code_page_that_excel_saves(encoding, words):
    rows = [[words[3 + i % 2], 20 + i * 7 % 50, words[5 + i % 3 % 2]] for i in range(24)]
    Path("t.csv").write_bytes(as_text(rows, words[:3]).encode(encoding))
    found = loaded(client=words[0], label=words[2])
    assert {*found.names, *found.encoding.labels} == set(words[3:])
    assert (f"read as {encoding}" in found.notes[0]) == ("utf" not in encoding)


@pytest.mark.parametrize("suffix", [".xlsx", ".ods"])
def test_every_row_of_a_merged_range_has_its_value(suffix):
    rows = sorted(ROWS, key=lambda row: (row[0], row[3]))
    frame = pd.DataFrame(rows, columns=HEADER).set_index(["hospital", "région", "smoker"])
    frame.to_excel(f"t{suffix}", merge_cells=True)
    assert pd.read_excel(f"t{suffix}")["hospital"].isna().sum() == 57
    same_as_clean(loaded(path=f"t{suffix}"), rows)


def test_sideways_only_values_are_spread():
    rows = [["Report"], ["hospital", "a", "b", "outcome"]]
    rows += [["x", i % 3, i % 3 if i else None, "pq"[i % 2]] for i in range(8)] + [["A remark"]]
    workbook(rows, "A1:D1", "B3:C3", "A11:D11").save("t.xlsx")
    found = loaded(path="t.xlsx")
    assert found.names == ["x"] and found.train.x.shape == (6, 2)
    assert (found.train.x[:, 0] == found.train.x[:, 1]).all()


def test_a_stray_cell_is_named_if_far_and_left_out_if_near():
    book = workbook([HEADER, *ROWS])
    book.active["K200"] = "x"
    book.save("t.xlsx")
    same_as_clean(loaded(path="t.xlsx"))
    book.create_sheet("notes")["XFD1048576"] = "x"
    book.save("t.xlsx")
    same_as_clean(loaded(path="t.xlsx", sheet="Sheet"))
    with pytest.raises(InputError, match=r"sheet 'notes'.*cell XFD1048576"):
        loaded(path="t.xlsx")


def with_dose(rows, form):
    return [[*row[:2], form(round((float(row[2]) + 1) / 8, 3)), *row[3:]] for row in rows]


def in_percent(share):
    return f"{100 * share:.1f}%"


@pytest.mark.parametrize("training", ["t.xlsx", "t.csv"])
def test_a_percentage_is_one_number_in_a_workbook_and_in_text(training):
    workbook([HEADER, *with_dose(ROWS, float)]).save("t.xlsx")
    save(with_dose(ROWS, in_percent))
    trained(path=training)
    np.testing.assert_allclose(chances("t.xlsx"), chances("t.csv"), atol=1e-5)


def by_site(change):
    for name in ("Nord", "Süd", "West"):
        rows = [row for row in ROWS if row[0] == name]
        save([row[1:] for row in change(name, rows)], HEADER[1:], f"d/{name}.csv")
    return loaded(path="d", client=None)


def test_sites_may_differ_in_how_they_write_a_percentage():
    mixed = by_site(lambda name, rows: with_dose(rows, in_percent if name == "Süd" else str))
    plain = by_site(lambda _, rows: with_dose(rows, str))
    np.testing.assert_allclose(mixed.train.x, plain.train.x, atol=1e-5)


def test_sites_may_differ_in_how_they_write_yes():
    spelt = {"Nord": ("false", "true"), "Süd": ("0", "1"), "West": ("No", "Yes")}

    def answers(rows, words):
        return [[*r[:4], words[r[4] == "TRUE"], words[r[5] == "ill"]] for r in rows]

    mixed = by_site(lambda name, rows: answers(rows, spelt[name]))
    plain = by_site(lambda _, rows: answers(rows, spelt["Nord"]))
    assert mixed.encoding.labels == ["false", "true"]
    np.testing.assert_array_equal(mixed.train.x, plain.train.x)
    np.testing.assert_array_equal(mixed.train.y, plain.train.y)


def test_letters_that_only_look_like_answers_stay_apart():
    save([[*row[:5], "NFT"[i % 3]] for i, row in enumerate(ROWS)])
    assert loaded().encoding.labels == ["F", "N", "T"]


@pytest.mark.parametrize("words", [("FALSE", "TRUE"), ("0", "1")])
def test_new_rows_may_spell_yes_otherwise(words):
    for path, (no, yes) in (("t.csv", words), ("new.csv", ("no", "yes"))):
        save([[*r[:4], yes if r[4] == "TRUE" else no, r[5]] for r in ROWS], path=path)
    trained()
    np.testing.assert_array_equal(chances("new.csv"), chances("t.csv"))


def test_every_new_row_is_predicted_with_the_decimal_mark_of_training():
    header = ["région", *HEADER[:3], *HEADER[4:]]
    rows = [[r[3], *r[:2], r[2].replace(".", ","), *r[4:]] for r in ROWS]
    Path("t.csv").write_text(as_text(rows, header, delimiter=";"))
    trained()
    for path, dose in (("a.csv", "1,750"), ("b.csv", "1.75")):
        new = [["Ost", "Nord", 50, dose, "TRUE"], ["average", "Nord", 50, dose, ""]]
        Path(path).write_text(as_text(new, header[:5], delimiter=";"))
    assert len(chances("a.csv")) == 2
    np.testing.assert_array_equal(chances("a.csv"), chances("b.csv"))


@pytest.mark.parametrize("layout", ["partitions", "parts", "a folder a client"])
def test_a_parquet_folder_with_a_column_that_is_never_examined(layout):
    rows = sorted(ROWS, key=lambda row: row[0])
    frame = pd.DataFrame(rows, columns=HEADER).assign(tags=[["x", "y"]] * len(rows))
    data = {"path": "d"}
    if layout == "partitions":
        frame.to_parquet("d", partition_cols=["hospital"])
    for i, (name, own) in enumerate(frame.groupby("hospital") if layout != "partitions" else ()):
        folder = Path("d" if layout == "parts" else f"d/{name}.parquet")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "_SUCCESS").touch()
        if layout != "parts":
            own, data["client"] = own.drop(columns="hospital"), None
        own.to_parquet(folder / f"part-{9 + i}.snappy.parquet", index=False)
    same_as_clean(loaded(**data, ignore="tags"), rows)
    with pytest.raises(InputError, match=r"'tags' holds list.*data\.ignore"):
        loaded(**data)


@pytest.mark.parametrize(
    ("line", "count", "message"),
    [(b"1," * 2**19, 40, "a line of over"), (b"1," * 2**16 + b"\n", 99, "over 5,000 columns")],
    ids=["long", "wide"],
)
def test_an_endless_line_is_refused(line, count, message):
    Path("t.csv.gz").write_bytes(gzip.compress(line * count, 1))
    with pytest.raises(InputError, match=message):
        loaded(path="t.csv.gz")


def test_parquet_that_unpacks_to_too_much_is_refused(monkeypatch):
    pd.DataFrame({"hospital": ["x" * 1000] * 5000, "outcome": 1}).to_parquet("t.parquet")
    monkeypatch.setattr(limits, "MAX_BYTES", 10 * os.path.getsize("t.parquet"))
    with pytest.raises(InputError, match=r"has over .* bytes"):
        loaded(path="t.parquet")


def test_a_category_that_occurs_once_is_not_stored():
    save([[*ROWS[0][:3], "Secret", *ROWS[0][4:]], *ROWS[1:]])
    assert "secret" not in str(loaded(test_share=0.01 + 1 / 20).record()).lower()
    assert "secret" in str(loaded(test_share=0.01 + 1 / 20, min_count=1).record()).lower()


def test_a_bad_cell_is_quoted_once_and_only_by_the_rank_that_read_it():
    by_site(lambda _, rows: rows)
    save([r[1:] for r in ROWS[:5]] + [[30, "secret", *ROWS[0][3:]]], HEADER[1:], "d/West.csv")
    config = save_config({"data": {"path": "d", "label": "outcome"}})
    Path("each.py").write_text(
        "import aclmpi, os, sys\nfrom aclmpi.app.cli import main\n"
        "try:\n    aclmpi.run(sys.argv[1])\nexcept aclmpi.InputError as error:\n"
        "    open(f'heard-{os.getpid()}', 'w').write(str(error))\n"
        "sys.exit(main(['run', sys.argv[1]]))"
    )
    done = execute(Path(ACLMPI).with_name("python"), "each.py", config, ranks=2, code=2)
    assert (
        done.stderr.count("aclmpi:") == done.stderr.count("line 7: column 'dose' has 'secret'") == 1
    )
    assert sorted("secret" in path.read_text() for path in Path().glob("heard-*")) == [False, True]
