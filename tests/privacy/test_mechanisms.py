"""Clipping and accounting against Opacus, and an audit with canaries."""

import copy
import math

import numpy as np
import pytest
import torch
from dp_accounting import get_sigma_gaussian
from opacus import GradSampleModule
from opacus.accountants import PRVAccountant
from opacus.optimizers import DPOptimizer
from scipy.sparse import csr_array
from scipy.stats import beta
from support import save_client, stored_models

import aclmpi
from aclmpi.config import ModelConfig
from aclmpi.config.schema import PrivacyConfig
from aclmpi.distributed.world import World
from aclmpi.models import build_model
from aclmpi.privacy import vault as gate
from aclmpi.privacy.accounting import Release
from aclmpi.privacy.clipping import PerExample, clipped_sum
from aclmpi.privacy.ledger import Ledger
from aclmpi.privacy.rows import GuardedRows
from aclmpi.storage.folder import RunFolder


def losses(outputs, y):
    return torch.nn.functional.cross_entropy(outputs, y, reduction="none")


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("closed_form", [True, False])
@pytest.mark.parametrize("name", ["mlp", "small-cnn", "mnist-cnn"])
def test_clipped_gradients_are_those_of_opacus(name, closed_form):
    model, generator = build_model(ModelConfig(name=name), (2, 20, 20), 3), torch.Generator()
    x = torch.randn(8, 2, 20, 20, generator=generator) * torch.logspace(-1, 1, 8).view(-1, 1, 1, 1)
    y, gradients = torch.arange(8) % 3, PerExample(model, losses, closed_form)
    assert gradients.closed_form == closed_form
    # Opacus misreads the inputs of a convolution that has its channels last.
    theirs = copy.deepcopy(model).eval().to(memory_format=torch.contiguous_format)
    for i, layer in enumerate(theirs):
        vars(layer)["inplace"] = False
        if isinstance(layer, torch.nn.Conv2d):
            theirs[i].__class__ = torch.nn.Conv2d
    theirs = GradSampleModule(theirs.train(), loss_reduction="sum")
    losses(theirs(x), y).sum().backward()
    bound = float(
        sum(p.grad_sample.flatten(1).square().sum(1) for p in theirs.parameters()).sqrt().median()
    )
    options = {"noise_multiplier": 0, "max_grad_norm": bound, "expected_batch_size": 8}
    DPOptimizer(torch.optim.SGD(theirs.parameters()), **options).clip_and_accumulate()
    expected = torch.cat([p.summed_grad.flatten() for p in theirs.parameters()])
    found = bound * clipped_sum(gradients(x, y), bound, torch.ones(8))
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-3)


def test_an_example_that_is_not_finite_counts_as_nothing():
    a = torch.tensor([[3.0, 4.0], [math.nan, 0], [math.inf, 1], [1e30, 1e30]])
    torch.testing.assert_close(
        clipped_sum([(a, a[:, :1])], 1, torch.ones(4)), torch.tensor([0.6, 0.8])
    )


@pytest.mark.filterwarnings("ignore:Optimal order")
@pytest.mark.parametrize(
    "keys",
    [
        {"methods": ["auto", "personalized"]},
        {"methods": ["fedavg", "fedprox"], "fed": {"share": 0.4, "rounds": 10}},
    ],
)
def test_the_ledgers_total_is_that_of_opacus(arrays, keys):
    privacy = {"epsilon": 2, "schema": {"x": [-4, 6], "y": [0, 1, 2]}}
    privacy["unit"] = "client" if "fed" in keys else "example"
    found = aclmpi.run(arrays | keys | {"privacy": privacy})["privacy"]
    assert 1.98 < found["epsilon"][0] <= 2
    assert bool(found["test_ledger"]) == (privacy["unit"] == "example")
    for entries in filter(None, (found["ledger"], found["test_ledger"])):
        accountant = PRVAccountant()
        accountant.history = [(e["noise"], e["sampling_rate"], e["count"]) for e in entries]
        assert accountant.get_epsilon(1e-5) == pytest.approx(found["epsilon"][0], abs=0.02)


