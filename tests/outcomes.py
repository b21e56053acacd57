"""Made-up sites whose outcome is a number, a time to an event, or a rare class."""

import numpy as np
import pandas as pd

KEYS = {
    "regression": {"label": "y"},
    "survival": {"label": "y", "event": "died"},
    "classification": {"label": "y"},
}
FEATURES = [f"x{i}" for i in range(6)]
COMMON, CONTESTED = np.array([0.5, -0.4, 0, 0, 0, 0]), np.array([0, 0, 0.5, -0.4, 0.2, 0])


def sites(task, signs=(1, 1, -1, -1), rows=150, seed=0, shifts=None):
    """Each site has the contested effects times its sign. `truth` is the linear predictor."""
    rng, parts = np.random.default_rng(seed), []
    for site, sign in enumerate(signs):
        x = rng.standard_normal((rows, len(FEATURES))).round(3)
        truth = x @ (COMMON + sign * CONTESTED) + (shifts[site] if shifts else 0)
        part = pd.DataFrame(x, columns=FEATURES).assign(site=f"s{site}", truth=truth)
        if task == "regression":
            part["y"] = (100 + 20 * (truth + 0.5 * rng.standard_normal(rows))).round(2)
        elif task == "survival":
            event, end = 100 * rng.exponential(np.exp(-1.5 * truth)), rng.uniform(0, 400, rows)
            part["y"], part["died"] = np.minimum(event, end).round(2), (event < end).astype(int)
        else:
            part["y"] = (rng.random(rows) < 1 / (1 + np.exp(3.55 - truth))).astype(int)
        parts.append(part)
    return pd.concat(parts, ignore_index=True)


def config_for(frame, task, path="t.csv", **sections):
    frame.to_csv(path, index=False)
    data = {"path": path, "client": "site", "ignore": "truth"} | KEYS[task]
    return {"data": data | sections.pop("data", {})} | sections


def held_out(frame, run):
    """The test rows, and what the run predicts for them."""
    import aclmpi

    rows = np.sort(pd.read_csv(f"{run}/test_rows.csv")["line"].to_numpy() - 2)
    frame.iloc[rows].to_csv("held-out.csv", index=False)
    said = aclmpi.predict(run, "held-out.csv").to_frame()
    return pd.concat([frame.iloc[rows].reset_index(drop=True), said], axis=1)
