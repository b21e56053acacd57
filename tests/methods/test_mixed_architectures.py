"""Clients that keep their own networks, in groups that share their data."""

from pathlib import Path

import pytest
import torch
from support import ACLMPI, execute, largest_difference, read_json, save_config, stored_models

import aclmpi
from aclmpi.app.cli import main

WIDE, NARROW = {"name": "mlp", "hidden": [16]}, {"name": "mlp", "hidden": [6, 6]}
MODELS = [WIDE | {"clients": ["c0", "c3", "c4"]}, NARROW | {"clients": ["c1", "c2", "c5"]}]
PLAN = {"divergence": "conditional", "groups": 2, "capacity": 2}


def test_each_architecture_is_trained_as_if_the_whole_group_had_it(arrays):
    """Without sampling: every example is in every batch."""
    for client in range(6):
        Path(f"clients/c{client}.npz").write_bytes(
            Path(f"clients/c{client // 3 * 3}.npz").read_bytes()
        )
    keys = arrays | {"methods": ["given"], "plan": {"given": {"a": "c0,c1,c2", "b": "c3,c4,c5"}}}
    keys["train"] = {"steps": 200, "batch": 256}
    found = aclmpi.run(keys | {"models": MODELS}, "mixed")["methods"]["given"]
    assert found["groups"] == [0, 1, 1, 2, 2, 3]
    assert read_json("mixed/plan.json")["methods"]["given"]["partners"] == [0, 0, 0, 1, 1, 1]
    for name, model, clients in (("wide", WIDE, (0, 3)), ("narrow", NARROW, (1, 5))):
        alike = aclmpi.run(keys | {"model": model}, name)["methods"]["given"]
        for client in clients:
            ours, theirs = (aclmpi.load_model(run, f"c{client}") for run in ("mixed", name))
            assert [p.shape for p in ours.parameters()] == [p.shape for p in theirs.parameters()]
            assert found["per_client"][client] == pytest.approx(
                alike["per_client"][client], abs=0.06
            )


def test_the_same_on_two_ranks_and_a_newcomer_gets_a_model_of_its_group(arrays):
    arrays |= {"models": MODELS, "methods": ["aclmm", "aclc", "auto", "finetuned"], "plan": PLAN}
    arrays["train"] |= {"steps": 60, "finetune_steps": 5}
    config = save_config(arrays)
    assert main(["run", config, "--out", "one"]) == 0
    execute(ACLMPI, "run", config, "train.placement=fixed", "--out", "two", ranks=2)
    assert largest_difference("one", "two") < 1e-4
    for method in ("aclmm", "aclc", "auto"):
        assert read_json("one/plan.json")["methods"][method]["partners"] == [0, 0, 0, 1, 1, 1]
    widths = [
        len(model["1.bias"]) for name, model in stored_models("one").items() if "auto/" in name
    ]
    assert widths == [16, 6, 16, 6]
    assert aclmpi.join("one", "clients/c5.npz", "new")["models"]["auto"] in (2, 3)
    assert aclmpi.load_model("one", "new")(torch.zeros(1, 8)).shape == (1, 3)
    assert "2 groups" in Path("one/report.html").read_text()
