"""FedAvg in aclmpi, one rank a core."""

import sys
import time

import numpy as np
from task import load

from aclmpi.methods import IN_ROUNDS
from aclmpi.planning.plan import by_size
from aclmpi.config import load_config
from aclmpi.app.console import Console
from aclmpi.distributed.world import World
from aclmpi.app.preparation import prepared
from aclmpi.engine.rounds import play_round
from aclmpi.engine.stepwise import Job

if __name__ == "__main__":
    task, world, ends = load(sys.argv[1]), World(), []
    with prepared(load_config(task.settings["config"]), world, Console(False)) as bench:
        bench.bf16, groups = task.settings["bf16"], np.zeros(len(task.y), np.int64)
        job = Job(
            "fedavg", groups, by_size(groups, bench.federation.sizes), task.settings["rounds"], 0.1
        )
        method = IN_ROUNDS["fedavg"](bench, job)
        for number in range(task.settings["rounds"]):
            play_round(method, number, method.lottery.draw(number))
            ends.append(time.perf_counter())
        if world.is_root:
            task.report(ends, method.crews[0].load(method.shared[0]))
