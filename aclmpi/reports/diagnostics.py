"""The figures by which each task's models are checked, over all clients' test examples."""

from collections.abc import Iterator

import matplotlib
import numpy as np
import torch
from matplotlib.axes import Axes

from aclmpi.reports.figures import NEUTRAL, STYLE, canvas, colour, svg
from aclmpi.tasks import classification, regression, survival
from aclmpi.tasks.task import Task

SIZE = 3.1, 3.0
MAX_POINTS = 2000
RISK_GROUPS = ("low", "middle", "high")

Drawn = Iterator[tuple[str, str, bytes]]  # each figure's name, caption and image


@matplotlib.rc_context(STYLE)
def diagnostics(task: Task, methods: dict[str, np.ndarray]) -> list[tuple[str, str, bytes]]:
    """From each method's records. Where one is drawn, it is the first."""
    methods = {name: records for name, records in methods.items() if np.isfinite(records).all()}
    if not methods:
        return []
    if isinstance(task, classification.Classification):
        return [*_rankings(task, methods), *_calibration(task, methods)]
    name, records = next(iter(methods.items()))
    if isinstance(task, regression.Regression):
        return list(_residuals(task, name, records))
    assert isinstance(task, survival.Survival)
    return list(_risk_groups(task, name, records))


def _thinned(count: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, MAX_POINTS)).round().astype(int)


def _finished(axes: Axes, x: str, y: str) -> None:
    axes.set(xlabel=x, ylabel=y)
    axes.legend(frameon=False, fontsize=8)


def _rankings(task: classification.Classification, methods: dict[str, np.ndarray]) -> Drawn:
    from sklearn.metrics import precision_recall_curve, roc_curve

    classes = np.arange(task.ranked)[task.width == 2 :]
    truth = (next(iter(methods.values()))[:, [classification.TARGET]] == classes).ravel()
    if truth.all() or not truth.any():
        return
    (roc, left), (precise, right) = canvas(*SIZE), canvas(*SIZE)
    for name, records in methods.items():
        chances = records[:, classification.PROBABILITIES + classes].ravel()
        false, true, _ = roc_curve(truth, chances)
        precision, recall, _ = precision_recall_curve(truth, chances)
        for axes, x, y in ((left, false, true), (right, recall[:-1], precision[:-1])):
            axes.plot(x[_thinned(len(x))], y[_thinned(len(x))], label=name, linewidth=1.2)
    left.plot([0, 1], [0, 1], ":", color=NEUTRAL)
    right.axhline(truth.mean(), linestyle=":", color=NEUTRAL)
    right.set(xlim=(0, 1), ylim=(0, 1.02))
    _finished(left, "false positive rate", "true positive rate")
    _finished(right, "recall", "precision")
    of = f"for '{task.classes[1]}'" if task.width == 2 else "each class against the others"
    yield "ROC curve", f"ROC curve, {of}. Dots are chance.", svg(roc)
    yield "Precision-recall curve", f"Precision and recall, {of}.", svg(precise)


def _calibration(task: classification.Classification, methods: dict[str, np.ndarray]) -> Drawn:
    from sklearn.calibration import calibration_curve

    (figure, axes), top = canvas(*SIZE), 0.0
    for name, records in methods.items():
        chances, outcomes = task.forecasts(records)
        bins = int(np.clip(len(chances) // 30, 2, 10))
        seen, said = calibration_curve(outcomes, chances, n_bins=bins, strategy="quantile")
        axes.plot(said, seen, "-o", label=name, markersize=3, linewidth=1.2)
        top = max(top, *said, *seen)
    axes.plot([0, top], [0, top], ":", color=NEUTRAL)
    _finished(axes, "predicted probability", "observed frequency")
    of = f"'{task.classes[1]}'" if task.width == 2 else "the predicted class"
    yield "Calibration plot", f"Calibration of {of}, in bins of equal size.", svg(figure)


def _residuals(task: regression.Regression, name: str, records: np.ndarray) -> Drawn:
    shown, std = records[_thinned(len(records))], task.target.std
    predicted = shown[:, regression.PREDICTION] * std + task.target.mean
    errors = (shown[:, regression.TARGET] - shown[:, regression.PREDICTION]) * std
    inside = np.abs(errors) <= shown[:, regression.MARGIN] * std
    figure, axes = canvas(4.6, 3.0)
    for chosen, label in ((inside, "within its 90% interval"), (~inside, "outside")):
        axes.scatter(predicted[chosen], errors[chosen], 7, label=label, alpha=0.5, linewidths=0)
    axes.axhline(0, color="black", linewidth=0.6)
    _finished(axes, "prediction", "observed − predicted")
    part = f", for {len(shown):,} of the test examples" * (len(shown) < len(records))
    yield "Residuals", f"Residuals of {name}{part}.", svg(figure)
    figure, axes = canvas(4.6, 3.0)
    axes.hist(errors, 40, color=colour(0))
    axes.set(xlabel="observed − predicted", ylabel="examples")
    yield "Histogram of residuals", "Their distribution.", svg(figure)


def _risk_groups(task: survival.Survival, name: str, records: np.ndarray) -> Drawn:
    figure, axes = canvas(6.0, 3.4)
    thirds = np.array_split(records[np.argsort(records[:, survival.RISK], kind="stable")], 3)
    for number, (label, own) in enumerate(zip(RISK_GROUPS, thirds, strict=True)):
        if not len(own):
            continue
        times, events = own[:, survival.TIME], own[:, survival.EVENT] > 0
        grid = np.linspace(0, times.max(), 200)
        label = f"{label} risk: {events.sum():,} events in {len(own):,}"
        seen = survival.kaplan_meier(times, events)(grid)
        axes.step(grid, seen, where="post", color=colour(number), label=label)
        outputs = torch.from_numpy(own[_thinned(len(own)), survival.RISK : survival.TILT + 1])
        said = [float(task.chances(outputs, time).mean()) for time in grid[::5]]
        axes.plot(grid[::5], said, "--", color=colour(number), linewidth=0.8)
    axes.set(xlim=(0, None), ylim=(0, 1.02))
    _finished(axes, "time", "share without the event")
    caption = f"Kaplan–Meier curves by thirds of the risk under {name}. Dashes are its predictions."
    yield "Survival by risk group", caption, svg(figure)
