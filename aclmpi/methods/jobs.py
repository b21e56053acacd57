"""From a config's methods to their plans, and from plans to jobs for the engine."""

from dataclasses import replace

import numpy as np

from aclmpi.config import Config
from aclmpi.data.federation import Federation
from aclmpi.engine.architectures import Architectures
from aclmpi.engine.jobs import Job
from aclmpi.engine.rounds.kind import PrivateRounds, Rounds
from aclmpi.engine.rounds.private import privately
from aclmpi.engine.scheduling.workload import Workload
from aclmpi.methods.baselines import centralized
from aclmpi.methods.partial.pooling import split_plans
from aclmpi.methods.registry import method_of
from aclmpi.models.assignment import assign
from aclmpi.planning.plan import Plan, by_architecture, by_size
from aclmpi.planning.statistics.clients import ClientStatistics
from aclmpi.tasks.task import task_of


def make_plans(statistics: ClientStatistics) -> dict[str, Plan]:
    """Collective. A plan for each output of each method, with `label_prior` settled."""
    plans, of_client = {}, assign(statistics.config, statistics.federation.names)
    for name in statistics.config.methods:
        plan = method_of(name).plan(statistics)
        if plan.label_prior is None:
            plan = replace(plan, label_prior=statistics.config.train.label_prior)
        for note in plan.notes:
            statistics.say(f"{name}: {note}")
        plans[name] = by_architecture(plan, of_client)
        for output in method_of(name).outputs(name)[1:]:
            plans[output] = replace(centralized(statistics), label_prior=plan.label_prior)
    return plans


def make_workload(
    plans: dict[str, Plan],
    config: Config,
    architectures: Architectures,
    federation: Federation,
    ranks: int,
) -> Workload:
    """A plan that pools in part has a job for its networks, which are blended afterwards."""
    whole, poolings = split_plans(plans)
    intervals = bool(task_of(federation.encoding).bins)
    jobs = make_jobs(whole, config, federation.sizes, architectures.of_client, intervals)
    for pooling in poolings:
        member_jobs, architectures = pooling.make_jobs(
            train=config.train, seed=config.seed, federation=federation, architectures=architectures
        )
        jobs += member_jobs
    return Workload.of(jobs, config, architectures, federation, ranks)


def make_jobs(
    plans: dict[str, Plan],
    config: Config,
    sizes: np.ndarray,
    of_client: np.ndarray,
    intervals: bool = False,
) -> list[Job]:
    """A warm plan starts from each architecture's model of all clients, which is added if no
    method has it. Early stopping and `intervals` hold out the first fold."""
    train, jobs = config.train, []
    bases: dict[bool, str] = {}  # without and with the label prior
    for name in sorted((n for n in config.methods if n in plans), key=lambda n: plans[n].warm):
        plan, method, prior = plans[name], method_of(name), bool(plans[name].label_prior)
        job = Job(name, plan.groups, plan.weights, train.steps, train.lr, prior)
        job = replace(job, stride=train.local_steps, evaluations=train.evaluations)
        patience = 0 if method.rounds else train.patience or 0
        if patience or intervals:
            job = replace(job, held=((0,),), patience=patience)
        if method.pools_all:
            bases[prior] = name
        if plan.warm and prior not in bases:
            bases[prior], everyone = f"{name}-base", np.zeros(len(sizes), np.int64)
            base = by_architecture(Plan(everyone, by_size(everyone, sizes)), of_client)
            jobs.append(replace(job, name=bases[prior], groups=base.groups, weights=base.weights))
        if plan.warm:
            job = replace(job, base=bases[prior])
        if plan.brief:
            job = replace(job, steps=train.finetune_steps, lr=train.finetune_lr or train.lr / 5)
        if method.rounds:
            job = replace(
                job, steps=config.fed.rounds, lr=config.fed.lr, kind=Rounds(method.rounds), stride=1
            )
        if config.privacy:
            job = replace(job, kind=PrivateRounds(privately(method.rounds)), stride=1, held=((),))
        jobs.append(job)
    return jobs
