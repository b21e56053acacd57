"""Timing a few real steps of one architecture, and the scoring of a few examples."""

import itertools
import time
from collections.abc import Callable, Hashable, Iterator
from functools import partial

import numpy as np
from safetensors.torch import save
from scipy.sparse import csr_array

from aclmpi.engine.architectures import MIN_STACK
from aclmpi.engine.arithmetic import ceil_div
from aclmpi.engine.jobs import Job
from aclmpi.engine.scheduling.costs import ArchitectureCosts, Curve
from aclmpi.engine.scheduling.probe import QUICK_SECONDS, Probe
from aclmpi.engine.stepwise.batches import WeightedBatches
from aclmpi.engine.stepwise.kind import EnsembleMembers, Stepwise
from aclmpi.engine.stepwise.teammates import Teammate
from aclmpi.engine.stepwise.work import StepwiseWork
from aclmpi.models.inference import BATCH_VALUES, in_batches
from aclmpi.models.scopes import state_to_send

# A trial never ends, and hardly moves its models.
TRIAL_STEPS = 10**9
TRIAL_RATE = 1e-6
QUICKLY_SCORED_EXAMPLES = 8
# From the median absolute deviation of normal timings to about their standard deviation.
DEVIATION_FACTOR = 1.5
MAX_JITTER = 0.1


def measure_architecture(probe: Probe, architecture: int, ranks: int) -> ArchitectureCosts:
    """Return what a model of one architecture costs on this rank, in teams of up to `ranks`."""
    began = time.perf_counter()
    work = _trial_work(probe, architecture, models=1)
    save(state_to_send(work.stack.models[0]))
    setup_seconds = time.perf_counter() - began

    batch_sizes = _halved_batches(work.recipe.config.batch, ranks)
    stack_sizes = _stack_sizes(probe, architecture)
    scored = _examples_to_score(probe)
    steps = itertools.count()
    calls: dict[Hashable, Callable[[], object]] = {}
    for size in batch_sizes:
        calls["batch", size] = partial(_take_step, work, _batches_of(size, work, probe), steps)
    for size in stack_sizes:
        stacked = _trial_work(probe, architecture, models=size)
        calls["stack", size] = partial(_take_step, stacked, stacked.batches, steps)
    calls["update"] = partial(work.trainer.update, 0, models=1)
    calls["score"] = _scoring_call(probe, work, scored)
    if not probe.quick:
        calls["afresh"] = partial(_build_step_and_pack, probe, architecture)

    timings = probe.time_calls(calls)
    seconds = {key: probe.typical(each) for key, each in timings.items()}
    step_seconds = np.maximum.accumulate([seconds["batch", size] for size in batch_sizes])
    update_seconds = min(seconds["update"], step_seconds[0] / 2)
    stack_seconds = [seconds["stack", size] for size in stack_sizes]
    if not probe.quick:
        setup_seconds = max(seconds["afresh"] - step_seconds[-1], 0)
    return ArchitectureCosts(
        passes=Curve(np.array(batch_sizes), step_seconds - update_seconds),
        stack=Curve(np.array([1, *stack_sizes]), np.array([step_seconds[-1], *stack_seconds])),
        update=update_seconds,
        score=seconds["score"] / scored,
        setup=setup_seconds,
        jitter=_jitter(timings["batch", work.recipe.config.batch]),
    )


def architecture_seconds(costs: ArchitectureCosts, ranks: int) -> float:
    """Return the time that a quick `measure_architecture` takes, in a run on so many ranks."""
    batches_timed = _halvings(ranks) + 1
    turn = costs.passes.seconds[-batches_timed:].sum() + QUICKLY_SCORED_EXAMPLES * costs.score
    return float(costs.setup + turn + max(2 * turn, QUICK_SECONDS))


def _halvings(ranks: int) -> int:
    """Return how often a batch must be halved for so many ranks to get a part each."""
    return (ranks - 1).bit_length()


def _halved_batches(batch: int, ranks: int) -> list[int]:
    """Return a rank's part of a batch in teams of 1, 2, 4 and so on, smallest part first."""
    return sorted({ceil_div(batch, 2**halvings) for halvings in range(_halvings(ranks) + 1)})


def _stack_sizes(probe: Probe, architecture: int) -> list[int]:
    """Return the smallest and the largest stack that the workload can have, if it can have any."""
    workload = probe.workload
    most_models = max(job.model_count for job in workload.jobs.values())
    largest = min(most_models, workload.architectures.stack_size(architecture))
    if largest < MIN_STACK:
        return []
    return sorted({MIN_STACK, largest})


def _examples_to_score(probe: Probe) -> int:
    most = QUICKLY_SCORED_EXAMPLES
    if not probe.quick:
        values_each = probe.data.train.values_each
        most = max(most, BATCH_VALUES[probe.data.device.type] // values_each)
    return int(np.clip(probe.workload.test_sizes.mean(), 1, most))


def _kind_that_trains(probe: Probe, architecture: int) -> Stepwise:
    for job in probe.workload.jobs.values():
        if isinstance(job.kind, EnsembleMembers) and job.kind.architecture == architecture:
            return job.kind
    return Stepwise()


def _trial_work(probe: Probe, architecture: int, *, models: int) -> StepwiseWork:
    """Return the work of so many models that all train on the probe's client."""
    workload = probe.workload
    clients = len(workload.sizes)
    entries = (np.arange(models), np.full(models, probe.client))
    weights = csr_array((np.ones(models), entries), shape=(models, clients))
    groups = np.arange(max(clients, models)) % models
    kind = _kind_that_trains(probe, architecture)
    job = Job(
        name="probe", kind=kind, groups=groups, weights=weights, steps=TRIAL_STEPS, lr=TRIAL_RATE
    )
    of_client = np.full(len(groups), architecture)
    return StepwiseWork(
        job,
        range(models),
        kind.recipe(job, 0, of_client, workload.config.train.model_copy(update={"compress": 0})),
        architectures=workload.architectures,
        data=probe.data,
        team=probe.alone,
    )


def _batches_of(size: int, work: StepwiseWork, probe: Probe) -> WeightedBatches:
    config = work.recipe.config.model_copy(update={"batch": size})
    return WeightedBatches(
        work.job, [0], Teammate(), probe.data, config, seed=0, draws=work.recipe.draws
    )


def _take_step(work: StepwiseWork, batches: WeightedBatches, steps: Iterator[int]) -> None:
    """Take a step within the first block of `batches`, so that none is drawn while it is timed."""
    work.batches = batches
    work.trainer.batches = batches
    work.step(next(steps) % batches.block_steps)


def _scoring_call(probe: Probe, work: StepwiseWork, examples: int) -> Callable[[], object]:
    data = probe.data
    model = work.stack.models[0]
    rows = data.on_device(np.arange(examples) % len(data.train.y))
    forward = partial(data.outputs, model, data.train)
    return partial(in_batches, model, rows, data.train.values_each, forward)


def _build_step_and_pack(probe: Probe, architecture: int) -> None:
    """Go through a model's whole life. Its first step is slower, as it touches fresh memory."""
    work = _trial_work(probe, architecture, models=1)
    work.step(0)
    save(state_to_send(work.stack.models[0]))


def _jitter(timings: np.ndarray) -> float:
    """Return the standard deviation of a step as a share of it, with no regard for outliers."""
    deviations = np.abs(timings / np.median(timings) - 1)
    return min(float(np.median(deviations)) * DEVIATION_FACTOR, MAX_JITTER)
