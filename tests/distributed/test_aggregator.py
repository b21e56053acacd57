"""What each kind of aggregator lets out, and that the code which handles rows has no other exit."""

import ast

import numpy as np
import pytest
from support import ROOT

from aclmpi.config import load_config
from aclmpi.distributed.aggregator import Content, Label, Leak
from aclmpi.distributed.guarding import guarding_clients
from aclmpi.distributed.moments import moments_without_sizes, pooled_moments
from aclmpi.distributed.quantiles import quantiles
from aclmpi.distributed.sealed import SealedWorld
from aclmpi.distributed.small_counts import merge_small_bins
from aclmpi.distributed.world import World

FOLDER = {"data": {"source": "arrays", "path": "sites"}}
DISCLOSURE = FOLDER | {"disclosure": {"min_count": 5}}
ALWAYS = {Content.PUBLIC, Content.NOISY, Content.MODEL}
RAW_VERBS = {"allgather", "gather", "broadcast", "exchange", "sum", "max", "start_max", "comm"}
RAW_VERBS |= {"gather_rows", "allgather_rows", "objects"}
# These send timings, schedules, votes and the state of the machines.
HOUSEKEEPING = (
    "distributed/",
    "engine/scheduling/",
    "app/estimating/",
    "app/cli/",
    "app/doctor.py",
)
HOUSEKEEPING += ("engine/loop.py", "engine/training.py", "engine/recording/coordinator.py")


@pytest.mark.parametrize(
    ("keys", "permitted"),
    [
        (FOLDER, set(Content)),
        (DISCLOSURE, set(Content) - {Content.PER_ROW}),
        (FOLDER | {"privacy": {"epsilon": 1}}, ALWAYS),
        (FOLDER | {"privacy": {"epsilon": 1, "trust": "ranks"}}, ALWAYS | {Content.PARTLY_NOISY}),
        (FOLDER | {"privacy": {"epsilon": 1, "schema": "from-data"}}, ALWAYS | {Content.SCHEMA}),
    ],
)
def test_a_kind_refuses_what_its_promise_rules_out_also_in_a_team(keys, permitted):
    world = World()
    with guarding_clients(load_config(keys), world), world.split(0) as team:
        for content in Content:
            label = Label("a value", content)
            if content in permitted:
                assert team.aggregator.collect(label, 3) == [3]
            else:
                with pytest.raises(Leak):
                    team.aggregator.collect(label, 3)
    assert world.aggregator.permits(Label("a row", Content.PER_ROW))


def test_small_counts_are_rounded_and_every_release_is_logged():
    world, counts = World(), np.array([[0, 1, 2], [3, 4, 34]])
    with guarding_clients(load_config(DISCLOSURE), world):
        for _ in range(2):
            sent = world.aggregator.by_client(Label("classes", Content.COUNTS), counts, np.zeros(2))
        assert sent.tolist() == [[0, 0, 0], [5, 5, 34]]
        assert world.aggregator.take_log() == [
            {"value": "classes", "content": "counts", "times": 2, "numbers": 6}
        ]


def test_merged_bins_keep_the_total_and_hold_no_small_count():
    rng = np.random.default_rng(0)
    for _ in range(200):
        histogram = rng.poisson(rng.uniform(0, 3), 12)
        merged = merge_small_bins(histogram, 5)
        assert merged.sum() == (histogram.sum() if histogram.sum() >= 5 else 0)
        assert ((merged == 0) | (merged >= 5)).all()


def test_under_disclosure_no_quantile_is_an_extreme_row_or_has_its_digits():
    world, values = World(), np.random.default_rng(0).lognormal(size=(101, 1))
    with guarding_clients(load_config(DISCLOSURE), world):
        found = quantiles(values, np.array([0, 0.5, 1]), world)[0]
    expected = np.sort(values[:, 0])[[4, 50, -5]]
    assert found == pytest.approx(expected, rel=0.01)
    assert not np.isin(found, values.astype(np.float32)).any()


def test_moments_are_numpys_and_those_without_sizes_ignore_a_repeated_client():
    values = 1e6 + np.random.default_rng(0).standard_normal((1000, 2)) * [1, 30]
    moments = pooled_moments(values, World())
    assert moments.mean == pytest.approx(values.mean(0), abs=1e-6)
    assert moments.std == pytest.approx(values.std(0))
    once, thrice = (
        moments_without_sizes([np.tile(values[:400], (times, 1)), values[400:]], 2, World())
        for times in (1, 3)
    )
    assert (once.mean == thrice.mean).all() and (once.std == thrice.std).all()
    assert once.std == pytest.approx(values.std(0), rel=0.1)


@pytest.mark.parametrize("verb", sorted(RAW_VERBS - {"comm", "objects"}))
def test_a_sealed_world_has_no_verb_that_sends(verb):
    with pytest.raises(Leak):
        getattr(SealedWorld(World()), verb)(np.ones(1))


def raw_sends(source):
    for node in ast.walk(ast.parse(source)):
        is_verb = isinstance(node, ast.Attribute) and node.attr in RAW_VERBS
        if is_verb and ast.unparse(node.value).endswith("world"):
            yield ast.unparse(node)


def test_only_housekeeping_goes_around_the_aggregator():
    assert list(raw_sends("team.world.sum(x); world.aggregator.sum(A, x)")) == ["team.world.sum"]
    package = ROOT / "aclmpi"
    found = [
        f"{path.relative_to(package)}: {call}"
        for path in package.rglob("*.py")
        if not str(path.relative_to(package)).startswith(HOUSEKEEPING)
        for call in raw_sends(path.read_text())
    ]
    assert found == []
