"""Solving a cvxpy problem with MOSEK where it is licensed, and otherwise with SCS."""

import warnings
from typing import Any, NamedTuple

from aclmpi.errors import InputError


class Solver(NamedTuple):
    name: str
    note: str | None = None


def mosek_problem() -> str | None:
    """Why MOSEK cannot solve here, or None if it can."""
    try:
        import mosek
    except ImportError:
        return "is not installed"
    try:
        with mosek.Env() as environment:
            environment.checkoutlicense(mosek.feature.pts)
    except mosek.Error as error:  # not cvxpy's SolverError
        return f"has no usable licence (code {int(error.errno)})"
    return None


MOSEK_FIX = (
    "Get a licence at https://www.mosek.com (free for academic use) and save it as "
    "~/mosek/mosek.lic, or name it in MOSEKLM_LICENSE_FILE"
)


def choose_solver(wanted: str) -> Solver:
    if wanted == "scs":
        return Solver("scs")
    problem = mosek_problem()
    if problem is None:
        return Solver("mosek")
    if wanted == "mosek":
        raise InputError(f"plan.solver is mosek, but MOSEK {problem}. {MOSEK_FIX}; or use scs.")
    return Solver("scs", f"MOSEK {problem}, so SCS solves.")


def solve(problem: Any, solver: str, accuracy: float) -> str:
    """The status, in cvxpy's words. The caller must still check the solution."""
    import cvxpy

    options = {"eps_abs": accuracy, "eps_rel": accuracy} if solver == "scs" else {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # it repeats the status
        try:
            problem.solve(solver=solver.upper(), **options)
        except cvxpy.SolverError:
            return "solver_error"
    return str(problem.status)
