"""`auto` on real tables, beside models of the pooled rows on the same splits.

    python benchmarks/tables.py FOLDER [TABLE ...] [--ranks 2] [--seeds 3] [--keep FILE]

FOLDER has the tables as CSV files, each with the client in its first column. A config names only
columns. Each run is a job of its own, timed from start to end; its predictions are scored here.
`--keep` stores the references' scores, which take most of the time, for the next call.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from statistics import geometric_mean, mean
from typing import Any

import numpy as np
import pandas as pd
import pooled
from harness import table
from lifelines.utils import concordance_index

import aclmpi

SURVIVAL = {"label": "time", "event": "event"}
TABLES: dict[str, dict[str, Any]] = {
    "heart-flamby": {"label": "disease", "ignore": ["split"]},
    "contraception": {"label": "use"},
    "landmine": {"label": "mine"},
    "vehicle": {"label": "aav", "ignore": ["run"]},
    "gusto": {"label": "day30", "ignore": ["grpl", "grps"]},
    "radon": {"label": "log_radon"},
    "school": {"label": "score"},
    "ames": {"label": "Sale_Price"},
    "beijing-air": {"label": "pm25", "ignore": ["pm10"]},
    "parkinsons": {"label": "total_updrs", "ignore": ["motor_updrs", "test_time"]},
    "chem97": {"label": "score", "ignore": ["school"], "task": "regression"},
    "tcga-brca": SURVIVAL | {"ignore": ["split"]},
    "stroke-ist": SURVIVAL | {"ignore": ["hospnum", "dead14"]},
    "bladder-eortc": SURVIVAL,
}


def trial(path: Path, keys: dict[str, Any], seed: int, ranks: int) -> tuple[pooled.Split, dict]:
    frame = pd.read_csv(path)
    client = frame.columns[0]
    frame[client] = frame[client].astype(str)
    with tempfile.TemporaryDirectory() as folder:
        config, out, rows = (Path(folder, name) for name in ("config.json", "run", "test.csv"))
        data = {"path": str(path.resolve()), "client": client} | keys
        config.write_text(json.dumps({"seed": seed, "data": data}))
        job = ["mpirun", "-n", str(ranks), sys.executable, "-m", "aclmpi", "run", config]
        began = time.perf_counter()
        subprocess.run([*job, "--out", out], check=True, stdout=subprocess.DEVNULL)
        found = {"seconds": time.perf_counter() - began}
        test = np.sort(pd.read_csv(out / "test_rows.csv")["line"].to_numpy() - 2)
        pd.read_csv(path, dtype=str, keep_default_na=False).iloc[test].to_csv(rows, index=False)
        said = aclmpi.predict(out, rows).to_frame()
        found["groups"] = json.loads((out / "results.json").read_text())["methods"]["auto"][
            "models"
        ]
    targets = [keys[key] for key in ("label", "event") if key in keys]
    y = frame[targets].to_numpy().squeeze()
    if "risk" in said:
        found["auto"] = concordance_index(y[test, 0], -said["risk"], y[test, 1])
    elif "lower" in said:
        found["coverage"] = np.mean((said["lower"] <= y[test]) & (y[test] <= said["upper"]))
    else:
        y = y == max(y)
    features = frame.drop(columns=targets + keys.get("ignore", []))
    split = pooled.Split(features, y, np.setdiff1d(frame.index, test), test)
    if "risk" not in said:
        found["auto"] = split.loss(test, said.iloc[:, -1] if split.binary else said["prediction"])
    return split, found


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(TABLES))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--keep", type=Path)
    args = parser.parse_args()
    kept = json.loads(args.keep.read_text()) if args.keep and args.keep.exists() else {}
    losses, survival, ratios = [], [], []
    for name in args.names:
        path, keys, trials = next(args.folder.glob(f"{name}.csv*")), TABLES[name], []
        for seed in range(args.seeds):
            split, found = trial(path, keys, seed, args.ranks)
            if (key := f"{name} {seed} {split.test.sum()}") not in kept:
                kept[key] = (pooled.cox if "event" in keys else pooled.references)(split)
            if args.keep:
                args.keep.write_text(json.dumps(kept))
            trials.append(found | kept[key])
            print(name, seed, trials[-1], file=sys.stderr, flush=True)
        means = pd.DataFrame(trials).mean()
        last = [
            ", ".join(str(t["groups"]) for t in trials),
            f"{max(t['seconds'] for t in trials):.0f}",
        ]
        if "event" in keys:
            survival.append([name, *(f"{means[m]:.3f}" for m in ("auto", *kept[key])), *last])
            continue
        best = min(kept[key], key=means.get)
        ratios.append(means["auto"] / means[best])
        each = ", ".join(f"{t['auto'] / t[best]:.3f}" for t in trials)
        covered = f"{mean(t['coverage'] for t in trials):.1%}" if "coverage" in means else ""
        losses.append([name, best, f"{ratios[-1]:.3f}", each, covered, *last])
    if losses:
        losses.append(["Geometric mean", "", f"{geometric_mean(ratios):.3f}", "", "", "", ""])
        table(
            ["Table", "Best reference", "Ratio", "By split", "Coverage", "Groups", "Seconds"],
            losses,
        )
    if survival:
        table(["Table", "auto", "Cox", "Cox with clients", "Groups", "Seconds"], survival)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # of rare values in small folds
    main()
