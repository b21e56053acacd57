"""Text: its vocabulary, its two networks, and a table's text column."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.feature_extraction.text import CountVectorizer
from support import ACLMPI, execute, largest_difference, read_json, save_config, set_up
from torch import nn

import aclmpi
from aclmpi.config import ModelConfig
from aclmpi.data.features.vocabulary import Vocabulary, learn_vocabulary, tokenize
from aclmpi.distributed.world import World
from aclmpi.engine.trainer.optimisers import Sgd
from aclmpi.engine.trainer.stacks import ModelStack
from aclmpi.errors import InputError
from aclmpi.models import build_model
from aclmpi.models.text import BagOfWords

FILLER = [f"word{i}" for i in range(30)]


def write_notes(path="notes.csv", rows=360):
    """One word of each note decides its label, and wards 2 and 3 take it the other way."""
    rng, lines = np.random.default_rng(0), [("ward", "note", "age", "outcome")]
    for row in range(rows):
        ward, good = row % 4, int(rng.integers(2))
        note = " ".join(rng.permutation([*rng.choice(FILLER, 3), ("Poor,", "fine")[good]]))
        lines.append((ward, f"{note} once{row}", rng.integers(20, 90), good ^ (ward > 1)))
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows(lines)
    return {"data": {"path": path, "label": "outcome", "client": "ward", "text": "Note"}}


def test_tokens():
    assert tokenize("Don’t  STOP, Café's\n２x!") == ["don't", "stop", ",", "café's", "2x", "!"]
    assert tokenize("好的ok") == ["好", "的", "ok"]


def test_the_vocabulary_has_repeated_words_by_frequency_and_pads_in_front():
    found = learn_vocabulary(["b a b", "a b rare c", "c"], None, World())
    assert found == Vocabulary(["b", "a", "c"], 4)
    assert found.encode(["A new", "", "c c c c b"]).tolist() == [[0, 0, 3, 1], [0] * 4, [4] * 4]


def test_a_word_that_is_used_once_is_not_sent(monkeypatch):
    world, sent = World(), []
    monkeypatch.setattr(world, "allgather", lambda value: sent.append(value) or [value])
    learn_vocabulary(["mrs lindqvist", "mrs"], None, world)
    assert sent == [{"mrs": 2}]


def test_the_bag_of_words_is_scikit_learns():
    texts = ["aa bb aa", "cc zz", "", "bb cc aa"]
    text = Vocabulary(["aa", "bb", "cc"], 5)
    x = np.hstack([np.full((4, 1), 0.5, np.float32), text.encode(texts)])
    expected = CountVectorizer(vocabulary=text.words, binary=True).transform(texts).toarray()
    assert BagOfWords(text)(torch.from_numpy(x)).tolist() == [[0.5, *row] for row in expected]


def test_the_lstm_trains_as_plain_pytorch_does():
    text = Vocabulary([*"abcdefgh"], 25)
    template = build_model(ModelConfig(name="lstm"), (25,), 2, text=text)
    plain = nn.ModuleList(
        [
            nn.Embedding(10, 100, padding_idx=0),
            nn.LSTM(100, 100, 2, batch_first=True),
            nn.Sequential(nn.Linear(100, 128), nn.ReLU(), nn.Linear(128, 2)),
        ]
    )
    plain.load_state_dict(dict(zip(plain.state_dict(), template.parameters(), strict=True)))
    stack, optimiser = ModelStack(template, 2), torch.optim.SGD(plain.parameters(), 0.5, 0.9)
    ours, rng = Sgd([stack.parameters], 0.9), torch.Generator().manual_seed(0)
    x, y = torch.randint(10, (8, 25), generator=rng), torch.randint(2, (8,), generator=rng)
    for step in range(3):
        stack.backward(1, nn.functional.cross_entropy(stack.models[1](x.float()), y))
        ours.step([stack.gradients], 0.5, step)
        optimiser.zero_grad()
        nn.functional.cross_entropy(plain[2](plain[1](plain[0](x))[0][:, -1]), y).backward()
        optimiser.step()
    torch.testing.assert_close([*stack.models[1].parameters()], [*plain.parameters()])
    torch.testing.assert_close([*stack.models[0].parameters()], [*template.parameters()])


def test_auto_finds_the_groups_that_only_the_text_shows():
    results = aclmpi.run(write_notes(), "run")
    methods = results["methods"]
    assert methods["auto"]["groups"] == [0, 0, 1, 1]
    assert methods["auto"]["accuracy"] > 0.95 > 0.7 > methods["centralized"]["accuracy"]
    assert "Read as text: Note, with 33 words" in " ".join(results["notes"])

    Path("new.csv").write_text("age,ward,note\n50,0,FINE today\n50,0,poor\n50,3,fine\n50,3,\n")
    assert aclmpi.predict("run", "new.csv").labels[:3] == [1, 0, 0]
    Path("lacking.csv").write_text("age,ward\n50,0\n")
    with pytest.raises(InputError, match="no column 'Note'"):
        aclmpi.predict("run", "lacking.csv")
    lines = Path("notes.csv").read_text().splitlines()
    Path("ward.csv").write_text("\n".join([lines[0], *lines[4::4]]))
    assert aclmpi.join("run", "ward.csv", "annex")["models"]["auto"] == 1


def test_token_numbers_are_neither_scaled_nor_clamped():
    with set_up(write_notes(), "data.tokens=3") as setup:
        x = setup.data.inputs(setup.data.train, torch.arange(len(setup.data.train.y)))
    assert x.shape[1] == 1 + 3
    assert x[:, 1:].max() > 30
    assert torch.equal(x, torch.from_numpy(setup.data.federation.train.x))


def test_test_rows_have_no_part_in_the_vocabulary():
    rows = ["a,train,0,old old", "a,train,1,old", "a,test,0,new new", "a,test,1,new"]
    Path("t.csv").write_text("\n".join(["site,part,y,note", *rows]))
    data = {"path": "t.csv", "label": "y", "client": "site", "text": "note", "test_column": "part"}
    with set_up({"data": data}) as setup:
        assert setup.data.federation.encoding.text.words == ["old"]


def test_two_ranks_agree_on_the_vocabulary_and_the_models():
    config = write_notes() | {"train": {"steps": 20}}
    aclmpi.run(config, "one")
    execute(ACLMPI, "run", save_config(config), "--out", "two", ranks=2)
    assert read_json("one/run.json")["encoding"] == read_json("two/run.json")["encoding"]
    assert largest_difference("one", "two") < 1e-5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.text=notes"], r"no column 'notes' \(data.text\). Did you mean 'note'"),
        (["data.text=outcome"], "another key names too"),
        (["data.ignore=note"], "another key names too"),
        (["data.text=", "data.tokens=5"], "'tokens' needs 'text'"),
        (["data.text=", "model=lstm"], "lstm needs text"),
        (["data.text=", "data.ignore=age"], "name it in data.text"),
    ],
)
def test_mistakes(overrides, message):
    with pytest.raises(InputError, match=message), set_up(write_notes(), *overrides):
        pass
