"""The chain of steps that brings a run folder's JSON files to the current format."""

from collections.abc import Callable
from typing import Any, Protocol

from aclmpi.storage import layout
from aclmpi.storage.migration import private

FORMAT = 5

# The metrics for classes that format 2 added to accuracy.
LATER_METRICS = ("log_loss", "auroc", "auprc", "balanced_accuracy", "calibration_error")
# Those that came later still, for two classes.
LATER_METRICS_OF_TWO = ("calibration_slope", "observed_over_expected")

TABLE_SETTINGS_UP_TO_3 = {"dates": "ignore", "max_categories": 100, "outliers": "keep"}

Document = dict[str, Any]


class Neighbours(Protocol):
    """The other files of the folder, which a step may consult."""

    def has(self, name: str) -> bool: ...

    def read(self, name: str) -> Any: ...


def migrate_document(document: Document, name: str, folder: Neighbours) -> Document:
    """Return the content of the file `name` in the current format. `document` is changed."""
    kind = layout.JOINED if name.startswith(f"{layout.JOINED}/") else name
    for version in range(document["format"], FORMAT):
        step = STEPS[version].get(kind)
        if step:
            step(document, folder)
    document["format"] = FORMAT
    return document


def _record_from_1(record: Document, folder: Neighbours) -> None:
    """Format 1 predicted only classes, with one architecture at first, and never in private."""
    record["encoding"].setdefault("target", {})
    record["encoding"].setdefault("reader", {})
    record.setdefault("architectures", [0] * len(record["clients"]))


def _results_from_1(results: Document, folder: Neighbours) -> None:
    """Format 1 had accuracy as its only metric, with no intervals."""
    record = folder.read(layout.RECORD)
    results["task"] = "classification"
    results["environment"].setdefault("processor", "CPU")
    if record["command"] != "run":
        return

    results["metric"] = "accuracy"
    unknown = [None] * len(results["clients"])
    later: tuple[str, ...] = LATER_METRICS
    if len(record["encoding"]["labels"]) == 2:
        later += LATER_METRICS_OF_TWO
    for method in results["methods"].values():
        metrics = {"accuracy": _metric_entry(method["accuracy"], method["per_client"])}
        for name in later:
            metrics[name] = _metric_entry(None, unknown)
        method["metrics"] = metrics
    if record["config"]["data"].get("subject"):
        results["notes"].append(
            "The intervals take a subject's rows as independent, so they are too narrow."
        )


def _metric_entry(mean: float | None, per_client: list[Any]) -> Document:
    return {
        "mean": mean,
        "interval": None,
        "pooled": None,
        "per_client": list(per_client),
        "intervals": [None] * len(per_client),
    }


def _record_from_2(record: Document, folder: Neighbours) -> None:
    """Format 2 gained keys over time without a new number, so any of these may be missing."""
    record.setdefault("script", None)
    record.setdefault("usual", {})
    encoding = record["encoding"]
    encoding.setdefault("bounds", None)
    encoding["target"].setdefault("task", "classification")  # classes had an empty entry
    for feature in encoding["reader"].get("features", []):
        feature.setdefault("percent", None)

    config = record["config"]
    record["implied_settings"] = _implied_settings(config)
    for section, settings in record["implied_settings"].items():
        config[section].update(settings)

    # Constants came together with the adapting of networks that are not built in. Without them,
    # such a network was trained on its outputs as they came, and with no `transform_input`.
    record["adapts_models"] = folder.has(layout.CONSTANTS)

    record["warnings"] = []
    if config.get("privacy"):
        private.migrate_private_record(record)


def _implied_settings(config: Document) -> dict[str, Document]:
    """Return, by section, what a run did before there were keys whose defaults do otherwise."""
    implied: dict[str, Document] = {}
    if "pooling" not in config["plan"]:
        implied["plan"] = {"pooling": "groups"}
    if config["data"]["source"] == "table" and "min_count" not in config["data"]:
        implied["data"] = {"min_count": 1}
    privacy = config.get("privacy")
    if privacy:
        implied["privacy"] = {"trust": private.trust_of(privacy["unit"])}
    return implied