@pytest.mark.parametrize("trust", ["host", "ranks"])
@pytest.mark.parametrize("client", [0, 1])
def test_all_of_a_clients_models_together_are_one_release(tmp_path, trust, client):
    """From one example's effect on each model, and the noise that is measured in each."""
    ledger = Ledger(PrivacyConfig(epsilon=3, trust=trust), RunFolder(tmp_path), World(), [])
    ledger.plan_releases([Release("g", 1, 2)])
    weights, wide = csr_array([[0.9, 0.1], [0.2, 0.8], [1.0, 0]]), 20_000
    # As on a rank that hosts one client alone.
    is_hosted = np.arange(2) == client
    rows = GuardedRows(
        x=np.array([[1e6]], np.float32),
        y=np.zeros(1),
        shares=np.ones(1, np.float32),
        sizes=is_hosted.astype(int),
        device=torch.device("cpu"),
    )
    vault = gate.Vault(training=rows, test=rows, owners=1 - is_hosted, ledger=ledger, world=World())

    def gradients(_):
        return lambda x, *_: [(x.expand(-1, wide), None)]

    deviations = vault.noisy_gradients("g", 0, weights, gradients, (wide, 9), 1.0).std(1).numpy()
    effects = weights.toarray()[:, client]
    separation = np.linalg.norm(effects[effects > 0] / deviations[effects > 0])
    # Noise that is added once must cover the client that needs most of it, in each model.
    least = 0.98 if trust == "host" else 0.7
    assert least < separation * ledger["g"].noise < 1.02
    assert vault.noisy_gradients("g", 0, weights, gradients, (wide, 9), 1.0) is None


def test_trusted_ranks_add_to_a_sum_the_noise_of_one_client(tmp_path):
    clients, wide, noise = 16, 20_000, {}
    rows = GuardedRows(
        x=np.zeros((clients, 1), np.float32),
        y=np.zeros(clients),
        shares=np.ones(clients, np.float32),
        sizes=np.ones(clients, int),
        device=torch.device("cpu"),
    )
    for trust in ("host", "ranks"):
        (tmp_path / trust).mkdir()
        config = PrivacyConfig(epsilon=1, trust=trust)
        ledger = Ledger(config, RunFolder(tmp_path / trust), World(), [])
        ledger.plan_releases([Release("sum", 1)])
        owners = np.zeros(clients, int)
        vault = gate.Vault(training=rows, test=rows, owners=owners, ledger=ledger, world=World())
        total = vault.noisy_total(
            "sum", lambda x, *_: x.expand(-1, wide), wide, 2.0, side=gate.Side.TRAINING
        )
        assert total.values.std() == pytest.approx(total.noise, rel=0.03)
        noise[trust] = total.noise
    assert noise["ranks"] == pytest.approx(2 * get_sigma_gaussian(1, 1e-5), rel=1e-3)
    assert noise["host"] == pytest.approx(4 * noise["ranks"])


def audited_epsilon(arrays, epsilon):
    """Each canary has an input of its own, and is put in on the toss of a coin. An attacker guesses
    from that input's weight. Returns a 99.9% lower bound on ε from the guesses' errors."""
    count, rng = 600, np.random.default_rng(0)
    inside = rng.random(count) < 0.5
    x, y = np.eye(count)[inside], np.ones(inside.sum(), int)
    x, y = np.vstack([x, np.zeros((300, count))]), np.append(y, np.arange(300) % 5 > 3)
    save_client("canaries", "all", (x, y), (x[-4:], y[-4:]))
    privacy = {"epsilon": epsilon, "schema": {"x": [-1, 1], "y": [0, 1]}}
    config = arrays | {"privacy": privacy, "data": {"source": "arrays", "path": "canaries"}}
    (model,) = stored_models(aclmpi.run(config)["folder"]).values()
    pulls = model["1.weight"].diff(dim=0)[0].numpy()
    guessed = pulls > np.quantile(pulls, 0.6)
    found, accused = (guessed & inside).sum(), (guessed & ~inside).sum()
    least = beta.ppf(0.0005, found, inside.sum() - found + 1)
    return math.log(least / beta.ppf(0.9995, accused + 1, (~inside).sum() - accused))


def test_an_audit_finds_no_more_than_epsilon_and_finds_the_leak_without_noise(arrays, monkeypatch):
    assert audited_epsilon(arrays, 1) < 1
    monkeypatch.setattr(gate, "noised", lambda sums, _: sums)
    assert audited_epsilon(arrays, 1) > 2
