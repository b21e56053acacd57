"""The quick ways to read a large table give what the plain ways do, errors and notes included."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import TESTS, execute
from tables import DATA

from aclmpi import InputError
from aclmpi.config import load_config
from aclmpi.data.table import delimited
from aclmpi.data.table.files import read_sheet

ODD_CELLS = ["", " ", " x ", '"a{0}b"', '"a""b"', 'a"b', '"a"b', '""', "é", "NA", "\u2003"]
IRREGULAR_CELLS = [' "a{0}b"', ' "a"', '"two\nlines"', '"never closed', "a{0}b", "x" * 140_000]


def messy_file(rng):
    """Text with odd cells and lines below the 50 among which the header is looked for."""
    separator = str(rng.choice(list(",;\t|")))
    header = ["hospital", "dose", "outcome"]
    rows = [[f"h{i % 3}", str(i), "ab"[i % 2]] for i in range(80)]
    cells = ODD_CELLS + IRREGULAR_CELLS * (rng.random() < 0.4)
    for _ in range(rng.integers(6)):
        row = rng.choice([rng.integers(55, 80), 79])
        rows[row][rng.integers(3)] = cells[rng.integers(len(cells))].format(separator)
    odd_lines = [[], ["", "", ""], [" ", "", " "], header, ["a remark"], ["h1", "2", "a", ""]]
    for _ in range(rng.integers(3)):
        rows.insert(rng.integers(48, 81), odd_lines[rng.integers(len(odd_lines))])
    line_end = str(rng.choice(["\n", "\r\n", "\r"]))
    text = line_end.join(separator.join(row) for row in [header, *rows])
    return text + line_end * rng.integers(3)


def sheet_or_error():
    config = load_config({"data": DATA}).data
    try:
        sheet = read_sheet(Path("t.csv"), config, expected=config.roles, is_wanted=lambda key: True)
    except InputError as error:
        return str(error)
    columns = {key: cells.to_pylist() for key, cells in sheet.columns.items()}
    return columns, sheet.lines.tolist(), sheet.notes


def test_lines_read_at_once_are_those_read_one_by_one(monkeypatch):
    rng = np.random.default_rng(0)
    real = delimited.read_regular_lines
    was_regular = []

    def watched(*arguments, **keywords):
        block = real(*arguments, **keywords)
        was_regular.append(block is not None)
        return block

    for _ in range(300):
        Path("t.csv").write_bytes(messy_file(rng).encode())
        monkeypatch.setattr(delimited, "read_regular_lines", watched)
        at_once = sheet_or_error()
        monkeypatch.setattr(delimited, "read_regular_lines", lambda *_, **__: None)
        assert at_once == sheet_or_error()
    assert 0.3 < np.mean(was_regular) < 0.8


def by_client(first, others):
    """A column in which client a has the `first` cells, and the clients b and c the `others`."""
    return [(first if i % 3 == 0 else others)[i // 3 % 4] for i in range(120)]


POINTS = ["1.5", "2.25", "3.5", "0.75"]
THOUSANDS = ["1.234", "2.345", "3.456", "4.567"]
DAYS_FIRST = ["31/01/2024", "15/02/2024", "20/03/2024", "25/04/2024"]
EITHER_FIRST = ["01/02/2024", "03/04/2024", "05/06/2024", "07/08/2024"]
ISO = ["2024-01-31", "2024-02-15", "2024-03-20", "2024-04-25"]
COLUMNS = {
    "plain": by_client(POINTS, POINTS),
    "proved-elsewhere": by_client(POINTS, THOUSANDS),
    "thousands-proved-elsewhere": by_client(["1,5", "2,25", "3,5", "0,75"], THOUSANDS),
    "never-proved": by_client(THOUSANDS, THOUSANDS),
    "two-marks": by_client(POINTS, ["1,5", "2,5", "3,5", "4,5"]),
    "wide-comma": by_client(POINTS, ["1，5", "2", "3", "4"]),
    "words": [f"{i}.5" if i not in (7, 9) else "oops" for i in range(120)],
    "percent": by_client(["10%", "20%", "30%", "45%"], ["0.1", "0.2", "0.3", "0.45"]),
    "wild": [f"{i % 7}.5" if i not in (7, 9) else "99999999" for i in range(120)],
    "codes": by_client(["250.0", "V1", "V2", "V3"], ["250.00", "V1", "V2", "V3"]),
    "dates": by_client(ISO, ISO),
    "order-proved-elsewhere": by_client(DAYS_FIRST, EITHER_FIRST),
    "two-orders": by_client(DAYS_FIRST, ["01/31/2024", *EITHER_FIRST[1:]]),
    "no-order": by_client(EITHER_FIRST, EITHER_FIRST),
    "no-dates": [ISO[i % 4] if i not in (7, 9) else "2024-13-45" for i in range(120)],
}


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_that_parse_their_shares_get_what_one_gets_of_the_whole(ranks):
    rng = np.random.default_rng(0)
    common = {"hospital": list("abc") * 40, "outcome": rng.choice(["p", "q"], 120)}
    common |= {"age": rng.integers(20, 90, 120), "patient": rng.integers(40, size=120)}
    for name, cells in COLUMNS.items():
        pd.DataFrame(common | {"x": cells}).to_csv(f"{name}.csv", sep=";", index=False)
    pd.DataFrame(common | {"hospital": np.arange(120) // 2}).to_csv("tiny.csv", index=False)

    done = execute(sys.executable, TESTS / "on_ranks.py", "tables_in_shares", ranks=ranks)
    refused = {line.split()[1] for line in done.stdout.splitlines() if line.startswith("refused")}
    assert refused == {"never-proved", "two-marks", "wide-comma", "words", "two-orders", "no-order"}
