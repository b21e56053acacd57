"""The pure parts of the tree members, each against plain algebra or a library."""

from itertools import pairwise

import lightgbm
import numpy as np
import pytest
import statsmodels.api as sm
import torch
from scipy.optimize import minimize

from aclmpi.distributed.world import World
from aclmpi.methods.partial.dropping import Hurdle, drop_in_turn
from aclmpi.methods.partial.shares import compare_mixes, simplex_grid
from aclmpi.methods.partial.trees import forest
from aclmpi.methods.partial.trees.basis import choose_basis
from aclmpi.methods.partial.trees.batches import make_batches
from aclmpi.methods.partial.trees.effects import EffectsFit, Layout, start_effects
from aclmpi.methods.partial.trees.growing import MAX_DEPTH, Grower, TreeShape
from aclmpi.methods.partial.trees.linked import LinkedTrees
from aclmpi.methods.partial.trees.newton import CROWDING, approximate_loss
from aclmpi.methods.partial.trees.smoothing import Smoother
from aclmpi.tasks.classification import Classification


def test_each_clients_curve_is_its_own_ridge_fit():
    rng = np.random.default_rng(0)
    # Fewer rows than terms, more, sizes that are padded to one length, and none.
    sizes = np.array([1, 2, 3, 40, 0, 11, 12, 38, 7])
    clients = np.repeat(np.arange(len(sizes)), sizes)
    has_own_weights = np.arange(len(sizes)) != 8
    terms, targets = rng.normal(size=(len(clients), 5)), rng.normal(size=len(clients))
    precisions = rng.uniform(0.2, 2, len(clients)) * (rng.random(len(clients)) > 0.25)
    variances = np.array([2, 0.5, 0.1, 1e-9, 1])

    smoother = Smoother(make_batches(terms, clients, has_own_weights), precisions, variances)
    fitted = smoother.fit(targets)
    weights = smoother.weights(targets - fitted, len(sizes))

    for client in range(8):
        z, w, t = (values[clients == client] for values in (terms, precisions, targets))
        expected = np.linalg.solve(z.T * w @ z + np.diag(1 / variances), z.T * w @ t)
        np.testing.assert_allclose(weights[client], expected, atol=1e-10)
    assert not weights[8].any()
    np.testing.assert_allclose(fitted, (terms * weights[clients]).sum(1), atol=1e-10)


def test_dead_terms_and_an_earlier_smoothers_products_change_nothing():
    rng = np.random.default_rng(0)
    sizes = np.array([1, 2, 4, 5, 30, 31])  # below the live terms, below all terms, and above
    clients = np.repeat(np.arange(len(sizes)), sizes)
    terms, targets = rng.normal(size=(len(clients), 6)), rng.normal(size=len(clients))
    batches = make_batches(terms, clients, np.ones(len(sizes), bool))
    even, uneven = np.ones(len(clients)), rng.uniform(0.2, 2, len(clients))
    all_live, half_dead = np.full(6, 0.5), np.array([2, 0, 0.1, 0, 0, 1])

    smoother = None
    for precisions, variances in [
        (even, all_live),
        (even, half_dead),
        (uneven, half_dead),
        (uneven, 3 * half_dead),
    ]:
        smoother = Smoother(batches, precisions, variances, earlier=smoother)
        of_curves = (clients[:, None] == clients) * (terms * variances @ terms.T)
        inverse = np.linalg.inv(np.diag(1 / precisions) + of_curves)
        fitted = smoother.fit(targets)
        np.testing.assert_allclose(fitted, of_curves @ inverse @ targets, atol=1e-10)
        np.testing.assert_allclose(smoother.information()[1], terms.T @ inverse @ terms, atol=1e-9)
        scores = smoother.total_scores(targets - fitted)
        np.testing.assert_allclose(scores, terms.T @ inverse @ targets, atol=1e-9)


