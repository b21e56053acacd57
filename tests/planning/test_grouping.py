import itertools

import networkx as nx
import numpy as np
import pytest

from aclmpi import optimal_weights
from aclmpi.config.schema import AclcConfig
from aclmpi.planning.grouping import aclc, aclmm, sdp
from aclmpi.planning.grouping import many_clients as large
from aclmpi.planning.grouping.modularity import modularity, modularity_matrix
from aclmpi.planning.grouping.partition import mean_weights
from aclmpi.planning.statistics.divergences import label_js

CONSTANTS = AclcConfig().model_dump()


def rng():
    return np.random.default_rng(0)


def weights_of(counts, lam=6):
    counts = np.asarray(counts)
    return optimal_weights(label_js(counts, counts), counts.sum(1), lam), counts.sum(1)


def dirichlet_clients(seed, clients, lam=6):
    draw = np.random.default_rng(seed)
    mixes = draw.dirichlet([0.4] * 10, clients)
    return weights_of([draw.multinomial(draw.integers(50, 300), mix) for mix in mixes], lam)


def planted_clients(seed, truth):
    draw = np.random.default_rng(seed)
    mixes = 0.01 + np.kron(np.eye(truth.max() + 1), np.ones(3))[truth]
    return weights_of([draw.multinomial(draw.integers(60, 400), m / m.sum()) for m in mixes])


def partitions(size):
    if size == 1:
        return [[0]]
    return [[*rest, g] for rest in partitions(size - 1) for g in range(max(rest) + 2)]


def test_modularity_agrees_with_networkx():
    weights, _ = dirichlet_clients(0, 12)
    similarity, groups = weights @ weights.T, np.arange(12) % 3
    # networkx counts a loop twice in a degree, where Equation 5 counts it once.
    graph = nx.from_numpy_array(similarity - np.diag(np.diag(similarity)) / 2)
    expected = nx.community.modularity(graph, [np.flatnonzero(groups == g) for g in range(3)])
    assert modularity(modularity_matrix(similarity), groups) == pytest.approx(expected)
    assert large.row_modularity(weights, groups) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(8))
def test_aclmm_finds_the_optimum_of_brute_force(seed):
    weights, sizes = dirichlet_clients(seed, 8, lam=[3, 6, 12][seed % 3])
    matrix = modularity_matrix(weights @ weights.T)
    everything = [(max(p) + 1, modularity(matrix, np.array(p))) for p in partitions(8)]
    for count in (None, 1, 2, 3, 5, 8):
        best = max(value for k, value in everything if count in (None, k))
        found = aclmm.group_by_sdp(weights, sizes, count=count, solver="scs", rng=rng())
        assert count in (None, found.groups.max() + 1)
        assert found.details["modularity"] == pytest.approx(best, abs=1e-9)
        assert found.details["bound"] >= best - 1e-3


@pytest.mark.parametrize(("clients", "lam", "count"), [(20, 6, None), (40, 3, None), (40, 12, 4)])
def test_the_large_planner_matches_the_sdp(clients, lam, count):
    weights, sizes = dirichlet_clients(1, clients, lam)
    reference = aclmm.group_by_sdp(weights, sizes, count=count, solver="scs", rng=rng()).details[
        "modularity"
    ]
    assert (
        aclmm.group_without_sdp(weights, sizes, count=count, rng=rng()).details["modularity"]
        >= 0.99 * reference
    )


def test_the_large_planner_finds_many_planted_groups():
    truth = np.arange(900) // 75
    weights, sizes = planted_clients(0, truth)
    assert (
        aclmm.group_without_sdp(weights, sizes, count=None, rng=rng()).groups.tolist()
        == truth.tolist()
    )


@pytest.mark.parametrize("seed", range(10))
def test_planted_groups_come_back(seed):
    truth = np.repeat([0, 1, 2], [3, 3, 4]) if seed % 2 else np.arange(28) // 4
    weights, sizes = planted_clients(seed, truth)
    count = truth.max() + 1
    assert (
        aclmm.group_by_sdp(weights, sizes, count=count, solver="scs", rng=rng()).groups.tolist()
        == truth.tolist()
    )
    assert aclc.group_by_clustering(weights, count, **CONSTANTS).groups.tolist() == truth.tolist()


