"""Loading a table under privacy and under disclosure: what is sent, and what one row can change."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from tables import DATA, HEADER, as_text, patients, save

from aclmpi import InputError
from aclmpi.config import load_config
from aclmpi.data.clients import LoadedClients
from aclmpi.data.loading import load_clients
from aclmpi.data.partitioning import secret_split
from aclmpi.data.schema import Schema
from aclmpi.data.table.column_kinds import ColumnKind
from aclmpi.data.table.guarded import FileVerdict, combine_verdicts
from aclmpi.distributed.aggregator import Content
from aclmpi.distributed.guarding import GuardingAggregator
from aclmpi.distributed.world import World

SCHEMA = {
    "age": ["0", "100"],
    "dose": ["-10", "10"],
    "région": ["Île", "Ost"],
    "smoker": ["true", "false"],
    "outcome": ["ill", "well"],
}
# With three decimals, as in 4.123, a dose could also be a number of thousands.
ROWS = [[*row[:2], row[2] + "3", *row[3:]] for row in patients(120)]


class Recorder(GuardingAggregator):
    def __init__(self, world, permitted, min_count):
        super().__init__(world, permitted, min_count=min_count)
        self.sent = []

    def release(self, label, value):
        self.sent.append(f"{label.name}: {value!r}")
        return super().release(label, value)


@dataclass
class Loading:
    loaded: LoadedClients
    sent: list[str]

    def shared(self):
        """All that other ranks or the run folder get to know."""
        loaded = self.loaded
        return [self.sent, loaded.names, loaded.labels, loaded.reader, loaded.notes, loaded.tested]

    def examples(self):
        """Every example as the model gets it, with its client and its side."""
        found = Counter()
        for name, client in zip(self.loaded.names, self.loaded.clients, strict=True):
            sides = {
                "train": (client.x_train, client.y_train),
                "test": (client.x_test, client.y_test),
            }
            for side, (x, y) in sides.items():
                found.update((name, side, *row) for row in np.column_stack([x, y]).tolist())
        return found

    def feature(self, name):
        return next((f for f in self.loaded.reader["features"] if f["name"] == name), None)


def load(permitted, data, *, min_count=1, **options):
    world = World()
    world.aggregator = Recorder(world, permitted, min_count)
    config = load_config({"data": DATA | data}).data
    return Loading(load_clients(config, 0, world, **options), world.aggregator.sent)


def private(schema=SCHEMA, **data):
    return load({Content.PUBLIC}, data, schema=Schema(schema), private=True)


def from_data(**data):
    return load({Content.PUBLIC, Content.SCHEMA}, data, private=True)


def disclosed(**data):
    return load(set(Content) - {Content.PER_ROW}, data, min_count=5)


@pytest.fixture(autouse=True)
def fixed_secret(monkeypatch):
    monkeypatch.setattr(secret_split, "read_secret", lambda: bytes(32))


def with_column(name, values, rows=ROWS):
    return [[*row, value] for row, value in zip(rows, values, strict=True)], [*HEADER, name]


ADDED_LINES = {
    "an ordinary row": (b"Nord,50,1.5,Ost,TRUE,ill", 1),
    "a copy": (as_text(ROWS[:1], None).strip().encode(), 1),
    "a decimal comma": (b'Nord,50,"1,5",Ost,TRUE,ill', 1),
    "a percentage": (b"Nord,50,15%,Ost,TRUE,ill", 1),
    "another encoding": ("Nord,50,1.5,Île,TRUE,ill".encode("cp1252"), 1),
    "many semicolons": (b"Nord,50,1.5,a;hospital;outcome;b;c;d;e;f,TRUE,ill", 1),
    "other spellings": (b"nord,,1.5,a secret,yes,ILL", 1),
    "no label": (b"Nord,50,1.5,Ost,TRUE,", 0),
    "totals": (b"Total,5000,150,,,120", 0),
    "a remark": (b"checked by a secret", 0),
}


@pytest.mark.parametrize("how", ADDED_LINES)
def test_a_row_that_is_added_anywhere_changes_nothing_else(how):
    line, new_examples = ADDED_LINES[how]
    lines = [*as_text(ROWS).encode().splitlines(), b"Sum,1,1,,,1"]
    Path("t.csv").write_bytes(b"\n".join(lines))
    before = private()
    assert before.examples().total() == 120
    for place in (1, 60, len(lines)):
        Path("t.csv").write_bytes(b"\n".join([*lines[:place], line, *lines[place:]]))
        after = private()
        assert after.shared() == before.shared()
        assert not before.examples() - after.examples()
        assert after.examples().total() == 120 + new_examples


def test_the_split_follows_the_secret_and_not_the_order(monkeypatch):
    save(ROWS + ROWS[:1] * 40)
    first = private()
    sides = Counter(side for _, side, *_ in first.examples().elements())
    assert 25 <= sides["test"] <= 55
    assert sorted(first.examples().values())[-2] > 1  # the copies fall on both sides
    save(ROWS[:1] * 40 + ROWS[::-1])
    assert private().examples() == first.examples()
    monkeypatch.setattr(secret_split, "read_secret", lambda: b"x" * 32)
    other = private()
    assert other.examples() != first.examples()
    assert other.loaded.split_fingerprint != first.loaded.split_fingerprint


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet", ".tsv"])
def test_other_kinds_of_file_give_the_same_private_examples(suffix):
    save(ROWS)
    frame = pd.DataFrame(ROWS, columns=HEADER)
    if suffix == ".xlsx":
        frame.to_excel("t.xlsx", index=False, startrow=2)
    elif suffix == ".parquet":
        frame.to_parquet("t.parquet")
    else:
        Path("t.tsv").write_text("Patients, 2024\n" + as_text(ROWS, delimiter="\t"), "utf-16")
    assert private(path=f"t{suffix}").examples() == private().examples()


def test_each_cell_has_its_own_decimal_mark_and_an_unclear_one_is_refused():
    header, schema = ["hospital", "x", "outcome"], {"x": ["-1", "1"], "outcome": ["p", "q"]}
    rows = [["a", value, "p"] for value in ("4.123", "1,5", "1.234,5", "1,234.5", "7")]
    save(rows, header)
    values = sorted(x for _, _, x, *_ in private(schema).examples().elements())
    assert values == pytest.approx([1.5, 4.123, 7, 1234.5, 1234.5])
    save([*rows, ["a", "1,234", "q"]], header)
    with pytest.raises(InputError, match=r"line 7.*data\.decimal"):
        private(schema)


def test_a_stray_quotation_mark_cannot_swallow_the_next_row():
    Path("t.csv").write_text(as_text(ROWS) + 'Nord,50,1,"Ost,TRUE,ill\nNord,50,1,"Ost",TRUE,ill\n')
    with pytest.raises(InputError, match="Mend the quotes"):
        private()


def test_total_is_a_category_where_the_schema_lists_it():
    rows = [["total" if i % 2 else "partial", "a", "pq"[i % 2]] for i in range(10)]
    save(rows, ["knee", "hospital", "outcome"])
    loading = private({"knee": ["partial", "total"], "outcome": ["p", "q"]})
    assert loading.examples().total() == 10


def test_clients_are_spelt_as_expected_and_notes_stay_local():
    save([["NORD", *ROWS[0][1:]], ["Nord", *ROWS[0][1:-1], ""], *ROWS])
    loading = private(expect=["nord", "Süd", "West"])
    assert loading.loaded.names == ["nord", "Süd", "West"] and loading.loaded.notes == []
    local = " ".join(loading.loaded.local_notes)
    assert "Nord = NORD" in local and "want of a label: line 3" in local


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_client_may_lose_its_last_row(suffix):
    def write(name, rows):
        frame = pd.DataFrame(rows, columns=HEADER, dtype=str).drop(columns="hospital")
        (frame.to_csv if suffix == ".csv" else frame.to_parquet)(f"d/{name}{suffix}", index=False)

    Path("d").mkdir()
    write("a", ROWS[:1])
    write("b", ROWS[1:])
    before = private(path="d", client=None)
    write("a", [])
    after = private(path="d", client=None)
    assert after.shared() == before.shared()
    assert (before.examples() - after.examples()).total() == 1 and after.examples().total() == 119


def test_a_subject_has_one_side_and_shares_that_sum_to_one():
    rows, header = with_column("patient", [f"p{i // 5}" for i in range(120)])
    save(rows, header)
    before = private(subject="patient")
    clients = before.loaded.clients
    training = set(np.concatenate([client.split_keys for client in clients]))
    test = set(np.concatenate([client.test_split_keys for client in clients]))
    assert training and test and len(training) + len(test) == 24
    assert sum(c.shares.sum() + c.test_shares.sum() for c in clients) == pytest.approx(24)

    save(rows[5:], header)
    after = private(subject="patient")
    assert after.shared() == before.shared()
    assert (before.examples() - after.examples()).total() == 5


@pytest.mark.parametrize("guarded", [private, disclosed])
def test_a_subject_on_both_sides_is_refused_without_sending_hashes(guarded):
    rows = [[*row, f"p{i // 2}", "test" if i < 30 else "train"] for i, row in enumerate(ROWS)]
    save(rows, [*HEADER, "patient", "part"])
    assert guarded(subject="patient", test_column="part").loaded.split_fingerprint is None
    rows[30][-1] = "test"
    save(rows, [*HEADER, "patient", "part"])
    with pytest.raises(InputError, match=r"line 33.*a test row has it too"):
        guarded(subject="patient", test_column="part")


def test_from_data_sends_no_count_and_nothing_of_an_identifier():
    rows, header = with_column("record id", [f"secret{i}" for i in range(3000)], patients(3000))
    save(rows, header)
    before = from_data()
    assert before.feature("record id") is None and "secret" not in str(before.shared())
    assert before.feature("région")["categories"] == ["côte d'or", "ost", "île"]
    assert before.feature("age")["flagged"] and not before.feature("dose")["flagged"]
    assert before.feature("dose")["mean"] == pytest.approx(2, abs=0.15)

    save([*rows, ["Nord", "55", "", "a secret", "yes", "ILL", "secret"]], header)
    after = from_data()
    assert after.shared() == before.shared()
    assert (after.examples() - before.examples()).total() == 1


def test_from_data_keeps_the_values_of_a_label_that_is_a_measurement():
    save([[*row[:-1], f"{i}.125"] for i, row in enumerate(ROWS)])
    loading = from_data()
    assert not loading.loaded.task.has_classes and ".125" not in str(loading.sent)


def test_under_disclosure_a_client_names_only_what_it_has_often():
    # Each client has "scarce" 4 times, and only Nord has "local", 10 times.
    kinds = [
        "scarce" if i < 12 else "local" if i % 3 == 0 and i < 42 else "usual" for i in range(120)
    ]
    rows, header = with_column("kind", kinds)
    rows[50][HEADER.index("outcome")] = ""
    save(rows, header)
    loading = disclosed()
    assert loading.feature("kind")["categories"] == ["local", "usual"]
    assert "scarce" not in str(loading.shared()) and loading.loaded.tested == []
    assert not re.search(r"\d", " ".join(loading.loaded.notes))
    assert "line 52" in loading.loaded.local_notes[0]


def test_under_disclosure_a_class_that_no_client_may_name_is_refused():
    save(ROWS + [[*row[:-1], "dead"] for row in ROWS[:12]])
    with pytest.raises(InputError, match=r"line 122.*no client has 5 times"):
        disclosed()


def test_under_disclosure_the_split_and_the_scales_are_those_of_a_plain_run():
    # West has one subject only, which must be kept for training.
    subjects = ["p7" if row[0] == "West" else f"p{i // 6}" for i, row in enumerate(ROWS)]
    save(*with_column("patient", subjects))
    plain = load(set(Content), {"subject": "patient", "test_share": 0.6})
    guarded = disclosed(subject="patient", test_share=0.6)
    assert guarded.feature("dose") == plain.feature("dose")
    for ours, theirs in zip(guarded.loaded.clients, plain.loaded.clients, strict=True):
        np.testing.assert_array_equal(ours.split_keys, theirs.split_keys)
    assert guarded.loaded.clients[2].split_keys.min() >= 1


def test_under_disclosure_no_mean_stands_for_a_few_rows():
    save(*with_column("rare test", ["77.5%"] * 3 + [""] * 117))
    assert "77.5" not in str(disclosed().shared())


@pytest.mark.parametrize(
    ("verdicts", "kind"),
    [
        ([("EMPTY", False)] * 2, "EMPTY"),
        ([("EMPTY", False), ("DATES", False)], "DATES"),
        ([("FREE_TEXT", False), ("CATEGORIES", False)], "FREE_TEXT"),
        ([("FREE_TEXT", False), *[("CATEGORIES", False)] * 2], "CATEGORIES"),
        ([("IDENTIFIERS", False), *[("NUMBERS", False)] * 2], "NUMBERS"),
        ([("NUMBERS_AND_WORDS", False), ("NUMBERS", False)], "NUMBERS_AND_WORDS"),
        ([("NUMBERS_AND_WORDS", False), ("NUMBERS", True)], "NUMBERS"),
    ],
)
def test_files_that_disagree_about_a_column(verdicts, kind):
    verdicts = [FileVerdict(ColumnKind[name], many) for name, many in verdicts]
    assert combine_verdicts(verdicts) is combine_verdicts(verdicts[::-1]) is ColumnKind[kind]
