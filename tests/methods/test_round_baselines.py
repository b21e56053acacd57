"""The round methods that are written on the public hooks, against plain PyTorch and each other."""

import csv
import itertools
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from reference_rounds import Serial
from support import (
    TESTS,
    Killed,
    execute,
    read_json,
    save_config,
    set_up,
    stored_models,
    write_clients,
)
from torch.nn.functional import binary_cross_entropy_with_logits

import aclmpi
from aclmpi.config import load_config
from aclmpi.distributed.world import World
from aclmpi.engine.rounds.work import RoundWork
from aclmpi.planning.grouping.coalitions import best_coalitions
from aclmpi.planning.statistics import discriminators

PLAIN_SGD = {"momentum": 0, "weight_decay": 0}
FED = {"rounds": 4, "share": 0.5, "epochs": 2, "batch": 16, "lr": 0.1, "weight_decay": 0.01}
CFL = {"eps1": 0.6, "eps2": 0.8, "gamma": 0.6}
ENTRIES = [
    {"name": "fedavg-finetuned", "options": {"epochs": 3}},
    {"name": "fedadam", "options": {"server_lr": 0.05}},
    {"name": "scaffold", "options": {"server_lr": 0.8}, "fed": PLAIN_SGD},
    {"name": "ditto", "options": {"strength": 0.5}, "fed": {"schedule": "cosine", "clip": 1}},
    {"name": "fedbn"},
    {"name": "fedproto", "options": {"strength": 2}},
    {"name": "cfl", "options": CFL, "fed": {"share": 1, "rounds": 6}},
    {"name": "fedcollab", "options": {"capacity": 2}},
    {"name": "own_methods:Noisy", "label": "noisy"},
    {"name": "own_methods:Mixed", "label": "mixed", "options": {"share": 0.3}},
]
LABELS = [entry.get("label", entry["name"]) for entry in ENTRIES]
# No last batch is so small that BatchNorm would blow up its rounding.
SIZES = np.array([60, 25, 40, 56, 30, 45])
ON_RANKS = (sys.executable, TESTS / "own_methods.py")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Has the clients, config.yaml, and its run on one rank as "1"."""
    folder = tmp_path_factory.mktemp("rounds")
    write_clients(folder / "clients", sizes=SIZES)
    save_config(config_in(folder), folder / "config.yaml")
    aclmpi.run(config_in(folder), folder / "1")
    return folder


def config_in(folder):
    return {
        "data": {"source": "arrays", "path": str(folder / "clients")},
        "model": "own_methods:network",
        "methods": ENTRIES,
        "fed": FED,
        "train": {"evaluations": 2, "steps": 5},
    }


def serial(folder, method):
    """Return the reference for one entry of the config."""
    fed = load_config(config_in(folder)).for_method(method).fed.model_dump(mode="json")
    with set_up(config_in(folder) | {"methods": ["fedavg"], "fed": fed}) as setup:
        return Serial(setup)


def models_of(run, method):
    return [state for name, state in stored_models(run).items() if name.startswith(f"{method}/")]


def check_close(found, expected, atol=5e-5):
    """Compare lists of states. A reference rounds a mean count of batches down."""
    assert len(found) == len(expected) > 0
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.keys() == theirs.keys()
        for name in ours:
            slack = 4 if name.endswith("num_batches_tracked") else atol
            torch.testing.assert_close(ours[name], theirs[name], atol=slack, rtol=0)


@pytest.mark.parametrize(
    "method", ["fedavg-finetuned", "fedadam", "scaffold", "ditto", "fedbn", "cfl"]
)
def test_each_method_matches_its_serial_version(folder, method):
    options = ENTRIES[LABELS.index(method)].get("options", {})
    expected = getattr(serial(folder, method), method.replace("-", "_"))(**options)
    check_close(models_of(folder / "1", method), [model.state_dict() for model in expected])


def test_fedproto_predicts_the_nearest_of_the_serial_versions_prototypes(folder):
    reference = serial(folder, "fedproto")
    bodies, by_class = reference.fedproto(strength=2)
    prototypes = torch.stack([by_class[label] for label in range(3)])
    for client, body in enumerate(bodies):
        expected = -torch.cdist(body.eval()(reference.x), prototypes).square()
        found = aclmpi.load_model(folder / "1", f"c{client}", "fedproto")(reference.x)
        torch.testing.assert_close(found.softmax(1), expected.softmax(1), atol=1e-4, rtol=0)


def test_fedcollab_and_cfl_find_the_groups_and_fedcollab_is_fedavg_in_each(folder):
    results = read_json(folder / "1/results.json")["methods"]
    assert results["cfl"]["groups"] == results["fedcollab"]["groups"] == [0, 0, 0, 1, 1, 1]
    expected = serial(folder, "fedcollab").fedavg_in_groups([0, 0, 0, 1, 1, 1])
    check_close(models_of(folder / "1", "fedcollab"), [model.state_dict() for model in expected])


def test_a_discriminator_matches_autograd_on_the_pairs_pooled_examples():
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(2, 3, 200, 4, generator=generator) + torch.arange(3)[:, None, None] / 3
    counts = torch.tensor([[9, 20, 32], [200, 150, 200]])
    inputs *= (torch.arange(200) < counts[..., None])[..., None]
    trained, tested = (discriminators.Examples(inputs=inputs[k], counts=counts[k]) for k in (0, 1))
    initial = torch.randn(5, discriminators.HIDDEN, generator=generator) / 10
    pairs = np.array([[0, 1], [0, 2], [1, 2]])
    found = discriminators.best_accuracies(pairs, trained, tested, initial, World().aggregator)

    for pair, accuracy in zip(pairs, found, strict=True):
        weights = initial.clone().requires_grad_()
        optimizer = torch.optim.SGD([weights], discriminators.RATE)

        def logits(part, client, weights=weights):
            return (inputs[part, client, : counts[part, client]] @ weights[:-1]).relu() @ weights[
                -1
            ]

        accuracies = []
        for step in range(1, discriminators.STEPS + 1):
            optimizer.zero_grad()
            for side, client in enumerate(pair):
                outputs = logits(0, client)
                (
                    binary_cross_entropy_with_logits(outputs, 0 * outputs.detach() + side) / 2
                ).backward()
            optimizer.step()
            if step % discriminators.STEPS_BETWEEN_TESTS == 0:
                recalls = (
                    (logits(1, pair[0]) < 0).float().mean(),
                    (logits(1, pair[1]) > 0).float().mean(),
                )
                accuracies.append(sum(recalls) / 2)
        assert accuracy == pytest.approx(float(max(accuracies)), abs=1e-6)


@pytest.mark.parametrize("capacity", [0.3, 3, 30])
def test_the_coalitions_have_the_lowest_of_the_papers_bounds(capacity):
    rng = np.random.default_rng(0)
    points, sizes = rng.random(6), np.array([400, 10, 90, 900, 25, 150])
    distances, beta = np.abs(points[:, None] - points), sizes / sizes.sum()

    def bound(groups):
        alpha = np.equal.outer(groups, groups) * beta
        alpha /= alpha.sum(1, keepdims=True)
        variance = capacity / np.sqrt(sizes.sum()) * np.sqrt((alpha**2 / beta).sum(1))
        return (variance + (alpha * distances).sum(1)).sum()

    lowest = min(map(bound, itertools.product(*(range(place + 1) for place in range(6)))))
    assert bound(best_coalitions(distances, sizes, capacity, rng)) == pytest.approx(lowest)


@pytest.mark.parametrize("method", ["fedavg", "fedprox", "fedrep"])
def test_the_optimiser_the_schedule_and_clipping_match_pytorchs(arrays, method):
    fed = FED | {"optimizer": "adamw", "lr": 0.02, "schedule": "cosine", "clip": 0.5, "mu": 0.5}
    config = arrays | {"model": "mlp", "methods": [method], "fed": fed | {"weight_decay": 0.3}}
    aclmpi.run(config, "r")
    with set_up(config) as setup:
        expected = getattr(Serial(setup), method)()
    check_close(models_of("r", method), [model.state_dict() for model in expected], atol=2e-4)


def traffic_of(run):
    """Return each method's examples, bytes up and bytes down in all."""
    with open(Path(run, "curves.csv"), encoding="utf-8-sig") as file:
        columns = ("examples", "bytes_up", "bytes_down")
        return {row["method"]: [int(row[key]) for key in columns] for row in csv.DictReader(file)}