def fit_effects(terms, clients, targets, codes=None):
    """Tune to convergence under squared error, and return the effects and the noise."""
    codes = np.zeros((0, len(clients)), int) if codes is None else codes[None]
    column_of_code = np.zeros(codes.max(initial=-1) + 1, int)
    layout = Layout(
        row_count=len(clients),
        client_count=clients.max() + 1,
        batches=make_batches(terms, clients, np.ones(clients.max() + 1, bool)),
        shared_blocks=np.arange(terms.shape[1]),
        own_blocks=np.arange(terms.shape[1]),
        codes=codes,
        column_of_code=column_of_code,
        has_mean=column_of_code == 0,
    )
    fit = EffectsFit(layout, start_effects(layout), World().aggregator)
    for _ in range(40):
        fit.set_precisions(np.ones(len(clients)))
        residuals, freedom = fit.solve_all(targets - fit.values())
        noise = residuals @ residuals / (len(clients) - freedom.total)
        fit.update_variances(freedom, noise)
    return fit.effects(), noise


def test_the_variances_are_those_of_a_mixed_model():
    rng = np.random.default_rng(1)
    clients = np.repeat(np.arange(150), rng.integers(1, 9, 150))
    terms = np.column_stack([np.ones(len(clients)), rng.normal(size=len(clients))])
    weights = rng.normal([1, -2], [1.2, 0.6], (150, 2))
    targets = (terms * weights[clients]).sum(1) + rng.normal(0, 0.5, len(clients))

    effects, noise = fit_effects(terms, clients, targets)

    uncorrelated = sm.regression.mixed_linear_model.MixedLMParams.from_components(
        np.ones(2), np.eye(2)
    )
    mixed = sm.MixedLM(targets, terms, clients, exog_re=terms).fit(free=uncorrelated, reml=False)
    np.testing.assert_allclose(effects.shared, mixed.fe_params, atol=0.01)
    np.testing.assert_allclose(effects.own_variances * noise, np.diag(mixed.cov_re), rtol=0.03)
    assert noise == pytest.approx(mixed.scale, rel=0.02)


def test_means_of_categories_that_cross_the_clients_are_the_joint_ridge_fit():
    rng = np.random.default_rng(2)
    clients, codes = np.repeat(np.arange(30), 40), rng.integers(0, 300, 1200)
    targets = rng.normal(0, 1, 30)[clients] + rng.normal(0, 0.7, 300)[codes]
    targets += rng.normal(0, 0.5, 1200)

    effects, noise = fit_effects(np.ones((1200, 1)), clients, targets, codes)

    assert np.sqrt(effects.mean_variances[0] * noise) == pytest.approx(0.7, abs=0.07)
    design = np.hstack([np.ones((1200, 1)), np.eye(30)[clients], np.eye(300)[codes]])
    variances = [*effects.shared_variances, *effects.own_variances, *effects.mean_variances]
    prior = np.diag(1 / np.repeat(variances, [1, 30, 300]))
    expected = np.linalg.solve(design.T @ design + prior, design.T @ targets)
    np.testing.assert_allclose(effects.means, expected[31:], atol=5e-3)


def test_all_forms_of_the_trees_give_lightgbms_leaves(monkeypatch):
    monkeypatch.setattr(forest, "BLOCK_ROWS", 300)
    monkeypatch.setattr(forest, "BLOCK_TREES", 2)
    rng = np.random.default_rng(3)
    x = np.column_stack([rng.normal(size=(800, 2)), rng.random(800) < 0.03, np.ones(800)])
    x = x.astype(np.float32)
    knots = forest.find_knots(x, len(x), World())
    bins = forest.bin_inputs(torch.from_numpy(x), knots)
    counts = (knots < forest.NO_KNOT).sum(1).numpy() + 1
    assert counts.tolist() == [128, 128, 2, 1]
    # The second needs few splits, and the third none.
    gradients = [np.round(8 * np.sin(3 * x[:, 0]) * x[:, 1]), 4 * x[:, 2], np.zeros(800)]

    shape = TreeShape(leaves=40, leaf_rows=5, column_share=1.0)
    with Grower(bins.numpy(), counts, shape, World()).on_rows(np.arange(800), seed=0) as bag:
        trees = [bag.grow(each, outputs=1) for each in gradients]

    settings = {"num_leaves": 40, "max_depth": MAX_DEPTH, "min_data_in_leaf": 5, "verbosity": -1}
    settings |= {"learning_rate": 1, "min_data_in_bin": 1, "boost_from_average": False}
    expected = np.zeros(800)
    for tree, each in zip(trees, gradients, strict=True):
        leaves = forest.find_leaves(tree, bins.numpy())
        means = np.bincount(leaves, each, 40) / np.bincount(leaves, minlength=40).clip(1)
        tree.values[0, :, 0] = torch.from_numpy(means)
        whole = lightgbm.train(settings, lightgbm.Dataset(bins.T.float().numpy(), each), 1)
        expected += whole.predict(bins.T.float().numpy())
    joined = forest.join_trees(trees)
    np.testing.assert_allclose(forest.sum_trees(joined, bins)[:, 0], expected, atol=1e-9)
    np.testing.assert_allclose(LinkedTrees(joined)(bins)[:, 0], expected, atol=1e-9)


