"""scikit-learn estimators. Fitting one carries out a run on a table, in a scratch folder.

Users pickle fitted estimators, so `_Folder` and the attributes that `fit` sets keep their names.
"""

import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    check_random_state,
    column_or_1d,
    validate_data,
)

from aclmpi.app.console import Console
from aclmpi.app.running.in_python import run_here
from aclmpi.app.running.objects import as_file, extract_objects
from aclmpi.app.running.spawning import run_on_ranks
from aclmpi.app.running.summary import ensure_report
from aclmpi.app.serving.predict import predict
from aclmpi.app.serving.served_run import ServedRun
from aclmpi.config.loading import SHORT_FORMS, normalise_keys
from aclmpi.data.names import column_key, unify_yes_and_no, value_key
from aclmpi.data.partitioning.weighting import count_copies
from aclmpi.data.table.cells import MISSING, value_as_text
from aclmpi.distributed.world import World, load_mpi
from aclmpi.errors import LONG_LISTING, InputError, listing
from aclmpi.methods.registry import answering
from aclmpi.plugins import Code
from aclmpi.storage.stored import StoredRun
from aclmpi.tasks.predictions import Predictions

# The keys of `data` that follow from X, y and `client`, so that `config` may not set them.
DERIVED_DATA_KEYS = {"path", "label", "client", "event"}

# The name of the one client, where no column names any.
ONLY_CLIENT = "all"

RandomState = int | np.random.RandomState | None


class InvalidInput(InputError, ValueError):
    """An InputError that is also the ValueError which scikit-learn expects."""


class _Folder:
    """A scratch folder for a run, which is deleted with this object. A pickle holds its files."""

    def __init__(self) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="aclmpi-")
        self.path = Path(self._scratch.name, "run")

    def __del__(self) -> None:
        self._scratch.cleanup()

    def __reduce__(self) -> tuple[Any, ...]:
        files = [path for path in self.path.rglob("*") if path.is_file()]
        contents = {str(file.relative_to(self.path)): file.read_bytes() for file in files}
        return _Folder, (), contents

    def __setstate__(self, contents: dict[str, bytes]) -> None:
        for name, data in contents.items():
            file = self.path / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)