def test_the_examples_and_bytes_are_those_of_a_count_by_hand(folder):
    examples = 2 * sum(SIZES[drawn].sum() for _, drawn in serial(folder, "fedbn").rounds)
    parameters = 4 * (8 * 16 + 2 * 16 + 16 * 3 + 3)
    model = parameters + 4 * 2 * 16 + 8  # with BatchNorm's statistics and its counter
    dense_layers = parameters - 4 * 2 * 16
    visits, later_visits = 4 * 3, 3 * 3  # the first round has no message

    traffic = traffic_of(folder / "1")
    assert traffic["fedadam"] == [examples, visits * model, visits * model]
    assert traffic["ditto"] == [2 * examples, visits * model, visits * model]
    assert traffic["fedbn"][1] == visits * dense_layers
    assert traffic["fedproto"][1:] == [visits * 4 * (3 * 16 + 3), later_visits * (4 * 3 * 16 + 3)]
    down = visits * model + later_visits * parameters
    assert traffic["scaffold"][1:] == [visits * (model + parameters), down]


@pytest.fixture(scope="module")
def launches(folder):
    """Runs the config on 2 ranks, on 3, and with a kill at every third round. Returns the output.

    "half" is killed once on one rank, and finished on two.
    """
    config = config_in(folder)
    config["train"] |= {"checkpoint_seconds": 0}
    steps, step = itertools.count(1), RoundWork.step

    def step_or_die(work, number):
        if next(steps) % 4 == 0:
            raise Killed
        step(work, number)

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(RoundWork, "step", step_or_die)
        for attempt in itertools.count():
            try:
                aclmpi.run(config, "killed", resume=True)
                break
            except Killed:
                if attempt == 4:  # within ditto
                    shutil.copytree("killed", "half")
        assert attempt > len(ENTRIES)
        execute(*ON_RANKS, "2", "half", ranks=2)
        return execute(*ON_RANKS, "3", "mistakes", ranks=3).stdout


