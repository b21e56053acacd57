"""Time and memory for loading a CSV file, as it grows to a million rows.

python benchmarks/big_table.py
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from harness import measured, table

from aclmpi.config import load_config
from aclmpi.data.loading import load_federation
from aclmpi.distributed.world import World


def write(path: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    columns = {
        "id": np.arange(rows),
        "site": rng.integers(50, size=rows),
        "y": rng.choice(["ill", "well"], rows),
    }
    columns |= {f"x{i}": rng.standard_normal(rows).round(4) for i in range(8)}
    columns |= {f"c{i}": rng.choice(["red", "green", "blue", ""], rows) for i in range(4)}
    pd.DataFrame(columns).to_csv(path, index=False)


def measure(rows: int) -> tuple[float, float, float]:
    with tempfile.TemporaryDirectory() as scratch:
        write(path := Path(scratch, "t.csv"), rows)
        process = subprocess.Popen([sys.executable, __file__, path], stdout=subprocess.PIPE)
        peak = measured(process)
        return path.stat().st_size / 2**20, float(process.stdout.read()), peak / 2**20


if __name__ == "__main__":
    if len(sys.argv) > 1:
        data = load_config({"data": {"path": sys.argv[1], "label": "y", "client": "site"}}).data
        began = time.perf_counter()
        load_federation(data, 0, World())
        print(time.perf_counter() - began)
    else:
        found = ((rows, measure(rows)) for rows in (1000, 250_000, 500_000, 1_000_000))
        rows = (
            [f"{n:,}", f"{size:.0f}", f"{seconds:.1f}", f"{peak:.0f}"]
            for n, (size, seconds, peak) in found
        )
        table(["Rows", "File, MiB", "Loading, s", "Peak memory, MiB"], rows)
