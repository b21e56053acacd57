"""The parts from which a federation is built, each against a plain computation."""

from importlib import import_module

import numpy as np
import pytest

from aclmpi.config.sources import SOURCES
from aclmpi.data.clients import Client
from aclmpi.data.common_format import CommonFormat
from aclmpi.data.examples import digest_client
from aclmpi.data.features.extraction import find_pixel_levels
from aclmpi.data.partitioning.folds import assign_folds
from aclmpi.data.partitioning.holdout import choose_test_examples
from aclmpi.distributed.world import World

FORMAT = CommonFormat(shape=(2,), target_shape=(), labels=["a", "b"], numbered_by_source=False)


def client(x, y, tested=0):
    return Client.from_split(np.array(x), np.array(y), np.arange(len(y)) < tested)


def test_joined_clients_keep_their_slots_and_digests_whatever_their_neighbours_types():
    in_bytes = client(np.uint8([[1, 2], [3, 4], [5, 6]]), ["b", "a", "b"], tested=1)
    in_floats = client(np.float32([[0.5, 7]]), ["a"])
    train, test = FORMAT.join_clients([in_floats, in_bytes])
    assert [part.tolist() for part in train.of(1)] == [[[3, 4], [5, 6]], [0, 1]]
    assert test.sizes.tolist() == [0, 1] and test.x.dtype == np.uint8
    assert digest_client(train, test, 1) == digest_client(*FORMAT.join_clients([in_bytes]), 0)
    assert digest_client(train, test, 1) != digest_client(train, test, 0)


def test_a_rank_without_clients_can_borrow_bytes_and_keep_them_as_bytes():
    nothing, _ = FORMAT.join_clients([])
    borrowed, _ = FORMAT.join_clients([client(np.uint8([[1, 2]]), ["b"])])
    both = nothing.followed_by(borrowed)
    assert both.x.dtype == np.uint8 and both.sizes.tolist() == [1]


def test_the_random_streams_of_folds_and_test_rows_are_those_of_stored_runs():
    y = np.arange(12) % 3
    assert assign_folds(y, None, np.random.default_rng(0)).tolist() == [
        7,
        5,
        6,
        0,
        3,
        7,
        1,
        2,
        1,
        6,
        4,
        0,
    ]
    tested = choose_test_examples(y, "oslo", share=0.25, seed=0)
    assert np.flatnonzero(tested).tolist() == [9, 10, 11]


@pytest.mark.parametrize(
    ("pixels", "levels"),
    [([0.2, 0.9], (0, 1)), ([3, 200], (0, 255)), ([0, 16], (0, 16)), ([-2, -2], (-2, -1))],
)
def test_black_and_white_follow_the_usual_scales_where_those_fit(pixels, levels):
    assert find_pixel_levels([client(pixels, [0, 1])], World()) == levels


@pytest.mark.parametrize("module", sorted({source.module for source in SOURCES.values()}))
def test_every_source_in_the_table_has_both_functions(module):
    source = import_module(module)
    assert callable(source.load) and callable(source.read_new)
