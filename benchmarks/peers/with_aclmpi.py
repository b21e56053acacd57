"""FedAvg in aclmpi, one rank a core."""

import sys
from dataclasses import replace

import numpy as np
from task import load

from aclmpi.app.console import Console
from aclmpi.app.running.preparation import prepare_run
from aclmpi.config import load_config
from aclmpi.distributed.world import World
from aclmpi.engine.rounds.sampling import Hosting
from aclmpi.engine.rounds.work import RoundMethod
from aclmpi.methods.jobs import make_plans

if __name__ == "__main__":
    task, world = load(sys.argv[1]), World()
    with prepare_run(load_config(task.settings["config"]), world, Console(False)) as setup:
        (job,) = setup.workload(make_plans(setup.statistics(print))).jobs.values()
        architectures = replace(setup.architectures, bf16=task.settings["bf16"])
        sizes = setup.data.federation.sizes
        setup.data.borrow(np.arange(len(sizes)))
        hosting = Hosting(sizes, world.size, None, sizes)
        method = RoundMethod(job, architectures, setup.data, setup.everyone, setup.config, hosting)
        for number in range(job.steps):
            method.step(number)
            task.note(method.trainers[0].load(method.shared[0]).state_dict())
        if world.is_root:
            task.report()
