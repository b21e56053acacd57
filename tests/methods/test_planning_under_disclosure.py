"""Under `disclosure`, planning and the blend send and store nothing of fewer than k rows."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from outcomes import config_for, sites
from safetensors.numpy import load_file
from support import blobs, read_json, save_client, set_up

import aclmpi
from aclmpi.methods.jobs import make_plans
from aclmpi.planning.linear.design import Priors
from aclmpi.planning.linear.model import GRADIENT
from aclmpi.planning.plan import weights_by_size
from aclmpi.planning.small_clients import with_exact_sizes
from aclmpi.planning.statistics import clients, proxy

K = 5
GUARDED = {"disclosure": {"min_count": K}}
ARRAYS = GUARDED | {"data": {"source": "arrays", "path": "d"}}
SMALL_SITES = {"t1": 1, "t2": 2, "t3": 4}


def write_uneven_clients():
    """Two groups, in which c0 has two examples of class 2; and a client of three examples."""
    rng = np.random.default_rng(0)
    for number, shift in enumerate([0, 0, 0, 0, 1, 1]):
        x, y = blobs(rng, 90, shift)
        if number == 0:
            kept = (y != 2) | (np.cumsum(y == 2) <= 2)
            x, y = x[kept], y[kept]
        save_client("d", f"c{number}", (x, y), blobs(rng, 20, shift))
    save_client("d", "tiny", blobs(rng, 3), blobs(rng, 3))


def record_releases(monkeypatch, world):
    """Return a list that gets each label and value that leaves this rank from now on."""
    released = []
    release = world.aggregator.release

    def recording(label, value):
        released.append((label, np.copy(value) if isinstance(value, np.ndarray) else value))
        return release(label, value)

    monkeypatch.setattr(world.aggregator, "release", recording)
    return released


def test_no_class_of_few_examples_is_summarised_or_modelled(monkeypatch):
    write_uneven_clients()
    with set_up(ARRAYS) as setup:
        statistics = setup.statistics(print)
        stand_in = statistics.fit_proxy()
        released = record_releases(monkeypatch, statistics.world)
        statistics.share_summaries()
        sums, squares = [value for label, value in released if label == clients.CLASS_SUMS]
        for of_clients in (sums, squares):
            assert not of_clients[0, 2].any() and not of_clients[6].any()
            assert of_clients[0, :2].all() and of_clients[1:6].all()

        released.clear()
        groups = np.array([0, 1, 1, 1, 1, 1, 0])
        stand_in.losses(groups, weights_by_size(groups, statistics.sizes))
    class_sums = [value for label, value in released if label == proxy.FEATURE_MOMENTS]
    assert len(class_sums) == proxy.FOLDS
    for of_models in class_sums:
        assert not of_models[0, 2].any() and of_models[1, 2].all()
    # Nor do the folds' messages differ by the examples of a fold.
    masses = [value for label, value in released if label == proxy.CLASS_COUNTS][::2]
    assert len(masses) == proxy.FOLDS and not np.ptp(masses, axis=0).any()


def test_a_client_that_leaves_out_its_fold_at_home_scores_itself_as_it_would_otherwise():
    x, y = blobs(np.random.default_rng(0), 120, classes=8, noise=1.2)
    sample = proxy.Sample(x, y, np.arange(120) // 40, np.arange(120) % 4)
    alone = np.arange(3)
    losses = [
        proxy.Proxy(sample, 3, 8, min_count=k).losses(alone, weights_by_size(alone, np.full(3, 40)))
        for k in (1, K)
    ]
    np.testing.assert_allclose(losses[0][True], losses[1][True], atol=1e-6)


@pytest.mark.parametrize("divergence", ["label-js", "conditional", "joint", "gradient"])
def test_plans_show_no_exact_size_and_train_by_the_exact_ones(divergence):
    write_uneven_clients()
    config = ARRAYS | {"methods": ["centralized", "personalized", "aclmm", "auto"]}
    with set_up(config, f"plan.divergence={divergence}") as setup:
        statistics = setup.statistics(print)
        plans = make_plans(statistics)
        federation = setup.data.federation
        jobs = setup.workload(plans).jobs
    assert all(np.isfinite(array).all() for array in statistics.arrays.values())
    assert plans["auto"].groups.tolist() == [0, 0, 0, 0, 1, 1, 0]

    sizes = federation.sizes
    stored = plans["centralized"].weights.toarray()[0]
    np.testing.assert_allclose(stored / stored[1] * 90, [sizes[0] - 2, 90, 90, 90, 90, 90, K])
    exact = with_exact_sizes(plans["centralized"], federation)
    np.testing.assert_allclose(exact.weights.toarray()[0], sizes / sizes.sum())
    np.testing.assert_allclose(jobs["centralized"].weights.toarray()[0], sizes / sizes.sum())


def with_small_sites(task):
    frame = sites(task, [1, 1, 1, -1, -1], 200)
    extra = sites(task, [1], sum(SMALL_SITES.values()), seed=1)
    return pd.concat([frame, extra.assign(site=np.repeat(*zip(*SMALL_SITES.items(), strict=True)))])


def test_small_clients_train_their_groups_weights_and_send_one_gradient(monkeypatch):
    config = config_for(with_small_sites("regression"), "regression") | GUARDED
    groups = np.zeros(8, int)
    with set_up(config) as setup:
        linear = setup.statistics(print).build_linear_model()
        released = record_releases(monkeypatch, linear.world)
        weights = linear.fit(groups, Priors(shared=2.0, intercepts=5.0, slopes=30.0))
        gradients = [value for label, value in released if label == GRADIENT]
        released.clear()
        linear.fit(
            np.array([0, 0, 0, 1, 1, 1, 0, 0]), Priors(shared=2.0, intercepts=5.0, slopes=30.0)
        )
        in_two_groups = [value for label, value in released if label == GRADIENT]
    design = linear.design

    # Ridge regression on all rows, with columns of their own for the five large clients alone.
    blocks = []
    for inputs, common_variance, own_variance in (
        (design.z, 1 / 2 + 1 / 2, 1 / 30),
        (np.ones((len(design.z), 1)), 100 + 10, 1 / 5),
    ):
        blocks.append(inputs * common_variance**0.5)
        for client in range(5):
            blocks.append(inputs * (design.rows.clients == client)[:, None] * own_variance**0.5)
    x = np.hstack(blocks)
    expected = x @ np.linalg.solve(x.T @ x + np.eye(x.shape[1]), x.T @ design.rows.y.numpy())
    np.testing.assert_allclose(design.outputs(weights, groups)[:, 0, 0], expected, atol=2e-3)

    def senders(messages):
        slopes = np.abs(messages).sum(0)[: 8 * design.z.shape[1]]
        return np.flatnonzero(slopes.reshape(8, -1).any(1)).tolist()

    assert linear.sizes[5] == 1 and linear.sizes[6:].sum() >= K
    assert senders(gradients) == [0, 1, 2, 3, 4, 5]
    assert senders(in_two_groups) == [0, 1, 2, 3, 4, 6]


@pytest.mark.parametrize("task", ["classification", "regression", "survival"])
def test_a_blends_folder_has_no_row_and_no_small_count(task):
    frame = with_small_sites(task)
    if task == "classification":
        frame["y"] = (frame.truth > 0).astype(int)
    config = config_for(frame, task, methods="auto", train={"steps": 3}) | GUARDED
    results = aclmpi.run(config, "r")
    groups = np.array(results["methods"]["auto"]["groups"])
    assert groups.tolist() == [0, 0, 0, 1, 1, 0, 0, 0]

    blend = load_file("r/models/auto/0.safetensors")
    own = {name: values for name, values in blend.items() if ".own_" in name}
    assert len(own) >= 4  # of the linear model, and of the members that were not dropped
    for values in own.values():
        assert np.abs(values[3:]).max() < 1e-12 < np.abs(values[:3]).max()

    # No edge of a bin is one row's value, as it is without `disclosure`.
    with set_up(config) as setup:
        data = setup.data
        inputs = data.inputs(data.train, torch.arange(len(data.train.y))).numpy()
        row_counts = {len(frame), len(inputs), len(data.test.y)}
    assert not np.isin(blend["bins"][:, 1:], inputs).any()

    for path in Path("r").rglob("*.npz"):
        for name, array in np.load(path).items():
            assert not row_counts & set(array.shape), (path, name)
            if array.dtype.kind in "iu" and "model_weights" not in name:
                assert not ((array > 0) & (array < K)).any(), (path, name)
    assert not np.isin(read_json("r/run.json")["label_counts"], range(1, K)).any()
    assert not {"scores.npz", "test_rows.csv"} & {path.name for path in Path("r").iterdir()}
    assert np.isfinite(aclmpi.predict("r", "t.csv").to_frame().select_dtypes("float")).all(
        axis=None
    )


def test_clients_that_are_all_small_still_get_a_blend():
    frame = sites("regression", [1] * 40, 4)
    config = config_for(frame, "regression", methods="auto", train={"steps": 3}) | GUARDED
    aclmpi.run(config, "r")
    predicted = aclmpi.predict("r", "t.csv").to_frame().prediction
    assert np.corrcoef(predicted, frame.truth)[0, 1] > 0.9
    with pytest.raises(aclmpi.InputError, match="No client has the 5 training examples"):
        aclmpi.run(config | {"methods": "aclmm", "plan": {"divergence": "joint"}}, "other")
