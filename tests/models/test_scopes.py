"""A frozen tensor is stored and sent once, and every model that is served has it."""

import copy
from pathlib import Path

import numpy as np
import own_models
import pytest
import torch
from safetensors.torch import load_file
from support import ACLMPI, execute, read_json, save_config, stored_models
from torch import nn

import aclmpi
from aclmpi.models import scopes
from aclmpi.models.intercepts import WithIntercepts


def with_stored_frozen(model):
    scopes.adopt_stored_frozen(model, scopes.frozen_state(model))
    return model


def test_frozen_parameters_and_the_statistics_of_resting_layers_are_frozen():
    first, second = nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2, bias=False)
    second.weight = first.weight
    model = nn.Sequential(first, second, nn.BatchNorm1d(2).eval(), nn.BatchNorm1d(2))
    statistics = {"2.running_mean", "2.running_var", "2.num_batches_tracked"}
    assert scopes.frozen_state(model).keys() == {"0.weight", "0.bias", "1.weight"} | statistics


def test_only_what_is_stored_and_unchanged_is_left_out():
    model = own_models.frozen((8,), 3)
    assert scopes.state_to_send(model).keys() == model.state_dict().keys()
    model = copy.deepcopy(with_stored_frozen(model))
    assert scopes.state_to_send(model).keys() == {"2.weight", "2.bias"}
    model[0].bias.data += 1
    assert scopes.state_to_send(model).keys() == {"0.bias", "2.weight", "2.bias"}
    wrapped = scopes.state_to_send(WithIntercepts(model, torch.zeros(2, 3)))
    assert "network.0.bias" in wrapped and "network.0.weight" not in wrapped


def test_a_sent_state_may_lack_frozen_tensors_and_no_others():
    sender = with_stored_frozen(own_models.frozen((8,), 3))
    receiver = copy.deepcopy(sender)
    nn.init.ones_(sender[2].weight)
    sent = scopes.state_to_send(sender)
    scopes.load_sent_state(receiver, sent)
    torch.testing.assert_close(receiver.state_dict(), sender.state_dict(), rtol=0, atol=0)
    del sent["2.bias"]
    with pytest.raises(RuntimeError, match=r"Missing.*2\.bias"):
        scopes.load_sent_state(receiver, sent)


def test_a_large_frozen_body_is_stored_once_and_never_mailed(arrays):
    arrays |= {"model": "own_models:large_frozen", "methods": ["local", "finetuned", "fedavg"]}
    arrays["train"] = {"steps": 4, "finetune_steps": 2, "checkpoint_seconds": 0}
    arrays["train"] |= {"placement": "fixed"}
    arrays["fed"] = {"rounds": 2, "epochs": 1}
    execute(ACLMPI, "run", save_config(arrays), "--out", "r", ranks=2)

    body = Path("r/models/frozen-0.safetensors").stat().st_size
    assert body > 1_000_000
    assert all(state.keys() == {"3.weight", "3.bias"} for state in stored_models("r").values())
    results = read_json("r/results.json")
    assert all(0 < rank["bytes_sent"] < body for rank in results["schedule"]["ranks"])

    # The body is random, so only the stored one gives the answers that were scored.
    examples = np.load("clients/c5.npz")
    for method in arrays["methods"]:
        answers = aclmpi.predict("r", "clients/c5.npz", "c5", method).labels
        scored = np.split(np.load("r/scores.npz")[method], 6)[5]
        assert ((answers == examples["y_test"]) == scored).all()

    plain = own_models.large_frozen((8,), 3)
    frozen = load_file("r/models/frozen-0.safetensors")
    plain.load_state_dict(frozen | load_file("r/models/local/5.safetensors"))
    served = aclmpi.load_model("r", "c5", "local").network
    torch.testing.assert_close(served.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_a_frozen_tensor_that_the_network_moves_is_served_as_it_ended(arrays):
    aclmpi.run(arrays | {"model": "own_models:Counting"}, "r")
    assert aclmpi.load_model("r", "c0").network.passes == arrays["train"]["steps"]


def test_a_lost_file_of_frozen_tensors_is_named(arrays):
    aclmpi.run(arrays | {"model": "own_models:frozen"}, "r")
    Path("r/models/frozen-0.safetensors").unlink()
    with pytest.raises(aclmpi.InputError, match=r"frozen-0\.safetensors is missing or damaged"):
        aclmpi.predict("r", "clients/c0.npz", "c0")
