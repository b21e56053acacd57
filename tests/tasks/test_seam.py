"""One suite of checks over every task, and that no other code asks which task it has."""

import ast
import json

import numpy as np
import pytest
import torch
from support import ROOT

import aclmpi
from aclmpi.distributed.world import World
from aclmpi.tasks.registry import TASK_NAMES, find_task, stored_task

# The public estimators are each for one task, and a migration describes the past.
MAY_NAME_TASKS = ("tasks/", "estimators.py", "storage/migration/")


@pytest.fixture(params=TASK_NAMES)
def fitted(request):
    """A task with outputs and coded targets, from small whole numbers, which suit all."""
    kind, rng = find_task(request.param), np.random.default_rng(0)
    targets = rng.integers(2 if kind.has_event else 3, size=(200, *kind.target_shape())) * 1.0
    task = kind.fit([targets[:50], targets[50:]], [0, 1, 2] if kind.has_classes else [], World())
    outputs = torch.from_numpy(rng.standard_normal((200, task.width)) / 2)
    coded = torch.from_numpy(task.encode(targets))
    return task, outputs, coded.double() if coded.is_floating_point() else coded


def test_a_task_comes_back_from_what_a_run_stores(fitted):
    task, outputs, targets = fitted
    again = stored_task(task.classes, json.loads(json.dumps(task.stored())))
    assert type(again) is type(task)
    assert torch.equal(again.records(outputs, targets), task.records(outputs, targets))


def test_a_task_has_the_shapes_that_it_declares(fitted):
    task, outputs, targets = fitted
    records = task.records(outputs, targets).numpy()
    assert records.shape == (200, task.record_width)
    assert set(task.strata(targets.numpy())) <= set(range(task.stratum_count))
    with_margins = np.c_[records, np.ones(200)]
    for exact in (True, False):
        histograms = task.score_histograms(exact=exact)
        assert task.metrics[0].name in histograms[0].metrics
        for histogram in histograms:
            weights = histogram.weights(with_margins)
            assert weights.shape == (200, histogram.cell_count) and (weights >= 0).all()
            assert weights.sum(1) == pytest.approx(1)


def test_a_tasks_curvature_is_about_that_of_its_loss(fitted):
    task, outputs, targets = fitted
    outputs.requires_grad_()
    (slopes,) = torch.autograd.grad(task.losses(outputs, targets).sum(), outputs, create_graph=True)
    trace = sum(
        torch.autograd.grad(slopes[:, k].sum(), outputs, retain_graph=True)[0][:, k]
        for k in range(task.width)
    )
    torch.testing.assert_close(task.curvatures(outputs, targets), trace, rtol=0.1, atol=1e-9)


def test_an_unknown_task_is_refused_before_any_data_is_read():
    with pytest.raises(aclmpi.InputError, match=r"no task 'regresion'\. Did you mean 'regression'"):
        aclmpi.run({"data": {"source": "arrays", "path": "nowhere", "task": "regresion"}})


def names_of_tasks_in(source):
    """Task names that are compared with something, or serve as the keys of a table."""
    classes = {find_task(name).__name__ for name in TASK_NAMES}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Name | ast.alias) and ast.unparse(node) in classes:
            yield ast.unparse(node)
        if isinstance(node, ast.Compare | ast.Dict | ast.Match):
            words = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}
            # "count" is also an everyday key, so a table counts only with another task in it.
            yield from words & (
                set(TASK_NAMES) - {"count"} if type(node) is ast.Dict else set(TASK_NAMES)
            )


def test_outside_tasks_nothing_asks_which_task_it_is():
    assert list(names_of_tasks_in("if task.name in ('survival',): pass")) == ["survival"]
    package = ROOT / "aclmpi"
    found = [
        f"{path.relative_to(package)}: {name}"
        for path in package.rglob("*.py")
        if not str(path.relative_to(package)).startswith(MAY_NAME_TASKS)
        for name in names_of_tasks_in(path.read_text())
    ]
    assert found == []
