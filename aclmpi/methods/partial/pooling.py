"""What a run does for a plan that pools in part: it trains the members, and then blends them."""

import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from safetensors.torch import save

from aclmpi.config import TrainConfig
from aclmpi.data.federation import Federation
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.world import World
from aclmpi.engine.architectures import Architectures
from aclmpi.engine.data import ClientData
from aclmpi.engine.evaluation import find_scored_clients, score
from aclmpi.engine.jobs import Job, Output
from aclmpi.engine.recording.progress import PHASES, Outcome
from aclmpi.methods.intervals.calibration import with_spreads
from aclmpi.methods.intervals.spread import write_spread
from aclmpi.methods.partial.blend import Blend, BlendShape
from aclmpi.methods.partial.blending import Blending, FittedBlend, fit_blend
from aclmpi.methods.partial.dropping import Hurdle, find_idle_members
from aclmpi.methods.partial.member import BlendRows, JobRequest, TrainedMember, blend_rows
from aclmpi.methods.partial.registry import CURVE_MEMBER, HURDLES, MEMBERS, job_name
from aclmpi.models.scopes import select_rows
from aclmpi.models.state import state_of
from aclmpi.planning.plan import Plan
from aclmpi.storage.files import write_bytes
from aclmpi.storage.folder import RunFolder

MEMBER_MODELS = Label("the trained members of a blend", Content.MODEL)
TEST_RECORDS = Label("the blend's answer for each test example", Content.PER_ROW)
TEST_CURVE = Label("the sum of the clients' mean test scores", Content.STATISTIC)


@dataclass(frozen=True, kw_only=True)
class PartialPooling:
    """The training of one method whose clients get a blend."""

    method: str
    groups: np.ndarray  # each client's
    bins: np.ndarray  # of the inputs
    own_weights: bool  # whether each client has some
    named_members: Sequence[str] | None  # if the plan names its members, none of them is dropped
    blending: Blending
    # By the member's key. A plan of an earlier version names those that it was begun with.
    settings: Mapping[str, Mapping[str, Any]]
    hurdles: Mapping[str, Hurdle]

    @property
    def job_names(self) -> dict[str, str]:
        """The name of each member's job, by the member's key."""
        return {key: job_name(self.method, key) for key in self.named_members or MEMBERS}

    @property
    def curve_job(self) -> str:
        """The job whose training loss is shown as the method's."""
        return job_name(self.method, CURVE_MEMBER)

    def make_jobs(
        self, *, train: TrainConfig, seed: int, federation: Federation, architectures: Architectures
    ) -> tuple[list[Job], Architectures]:
        """Return a job for each member, and the architectures with the members' networks added."""
        jobs = []
        for key, name in self.job_names.items():
            request = JobRequest(
                name=name,
                method=self.method,
                shape=self._shape(federation),
                train=train,
                seed=seed,
                federation=federation,
                has_trees="trees" in self.job_names,
                settings=self.settings.get(key, {}),
            )
            job, architectures = MEMBERS[key].make_job(request, architectures)
            jobs.append(replace(job, trial=()) if self.named_members else job)
        return jobs, architectures

    def judge_trials(
        self,
        *,
        jobs: Mapping[str, Job],
        seed: int,
        data: ClientData,
        world: World,
        folder: RunFolder,
        outcomes: Mapping[str, Outcome],
    ) -> list[str]:
        """Return the jobs that add too little on the first fold to be trained on the others.

        Rank 0 gives the `outcomes` of the run's jobs. Every rank must call it.
        """
        own_jobs = {key: jobs[name] for key, name in self.job_names.items()}
        on_trial = [key for key, job in own_jobs.items() if job.trial]
        if not on_trial:
            return []
        rows = blend_rows(data, seed=seed, rank=world.rank)
        members = {
            key: self._load_member(key, job.trial or range(job.model_count), rows, world, folder)
            for key, job in own_jobs.items()
        }
        hurdles = {key: hurdle for key, hurdle in self.hurdles.items() if key in on_trial}
        idle = find_idle_members(members, hurdles, rows, world.aggregator)
        return [own_jobs[key].name for key in idle]

    def blend(
        self,
        *,
        jobs: Mapping[str, Job],
        seed: int,
        data: ClientData,
        world: World,
        folder: RunFolder,
        outcomes: dict[str, Outcome],
    ) -> dict[str, Any]:
        """Blend the trained members, score and store the result, and return what was chosen.

        Rank 0 gives the `outcomes` of the run's jobs, in which the method's then takes the place
        of its members'. Every rank must call it.
        """
        began = time.perf_counter()
        dropped = world.on_root(partial(self._find_dropped, jobs, outcomes))
        rows = blend_rows(data, seed=seed, rank=world.rank)
        members = [
            self._load_member(key, range(jobs[name].model_count), rows, world, folder)
            for key, name in self.job_names.items()
            if name not in dropped
        ]
        fitted = fit_blend(
            members, self._shape(data.federation), rows, world.aggregator, self.blending
        )
        trained = time.perf_counter()
        outcome = _score_clients(fitted, data, world)
        scored = time.perf_counter()
        world.on_root(partial(self._store, fitted.model, folder))
        world.on_root(partial(write_spread, folder, self.method, fitted.calibration.spread))

        if world.is_root:
            seconds = {
                "train": trained - began,
                "evaluate": scored - trained,
                "store": time.perf_counter() - scored,
            }
            self._replace_outcomes(outcomes, outcome, seconds, jobs[self.curve_job])
        names = [MEMBERS[key].name for key, name in self.job_names.items() if name in dropped]
        return fitted.choices | {"dropped": names}

    def _shape(self, federation: Federation) -> BlendShape:
        (input_count,) = federation.encoding.shape
        return BlendShape(
            input_count=input_count,
            output_count=federation.encoding.task.width,
            bins=self.bins,
            groups=self.groups,
            own_weights=self.own_weights,
        )

    def _find_dropped(self, jobs: Mapping[str, Job], outcomes: Mapping[str, Outcome]) -> list[str]:
        """On rank 0: return the members' jobs that ended with their trials."""
        names = self.job_names.values()
        return [name for name in names if len(outcomes[name].stored) < jobs[name].model_count]

    def _load_member(
        self, key: str, numbers: Sequence[int], rows: BlendRows, world: World, folder: RunFolder
    ) -> TrainedMember:
        """Return a member from the stored models with these numbers. Every rank must call it."""
        name = self.job_names[key]
        models = world.aggregator.on_root(
            MEMBER_MODELS, lambda: [folder.model(name, number) for number in numbers]
        )
        return MEMBERS[key].load_trained(models, self._shape(rows.data.federation), rows)

    def _store(self, blend: Blend, folder: RunFolder) -> None:
        """On rank 0: write a file for each group, with the own weights of its clients alone."""
        state = state_of(blend)
        for group in range(blend.group_count):
            clients = np.flatnonzero(self.groups == group)
            of_group = select_rows(state, clients=clients, group=group)
            write_bytes(folder.model_path(self.method, group), save(of_group))

    def _replace_outcomes(
        self,
        outcomes: dict[str, Outcome],
        outcome: Outcome,
        seconds: Mapping[str, float],
        curve_job: Job,
    ) -> None:
        """On rank 0: put the method's outcome, with all their time, in place of its members'."""
        # The curve is a mean over the job's models, of which a dropped member trained only some.
        with_curve = outcomes[curve_job.name]
        losses = with_curve.losses / curve_job.curve_shares(sorted(with_curve.stored)).sum()
        total_seconds = {phase: seconds.get(phase, 0.0) for phase in PHASES}
        for name in self.job_names.values():
            of_member = outcomes.pop(name)
            for phase in PHASES:
                total_seconds[phase] += of_member.seconds[phase]
        outcomes[self.method] = replace(outcome, losses=losses, seconds=total_seconds)