@pytest.mark.parametrize("classes", [2, 4])
def test_the_quadratic_has_the_losss_slope_and_curvature(classes):
    task = Classification(list(range(classes)))
    outputs = torch.from_numpy(np.random.default_rng(4).normal(0, 0.2, (1, classes)))
    target = torch.tensor([1])
    residuals, precisions = approximate_loss(task, outputs, target)

    def loss(values):
        return task.losses(values[None], target).sum()

    slopes = torch.autograd.functional.jacobian(loss, outputs[0])
    curvatures = torch.autograd.functional.hessian(loss, outputs[0]).diagonal()
    moved = slice(1) if classes == 2 else slice(None)
    np.testing.assert_allclose(-(residuals * precisions)[:, 0], slopes[moved])
    np.testing.assert_allclose(
        precisions[:, 0], curvatures[moved] * (CROWDING if classes > 2 else 1)
    )


def test_a_basis_gives_up_ramps_and_then_slopes_as_clients_grow_many():
    knots = np.linspace(-2, 2, 17)
    bins = np.array([(c, a, b) for c in range(4) for a, b in pairwise(knots)])

    def basis(clients):
        return choose_basis(np.arange(6), bins, rows=clients, clients=clients, outputs=1)

    assert [basis(count).width for count in (10, 300_000, 10**6, 10**7)] == [71, 27, 7, 1]
    _, starts, ends = basis(300_000).ramps[:5].T
    assert starts[0] == -2 and ends[-1] == 2 and starts[1:].equal(ends[:-1])


def noisy_logits(rows, noises):
    """Targets, and for each noise a predictor that has the true logit with so much of it."""
    rng = np.random.default_rng(5)
    truth = rng.normal(0, 2, rows)
    targets = torch.from_numpy((rng.random(rows) < 1 / (1 + np.exp(-truth))).astype(np.int64))
    outputs = np.zeros((rows, 2, len(noises)))
    outputs[:, 1] = truth[:, None] + rng.normal(size=(rows, len(noises))) * noises
    return torch.from_numpy(outputs), targets


def test_shares_from_the_quadratic_are_those_of_the_loss_itself():
    task = Classification([0, 1])
    outputs, targets = noisy_logits(5000, [0.7, 1.0, 2.0])
    mixes = compare_mixes(outputs, targets, task, World().aggregator)

    def loss(shares):
        return task.losses(outputs @ torch.from_numpy(shares), targets).sum().item()

    best = minimize(lambda two: loss(np.append(two, 1 - two.sum())), [0.3, 0.3]).x
    np.testing.assert_allclose(mixes.posterior_mean()[:2], best, atol=0.02)
    nearest = mixes.losses.argmin()
    assert mixes.losses[nearest] == pytest.approx(loss(mixes.shares[nearest]), abs=0.05)
    assert len(np.unique(simplex_grid(3), axis=0)) == 21 * 22 / 2


def test_of_two_members_that_say_the_same_only_the_first_is_dropped():
    outputs, targets = noisy_logits(5000, [2.0, 0.3])
    twins = outputs[..., [0, 1, 1]]
    mixes = compare_mixes(twins, targets, Classification([0, 1]), World().aggregator)
    hurdle = Hurdle(per_row=0.001, in_all=0)
    keys = np.array(["poor", "a", "b"])
    assert drop_in_turn(mixes, keys, {"b": hurdle, "a": hurdle}) == ["b"]
    assert drop_in_turn(mixes, keys, dict.fromkeys(keys, hurdle)) == ["poor", "a"]
