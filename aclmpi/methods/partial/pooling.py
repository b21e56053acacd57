"""What a run does for a plan that pools in part: it trains the members, and then blends them."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from aclmpi.config import Config, TrainConfig
from aclmpi.config.schema import PlanConfig
from aclmpi.data.federation import Federation
from aclmpi.distributed.world import World
from aclmpi.engine.architectures import Architectures
from aclmpi.engine.data import ClientData
from aclmpi.engine.jobs import Job
from aclmpi.engine.recording.progress import PHASES, Outcome
from aclmpi.methods.partial.blending import blended
from aclmpi.methods.partial.members import members_job, members_name
from aclmpi.planning.plan import Plan
from aclmpi.planning.statistics.clients import ClientStatistics
from aclmpi.storage.folder import RunFolder


@dataclass(frozen=True)
class PartialPooling:
    """The training of one method whose clients get a blend."""

    method: str
    plan: Plan

    @property
    def curve_job(self) -> str:
        """The job whose training loss is shown as the method's."""
        return members_name(self.method)

    def make_jobs(
        self, *, train: TrainConfig, seed: int, federation: Federation, architectures: Architectures
    ) -> tuple[list[Job], Architectures]:
        """Return the members' jobs, and the architectures with the members' networks added."""
        config = Config.model_construct(train=train, seed=seed)
        job, architectures = members_job(self.method, self.plan, config, federation, architectures)
        return [job], architectures

    def blend(
        self,
        *,
        seed: int,
        data: ClientData,
        world: World,
        folder: RunFolder,
        outcomes: dict[str, Outcome],
    ) -> dict[str, Any]:
        """Blend the trained members, score and store the result, and return what was chosen.

        On rank 0, the method's outcome takes the place of its jobs' in `outcomes`. Every rank
        must call it.
        """
        config = Config.model_construct(seed=seed, plan=PlanConfig(pooling="partial"))
        unused: Any = None
        statistics = ClientStatistics(
            config,
            data.federation,
            world,
            data.device,
            0,
            lambda rows: data.inputs(data.train, rows),
            unused,
            unused,
            unused,
        )
        outcome, chosen = blended(self.method, self.plan, statistics, data, folder)
        if outcome:
            trained = outcomes.pop(self.curve_job)
            seconds = {phase: outcome.seconds[phase] + trained.seconds[phase] for phase in PHASES}
            outcomes[self.method] = replace(outcome, losses=trained.losses, seconds=seconds)
        return chosen


def split_plans(plans: Mapping[str, Plan]) -> tuple[dict[str, Plan], list[PartialPooling]]:
    """Return the plans that train one model a group, and a `PartialPooling` for each other."""
    whole = {}
    poolings = []
    for method, plan in plans.items():
        if plan.bins is None:
            whole[method] = plan
        else:
            poolings.append(PartialPooling(method, plan))
    return whole, poolings


def remove_member_models(folder: RunFolder, method: str) -> None:
    """Delete any files of a method's members, which its finished blend has no more need of."""
    shutil.rmtree(folder.model_path(members_name(method), 0).parent, ignore_errors=True)
