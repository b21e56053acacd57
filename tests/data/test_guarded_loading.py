"""What images, arrays and LEAF send and keep under privacy and under disclosure."""

import json
import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import load_federation, save_client, write_leaf

from aclmpi import InputError
from aclmpi.config import load_config
from aclmpi.data.clients import Client
from aclmpi.data.features.extraction import find_pixel_levels
from aclmpi.data.features.vocabulary import Vocabulary, learn_client_vocabulary
from aclmpi.data.loading import load_clients
from aclmpi.data.partitioning import secret_split
from aclmpi.data.schema import Schema
from aclmpi.data.sources.reading import decode_without_guessing
from aclmpi.distributed.aggregator import Content
from aclmpi.distributed.guarding import GuardingAggregator
from aclmpi.distributed.sealed import SealedWorld
from aclmpi.distributed.world import World
from aclmpi.errors import LocalError

IMAGES = {"source": "images", "path": "scans", "image_size": 8}
ARRAYS = {"source": "arrays", "path": "clients"}


class RecordingAggregator(GuardingAggregator):
    """Keeps the bytes of every value that it lets out."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.sent = []

    def release(self, label, value):
        self.sent.append(pickle.dumps(value))
        return super().release(label, value)


@pytest.fixture(autouse=True)
def _known_secret(monkeypatch):
    monkeypatch.setattr(secret_split, "read_secret", lambda: bytes(32))


def sealed_world(permitted, min_count=1):
    world = World()
    world.aggregator = RecordingAggregator(world, permitted, min_count=min_count)
    return SealedWorld(world)


def disclosure_world():
    return sealed_world(set(Content) - {Content.PER_ROW}, min_count=5)


def load_private(data, schema=None):
    """Return the loaded clients, and all that another rank or the run folder could see."""
    world = sealed_world({Content.PUBLIC} if schema else {Content.PUBLIC, Content.SCHEMA})
    config = load_config({"data": data}).data
    loaded = load_clients(config, 0, world, schema=schema and Schema(schema), private=True)
    seen = (world.aggregator.sent, loaded.names, loaded.notes, loaded.reader, loaded.tested)
    return loaded, seen


def load_with_disclosure(data):
    world = disclosure_world()
    return load_federation(load_config({"data": data}).data, 0, world), world.aggregator.sent


def rows_by_side(loaded):
    rows = Counter()
    for name, client in zip(loaded.names, loaded.clients, strict=True):
        sides = {"train": (client.x_train, client.y_train), "test": (client.x_test, client.y_test)}
        for side, (x, y) in sides.items():
            rows.update((name, side, a.tobytes(), int(b)) for a, b in zip(x, y, strict=True))
    return rows


def assert_neighbours(before, after):
    """Assert that just one row was added, that no other changed, and that nothing shows it."""
    (smaller, seen_before), (larger, seen_after) = before, after
    assert seen_before == seen_after
    assert rows_by_side(smaller) < rows_by_side(larger)
    assert rows_by_side(larger).total() == rows_by_side(smaller).total() + 1


def write_images(folder, levels):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, level in enumerate(levels):
        Image.new("L", (8, 8), level).save(Path(folder, f"{number:03}.png"))


@pytest.mark.parametrize("schema", [{"y": ["cat", "dog"]}, None])
def test_an_image_that_renumbers_the_others_moves_none_across_the_split(schema):
    write_images("scans/a/cat", [*range(40), 7, 7])
    write_images("scans/a/dog", range(100, 140))
    Path("scans/b/cat").mkdir(parents=True)
    before = load_private(IMAGES, schema)
    write_images("scans/a/cat", [7, *range(40), 7, 7])
    Path("scans/a/cat/mrs-lindqvist.txt").touch()
    after = load_private(IMAGES, schema)
    assert_neighbours(before, after)

    loaded, _ = after
    assert 10 <= len(loaded.clients[0].y_test) <= 32
    assert loaded.split_fingerprint
    assert "mrs-lindqvist" in loaded.local_notes[0] and "examples of b" in loaded.local_notes[1]


@pytest.mark.parametrize("layout", ["a/{side}/{name}", "{side}/a/{name}", "a/{name}/{side}"])
def test_the_first_test_image_does_not_turn_validation_images_into_training_images(layout):
    for name in ("cat", "dog"):
        for side, levels in {"train": [1, 2], "val": [3], "test": []}.items():
            write_images(Path("scans", layout.format(side=side, name=name)), levels)
    before = load_private(IMAGES, {"y": ["cat", "dog"]})
    write_images(Path("scans", layout.format(side="test", name="cat")), [4])
    after = load_private(IMAGES, {"y": ["cat", "dog"]})
    assert_neighbours(before, after)
    assert after[0].clients[0].x_test.max(axis=(1, 2, 3)).tolist() == [4]


def test_an_unreadable_images_path_stays_on_its_rank():
    write_images("scans/a/cat", [1])
    Path("scans/a/cat/mrs-lindqvist.png").touch()
    with pytest.raises(LocalError, match="lindqvist") as raised:
        load_private(IMAGES, {"y": ["cat", "dog"]})
    assert "lindqvist" not in str(raised.value.withheld())


def test_a_client_of_arrays_may_lose_its_last_row():
    x, y = np.ones((1, 3)), np.ones(1)
    schema = {"x": ["0", "1"], "y": ["0", "1"]}
    save_client("clients", "a", (x[:0], y[:0]), (x, y))
    before = load_private(ARRAYS, schema)
    save_client("clients", "a", (x, y), (x, y))
    assert_neighbours(before, load_private(ARRAYS, schema))


def test_a_tweet_changes_neither_the_split_nor_the_encoding_nor_the_separator_of_the_others():
    data = {"source": "sent140", "path": "tweets.csv"}
    schema = {"x": ["café", *map(str, range(60))]}
    lines = [f"{i % 2 * 4},{i},d,q,u{i % 3},café {i}\n".encode() for i in range(60)]
    Path("tweets.csv").write_bytes(b"".join(lines))
    before = load_private(data, schema)
    Path("tweets.csv").write_bytes(b"".join([b"0,1,d,q,u1,caf\xe9" + b";" * 999 + b"\n", *lines]))
    assert_neighbours(before, load_private(data, schema))
    assert sum(len(client.y_test) for client in before[0].clients) in range(7, 25)


def test_users_are_drawn_by_their_names_and_never_by_their_sizes():
    own = {"x": ["hi"], "y": [0]}
    data = {"source": "sent140", "path": "all.json", "clients": 5}

    def drawn(users):
        Path("all.json").write_text(json.dumps({"user_data": users}))
        return load_private(data, {"x": ["hi"]})[0].names

    users = {f"u{number}": own for number in range(20)}
    names = drawn(users)
    assert drawn(users | {names[0]: {"x": [], "y": []}}) == names
    assert drawn({name: own for name in users if name in names or name < "u3"}) == names
    with pytest.raises(InputError, match=r"data\.min_size"):
        load_private(data | {"min_size": 2}, {"x": ["hi"]})


@pytest.mark.parametrize("encoding", ["utf_8", "utf_8_sig", "utf_16", "utf_32", "cp1252"])
def test_text_is_decoded_without_a_guess(encoding):
    assert decode_without_guessing("5 € à Köln".encode(encoding)) == "5 € à Köln"


def test_a_client_names_only_words_of_enough_of_its_own_texts():
    world = disclosure_world()
    one = ["common shared"] * 4 + ["common", "echo echo echo echo echo"]
    other = ["shared also"] * 4 + ["also"]
    assert learn_client_vocabulary([one, other], None, world) == Vocabulary(["also", "common"], 8)
    assert not [value for value in world.aggregator.sent if b"shared" in value or b"echo" in value]


@pytest.mark.parametrize(
    ("pixels", "levels"), [([0, 253], (0, 255)), ([-1003, 417], (-1024, 448)), ([0, 1], (0, 1))]
)
def test_guarded_pixel_levels_are_rounded_outwards(pixels, levels):
    client = Client.from_split(np.array(pixels), np.zeros(2), np.zeros(2, bool))
    assert find_pixel_levels([client], World(), coarse=True) == levels


def test_a_stored_federation_has_no_small_count_nor_one_by_difference():
    rng = np.random.default_rng(0)

    def examples(*counts):
        y = np.repeat(np.arange(len(counts)), counts)
        return rng.random((len(y), 3)), y

    save_client("clients", "large", examples(20, 30), examples(5, 5))
    save_client("clients", "skewed", examples(1, 34), examples(0, 3))
    save_client("clients", "tiny", examples(1, 0), examples(0, 0))
    federation, _ = load_with_disclosure(ARRAYS)
    record = federation.record()
    assert record["label_counts"] == [[20, 30], [0, 34], [0, 0]]
    assert record["test_sizes"] == [10, 0, 0]
    assert federation.shown_sizes.tolist() == [50, 34, 0]
    assert [set(digest) == {"0"} for digest in record["digests"]] == [False, False, True]
    assert federation.sizes.tolist() == federation.fold_counts.sum(1).tolist() == [50, 35, 1]
    assert not federation.movable.any()


def test_a_class_is_named_only_by_a_client_that_has_enough_of_it():
    x = np.ones((12, 2))
    rare = np.array(["flu"] * 9 + ["leprosy"] * 3)
    for name in ("a", "b"):
        save_client("clients", name, (x, rare), (x[:5], rare[:5]))
        write_images(f"scans/{name}/flu", range(9))
        write_images(f"scans/{name}/leprosy", range(3))
    for data in (ARRAYS, IMAGES):
        world = disclosure_world()
        with pytest.raises(LocalError, match="No client has 5 examples of the class leprosy"):
            load_federation(load_config({"data": data}).data, 0, world)
        assert not [value for value in world.aggregator.sent if b"leprosy" in value]

    save_client("clients", "c", (x[:5], rare[-1:].repeat(5)), (x[:0], rare[:0]))
    write_images("scans/c/leprosy", range(5))
    for data in (ARRAYS, IMAGES):
        federation, _ = load_with_disclosure(data)
        assert federation.encoding.labels == ["flu", "leprosy"] and federation.tested == []


def test_disclosure_draws_the_users_that_a_plain_run_does():
    write_leaf("leaf", "femnist", users=6)
    data = {"source": "femnist", "path": "leaf", "clients": 3}
    plain = load_federation(load_config({"data": data}).data, 0, World())
    guarded, _ = load_with_disclosure(data)
    assert guarded.digests == plain.digests


@pytest.mark.parametrize(
    ("expect", "message"),
    [
        (["bergen ", "OSLO"], None),
        (["Oslo", "Bergen", "Tromsø", "Bodø"], "the data lacks Tromsø, Bodø\\."),
        (["Oslo", "Bergn"], "lacks Bergn, and also has Bergen\\."),
        (["Oslo"], "the data also has Bergen\\."),
    ],
)
def test_the_clients_must_be_those_that_are_expected(expect, message):
    examples = np.eye(2), np.arange(2)
    for name in ("Oslo", "Bergen"):
        save_client("clients", name, examples, examples)
    config = load_config({"data": ARRAYS | {"expect": expect}}).data
    if message is None:
        assert load_clients(config, 0, World()).names == ["Bergen", "Oslo"]
    else:
        with pytest.raises(InputError, match=message):
            load_clients(config, 0, World())