@pytest.mark.parametrize("seed", range(5))
def test_k_median_against_brute_force(seed):
    weights, _ = dirichlet_clients(seed, 10)
    distance = np.linalg.norm(weights[:, None] - weights, axis=2)
    best = min(distance[:, c].min(1).sum() for c in itertools.combinations(range(10), 3))
    assert distance[:, aclc.k_median(distance, 3)].min(1).sum() <= 1.05 * best


def test_peeling_by_hand():
    linked = np.eye(6, dtype=bool)
    for i, j in [(1, 2), (1, 3), (3, 4)]:
        linked[i, j] = linked[j, i] = True
    assert aclc.peel(linked, 2).tolist() == [0, 1, 1, 1, 0, 0]
    assert aclc.peel(np.ones((3, 3), bool), 3).tolist() == [0, 0, 0]


def test_aclc_marks_a_client_between_two_groups_as_bad():
    weights = np.array([[1.0, 0]] * 4 + [[0, 1.0]] * 4 + [[0.45, 0.55]])
    assert aclc.group_by_clustering(weights, 2, **CONSTANTS).bad.tolist() == [False] * 8 + [True]


def test_bad_clients_are_outside_the_largest_strong_part():
    weights, sizes = dirichlet_clients(3, 300, lam=2.8)
    groups = np.arange(300) % 2
    bad = aclmm.find_bad_clients(weights, groups, sizes)
    graph = nx.from_numpy_array(weights @ weights.T >= (1 - 1e-4) / 300)
    for group in range(2):
        members = np.flatnonzero(groups == group)
        largest = max(nx.connected_components(graph.subgraph(members)), key=len)
        assert set(members[~bad[members]]) == largest != set(members)


def test_a_group_trains_on_the_mean_of_its_good_members():
    bad = np.array([False, False, True, True, True])
    mixes = mean_weights(np.eye(5), np.array([0, 0, 0, 1, 1]), bad)
    np.testing.assert_allclose(mixes, [[0.5, 0.5, 0, 0, 0], [0, 0, 0, 0.5, 0.5]])


@pytest.mark.parametrize(
    ("counts", "expected"),
    [([[4, 5]], [0]), ([[30, 30]] * 7, [0] * 7), (200 * np.eye(4, dtype=int), [0, 1, 2, 3])],
    ids=["one client", "identical clients", "disjoint labels"],
)
def test_degenerate_clients_get_a_sensible_plan(counts, expected):
    weights, sizes = weights_of(counts)
    for found in (
        aclmm.group_by_sdp(weights, sizes, count=None, solver="scs", rng=rng()),
        aclmm.group_without_sdp(weights, sizes, count=None, rng=rng()),
        aclc.group_by_clustering(weights, max(expected) + 1, **CONSTANTS),
    ):
        assert found.groups.tolist() == expected
        assert not found.bad.any()


def test_aclc_with_an_empty_last_group_says_so():
    found = aclc.group_by_clustering(weights_of([[30, 30]] * 5)[0], 3, **CONSTANTS)
    assert found.groups.tolist() == [0] * 5 and "1 of 3 groups" in found.notes[0]


def test_sdp_solutions_are_checked_before_use():
    matrix, near = np.array([[1.0, -1], [-1, 1]]), np.array([[1.001, -0.001], [-0.001, 0.999]])
    inaccurate = sdp.project_solution(matrix, near, "optimal_inaccurate")
    np.testing.assert_allclose(np.linalg.norm(inaccurate.vectors, axis=1), 1)
    assert inaccurate.bound is None
    for gram, status in [(3 * near, "optimal"), (near * np.nan, "optimal"), (near, "infeasible")]:
        assert sdp.project_solution(matrix, gram, status).vectors is None


def test_a_failed_sdp_falls_back_and_says_so(monkeypatch):
    monkeypatch.setattr(sdp, "solve", lambda *_: "solver_error")
    truth = np.arange(9) // 3
    found = aclmm.group_by_sdp(*planted_clients(0, truth), count=3, solver="scs", rng=rng())
    assert found.groups.tolist() == truth.tolist()
    assert found.details["status"] == "solver_error" and "failed" in found.notes[0]
