import numpy as np
import pytest
from outcomes import config_for, sites
from reference import job_of
from support import ACLMPI, execute, largest_difference, save_config, set_up

import aclmpi
from aclmpi.engine.stepwise.batches import WeightedBatches
from aclmpi.engine.stepwise.teammates import Teammate
from aclmpi.planning.plan import weights_by_size

OVERFITS = {"steps": 600, "optimizer": "adamw", "lr": 0.02, "weight_decay": 0}


def test_held_out_rows_are_never_drawn_and_all_others_are():
    with set_up(config_for(sites("regression", rows=40), "regression")) as setup:
        federation, groups = setup.data.federation, np.zeros(4, int)
        job = job_of(groups, weights_by_size(groups, federation.sizes), 99, 0.1, held=((2, 5),))
        batches = WeightedBatches(job, [0], Teammate(), setup.data, setup.config.train, seed=0)
        drawn = {row for step in range(99) for row in batches.at(step).rows[0].tolist()}
    assert drawn == set(np.flatnonzero(~np.isin(federation.train.folds, (2, 5))))


def test_patience_saves_steps_and_error_alike_on_any_ranks():
    config = config_for(sites("regression", [1] * 4, 80), "regression", model="mlp")
    config["methods"] = ["centralized", "local"]
    plain = aclmpi.run(config | {"train": OVERFITS}, "plain")
    config["train"] = OVERFITS | {"patience": 3}
    early = aclmpi.run(config, "early")
    for name in config["methods"]:
        errors = [run["methods"][name]["metrics"]["rmse"]["mean"] for run in (early, plain)]
        assert errors[0] < 0.95 * errors[1]
    work = [run["schedule"]["ranks"][0]["examples"] for run in (early, plain)]
    assert work[0] < work[1] / 2
    execute(ACLMPI, "run", save_config(config), "train.placement=fixed", "--out", "three", ranks=3)
    assert largest_difference("early", "three") == pytest.approx(0, abs=1e-3)
