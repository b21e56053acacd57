"""ROC, precision-recall and calibration curves, with a line for each method."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from sklearn.calibration import calibration_curve
from sklearn.metrics import precision_recall_curve, roc_curve

from aclmpi.plotting import NEUTRAL, canvas
from aclmpi.tasks.figures.points import label_axes, spread_sample
from aclmpi.tasks.task import Diagnostic

SIZE = (3.1, 3.0)
EXAMPLES_A_BIN = 30
MIN_BINS, MAX_BINS = 2, 10


def draw_rankings(
    truth: np.ndarray, chances: Mapping[str, np.ndarray], subject: str
) -> list[Diagnostic]:
    """Draw how well each method's chances rank the true above the false, if there are both."""
    if truth.all() or not truth.any():
        return []
    roc_figure, roc_axes = canvas(*SIZE)
    precision_figure, precision_axes = canvas(*SIZE)
    for method, own in chances.items():
        false_rates, true_rates, _ = roc_curve(truth, own)
        _plot_line(roc_axes, false_rates, true_rates, method)
        precision, recall, _ = precision_recall_curve(truth, own)
        # The last point has no threshold: scikit-learn adds it to close the curve.
        _plot_line(precision_axes, recall[:-1], precision[:-1], method)

    roc_axes.plot([0, 1], [0, 1], ":", color=NEUTRAL)
    label_axes(roc_axes, x="false positive rate", y="true positive rate")
    precision_axes.axhline(truth.mean(), linestyle=":", color=NEUTRAL)
    precision_axes.set(xlim=(0, 1), ylim=(0, 1.02))
    label_axes(precision_axes, x="recall", y="precision")
    return [
        Diagnostic("ROC curve", f"ROC curve, {subject}. Dots are chance.", roc_figure),
        Diagnostic("Precision-recall curve", f"Precision and recall, {subject}.", precision_figure),
    ]


def draw_calibration(
    forecasts: Mapping[str, tuple[np.ndarray, np.ndarray]], subject: str
) -> Diagnostic:
    """Draw how often things came true against their chances, from each method's pair of both."""
    figure, axes = canvas(*SIZE)
    highest = 0.0
    for method, (chances, outcomes) in forecasts.items():
        bins = int(np.clip(len(chances) // EXAMPLES_A_BIN, MIN_BINS, MAX_BINS))
        observed, predicted = calibration_curve(outcomes, chances, n_bins=bins, strategy="quantile")
        axes.plot(predicted, observed, "-o", label=method, markersize=3, linewidth=1.2)
        highest = max(highest, *predicted, *observed)
    axes.plot([0, highest], [0, highest], ":", color=NEUTRAL)
    label_axes(axes, x="predicted probability", y="observed frequency")
    caption = f"Calibration of {subject}, in bins of equal size."
    return Diagnostic("Calibration plot", caption, figure)


def _plot_line(axes: Axes, x: np.ndarray, y: np.ndarray, method: str) -> None:
    shown = spread_sample(len(x))
    axes.plot(x[shown], y[shown], label=method, linewidth=1.2)
