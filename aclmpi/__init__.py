"""Find which clients should train together, and train one model per group over MPI.

The names here are the whole public interface; every submodule is internal.
"""

from aclmpi.api import run
from aclmpi.collaboration.weights import optimal_weights
from aclmpi.errors import InputError, RunError
from aclmpi.version import VERSION as __version__

__all__ = ["InputError", "RunError", "__version__", "optimal_weights", "run"]
