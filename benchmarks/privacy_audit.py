"""An empirical audit: how well can a reader of the run folder tell whether one row was there?

    python benchmarks/privacy_audit.py [--epsilon 2] [--runs 200]

Two data sets differ by a worst-case row: it is at the far end of every input's range, where no
other row is, so its gradient is clipped to the full bound and nothing hides it. Each is run many
times, with a single step that takes nearly all of the budget. The reader adds up the stored
weights along that row's direction, and says "present" above a threshold that it has learnt from
other runs.

An (ε, δ)-private run keeps the reader's rates to TPR ≤ exp(ε) FPR + δ. Clopper and Pearson's
bounds on those rates thus give a lower bound on ε, at 95% confidence, that assumes nothing. The
second bound assumes that the rates trade off as a Gaussian mechanism's do, and is tighter (Nasr
et al., USENIX Security 2023).

The audit is repeated with the noise cut to a tenth. It fails unless both bounds are below the
stated ε with the real noise, and above it with the cut noise.
"""

import argparse
import math
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from dp_accounting import get_epsilon_gaussian
from harness import run_in, table
from safetensors.numpy import load_file
from scipy.stats import binomtest, norm

from aclmpi.privacy import vault

DELTA = 1e-5
INPUTS = 32
BACKGROUND_ROWS = 40
PILOT_RUNS = 20


class Audit(NamedTuple):
    true_positive_rate: float
    false_positive_rate: float
    lower_bound: float
    gaussian_lower_bound: float


def write_client(folder: Path, *, with_row: bool) -> None:
    """Write rows whose gradients cancel, and perhaps the worst-case row."""
    x = np.zeros((BACKGROUND_ROWS, INPUTS), np.float32)
    y = np.arange(BACKGROUND_ROWS) % 2
    arrays = {"x_train": x, "y_train": y, "x_test": x, "y_test": y}
    if with_row:
        arrays["x_train"] = np.vstack([x, np.ones((1, INPUTS), np.float32)])
        arrays["y_train"] = np.append(y, 1)
    folder.mkdir()
    np.savez(folder / "site.npz", **arrays)


def evidence(data: Path, epsilon: float) -> float:
    """Run once, and return how far the stored model leans towards the worst-case row."""
    config = {
        "data": {"source": "arrays", "path": data},
        "methods": ["centralized"],
        "train": {"steps": 1},
        "privacy": {"epsilon": epsilon, "delta": DELTA, "schema": {"x": [-1, 1], "y": [0, 1]}},
    }
    with tempfile.TemporaryDirectory() as scratch:
        run_in(Path(scratch, "run"), config)
        tensors = load_file(Path(scratch, "run/models/centralized/0.safetensors"))
    (weights,) = (tensor for tensor in tensors.values() if tensor.ndim == 2)
    against, towards = weights.sum(1)
    return float((towards - against) / np.linalg.norm(weights))


def audit(epsilon: float, runs: int) -> Audit:
    with tempfile.TemporaryDirectory() as scratch:
        absent, present = Path(scratch, "absent"), Path(scratch, "present")
        write_client(absent, with_row=False)
        write_client(present, with_row=True)
        pilot = [evidence(data, epsilon) for data in (absent, present) for _ in range(PILOT_RUNS)]
        threshold = np.mean(pilot)
        false_alarms, hits = (
            sum(evidence(data, epsilon) > threshold for _ in range(runs))
            for data in (absent, present)
        )

    # Each end is one-sided at 97.5%, so both hold together at 95%.
    least_hit_rate = binomtest(int(hits), runs).proportion_ci().low
    most_alarm_rate = binomtest(int(false_alarms), runs).proportion_ci().high
    by_alarms = (least_hit_rate - DELTA) / most_alarm_rate
    by_misses = (1 - most_alarm_rate - DELTA) / (1 - least_hit_rate)
    separation = norm.ppf(least_hit_rate) - norm.ppf(most_alarm_rate)
    return Audit(
        true_positive_rate=hits / runs,
        false_positive_rate=false_alarms / runs,
        lower_bound=math.log(max(by_alarms, by_misses, 1)),
        gaussian_lower_bound=get_epsilon_gaussian(1 / separation, DELTA) if separation > 0 else 0,
    )


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--epsilon", type=float, default=2)
    parser.add_argument("--runs", type=int, default=200)
    args = parser.parse_args()

    real = audit(args.epsilon, args.runs)
    noised = vault.noised
    with mock.patch.object(vault, "noised", lambda sums, deviations: noised(sums, deviations / 10)):
        cut = audit(args.epsilon, args.runs)

    headers = ["Noise", "Stated ε", "Found", "False alarms", "ε is at least", "If Gaussian"]
    rows = [
        [name, f"{args.epsilon:g}", *(f"{value:.2f}" for value in result)]
        for name, result in (("real", real), ("a tenth", cut))
    ]
    table(headers, rows)
    if max(real.lower_bound, real.gaussian_lower_bound) > args.epsilon:
        raise SystemExit("The run gives away more than its stated ε.")
    if min(cut.lower_bound, cut.gaussian_lower_bound) <= args.epsilon:
        raise SystemExit("The audit is too weak to notice a tenth of the noise. Give it more runs.")


if __name__ == "__main__":
    main()
