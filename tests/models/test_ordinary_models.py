"""Modules as people write them train, and are served, as what they stand for."""

import re
import sys
from pathlib import Path

import numpy as np
import own_models
import pytest
import torch
from safetensors.torch import save_file, save_model
from support import ACLMPI, execute, largest_difference, save_config, stored_models
from torchvision import models

import aclmpi
from aclmpi.config import ModelConfig
from aclmpi.engine.trainer.stacks import ModelStack
from aclmpi.models import build_model
from aclmpi.models.state import load_state, move_to, state_of


def trained(config, name, out="r", **model):
    return aclmpi.run(config | {"model": {"name": f"own_models:{name}", **model}}, out)


def served(run="r", client="c0"):
    return aclmpi.predict(run, f"clients/{client}.npz", client)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "sigmoid"])
def test_a_squashed_output_gives_the_probabilities_of_its_logits(arrays, name):
    trained(arrays, name), trained(arrays, "logits", "plain")
    np.testing.assert_allclose(served().probabilities, served("plain").probabilities, atol=1e-5)


def test_a_bounded_output_cannot_predict_a_number(arrays):
    arrays["data"]["task"] = "regression"
    with pytest.raises(aclmpi.InputError, match=r"ends in Sigmoid.*Remove"):
        trained(arrays, "sigmoid")


def test_frozen_statistics_stay_frozen(arrays):
    arrays |= {"methods": ["centralized", "fedavg"], "fed": {"rounds": 3, "share": 1, "epochs": 1}}
    trained(arrays, "frozen_statistics")
    for method in arrays["methods"]:
        state = aclmpi.load_model("r", "c0", method).network.state_dict()
        assert [bool((state[f"{i}.running_mean"] == 0.3).all()) for i in range(2)] == [True] * 2
        assert state["2.running_mean"].abs().min() > 0


def test_random_constants_are_those_that_were_scored_on_every_rank(arrays):
    arrays |= {"seed": 7, "methods": ["local"], "model": "own_models:Projected"}
    execute(ACLMPI, "run", save_config(arrays), "--out", "r", ranks=2)
    scores = np.split(np.load("r/scores.npz")["local"], 6)
    for i, right in enumerate(scores):
        answers = served(client=f"c{i}").labels == np.load(f"clients/c{i}.npz")["y_test"]
        assert (answers == right).all()


def test_plain_tensors_move_to_the_device_with_their_model():
    model = own_models.Projected((8,), 3)
    move_to(model, torch.device("meta"))
    assert model.shift.is_meta and model.projection.is_meta and model.weight.is_meta
    assert "projection" not in model.state_dict()


def test_a_run_whose_stored_model_answers_otherwise_is_not_finished(arrays):
    with pytest.raises(aclmpi.InputError, match=r"does not answer as the trained one.*buffers"):
        trained(arrays, "Forgetful")
    assert not Path("r/results.json").exists() and stored_models("r")


def test_a_random_answer_is_pointed_out(arrays):
    assert "answer is random" in trained(arrays, "Noisy")["notes"][-1]
    assert len(served().labels) == 100


def test_code_that_changed_since_training_is_refused(arrays, monkeypatch):
    trained(arrays, "plain")
    monkeypatch.setattr(own_models.nn, "Tanh", torch.nn.ReLU)
    with pytest.raises(aclmpi.InputError, match="no longer answers as it did"):
        served()


def test_tied_weights_load_and_stay_tied(arrays):
    start = own_models.Tied((8,), 3)
    save_model(start, "start.safetensors")
    arrays["train"] |= {"lr": 1e-4}
    trained(arrays, "Tied", pretrained="start.safetensors")
    network = aclmpi.load_model("r", "c0").network
    assert network.one.weight is network.another.weight
    assert 0 < (network.one.weight - start.one.weight).abs().max() < 0.01


def test_a_sparse_embedding_trains_as_a_dense_one(arrays):
    trained(arrays, "Binned"), trained(arrays, "densely_binned", "dense")
    assert largest_difference("r", "dense") < 1e-5


def test_no_recurrent_layer_can_move_its_weights(monkeypatch):
    model = build_model(ModelConfig(name="own_models:Recurrent"), (8,), 3)
    monkeypatch.setattr(torch.nn.RNNBase, "flatten_parameters", lambda _: 1 / 0)
    stack = ModelStack(model.to("cpu"), 1)
    stack.parameters.zero_()
    assert not stack.models[0](torch.ones(2, 8)).any()


def test_torchvision_models_with_ways_of_their_own():
    dense = state_of(models.densenet121(num_classes=3))
    old = {re.sub(r"(layer\d+\.(?:norm|conv))([12])", r"\1.\2", k): v for k, v in dense.items()}
    save_file(old, "old.safetensors")
    found = build_model(
        ModelConfig(name="densenet121", pretrained="old.safetensors"), (3, 32, 32), 3
    )
    assert old.keys() != dense.keys()
    assert all(torch.equal(dense[key], value) for key, value in found.state_dict().items())

    one, other = (
        build_model(ModelConfig(name="mnasnet0_5"), (3, 32, 32), 3, seed=s) for s in (0, 1)
    )
    load_state(other, state_of(one))
    assert torch.equal(one.classifier[1].weight, other.classifier[1].weight)

    config = ModelConfig(name="googlenet", pretrained=True)
    assert build_model(config, (3, 32, 32), 3, fetch=False).transform_input


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": {"hidden": [10**9, 10**4]}}, r"10,009,\d.* GiB of memory.*model\.hidden"),
        ({"model": {"hidden": [10**6]}, "train": {"batch": 2**16}}, r"GiB .*train\.batch"),
    ],
)
def test_a_model_too_large_for_memory_is_refused(arrays, keys, message, monkeypatch):
    monkeypatch.setattr("aclmpi.memory.free_bytes", lambda: 2**33)
    with pytest.raises(aclmpi.InputError, match=message):
        aclmpi.run(arrays | keys)


def test_a_model_from_a_script_is_served_later(arrays, capsys):
    Path("train.py").write_text(
        "import aclmpi, torch\ndef build():\n    return torch.nn.Linear(8, 3)\n"
        f"if __name__ == '__main__':\n    aclmpi.run({arrays | {'model': '__main__:build'}}, 'r')"
    )
    execute(sys.executable, "train.py")
    assert len(served().labels) == 100
    assert f"Importing {Path('train.py').resolve()}" in capsys.readouterr().err
