"""FEMNIST and Sent140, from files in LEAF's and Sentiment140's formats."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from support import ACLMPI, execute, largest_difference, load_federation, save_config, write_leaf

import aclmpi
from aclmpi.config import load_config
from aclmpi.distributed.world import World
from aclmpi.errors import InputError


def loaded(source, path, seed=0, **keys):
    config = load_config({"data": {"source": source, "path": str(path), **keys}})
    return load_federation(config.data, seed, World())


def decoded(federation, row):
    words = ["", "?", *federation.encoding.text.words]
    return " ".join(words[int(number)] for number in row).strip()


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_femnist_clients_are_the_writers_with_their_own_split(suffix):
    written = write_leaf("femnist/data", "femnist", users=5, suffix=suffix)
    found = loaded("femnist", "femnist")
    assert found.names == ["u0", "u1", "u2", "u3", "u4"]
    assert found.encoding.labels == list(range(62))
    for slot, name in enumerate(found.names):
        for examples, part in ((found.train, "train"), (found.test, "test")):
            x, y = examples.of(slot)
            np.testing.assert_allclose(x.reshape(len(x), -1), written[part][name]["x"])
            assert y.tolist() == written[part][name]["y"]


def test_the_seed_draws_the_users_among_those_large_enough():
    write_leaf("leaf", "sent140", users=12)  # user i has 6 + i training examples
    draws = [loaded("sent140", "leaf", seed, clients=3, min_size=12) for seed in (0, 0, 1, 2)]
    assert all(len(found.names) == 3 and found.sizes.min() >= 12 for found in draws)
    assert draws[0].names == draws[1].names
    assert len({tuple(found.names) for found in draws}) > 1
    assert "3 of the 6 users" in draws[0].notes[0]
    with pytest.raises(InputError, match=r"is 7, and sent140 has 6 users with 12 examples"):
        loaded("sent140", "leaf", clients=7, min_size=12)


def test_files_that_are_not_split_are_split_within_each_class():
    own = {"x": [f"tweet {i}" for i in range(20)], "y": [0] * 10 + [1] * 10}
    Path("all.json").write_text(json.dumps({"user_data": {"a": own, "b": own}}))
    found = loaded("sent140", "all.json", test_share=0.4)
    assert found.label_counts.tolist() == [[6, 6], [6, 6]]
    assert found.test_sizes.tolist() == [8, 8]


def test_the_original_csv_with_its_mixed_encodings():
    lines = [
        '"0","1","Mon","NO_QUERY","ann","Bad, bad ""day"" \N{REPLACEMENT CHARACTER}"'.encode(),
        b'"4","2","Mon","NO_QUERY","bob","good day caf\xe9"',
        b'"2","3","Mon","kindle","ann","neutral, and so left out"',
        b'"4","4","Mon","NO_QUERY","ann","good"',
        b'"0","5","Mon","NO_QUERY","bob","bad"',
    ]
    Path("tweets").mkdir()
    Path("tweets/training.1600000.processed.noemoticon.csv").write_bytes(b"\n".join(lines))
    Path("tweets/testdata.manual.2009.06.14.csv").write_bytes(lines[0])
    found = loaded("sent140", "tweets", test_share=0.5)
    assert found.names == ["ann", "bob"]
    assert [sorted([*found.train.of(s)[1], *found.test.of(s)[1]]) for s in (0, 1)] == [[0, 1]] * 2


def test_csv_and_json_give_the_same_clients():
    users = write_leaf("leaf", "sent140", users=4)["train"]
    rows = [
        ",".join(f'"{cell}"' for cell in (4 * y, *x[:5]))
        for own in users.values()
        for x, y in zip(own["x"], own["y"], strict=True)
    ]
    Path("tweets.csv.gz").write_bytes(gzip.compress("\r\n".join(rows).encode()))
    from_csv, from_json = loaded("sent140", "tweets.csv.gz"), loaded("sent140", "leaf/train")
    assert from_csv.digests == from_json.digests
    assert from_csv.train.x.shape[1] == 25
    assert decoded(from_csv, from_csv.train.x[0]) in {x[4] for x in users["u0"]["x"]}


def test_a_csv_as_a_spreadsheet_saves_it():
    rows = ["target;id;date;flag;user;text;", "0.0;1;d;q;ann;bad, bad;", "4.0;2;d;q;ann;not bad;"]
    Path("tweets.csv").write_text("\r\n".join(rows + rows[1:]), "utf-16")
    found = loaded("sent140", "tweets.csv", test_share=0.5)
    assert found.label_counts.tolist() == [[1, 1]]
    assert {decoded(found, row) for row in found.train.x} == {"bad ? bad", "? bad"}


def test_a_useless_list_of_sizes_is_ignored_and_tweets_without_words_are_refused():
    own = {"x": ["", "", "", ""], "y": [0, 1, 0, 1]}
    stored = {"users": ["a"], "num_samples": [float("inf")], "user_data": {"a": own}}
    Path("a.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match="No word occurs twice"):
        loaded("sent140", "a.json")


def one_user(**own):
    return json.dumps({"user_data": {"a": own}})


@pytest.mark.parametrize(
    ("source", "name", "text", "message"),
    [
        ("femnist", "a.json", '{"user_data": {"a": {"x": [[1', "truncated or damaged"),
        ("femnist", "a.json", "[]", "no 'user_data'"),
        ("femnist", "a.json", one_user(x=[[0.5] * 783], y=[0]), "not 784 numbers"),
        ("femnist", "a.json", one_user(x=[[0.5] * 784, [0.5]], y=[0, 0]), "not 784 numbers"),
        ("femnist", "a.json", one_user(x=[[255] * 784], y=[0]), "not from 0 to 1"),
        ("femnist", "a.json", one_user(x=[[0] * 784], y=[62]), "label 62.*0 to 61"),
        ("femnist", "a.csv", "0,1,2,3,4,5", "holds no .json files"),
        ("sent140", "a.json", one_user(x=["hi"], y=[0, 1]), "one label for each"),
        ("sent140", "a.json", one_user(x=["hi"]), "has no 'y'"),
        ("sent140", "a.json", one_user(x=[[0.5] * 784], y=[0]), "neither a text"),
        ("sent140", "a.json", '{"user_data": {"a": {}, "a": {}}}', "'a' twice"),
        (
            "sent140",
            "a.json",
            '{"users": ["a"], "num_samples": [2], "user_data": {"a": {"x": ["hi"], "y": [0]}}}',
            "lists 2 examples of user 'a', and holds 1",
        ),
        ("sent140", "a.csv", "0,1,d,q,ann,hi\n1,2,d,q,ann,hi", "line 2: expected polarity"),
        ("sent140", "a.csv", "n/a,1,d,q,ann,hi", "line 1: expected polarity"),
        ("sent140", "a.csv", "", "has no examples"),
        ("sent140", "a.csv", '0,1,d,q,ann,"hi\n4,2,d,q,ann,hi', "Mend the quotes"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_named_with_its_fault(source, name, text, message):
    Path(name).write_text(text)
    with pytest.raises(InputError, match=message) as raised:
        loaded(source, name)
    assert name in str(raised.value)


def test_folders_that_cannot_be_used():
    with pytest.raises(InputError, match="cannot download femnist"):
        aclmpi.run({"data": "femnist"})
    write_leaf("leaf", "sent140", users=2)
    with pytest.raises(InputError, match="test_share has no effect"):
        loaded("sent140", "leaf", test_share=0.5)
    Path("leaf/train/copy.json").write_bytes(Path("leaf/train/0.json").read_bytes())
    with pytest.raises(InputError, match="'u0' is in both"):
        loaded("sent140", "leaf")
    Path("leaf/train/copy.json").unlink()
    for path in Path("leaf/test").iterdir():
        path.write_text(path.read_text().replace(f'"u{path.stem}"', f'"v{path.stem}"'))
    with pytest.raises(InputError, match="-t sample"):
        loaded("sent140", "leaf")


@pytest.mark.parametrize(("source", "model"), [("femnist", "lenet"), ("sent140", "lstm")])
def test_predict_repeats_the_runs_scores_and_a_user_can_join(source, model):
    written = write_leaf("leaf", source, users=4)
    config = {"data": {"source": source, "path": "leaf"}, "model": model, "train": {"steps": 8}}
    results = aclmpi.run(config, "run")
    found = aclmpi.predict("run", "leaf/test/0.json", method="local")
    assert sorted(set(found.clients)) == ["u0", "u2"]
    for number in (0, 2):
        own = np.array(found.labels)[np.array(found.clients) == f"u{number}"]
        right = np.mean(own == written["test"][f"u{number}"]["y"])
        assert right == pytest.approx(results["methods"]["local"]["per_client"][number])
    Path("new.json").write_text(one_user(**written["train"]["u1"]))
    assert sum(aclmpi.join("run", "new.json", "a")["label_counts"]) == 7


def test_three_ranks_train_the_lstm_as_one_does():
    write_leaf("leaf", "sent140", users=2)  # so one rank has no client
    config = {
        "data": {"source": "sent140", "path": "leaf"},
        "model": "lstm",
        "methods": ["centralized", "auto", "fedrep", "fedhenn"],
        "train": {"steps": 5},
        "fed": {"rounds": 2, "epochs": 1, "share": 1},
    }
    aclmpi.run(config, "one")
    execute(ACLMPI, "run", save_config(config), "--out", "three", ranks=3)
    assert largest_difference("one", "three") < 1e-5


def test_the_real_samples(shared_data):
    writers = loaded("femnist", shared_data / "femnist", clients=105)
    assert (writers.sizes.sum(), writers.test_sizes.sum()) == (14_708, 1_685)
    users = loaded("sent140", shared_data / "sent140", clients=906)
    assert (users.sizes.sum(), users.test_sizes.sum()) == (1_587, 925)
    assert "the" in users.encoding.text.words[:10]
