"""Solving a cvxpy problem with MOSEK where it is licensed, and otherwise with SCS."""

import warnings
from dataclasses import dataclass
from typing import Any

import threadpoolctl

from aclmpi.errors import InputError

MAX_SECONDS = 600.0
# The most clients whose SDP is given to MOSEK. An interior-point step on the SDP of N clients
# factors a dense matrix of side N²/2.
MAX_INTERIOR_POINT = 60
MOSEK_FIX = (
    "Get a licence at https://www.mosek.com (free for academic use) and save it as "
    "~/mosek/mosek.lic, or name it in MOSEKLM_LICENSE_FILE"
)


@dataclass(frozen=True)
class Solver:
    """The solver to use, and a note for the user if it stands in for a better one."""

    name: str
    note: str | None = None


def mosek_problem() -> str | None:
    """Return why MOSEK cannot solve here, in words that follow "MOSEK", or None if it can."""
    try:
        import mosek
    except ImportError:
        return "is not installed"
    try:
        with mosek.Env() as environment:
            environment.checkoutlicense(mosek.feature.pts)
    except mosek.Error as error:
        return f"has no usable licence (code {int(error.errno)})"
    return None


def choose_solver(wanted: str) -> Solver:
    """Return the solver for the setting `plan.solver`, which is "auto", "mosek" or "scs"."""
    if wanted == "scs":
        return Solver("scs")
    problem = mosek_problem()
    if problem is None:
        return Solver("mosek")
    if wanted == "mosek":
        raise InputError(f"plan.solver is mosek, but MOSEK {problem}. {MOSEK_FIX}; or use scs.")
    return Solver("scs", note=f"MOSEK {problem}, so SCS solves.")


def solve(problem: Any, solver: str, accuracy: float) -> str:
    """Solve a cvxpy problem in place, and return its status in cvxpy's words.

    A solver's failure is the status "solver_error". Whatever the status, the caller must still
    check the solution. `accuracy` is for SCS; MOSEK keeps its own.
    """
    import cvxpy

    failures: list[type[Exception]] = [cvxpy.SolverError]
    if solver == "mosek":
        import mosek

        failures.append(mosek.Error)  # cvxpy does not turn it into a SolverError
        options = _mosek_options()
    else:
        options = {"eps_abs": accuracy, "eps_rel": accuracy, "time_limit_secs": MAX_SECONDS}

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # cvxpy's warning only repeats the status
        try:
            problem.solve(solver=solver.upper(), **options)
        except tuple(failures):
            return "solver_error"
    return str(problem.status)


def _mosek_options() -> dict[str, Any]:
    """Return options that hold MOSEK to the time limit, and to this rank's share of the cores."""
    thread_counts = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
    return {
        "mosek_params": {
            "MSK_DPAR_OPTIMIZER_MAX_TIME": MAX_SECONDS,
            "MSK_IPAR_NUM_THREADS": min(thread_counts, default=1),
        }
    }
