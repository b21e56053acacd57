import numpy as np
import pytest
from support import set_up

from aclmpi import InputError
from aclmpi.config import load_config
from aclmpi.data.partitioning.shifts import rotate_images
from aclmpi.data.partitioning.splits import deal

TRAIN, TEST = np.arange(6000) % 10, np.arange(2000) % 10


def dealt(seed=0, **data):
    hands = deal(
        load_config({"data": {"source": "mnist", **data}}).data, TRAIN, TEST, classes=10, seed=seed
    )
    rows = np.concatenate(hands.train)
    assert len(set(rows)) == len(rows), "an example was dealt twice"
    assert all(len(set(hand)) == len(hand) for hand in hands.test)
    return hands, np.array([np.bincount(TRAIN[hand], minlength=10) for hand in hands.train])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("split", ["iid", "classes", "dirichlet", "planted"])
def test_every_split_deals_exactly_what_was_asked(split, seed):
    _, counts = dealt(seed, split=split, clients=17, samples=1500, sizes=2, min_size=9)
    sizes = counts.sum(1)
    assert sizes.sum() == 1500 and sizes.min() >= 9 and sizes.max() > 2 * sizes.min()


@pytest.mark.parametrize("samples", [500, 6000])
def test_a_sharp_dirichlet_over_500_clients_leaves_none_empty(samples):
    split = {"kind": "dirichlet", "alpha": 0.01}
    hands, counts = dealt(split=split, clients=500, samples=samples, sizes=0.01)
    assert counts.sum() == samples and counts.sum(1).min() >= 1
    assert min(map(len, hands.test)) >= 1


def test_classes_per_client_and_test_sets_to_match():
    hands, counts = dealt(split={"kind": "classes", "classes": 3}, clients=10, samples=2000)
    assert ((counts > 0).sum(1) == 3).all() and ((counts > 0).sum(0) == 3).all()
    for train, test in zip(hands.train, hands.test, strict=True):
        assert set(TRAIN[train]) == set(TEST[test])


def test_planted_groups_are_dominated_by_their_classes():
    hands, counts = dealt(split="planted", clients=10, samples=2000)
    assert hands.groups.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2, 2]
    assert counts[0, :3].sum() == 180 and counts[9, 6:].sum() == 180


def test_weighted_classes_and_listed_sizes():
    split = {"kind": "planted", "dominance": 1, "groups": [{0: 0.5, 1: 1}, [2]]}
    _, counts = dealt(split=split, clients=4, sizes=[90, 7], test_samples=50)
    assert counts[:, :3].tolist() == [[30, 60, 0]] * 2 + [[0, 0, 7]] * 2


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"samples": 7000}, "7,000 training examples.*6,000"),
        ({"samples": 10, "clients": 20}, "10 examples cannot give 20 clients"),
        ({"split": {"kind": "classes", "classes": 11}}, "is 11.*has 10"),
        ({"split": {"kind": "classes", "classes": 1}, "clients": 2, "samples": 2000}, "1,000.*600"),
        ({"split": {"kind": "planted", "groups": [[0], [1]]}, "samples": 4000}, "there are 600"),
        ({"split": {"kind": "planted", "groups": [[0], [12]]}}, "class 12"),
        ({"split": "planted", "clients": 2}, "3 groups cannot be planted in 2"),
        ({"test_samples": 5000}, "500 test examples.*200"),
    ],
)
def test_impossible_splits_are_refused_with_the_numbers(data, message):
    with pytest.raises(InputError, match=message):
        dealt(**data)


def test_a_changed_seed_or_split_is_never_served_old_data():
    def digests(*overrides):
        with set_up({"data": "digits"}, *overrides) as setup:
            return setup.data.federation.digests

    assert digests() == digests()
    assert not set(digests()) & set(digests("seed=1") + digests("data.split=dirichlet"))


def test_shifts_change_what_they_should():
    def client(shift):
        with set_up({"data": {"source": "digits", "clients": 4, "shift": shift}}) as setup:
            return setup.data.federation.train.of(1), setup.data.federation.test.of(1)

    plain, turned, renamed = map(client, ["none", "rotation", "permutation"])
    renaming = set()
    for (x, y), (turned_x, turned_y), (same_x, new_y) in zip(plain, turned, renamed, strict=True):
        assert (turned_x[:, 7, 0] == x[:, 0, 0]).all() and (turned_x[:, 4, 2] == x[:, 2, 3]).all()
        assert (turned_y == y).all() and (same_x == x).all() and (new_y != y).any()
        renaming |= set(zip(y, new_y, strict=True))
    assert len(renaming) == 10


def test_any_angle_turns_the_same_way_as_a_right_angle():
    x = np.random.default_rng(0).integers(256, size=(2, 9, 9, 3), dtype=np.uint8)
    assert np.abs(rotate_images(x, 90.001).astype(int) - rotate_images(x, 90)).max() <= 1


def test_validation_reads_no_test_example():
    with set_up({"data": "digits"}) as plain:
        tests = {x.tobytes() for x in plain.data.federation.test.x}
    with set_up({"data": "digits"}, "data.evaluate=validation") as setup:
        held = {x.tobytes() for x in setup.data.federation.test.x}
        assert not held & (tests | {x.tobytes() for x in setup.data.federation.train.x})