def _results_from_2(results: Document, folder: Neighbours) -> None:
    """Format 2 did not protect test rows, and named the clients that it protected."""
    if "privacy" not in results:
        return
    private.migrate_ledger(results["privacy"])
    if results["privacy"]["unit"] == "client":
        private.merge_clients_of_results(results)


def _plan_from_2(plan: Document, folder: Neighbours) -> None:
    """Format 2 had an entry for each client, even where clients were protected."""
    if private.protects_clients(folder.read(layout.RECORD)):
        for method in plan["methods"].values():
            method["groups"] = [0]


def _ledger_from_2(ledger: Document, folder: Neighbours) -> None:
    """Format 2 split the rows by the public seed, and kept no released values."""
    private.migrate_ledger(ledger)
    ledger["splits"] = []
    ledger["kept"] = {}


def _joined_from_2(client: Document, folder: Neighbours) -> None:
    """At first a client joined with no weights, margins or scores of its own."""
    for key in ("weights", "margins", "scores", "fits"):
        client.setdefault(key, {})


def _record_from_3(record: Document, folder: Neighbours) -> None:
    """Format 3 left out dates and rare categories, kept wild cells, and knew no bounds."""
    record["untrained"] = []
    config = record["config"]
    implied: dict[str, Document] = {
        "data": {"bounds": "none", "ties": "exact"},
        "plan": {"baselines": "plain"},
    }
    if config["data"]["source"] == "table":
        implied["data"] |= TABLE_SETTINGS_UP_TO_3
    for section, settings in implied.items():
        record["implied_settings"].setdefault(section, {}).update(settings)
        config[section].update(settings)


def _results_from_3(results: Document, folder: Neighbours) -> None:
    """Format 3 did not check the data, and did not count what each evaluation had taken."""
    results["checks"] = []
    for method in results["methods"].values():
        method["progress"] = []


def _plan_from_3(plan: Document, folder: Neighbours) -> None:
    """Format 3 blended networks and a linear model, dropped neither, and fitted no spread."""
    for method in plan["methods"].values():
        if method.get("pooling") == "partial":
            method["members"] = ["members", "linear"]
            method["blending"] = {"grid_steps": 10, "min_share": 0, "fits_spread": False}


def _record_from_4(record: Document, folder: Neighbours) -> None:
    """A backbone that does not say otherwise was not prepared and pooled as its library does."""
    backbone = record["encoding"]["reader"].get("backbone")
    if backbone:
        backbone.setdefault("follows_library", False)


def _plan_from_4(plan: Document, folder: Neighbours) -> None:
    """Format 4 grew larger trees on evenly drawn rows, trained longer, and crossed no columns."""
    of_both = {
        "most_columns": 10**6,
        "most_trees": 1200,
        "draws_by_precision": False,
        "finds_crossing": False,
        "least_variance": 0,
    }
    trees = {"leaves": 31, "leaves_if_wide": 31, "column_share": 0.5, "rate": 0.12}
    curves = {"leaves": 63, "leaves_if_wide": 63, "leaf_precision": 5.0}
    hurdle = {"per_row": 0.0005, "in_all": -2.0}
    for method in plan["methods"].values():
        if method.get("pooling") == "partial" and "members" not in method:
            method["settings"] = {
                "members": {"rate": 6e-3, "most_steps": 500, "most_epochs": 3, "checks": 20},
                "trees": of_both | trees,
                "curves": of_both | curves,
            }
            method["hurdles"] = {"trees": hurdle, "curves": hurdle}


# By format and file, the step to the next format. A file that has none did not change.
STEPS: dict[int, dict[str, Callable[[Document, Neighbours], None]]] = {
    1: {layout.RECORD: _record_from_1, layout.RESULTS: _results_from_1},
    2: {
        layout.RECORD: _record_from_2,
        layout.RESULTS: _results_from_2,
        layout.PLAN: _plan_from_2,
        layout.LEDGER: _ledger_from_2,
        layout.JOINED: _joined_from_2,
    },
    3: {layout.RECORD: _record_from_3, layout.RESULTS: _results_from_3, layout.PLAN: _plan_from_3},
    4: {layout.RECORD: _record_from_4, layout.PLAN: _plan_from_4},
}
