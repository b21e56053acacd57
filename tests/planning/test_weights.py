import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.spatial.distance import jensenshannon

import aclmpi
from aclmpi.planning.grouping import solvers, weights
from aclmpi.planning.statistics.divergences import label_js


def instance(seed, clients=9):
    rng = np.random.default_rng(seed)
    counts = rng.integers(0, 40, (clients, 5)) * (rng.random((clients, 5)) < 0.7) + np.eye(
        clients, 5
    )
    counts[:, 0] += 1
    return label_js(counts, counts).astype(float), counts.sum(1)


@pytest.mark.parametrize("lam", [0.5, 3, 6, 14, 200])
def test_closed_form_agrees_with_the_cone_program(lam):
    for seed in range(3):
        divergence, sizes = instance(seed)
        solved = weights.cone_program_weights(divergence, sizes, lam, "scs")
        np.testing.assert_allclose(
            aclmpi.optimal_weights(divergence, sizes, lam), solved, atol=1e-4
        )


def test_no_point_of_the_simplex_does_better():
    divergence, sizes = instance(5)
    for row, alpha in zip(divergence, aclmpi.optimal_weights(divergence, sizes, 4), strict=True):

        def bound(a, row=row):
            return a @ row + 4 * np.sqrt(a**2 @ (1 / sizes))

        simplex = {"type": "eq", "fun": lambda a: a.sum() - 1}
        best = minimize(bound, sizes / sizes.sum(), bounds=[(0, 1)] * 9, constraints=simplex)
        assert bound(alpha) <= best.fun + 1e-7


def test_two_clients_by_hand():
    # ζ = 4 solves ζ² + (ζ − 1)² = 25, so the weights go as 4 to 3.
    found = aclmpi.optimal_weights([[0, 1], [1, 0]], [1, 1], 5)
    np.testing.assert_allclose(found, [[4 / 7, 3 / 7], [3 / 7, 4 / 7]])


def test_extreme_capacities_are_local_and_centralized():
    divergence, sizes = instance(0)
    for lam in (0, 1e-200, 1e-9):
        np.testing.assert_allclose(aclmpi.optimal_weights(divergence, sizes, lam), np.eye(9))
    pooled = np.tile(sizes / sizes.sum(), (9, 1))
    np.testing.assert_allclose(aclmpi.optimal_weights(divergence, sizes, 1e12), pooled)
    np.testing.assert_allclose(aclmpi.optimal_weights(0 * divergence, sizes, 1), pooled)


def test_theory_capacity_of_a_lenet():
    assert weights.theory_capacity(62_006, 5000) == pytest.approx(2137, abs=1)


@pytest.mark.parametrize(
    "arguments",
    [
        ([[0, 1]], [1, 1], 1),
        ([[0, np.nan], [1, 0]], [1, 1], 1),
        ([[0, 1], [1, 0]], [1, 0], 1),
        ([[0, 1], [1, 0]], [1, 1], -1),
    ],
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(aclmpi.InputError):
        aclmpi.optimal_weights(*arguments)


def test_label_js_is_equation_8():
    counts = np.array([[5, 3, 0], [1, 1, 6], [0, 0, 2], [10, 6, 0]])
    js = np.array([[jensenshannon(p, q) ** 2 for q in counts] for p in counts])
    expected = np.minimum(1 - np.exp(-js) / 2, np.sqrt(js / 2))
    np.testing.assert_allclose(label_js(counts, counts), expected, atol=1e-6)


def test_a_wrong_cone_solution_is_not_used(monkeypatch):
    def uniform(problem, solver, accuracy):
        problem.variables()[0].value = np.full(9, 1 / 9)
        return "optimal"

    monkeypatch.setattr(weights, "solve", uniform)
    with pytest.raises(aclmpi.RunError, match="closed-form"):
        weights.cone_program_weights(*instance(0), 1.0, "scs")


def test_mosek_without_a_licence():
    if solvers.mosek_problem() is None:
        pytest.skip("MOSEK is licensed here")
    solver = solvers.choose_solver("auto")
    assert solver.name == "scs" and "SCS" in solver.note and "\n" not in solver.note
    with pytest.raises(aclmpi.InputError, match=r"mosek\.lic"):
        solvers.choose_solver("mosek")
