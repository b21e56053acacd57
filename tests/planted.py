"""Costs that a test chooses, so that no timing decides what it checks."""

from contextlib import contextmanager

import numpy as np
import pytest

from aclmpi.engine.scheduling.costs import ArchitectureCosts, Costs, Curve, Network
from aclmpi.engine.stepwise.kind import Stepwise

FAST = Network(1e-6, 1e12)


def costs_of(workload, *_, network=FAST, read=0.0):
    """A step of 32 examples takes 1 s, 0.2 of it whatever the batch. Stacking saves nothing."""
    passes = Curve(np.array([1, 32]), np.array([0.225, 1.0]))
    stack = Curve(np.array([1, 64]), np.array([1.0, 64.0]))
    model = ArchitectureCosts(passes=passes, stack=stack, update=0, score=0, setup=0, jitter=0)
    count = len(workload.architectures.templates)
    each = [Curve(np.array([1]), np.array([1.0]))] * count
    jobs = {
        name: [] if isinstance(job.kind, Stepwise) else each for name, job in workload.jobs.items()
    }
    return Costs(architectures=[model] * count, jobs=jobs, network=network, read=read)


@contextmanager
def slow_steps():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("aclmpi.engine.training.measure", costs_of)
        yield
