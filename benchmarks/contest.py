"""Running the same FedAvg in aclmpi, pfl-research and Flower, with one process a core."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import ENVIRONMENT
from safetensors.torch import save_file

from aclmpi.app.console import Console
from aclmpi.app.running.preparation import prepare_run
from aclmpi.config import Config
from aclmpi.distributed.devices import usable_cores
from aclmpi.distributed.world import World
from aclmpi.models.state import state_of

PEERS, CORES = Path(__file__).parent / "peers", len(usable_cores())
VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "PFL_WORKER_ADDRESSES": ",".join(f"127.0.0.1:{29500 + n}" for n in range(CORES)),
}


def write_task(folder: Path, config: Config, **settings: object) -> None:
    """What peers/task.py reads. The clients must be of one size."""
    with prepare_run(config, World(), Console(False)) as setup:
        data = setup.data
        for prefix, part in (("", data.train), ("test_", data.test)):
            x, shape = (
                data.inputs(part, torch.arange(len(part.y))).contiguous(),
                (config.data.clients, -1),
            )
            np.save(folder / f"{prefix}x.npy", x.unflatten(0, shape))
            np.save(folder / f"{prefix}y.npy", part.y.view(shape))
        np.save(folder / "priors.npy", data.task.offsets(data.federation.label_counts))
        save_file(state_of(setup.architectures.templates[0]), folder / "first.safetensors")
    settings |= {"cores": CORES, "config": config.as_dict()}
    (folder / "settings.json").write_text(json.dumps(settings))


def contest(folder: Path, system: str, python: str) -> dict[str, Any]:
    commands = {
        "aclmpi": [["mpirun", "-n", str(CORES), sys.executable]],
        "pfl": [[python]] * CORES,
        "Flower": [[python]],
    }[system]
    with (folder / "log").open("w+") as log:
        jobs = [
            subprocess.Popen(
                [*command, PEERS / f"with_{system.lower()}.py", folder],
                env=ENVIRONMENT | VARIABLES | {"PFL_WORKER_RANK": str(n)},
                stdout=log,
                stderr=log,
            )
            for n, command in enumerate(commands)
        ]
        if sum(job.wait() for job in jobs) or not (folder / "result.json").exists():
            raise SystemExit((folder / "log").read_text()[-3000:])
    return json.loads((folder / "result.json").rename(folder / f"{system}.json").read_text())