@pytest.mark.parametrize("run", ["2", "3", "killed", "half"])
def test_ranks_and_kills_change_no_model_and_no_count(folder, launches, run):
    for method in LABELS:
        found, expected = models_of(folder / run, method), models_of(folder / "1", method)
        torch.testing.assert_close(found, expected, atol=0 if run == "killed" else 1e-4, rtol=0)
    assert traffic_of(folder / run) == traffic_of(folder / "1")
    distances = [np.load(folder / name / "plan.npz")["fedcollab/divergence"] for name in ("1", run)]
    np.testing.assert_array_equal(*distances)


def test_all_ranks_hear_the_same_of_a_mistake_that_one_meets(launches):
    heard = [line for line in launches.splitlines() if line.startswith("heard: mine:")]
    assert [heard.count(line) for line in heard] == [3] * 9


def test_a_module_of_the_users_own_kind_is_served_as_it_was_scored(folder, monkeypatch):
    run, file = folder / "1", folder / "clients/c3.npz"
    scores = read_json(run / "results.json")["methods"]["mixed"]["per_client"]
    labels = aclmpi.predict(run, file, "c3", "mixed").labels
    assert np.mean(labels == np.load(file)["y_test"]) == scores[3]
    assert type(aclmpi.load_model(run, "c3", "mixed").network).__name__ == "Mixture"

    monkeypatch.setattr("own_methods.Mixture.forward", lambda self, x: self.own(x))
    with pytest.raises(aclmpi.InputError, match="does not answer as it did"):
        aclmpi.predict(run, file, "c3", "mixed")