def split_plans(plans: Mapping[str, Plan]) -> tuple[dict[str, Plan], list[PartialPooling]]:
    """Return the plans that train one model a group, and a `PartialPooling` for each other."""
    whole = {}
    poolings = []
    for method, plan in plans.items():
        if plan.bins is None:
            whole[method] = plan
            continue
        hurdles = {key: Hurdle(**each) for key, each in plan.details.get("hurdles", {}).items()}
        pooling = PartialPooling(
            method=method,
            groups=plan.groups,
            bins=plan.bins,
            own_weights=plan.details.get("own_weights", True),
            named_members=plan.details.get("members"),
            blending=Blending(**plan.details.get("blending", {})),
            settings=plan.details.get("settings", {}),
            hurdles=HURDLES | hurdles,
        )
        poolings.append(pooling)
    return whole, poolings


def remove_member_models(folder: RunFolder, method: str) -> None:
    """Delete any files of a method's members, which its finished blend has no more need of."""
    for key in MEMBERS:
        shutil.rmtree(folder.model_path(job_name(method, key), 0).parent, ignore_errors=True)


def _score_clients(fitted: FittedBlend, data: ClientData, world: World) -> Outcome:
    """Return the blend's outcome on the test examples, which is whole on rank 0.

    Where records may not leave a client it has none, and the run scores the stored blend
    afterwards. Every rank must call it.
    """
    federation = data.federation
    one_model_for_all = Output(
        groups=np.zeros_like(federation.owners), model_of=lambda client: fitted.model
    )
    is_scored_here = (federation.owners == world.rank) & find_scored_clients(federation, world)
    own_records = dict(
        score(one_model_for_all, np.flatnonzero(is_scored_here), data, label_prior=False)
    )

    own_records = with_spreads(own_records, fitted.calibration.spread, federation)
    records = []
    if world.aggregator.permits(TEST_RECORDS):
        by_client: dict[int, np.ndarray] = {}
        for of_rank in world.aggregator.collect_on_root(TEST_RECORDS, own_records):
            by_client.update(of_rank)
        records += [by_client[client] for client in sorted(by_client)]

    # The learning curve has one point: the mean over the clients of their records' first column.
    own_means = [of_client[:, 0].mean(dtype=np.float64) for of_client in own_records.values()]
    total, count = world.aggregator.sum(
        TEST_CURVE, np.array([sum(own_means), len(own_means)], np.float64)
    )
    return Outcome(
        records=np.concatenate(records or [np.zeros((0, data.task.record_width), np.float32)]),
        losses=np.zeros(0),
        scores=np.array([total / count]) if count else np.zeros(0),
        errors=fitted.calibration.errors,
    )
