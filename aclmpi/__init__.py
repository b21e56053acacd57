"""Find which clients should train together, and train one model per group over MPI.

The names here are the whole public interface; every submodule is internal.
"""

from aclmpi.api import join, load_model, predict, run
from aclmpi.errors import InputError, RunError
from aclmpi.planning.weights import optimal_weights
from aclmpi.tasks.predictions import Predictions
from aclmpi.version import VERSION as __version__

__all__ = [
    "InputError",
    "Predictions",
    "RunError",
    "__version__",
    "join",
    "load_model",
    "optimal_weights",
    "predict",
    "run",
]
