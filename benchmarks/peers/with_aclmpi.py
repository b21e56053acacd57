"""FedAvg in aclmpi, one rank a core."""

import sys
from dataclasses import replace

import numpy as np
from task import load

from aclmpi.app.console import Console
from aclmpi.app.running.preparation import prepare_run
from aclmpi.config import load_config
from aclmpi.distributed.world import World
from aclmpi.engine.rounds.method import RoundMethod
from aclmpi.engine.rounds.sampling import Hosting
from aclmpi.engine.rounds.work import RoundWork
from aclmpi.methods.jobs import make_plans

if __name__ == "__main__":
    task, world = load(sys.argv[1]), World()
    with prepare_run(load_config(task.settings["config"]), world, Console(False)) as setup:
        (job,) = setup.workload(make_plans(setup.statistics(print))).jobs.values()
        architectures = replace(setup.architectures, bf16=task.settings["bf16"])
        sizes = setup.data.federation.sizes
        setup.data.borrow(np.arange(len(sizes)))
        hosting = Hosting(sizes, ranks=world.size)
        work = RoundWork(
            job,
            RoundMethod(),
            setup.config.fed,
            architectures=architectures,
            data=setup.data,
            team=setup.everyone,
            hosting=hosting,
        )
        for number in range(job.steps):
            work.step(number)
            task.note(work.hosted.load_start(0, 0, work.server).state_dict())
        if world.is_root:
            task.report()
