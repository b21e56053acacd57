"""Data sets that differ by one protected unit, and so in size. Each unit is as odd as can be.

A case writes its files under `data`, and returns its config. `extra` is 0 for the smaller data
set, and above 0 for one with a further unit. Those differ, so that some fall on each side of the
split. A further row stands first in its file, where it moves all the others.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from outcomes import FEATURES, KEYS, sites
from PIL import Image
from support import blobs, save_client, write_clients

DATA = Path("data")
EPSILON = 20
ARRAY_SCHEMA = {"x": [-4, 6], "y": [0, 1, 2]}
TABLE_SCHEMA = dict.fromkeys(FEATURES, (-3, 3)) | {"kind": ["p", "é"], "y": [0, 400]}


@dataclass(frozen=True)
class Case:
    write: object
    extras: tuple = (1,)
    stop_at: int | None = None  # the release at which the first attempt is cut short
    edits_ledger: bool = False
    fails: bool = False


def table_rows(task):
    frame = sites(task, signs=(1, 1, -1), rows=40).drop(columns="truth")
    # Such as 1.234, which a decimal comma elsewhere in the column would make 1,234.
    frame["x0"] = [f"{value:.3f}" for value in 2 + frame["x0"].clip(-3, 3) / 4]
    return frame.assign(kind=np.resize(["p", "é"], len(frame)), patient=frame.index // 2)


def odd_line(columns, extra, **cells):
    """A row that would change how the others are read, if anything could: it has a decimal
    comma, a percentage, a category of its own, and bytes that are not UTF-8."""
    odd = {"x0": '"1,5"', "x1": "", "x2": "1e9", "x3": "5%", "kind": "sécret", "site": "s1"}
    odd |= {"y": f"{extra}e7", "died": "1", "patient": f"new{extra}"} | cells
    return ",".join(odd.get(column, str(extra)) for column in columns).encode("cp1252") + b"\n"


def save_table(path, rows, first_lines=b""):
    header, _, body = rows.to_csv(index=False, lineterminator="\n").encode().partition(b"\n")
    path.write_bytes(header + b"\n" + first_lines + body)


def save_sites(rows, first_lines):
    """A file for each site. Rank 1 hosts s1, whose file begins with `first_lines(columns)`."""
    for name, own in rows.groupby("site"):
        own = own.drop(columns="site")
        save_table(DATA / f"{name}.csv", own, first_lines(own.columns) if name == "s1" else b"")


def folder_of_tables(extra):
    rows = table_rows("regression").drop(columns="patient")
    save_sites(rows, lambda columns: odd_line(columns, extra) if extra else b"")
    data = {"path": DATA, "label": "y"}
    return {"data": data, "methods": ["auto", "aclc"], "privacy": {"schema": TABLE_SCHEMA}}


def one_table(extra):
    rows = table_rows("survival").drop(columns="patient")
    save_table(DATA / "all.csv", rows, odd_line(rows.columns, extra) if extra else b"")
    data = {"path": DATA / "all.csv", "client": "site"} | KEYS["survival"]
    return {"data": data, "privacy": {"schema": TABLE_SCHEMA}}


def subjects(extra):
    def three_visits(columns):
        return b"".join(odd_line(columns, extra, x4=str(visit)) for visit in range(3) if extra)

    save_sites(table_rows("regression"), three_visits)
    data = {"path": DATA, "label": "y", "subject": "patient"}
    return {"data": data, "privacy": {"schema": TABLE_SCHEMA}}


def schema_from_data(extra):
    """All that the manual takes as public is the same: the further row is an ordinary test row,
    but for its identifier."""
    rows = table_rows("classification").assign(y=lambda frame: frame.index % 2)
    rows = rows.assign(patient=[f"id{n}x" for n in rows.index])
    rows["part"] = np.resize(["train", "train", "train", "test", "train"], len(rows))
    first = rows[rows["site"] == "s1"].iloc[0].astype(str).to_dict()
    first |= {"patient": "id-new", "part": "test"}

    def ordinary_row(columns):
        return (",".join(first[column] for column in columns) + "\n").encode() if extra else b""

    save_sites(rows, ordinary_row)
    data = {"path": DATA, "label": "y", "test_column": "part"}
    return {"data": data, "privacy": {"schema": "from-data"}}


def a_row_without_a_label(extra):
    """An ordinary run would note its line."""
    rows = table_rows("regression").drop(columns="patient")
    save_sites(rows, lambda columns: odd_line(columns, extra, y="") if extra else b"")
    return {"data": {"path": DATA, "label": "y"}, "privacy": {"schema": TABLE_SCHEMA}}


def a_bad_cell(extra):
    """Both data sets fail, each at another line."""
    rows = table_rows("regression").drop(columns="patient").astype({"x5": object})
    rows.loc[50, "x5"] = "a secret"
    save_sites(rows, lambda columns: odd_line(columns, extra) if extra else b"")
    return {"data": {"path": DATA, "label": "y"}, "privacy": {"schema": TABLE_SCHEMA}}


def images(extra):
    for site, number in np.ndindex(2, 10):
        folder = DATA / f"s{site}" / "pq"[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("L", (9, 9), 20 * number + site).save(folder / f"{number}.png")
    if extra:
        Image.new("L", (90, 9), 255 - extra).save(DATA / f"s1/p/0 Ann Example {extra}.png")
    data = {"source": "images", "path": DATA, "image_size": 16}
    return {"data": data, "model": "lenet", "privacy": {"schema": {"y": ["p", "q"]}}}


def a_damaged_image(extra):
    """Both data sets fail, each at another file."""
    config = images(0)
    (DATA / "s1/q/z.png").write_bytes(b"no image")
    if extra:
        (DATA / "s1/p/0 Ann Example.png").write_bytes(b"no image")
    return config


def arrays(extra):
    write_clients(DATA)
    x, y = blobs(np.random.default_rng(1), 50)
    with_row = np.vstack([np.full((1, 8), 1e20, np.float32), x]), np.append(2, y)
    train, test = {0: ((x, y), (x, y)), 1: (with_row, (x, y)), 2: ((x, y), with_row)}[extra]
    save_client(DATA, "c3", train, test)
    return {
        "data": {"source": "arrays", "path": DATA},
        "methods": ["auto", "local", "centralized", "personalized", "aclmm"],
        "privacy": {"schema": ARRAY_SCHEMA},
    }


def arrays_with_trusted_ranks(extra):
    config = arrays(extra)
    config["privacy"]["trust"] = "ranks"
    return config | {"methods": ["personalized"]}


def arrays_for_auto(extra):
    return arrays(extra) | {"methods": ["auto"]}


def whole_clients(extra):
    """The further client's name sorts first, so it moves every other's number and rank."""
    write_clients(DATA)
    if extra:
        rows = np.full((300, 8), 6, np.float32), np.full(300, 2)
        save_client(DATA, "a newcomer", rows, rows)
    return {
        "data": {"source": "arrays", "path": DATA},
        "fed": {"rounds": 4},
        "privacy": {"schema": ARRAY_SCHEMA, "unit": "client"},
    }


CASES = {
    "folder of tables": Case(folder_of_tables, extras=(3, 1)),
    "one table": Case(one_table),
    "subjects": Case(subjects, extras=(1, 2)),
    "schema from data": Case(schema_from_data),
    "notes": Case(a_row_without_a_label),
    "bad cell": Case(a_bad_cell, fails=True),
    "images": Case(images, extras=(2,)),
    "damaged image": Case(a_damaged_image, fails=True),
    "arrays": Case(arrays, extras=(1, 2)),
    "trusted ranks": Case(arrays_with_trusted_ranks),
    "resume": Case(arrays_for_auto, stop_at=7),
    "edited ledger": Case(arrays_for_auto, stop_at=7, edits_ledger=True, fails=True),
    "clients": Case(whole_clients, stop_at=6),
}
