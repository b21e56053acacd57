"""A small table of made-up patients."""

import csv
import io
from pathlib import Path

import numpy as np
from support import load_federation

from aclmpi.config import load_config
from aclmpi.distributed.world import World

HEADER = ["hospital", "age", "dose", "région", "smoker", "outcome"]
DATA = {"path": "t.csv", "label": "outcome", "client": "hospital"}


def patients(count=60, hospitals=("Nord", "Süd", "West"), contrary=(), seed=0):
    """A dose above 2 makes a patient ill; in a `contrary` hospital it is the other way round."""
    rng, rows = np.random.default_rng(seed), []
    for i in range(count):
        hospital, dose = hospitals[i % len(hospitals)], round(rng.uniform(-1, 5), 2)
        age = "" if i % 11 == 5 else str(rng.integers(20, 90))
        outcome = "ill" if (dose > 2) != (hospital in contrary) else "well"
        region, smoker = rng.choice(["Île", "Ost", "Côte d'Or"]), rng.choice(["TRUE", "FALSE"])
        rows.append([hospital, age, f"{dose:.2f}", str(region), str(smoker), outcome])
    return rows


def as_text(rows, header=HEADER, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(
        [header, *rows] if header else rows
    )
    return text.getvalue()


def save(rows, header=HEADER, path="t.csv"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(as_text(rows, header), encoding="utf-8")


def loaded(**data):
    return load_federation(load_config({"data": DATA | data}).data, 0, World())


def same_as_clean(found, rows=None):
    save(rows or patients(), path="clean.csv")
    clean = loaded(path="clean.csv")
    assert [name.casefold() for name in found.names] == ["nord", "süd", "west"]
    for part in ("train", "test"):
        for ours, theirs in zip(getattr(found, part), getattr(clean, part), strict=True):
            np.testing.assert_array_equal(ours, theirs)
