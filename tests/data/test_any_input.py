"""Seeded property tests: an input gives what its clean form gives, or one InputError."""

import csv
import gzip
import io
import random
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
import yaml
from tables import HEADER, as_text, loaded, patients, same_as_clean

from aclmpi import InputError
from aclmpi.config import load_config

ROWS = patients()
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
LITTER = [*"\0\t\n\r\"',;|%-.#&*!{}[]:=\\ \x1b\ufeff€", "1e999", "NA", "Total", "!!int ", "<<: "]


def as_someone_saves(rng):
    separator, comma = rng.choice(",;\t|"), rng.random() < 0.5
    order = rng.sample(range(len(HEADER)), len(HEADER))

    def typed(cell, column):
        if column == 2:
            cell = cell.replace(".", "," if comma else ".").replace("-", rng.choice("--−"))
        if column == 4 and rng.random() < 0.1:
            cell = {"TRUE": "yes", "FALSE": "0"}[cell]
        cell = cell or rng.choice(["", "NA", "n/a", "?", "null"])
        pad = rng.choice(["", "", " ", "\xa0"])
        return pad + rng.choice([str, str, str.upper, str.lower])(cell) + pad

    rows = [[rng.choice([str, str.upper, str.title])(HEADER[i]) for i in order]]
    for row in ROWS:
        rows += [[""] * 6] * (rng.random() < 0.03) + [[typed(row[i], i) for i in order]]
    dialect = {"delimiter": separator, "lineterminator": rng.choice(["\n", "\r\n", "\r"])}
    dialect["quoting"] = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    text = as_text([["Patients"], []] * rng.randrange(2) + rows, None, **dialect)
    encoding = rng.choice(ENCODINGS)
    return text.replace("−", "-" if encoding == "cp1252" else "−").encode(encoding)


def spoilt(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at, litter = rng.randrange(len(data) + 1), rng.choice(LITTER).encode()
        data[at : at + rng.choice([0, 0, 1, 5, 10**6])] = rng.choice([litter, rng.randbytes(1)])
    return bytes(data)


def test_a_table_saved_in_any_way_is_the_clean_one():
    for seed in range(40):
        Path("t.csv").write_bytes(as_someone_saves(random.Random(seed)))
        same_as_clean(loaded())


@pytest.mark.parametrize("suffix", [".csv", ".csv.gz", ".xlsx", ".ods", ".parquet"])
def test_a_spoilt_table_is_read_or_refused(suffix):
    frame, file, refused = pd.DataFrame(ROWS, columns=HEADER), io.BytesIO(), 0
    if suffix == ".parquet":
        frame.to_parquet(file)
    elif "csv" in suffix:
        file.write((gzip.compress if "gz" in suffix else bytes)(as_text(ROWS).encode()))
    else:
        frame.to_excel(file, index=False, engine="odf" if suffix == ".ods" else "openpyxl")
    for seed in range(120):
        Path(f"t{suffix}").write_bytes(spoilt(file.getvalue(), random.Random(seed)))
        try:
            found = loaded(path=f"t{suffix}")
        except InputError:
            refused += 1
        else:
            assert 0 < found.sizes.sum() < len(ROWS)
            if suffix in (".csv.gz", ".xlsx", ".ods"):  # which have checksums
                same_as_clean(found)
    assert refused > 20


CONFIG = {
    "seed": 3,
    "data": {"path": "données.csv", "label": "y", "client": "site", "ignore": ["a", "b"]},
    "methods": ["local", "aclmm"],
    "plan": {"divergence": "label-js", "aclc": {"gamma": 2.5}},
    "train": {"lr": 0.001, "weight_decay": "auto", "label_prior": True},
}


def as_someone_types(tree, rng):
    forms = {
        0.001: ["1e-3", "0,001", ".001"],
        True: ["yes", "True", "on"],
        "label-js": ["Label_JS"],
    }
    typed = {}
    for key, value in rng.sample(list(tree.items()), len(tree)):
        if isinstance(value, dict):
            value = as_someone_types(value, rng)
        else:
            other = [", ".join(value)] if isinstance(value, list) else forms.get(value, [])
            value = rng.choice([value, *other])
        typed[rng.choice([key, key.upper(), key.title(), key.replace("_", "-")])] = value
    return typed


def test_a_config_typed_in_any_way_is_the_clean_one():
    for seed in range(200):
        rng = random.Random(seed)
        style = {"default_flow_style": rng.random() < 0.3, "indent": rng.choice([2, 4])}
        text = yaml.safe_dump(as_someone_types(CONFIG, rng), allow_unicode=True, width=999, **style)
        text = text.replace("    ", rng.choice(["    ", "\t"]))
        text = text.replace("\n", rng.choice(["\n", " \r\n", "  # why\n\n"]))
        Path("c.yaml").write_bytes(text.encode(rng.choice(ENCODINGS)))
        assert load_config("c.yaml") == load_config(CONFIG)


def test_a_spoilt_config_is_read_or_refused():
    text, read = yaml.safe_dump(CONFIG).encode(), 0
    for seed in range(1500):
        rng = random.Random(seed)
        Path("c.yaml").write_bytes(spoilt(text, rng) if seed % 3 else text)
        override = spoilt(b"train.steps=5", rng).decode(errors="replace")
        with suppress(InputError):
            config = load_config("c.yaml", [] if seed % 3 else [override])
            assert load_config(config.as_dict()) == config
            read += 1
    assert 30 < read < 1000
