"""Everything here starts a real mpirun."""

import itertools
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from reference import plain_training
from support import (
    IN_ROUNDS,
    TESTS,
    execute,
    finish,
    largest_difference,
    read_json,
    start,
    write_clients,
    write_leaf,
)
from tables import DATA, patients, save

import aclmpi
from aclmpi.distributed.devices import pick_device, thread_share
from aclmpi.distributed.placement import balance, place
from aclmpi.distributed.reducer import choose_route

ON_RANKS = (sys.executable, TESTS / "on_ranks.py")
CHECKS = [
    *("chunked_messages", "awkward_tensors", "mail", "gradients", "local_steps", "batch_norm"),
    *("thousands_of_teams", "own_files_only", "own_share_of_memory", "shared_cores"),
    *("different_copies", "every_source_can_be_borrowed", "interrupted_teams"),
    *("idle_ranks_and_labels", "one_clients_nan"),
]
# Whether clients are pinned to their ranks, whether the update is sharded, and overrides.
CASES = [
    (True, False, ["model=mlp"]),
    (False, True, ["model=mlp", "train.weight_decay=auto"]),
    (False, True, ["model.hidden=[]", "train.optimizer=adamw"]),
    (True, True, ["model=own_models:plain", "train.gradient=exact"]),
    (False, False, ["model=own_models:plain", "train.gradient=exact"]),
    (True, False, ["model=own_models:plain", "train.overlap=true", "train.weight_decay=auto"]),
    (True, False, ["model=own_models:plain", "train.batch=1"]),
]
SIX = {"source": "digits", "clients": 6, "samples": 300, "sizes": 2, "min_size": 20}
INTERRUPTED = {
    "handed-over": {"methods": ["local", "centralized", "finetuned"]},
    "sharded": {
        "methods": ["centralized", "finetuned"],
        "model": {"name": "mlp", "hidden": [2000]},
    },
    "rounds": {"methods": ["fedrep", "fedhenn"], "fed": {"rounds": 10, "share": 0.5, "epochs": 1}},
}


def write_sources():
    save(patients())
    Path("tables").mkdir()
    for name, own in pd.read_csv(DATA["path"]).groupby(DATA["client"]):
        own.drop(columns=DATA["client"]).to_csv(f"tables/{name}.csv", index=False)
    for number, pixels in enumerate(
        np.random.default_rng(0).integers(256, size=(48, 8, 8), dtype=np.uint8)
    ):
        Path(folder := f"images/site{number % 4}/class{number % 3}").mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(pixels).save(f"{folder}/{number}.png")
    for source in ("femnist", "sent140"):
        write_leaf(source, source, users=5)
    return {
        "table": DATA | {"evaluate": "validation"},
        "subjects": DATA | {"subject": "dose", "evaluate": "validation"},
        "tables": {"path": "tables", "label": DATA["label"]},
        "public": SIX | {"shift": {"kind": "rotation", "angles": [0, 30]}},
        **{
            source: {"source": source, "path": source}
            for source in ("images", "femnist", "sent140")
        },
    }


@pytest.fixture(scope="module")
def three_ranks(tmp_path_factory):
    """One launch runs all the checks, since starting three ranks takes longer than any."""
    folder = tmp_path_factory.mktemp("ranks")
    write_clients(folder / "clients")
    (folder / "cases.json").write_text(json.dumps(CASES))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        Path("sources.json").write_text(json.dumps(write_sources()))
        train = {"steps": 16, "finetune_steps": 8, "evaluations": 3, "weight_decay": 0.01}
        configs = {name: own | {"data": SIX, "train": train} for name, own in INTERRUPTED.items()}
        Path("interrupted.json").write_text(json.dumps(configs))
        return folder, finish(start(*ON_RANKS, *CHECKS, ranks=3))


@pytest.mark.parametrize("check", CHECKS)
def test_on_three_ranks(three_ranks, check):
    done = three_ranks[1]
    assert f"passed {check}\n" in done.stdout, done.stderr


