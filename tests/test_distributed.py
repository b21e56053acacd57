"""Everything here starts a real mpirun."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from reference import plain_training
from support import TESTS, execute, finish, largest_difference, read_json, start, write_clients

import aclmpi
from aclmpi.methods import IN_ROUNDS
from aclmpi.distributed.devices import pick_device, thread_share
from aclmpi.distributed.placement import place
from aclmpi.distributed.reducer import choose_route

ON_RANKS = (sys.executable, TESTS / "on_ranks.py")
CHECKS = [
    *("chunked_messages", "awkward_tensors", "gradients", "local_steps", "batch_norm"),
    *("thousands_of_groups", "own_files_only", "own_share_of_memory", "shared_cores"),
    *("idle_ranks_and_labels", "one_clients_nan"),
]
CASES = [
    ["model=mlp"],
    ["model=own_models:plain", "train.gradient=exact"],
    ["model=own_models:plain", "train.overlap=true", "train.weight_decay=auto"],
    ["model=own_models:plain", "train.batch=1"],
]


@pytest.fixture(scope="module")
def three_ranks(tmp_path_factory):
    """One launch runs all the checks, since starting three ranks takes longer than any."""
    folder = tmp_path_factory.mktemp("ranks")
    write_clients(folder / "clients")
    (folder / "cases.json").write_text(json.dumps(CASES))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return folder, finish(start(*ON_RANKS, *CHECKS, ranks=3))


@pytest.mark.parametrize("check", CHECKS)
def test_on_three_ranks(three_ranks, check):
    done = three_ranks[1]
    assert f"passed {check}\n" in done.stdout, done.stderr


@pytest.mark.parametrize("case", range(len(CASES)))
def test_distributed_training_matches_plain_pytorch(three_ranks, arrays, case):
    plain = plain_training(arrays, CASES[case], 20)
    held = [torch.load(three_ranks[0] / f"case{case}-rank{rank}.pt") for rank in range(3)]
    assert [sum(model in states for states in held) for model in range(3)] == [3, 3, 1]
    for states in held:
        for model, state in states.items():
            torch.testing.assert_close(state, plain[model].state_dict(), atol=1e-5, rtol=0)


def test_more_ranks_than_clients(three_ranks):
    folder = three_ranks[0] / "three-ranks"
    aclmpi.run(folder / "config.yaml", "alone")
    assert largest_difference(folder, "alone") < 1e-5


def test_one_two_and_three_ranks_agree():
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
            "methods": ["aclmm", "auto"],
            "plan": {"divergence": "joint", "capacity": "auto"},
        },
    }
    configs["rounds"] = {
        "data": data | {"shift": {"kind": "rotation", "groups": 2}},
        "methods": list(IN_ROUNDS),
        "plan": {"groups": 2, "divergence": "conditional"},
        "fed": {
            "rounds": 6,
            "share": 0.4,
            "epochs": 1,
            "lr": 0.1,
            "alignment": {"eta": 0.5, "partners": True},
        },
    }
    configs = {name: config | {"train": {"steps": 60}} for name, config in configs.items()}
    Path("configs.json").write_text(json.dumps(configs))
    for ranks in (1, 2, 3):
        execute(*ON_RANKS, "run_configs", ranks=ranks)
    for name in configs:
        one = read_json(f"{name}-1/results.json")["methods"]
        for ranks in (2, 3):
            results = read_json(f"{name}-{ranks}/results.json")
            assert results["environment"]["ranks"] == ranks
            for method, found in results["methods"].items():
                assert found["groups"] == one[method]["groups"]
                assert found["accuracy"] == pytest.approx(one[method]["accuracy"], abs=0.005)
            assert name != "rounds" or largest_difference("rounds-1", f"rounds-{ranks}") < 1e-4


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