class _Estimator(BaseEstimator):
    """All that the estimators share. A subclass names its task, and turns y into a column."""

    _task: str  # the value of data.task
    random_state: RandomState = None  # for a pickle that lacks it

    def __init__(
        self,
        client: str | int | None = None,
        method: Any = "auto",
        ranks: int = 1,
        config: Mapping[str, Any] | None = None,
        random_state: RandomState = None,
    ) -> None:
        self.client = client
        self.method = method
        self.ranks = ranks
        self.config = config
        self.random_state = random_state

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the arguments; if `deep`, also each key of `config`, as `config__train__lr`."""
        params = super().get_params(deep=deep)
        if deep and isinstance(self.config, Mapping):
            params.update(_flatten(self.config, "config"))
        return params

    def set_params(self, **params: Any) -> Self:
        """Set arguments, or single keys of `config`, such as `config__train__lr`."""
        nested = {name: value for name, value in params.items() if name.startswith("config__")}
        super().set_params(**{name: params[name] for name in params.keys() - nested.keys()})
        for name, value in nested.items():
            _, *keys = name.split("__")
            self.config = _with_key(self.config, keys, value)
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "groups_")

    @property
    def run_(self) -> Path:
        """The run folder, with its report. It lasts as long as this estimator does."""
        check_is_fitted(self)
        ensure_report(self._folder.path)
        return self._folder.path

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Find the clients' groups and train their models. Return this estimator.

        With `sample_weight`, each row is repeated in proportion to its weight. Its copies stay on
        one side of every split.
        """
        self.__dict__.pop("groups_", None)  # if this fails, the estimator counts as unfitted
        if y is None:
            raise InvalidInput(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        if not isinstance(self.ranks, int | np.integer) or self.ranks < 1:
            raise InvalidInput(f"ranks is {self.ranks!r}. Give a whole number from 1 up.")

        inputs = self._as_frame(X, fitting=True)
        targets = self._encode_targets(y)
        check_consistent_length(inputs, targets)
        self._client = self._client_column(inputs)
        label = _unused_column_name(inputs, getattr(y, "name", None))
        table = self._with_client_column(inputs).assign(**{label: targets})

        data_keys: dict[str, Any] = {"label": label, "client": self._client, "task": self._task}
        if not isinstance(X, pd.DataFrame):  # an array has no identifiers to leave out
            numeric = inputs.select_dtypes("number").columns
            data_keys["numeric"] = [name for name in numeric if name != self._client]

        self._folder = _Folder()
        self._objects: dict[str, Any] = {}
        with _raising_value_errors():
            config = normalise_keys(self.config or {}, "config")
            config["methods"] = _with_method_last(config.get("methods", []), self.method)
            if self.random_state is not None:
                config["seed"] = _seed_of(self.random_state, config.get("seed"))
            self._method = _key_of(extract_objects(config, self._objects)["methods"][-1])
            config["data"] = _data_section(config.get("data", {}), data_keys, table)
            if sample_weight is not None:
                config["data"] = _with_weights(config, _as_weights(sample_weight, len(table)))
            self._run(config)
        self._set_fitted_attributes(config["data"]["path"][self._client])
        return self

    def _run(self, config: dict[str, Any]) -> None:
        """Carry out the run. Only a notebook is shown its progress."""
        in_notebook = "ipykernel" in sys.modules
        out = self._folder.path
        if self.ranks > 1:
            run_on_ranks(config, out, ranks=int(self.ranks), show_progress=in_notebook)
        else:
            alone = World(load_mpi().COMM_SELF)  # under mpirun, each process fits its own
            console = Console(active=in_notebook, in_notebook=True)
            run_here(config, out, world=alone, console=console)

    def _set_fitted_attributes(self, clients: pd.Series) -> None:
        """Set `scores_` and `groups_`, by the values that X's column `clients` has."""
        served = self._open_run()
        run = served.run
        method = answering(run, self._method)
        groups = run.groups(method).tolist()

        value_by_name = {
            served.find_client(value_as_text(value)): value for value in clients.unique().tolist()
        }
        index = pd.Index([value_by_name.get(name, name) for name in run.clients], name=self._client)
        columns = {"group": groups, "training examples": run.label_counts.sum(axis=1)}
        for metric, summary in run.methods[method]["metrics"].items():
            columns[metric] = np.array(summary["per_client"], float)

        self.scores_ = pd.DataFrame(columns, index)
        self.groups_ = dict(zip(index.tolist(), groups, strict=True))
        _warn_of(run.results["notes"])

    def _open_run(self) -> ServedRun:
        return ServedRun(StoredRun(self._folder.path), code=Code(self._objects))

    def _as_frame(self, X: Any, *, fitting: bool) -> pd.DataFrame:
        """Return X as a DataFrame with named columns, once scikit-learn has checked it."""
        if isinstance(X, pd.DataFrame):
            validate_data(self, X, reset=fitting, skip_check_array=True)
            frame = X
        else:
            array = validate_data(
                self,
                X,
                reset=fitting,
                # Only where a column names the clients may an array hold words.
                dtype="numeric" if self.client is None else None,
                ensure_min_samples=2 if fitting else 1,
                ensure_all_finite=False,
            )
            frame = pd.DataFrame(array).infer_objects()

        if hasattr(self, "feature_names_in_"):
            names = list(self.feature_names_in_)
        else:
            names = [f"x{number}" for number in range(len(frame.columns))]
        return frame.set_axis(names, axis=1).reset_index(drop=True)

    def _client_column(self, inputs: pd.DataFrame) -> str:
        """Return the name of the clients' column, which is a new one if `client` is None."""
        if self.client is None:
            return _unused_column_name(inputs, "client")
        width = len(inputs.columns)
        if isinstance(self.client, int | np.integer) and -width <= self.client < width:
            return inputs.columns[self.client]
        if self.client not in list(inputs.columns):
            raise InvalidInput(
                f"client is {self.client!r}, and X has the columns "
                f"{listing(inputs.columns, LONG_LISTING)}. "
                "Name one of them, or give its position."
            )
        return str(self.client)

    def _with_client_column(self, inputs: pd.DataFrame) -> pd.DataFrame:
        if self._client in inputs:
            return inputs
        return inputs.assign(**{self._client: ONLY_CLIENT})

    def _encode_targets(self, y: Any) -> np.ndarray:
        """Check y, and return it as the table's label column."""
        raise NotImplementedError

    def _predictions(self, X: Any) -> Predictions:
        """Return the run's predictions. A client that `fit` did not see gets the shared model."""
        check_is_fitted(self)
        table = self._with_client_column(self._as_frame(X, fitting=False))
        with _raising_value_errors(), as_file(table) as path:
            predictions = predict(
                self._open_run(), path, client=None, method=self._method, allow_unknown_clients=True
            )
        _warn_of(predictions.notes)
        return predictions

    def _repr_html_inner(self) -> str:
        """Return scikit-learn's diagram for a notebook, and below it the clients' scores."""
        html = super()._repr_html_inner()
        if hasattr(self, "groups_"):
            html += self.scores_.to_html(max_rows=40, float_format="%.3f")
        return html

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        bundle = super()._repr_mimebundle_(**options)
        if "text/html" in bundle:
            bundle["text/html"] = self._repr_html_inner()
        return bundle


class Classifier(ClassifierMixin, _Estimator):
    """Finds which clients should train together, and predicts a class by each client's model.

    As on the command line, `data.test_share` of each client's rows is held out for `scores_`.

    Args:
        client: The column of X that names each row's client, or its position.
        method: The method whose models predict, as an entry of `methods` has it.
        ranks: Above 1, `fit` starts an MPI job of so many ranks.
        config: Further config keys.
        random_state: The run's `seed`, or a RandomState to draw it from. Without one it is 0.

    Attributes:
        groups_: Each client's group.
        scores_: Each client's group, size and metrics.
        run_: The run folder, with its report.
    """

    _task = "classification"

    def _encode_targets(self, y: Any) -> np.ndarray:
        y = column_or_1d(check_array(y, ensure_2d=False, dtype=None, input_name="y"), warn=True)
        check_classification_targets(y)
        self.classes_, class_numbers = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise InvalidInput("y has only one class. Give examples of two classes or more.")

        labels = [value_as_text(label) for label in self.classes_.tolist()]
        if not _table_keeps_apart(labels):
            labels = [str(number) for number in range(len(labels))]
        self._keys = [value_key(label) for label in labels]
        return np.array(labels, object)[class_numbers]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each class for each row, in the order of `classes_`."""
        predictions = self._predictions(X)
        stored_keys = [value_key(str(label)) for label in predictions.classes]
        probabilities = np.zeros((len(predictions.ids), len(self._keys)))
        for place, key in enumerate(self._keys):
            if key in stored_keys:  # and not a class whose rows all had a weight of 0
                probabilities[:, place] = predictions.probabilities[:, stored_keys.index(key)]
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """Return the likeliest class of each row."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]


class Regressor(RegressorMixin, _Estimator):
    """Finds which clients should train together, and predicts a number by each client's model.

    Its arguments and attributes are those of `Classifier`.
    """

    _task = "regression"

    def _encode_targets(self, y: Any) -> np.ndarray:
        return column_or_1d(check_array(y, ensure_2d=False, dtype=float, input_name="y"), warn=True)

    def predict(self, X: Any) -> np.ndarray:
        """Return the predicted number of each row."""
        return self._predictions(X).columns["prediction"]


@contextmanager
def _raising_value_errors() -> Iterator[None]:
    """Raise any InputError of the block as an InvalidInput."""
    try:
        yield
    except InputError as error:
        raise InvalidInput(str(error)) from error.__cause__


def _flatten(section: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Return every key at and below a section, under scikit-learn's name for a nested one."""
    params = {}
    for key, value in section.items():
        params[f"{prefix}__{key}"] = value
        if isinstance(value, Mapping):
            params.update(_flatten(value, f"{prefix}__{key}"))
    return params


def _with_key(section: Any, keys: list[str], value: Any) -> dict[str, Any]:
    """Return a copy of a section in which the key at this path has `value`.

    A word that stands for a section, as in `model: mlp`, is first written out.
    """
    key, *below = keys
    copy = dict(section) if isinstance(section, Mapping) else {}
    if below:
        inner = copy.get(key)
        if key in SHORT_FORMS and not isinstance(inner, Mapping | None):
            inner = {SHORT_FORMS[key]: inner}
        value = _with_key(inner, below, value)
    return copy | {key: value}


def _seed_of(random_state: RandomState, configured: object) -> int:
    """Return the run's seed, and refuse a `configured` one that is another."""
    if isinstance(random_state, int | np.integer):
        seed = int(random_state)
    else:
        seed = int(check_random_state(random_state).randint(np.iinfo(np.int32).max))
    if configured not in (None, seed):
        raise InputError("Both random_state and config's seed are set. Keep one.")
    return seed


def _with_method_last(methods: Any, method: Any) -> list[Any]:
    """Return a config's `methods`, which may be words in one string, with `method` at the end."""
    if isinstance(methods, str):
        methods = methods.replace(",", " ").split()
    others = [other for other in methods if other != method]
    return [*others, method]


def _key_of(method: str | Mapping[str, Any]) -> str:
    """Return the name under which a run stores an entry of `methods`."""
    if isinstance(method, Mapping):
        return str(method.get("label") or method.get("name"))
    return method


def _data_section(
    given: dict[str, Any], defaults: dict[str, Any], table: pd.DataFrame
) -> dict[str, Any]:
    """Return the run's `data` keys: those that the user has `given`, over the `defaults`."""
    refused = given.keys() & DERIVED_DATA_KEYS
    if refused:
        raise InputError(f"config: data.{min(refused)} comes from X, y and client. Remove it.")
    return {**defaults, **given, "path": table}


def _as_weights(sample_weight: Any, rows: int) -> np.ndarray:
    """Return a weight for each of so many rows, or refuse what cannot be such."""
    if np.isscalar(sample_weight):
        sample_weight = [sample_weight] * rows
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (rows,):
        raise InputError(f"sample_weight has the shape {weights.shape}. Give one for each row.")
    if (weights < 0).any() or not weights.any():
        raise InputError("sample_weight is negative, or all zero. Give weights from 0 up.")
    return weights


def _with_weights(config: dict[str, Any], weights: np.ndarray) -> dict[str, Any]:
    """Return a config's `data` keys, with each row of the table repeated as its weight says."""
    if config.get("privacy") or config.get("disclosure"):
        raise InputError(
            "sample_weight repeats rows, which privacy and disclosure would count as several "
            "people. Leave it out."
        )
    data = config["data"]
    table = data["path"]
    copies = count_copies(weights, seed=int(config.get("seed") or 0))
    originals = np.repeat(np.arange(len(table)), copies)
    repeated = table.iloc[originals].reset_index(drop=True)
    if copies.max() == 1 or data.get("subject"):
        return data | {"path": repeated}
    subject = _unused_column_name(table, "original row")
    return data | {"path": repeated.assign(**{subject: originals}), "subject": subject}


def _table_keeps_apart(labels: list[str]) -> bool:
    """Return whether a table takes none of these labels for another, or for a missing one."""
    keys = [value_key(label) for label in labels]
    distinct_keys = set(keys) - set(MISSING)
    if len(distinct_keys) < len(keys):
        return False
    return not unify_yes_and_no(dict.fromkeys(keys, 1))


def _unused_column_name(frame: pd.DataFrame, wanted: object) -> str:
    """Return `wanted`, or "target" if that is no name, with primes until no column has it."""
    name = wanted if isinstance(wanted, str) and column_key(wanted) else "target"
    taken = {column_key(column) for column in frame.columns}
    while column_key(name) in taken:
        name += "'"
    return name


def _warn_of(notes: list[str]) -> None:
    """Repeat a run's warnings as Python's, from the line that called `fit` or `predict`."""
    for note in notes:
        if note.startswith(("Warning", "Left out")):
            warnings.warn(note.removeprefix("Warning: "), stacklevel=4)
