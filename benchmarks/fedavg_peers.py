"""A FedAvg round in aclmpi, pfl-research and Flower, on pfl's CIFAR-10 benchmark.

    python benchmarks/fedavg_peers.py PYTHON [--model mlp] [--tuned] [--bf16] [--rounds 26]

PYTHON is an interpreter with `pfl`, `flwr[simulation]` and the same PyTorch. All three get the
same clients, first weights and cores. Ray listens on every interface, so on a shared machine run
this in a network namespace of its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import CONFIGS, table
from safetensors.torch import save_file

from aclmpi.config import load_config
from aclmpi.app.console import Console
from aclmpi.distributed.devices import usable_cores
from aclmpi.distributed.world import World
from aclmpi.app.preparation import prepared
from aclmpi.engine.stacks import state_of

PEERS, CORES = Path(__file__).parent / "peers", len(usable_cores())
ENVIRONMENT = os.environ | {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "PFL_WORKER_ADDRESSES": ",".join(f"127.0.0.1:{29500 + n}" for n in range(CORES)),
}


def write_task(folder: Path, args: argparse.Namespace) -> None:
    overrides = [f"model={args.model}", f"fed.share={args.cohort / 1000}", "data.test_samples=5"]
    config = load_config(CONFIGS / "pfl-cifar10.yaml", overrides)
    with prepared(config, World(), Console(False)) as bench:
        for prefix, data, shape in (("", bench.train, (1000, 50)), ("test_", bench.test, (5000,))):
            x = bench.federation.encoding.prepare(data.x).contiguous()
            np.save(folder / f"{prefix}x.npy", x.unflatten(0, shape))
            np.save(folder / f"{prefix}y.npy", data.y.view(shape))
        save_file(state_of(bench.model), folder / "first.safetensors")
    settings = vars(args) | {"cores": CORES, "config": config.plain()}
    (folder / "settings.json").write_text(json.dumps(settings))


def contest(folder: Path, commands: list[list[str]], script: str) -> dict[str, float]:
    with (folder / "log").open("w+") as log:
        jobs = [
            subprocess.Popen(
                [*command, PEERS / script, folder],
                env=ENVIRONMENT | {"PFL_WORKER_RANK": str(n)},
                stdout=log,
                stderr=log,
            )
            for n, command in enumerate(commands)
        ]
        if sum(job.wait() for job in jobs) or not (folder / "result.json").exists():
            raise SystemExit((folder / "log").read_text()[-3000:])
    return json.loads((folder / "result.json").rename(folder / f"{script}.json").read_text())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("--model", choices=["pfl-cnn", "mlp"], default="pfl-cnn")
    parser.add_argument("--rounds", type=int, default=26)
    parser.add_argument("--cohort", type=int, default=50)
    parser.add_argument("--tuned", action="store_true", help="give the peers our model layout")
    parser.add_argument("--bf16", action="store_true", help="even where it is emulated")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_task(folder := Path(scratch), args)
        found = {
            "aclmpi": contest(
                folder, [["mpirun", "-n", str(CORES), sys.executable]], "with_aclmpi.py"
            ),
            "pfl": contest(folder, [[args.python]] * CORES, "with_pfl.py"),
            "Flower": contest(folder, [[args.python]], "with_flower.py"),
        }
    ours = found["aclmpi"]["seconds"]
    rows = [
        (k, f"{r['seconds']:.3f}", f"{r['seconds'] / ours:.2f}×", f"{r['accuracy']:.1%}")
        for k, r in found.items()
    ]
    table(["System", "Seconds a round", "Against aclmpi", "Accuracy"], rows)