@pytest.mark.parametrize("case", range(len(CASES)))
def test_distributed_training_matches_plain_pytorch(three_ranks, arrays, case):
    plain = [model.state_dict() for model in plain_training(arrays, CASES[case][2], 20)]
    for rank in range(3):
        ours = torch.load(three_ranks[0] / f"case{case}-rank{rank}.pt")
        torch.testing.assert_close(ours, plain, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", INTERRUPTED)
def test_what_three_ranks_left_unfinished_one_completes(three_ranks, name):
    stopped, whole = (three_ranks[0] / f"{name}-{end}" for end in ("stopped", "whole"))
    assert read_json(max(stopped.glob("checkpoints/0*/manifest.json")))["state"]["running"]
    aclmpi.run(stopped / "config.yaml", stopped, resume=True)
    assert largest_difference(stopped, whole) < 1e-5


def test_more_ranks_than_clients(three_ranks):
    folder = three_ranks[0] / "three-ranks"
    aclmpi.run(folder / "config.yaml", "alone")
    assert largest_difference(folder, "alone") < 1e-5


@pytest.fixture(scope="module")
def on_each_count(tmp_path_factory):
    """Costs are planted, so that these small models get the teams that large ones would."""
    data = {"source": "digits", "clients": 11, "samples": 700, "sizes": 2, "min_size": 20}
    methods = ["local", "centralized", "finetuned", "personalized", "aclmm", "aclc", "auto"]
    configs = {
        "labels": {
            "data": data | {"split": "dirichlet"},
            "methods": methods,
            "plan": {"groups": 3},
        },
        "angles": {
            "data": data | {"shift": "rotation", "crop": 7},
            "methods": ["aclmm", "centralized"],
            "plan": {"divergence": "joint", "groups": 2},
        },
        "rounds": {
            "data": data | {"shift": {"kind": "rotation", "groups": 2}},
            "methods": IN_ROUNDS,
            "plan": {"groups": 2, "divergence": "conditional"},
            "fed": {
                "rounds": 4,
                "share": 0.4,
                "epochs": 1,
                "lr": 0.1,
                "alignment": {"eta": 0.5, "partners": True},
            },
        },
    }
    configs["mixed"] = configs["rounds"] | {
        "methods": ["local", "fedhenn-hetero"],
        "models": ["mlp", {"name": "mlp", "hidden": [12, 5]}],
    }
    configs = {
        f"{name}-{placement}": config | {"train": {"steps": 20, "placement": placement}}
        for name, config in configs.items()
        for placement in ("auto", "fixed")
    }
    folder = tmp_path_factory.mktemp("counts")
    (folder / "configs.json").write_text(json.dumps(configs))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for ranks in (1, 2, 3, 8):
            execute(*ON_RANKS, "run_configs", ranks=ranks)
    return folder


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("placement", ["auto", "fixed"])
@pytest.mark.parametrize("name", ["labels", "angles", "rounds", "mixed"])
def test_any_number_of_ranks_gives_the_same_groups_and_models(
    on_each_count, name, placement, ranks
):
    alone, shared = on_each_count / f"{name}-auto-1", on_each_count / f"{name}-{placement}-{ranks}"
    one, results = read_json(alone, "results.json"), read_json(shared, "results.json")
    assert results["environment"]["ranks"] == ranks
    for method, found in results["methods"].items():
        assert found["groups"] == one["methods"][method]["groups"]
        assert found["accuracy"] == pytest.approx(one["methods"][method]["accuracy"], abs=0.005)
        np.testing.assert_allclose(
            found["curves"]["loss"], one["methods"][method]["curves"]["loss"], atol=1e-4
        )
    assert largest_difference(alone, shared) < 1e-4
    examples = [rank["examples"] for rank in results["schedule"]["ranks"]]
    assert sum(examples) == one["schedule"]["ranks"][0]["examples"]


def test_those_runs_handed_a_model_over_and_formed_teams(on_each_count):
    two, eight = (
        read_json(on_each_count, f"angles-auto-{n}/results.json")["schedule"] for n in (2, 8)
    )
    assert two["teams"] == {"aclmm": 1, "centralized": 1}
    assert [rank["examples"] for rank in two["ranks"]] == [30 * 32, 30 * 32]
    assert min(eight["teams"].values()) > 1
    assert (
        1
        < read_json(on_each_count, "rounds-auto-8/results.json")["schedule"]["teams"]["fedrep"]
        < 8
    )


def test_a_ranks_memory_for_models_falls_as_ranks_are_added(on_each_count):
    def most(name, ranks):
        usage = read_json(on_each_count, f"{name}-auto-{ranks}/results.json")["schedule"]["ranks"]
        return max(rank["model_bytes"] for rank in usage)

    assert most("labels", 1) > most("labels", 8)


def test_a_round_is_balanced_within_grahams_bound_and_mostly_stays_at_home():
    rng = np.random.default_rng(0)
    for _ in range(30):
        work, homes = rng.integers(1, 30, 7).astype(float), rng.integers(3, size=7)
        best = min(np.bincount(p, work).max() for p in itertools.product(range(3), repeat=7))
        assert np.bincount(balance(work, homes, 3), work).max() <= 1.02 * 4 / 3 * best
    homes = np.array([0, 0, 0, 0, 1, 1])
    assert (balance(np.ones(6), homes, 2) != homes).sum() == 1


def test_clients_go_largest_first_to_the_lightest_rank_that_sees_them():
    assert place([1, 9, 5, 4], 2).tolist() == [0, 0, 1, 1]
    assert place([1, 9, 5, 4], 2, [[0, 1], [0, 1], [0], [0, 1]]).tolist() == [1, 0, 0, 1]
    assert np.bincount(place([3] * 7, 3)).tolist() == [3, 2, 2]


def test_ranks_on_a_node_take_their_own_gpu_and_share_of_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert [pick_device("auto", rank, 4).index for rank in range(5)] == [0, 1, 2, 3, 0]
    assert pick_device("auto", 3, 1).index == 0 and pick_device("auto", 1, 0).type == "cpu"
    with pytest.raises(aclmpi.InputError, match="sees no GPU"):
        pick_device("cuda", 0, 0)
    node, left, right = frozenset(range(16)), frozenset(range(8)), frozenset(range(8, 16))
    assert thread_share(node, [node] * 4) == 4 and thread_share(left, [left, right]) == 8


def test_the_route_of_a_reduction():
    assert choose_route(["a", "b"], nccl=True, cuda_aware=True) == "nccl"
    assert choose_route(["a", "a"], nccl=True, cuda_aware=True) == "cuda-mpi"
    assert choose_route(["a", "b"], nccl=False, cuda_aware=False) == "host"
    assert choose_route(["a", None], nccl=True, cuda_aware=True) == "host"
