"""Solving a cvxpy problem with MOSEK where it is licensed, and otherwise with SCS."""

import warnings
from typing import Any, NamedTuple

import threadpoolctl

from aclmpi.errors import InputError

MAX_SECONDS = 600.0
# An interior-point step on the SDP of N clients factors a dense matrix of side N²/2.
MAX_INTERIOR_POINT = 60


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

    options: dict[str, Any] = {"eps_abs": accuracy, "eps_rel": accuracy}
    options["time_limit_secs"], failures = MAX_SECONDS, [cvxpy.SolverError]
    if solver == "mosek":
        import mosek

        pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
        limits = {"MSK_DPAR_OPTIMIZER_MAX_TIME": MAX_SECONDS}
        options = {"mosek_params": limits | {"MSK_IPAR_NUM_THREADS": min(pools, default=1)}}
        failures.append(mosek.Error)  # which cvxpy lets through
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # it repeats the status
        try:
            problem.solve(solver=solver.upper(), **options)
        except tuple(failures):
            return "solver_error"
    return str(problem.status)
