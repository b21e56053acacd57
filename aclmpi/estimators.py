"""scikit-learn estimators, each a run on a table."""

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
    column_or_1d,
    validate_data,
)

from aclmpi.app.console import Console
from aclmpi.app.running.in_python import run_here, run_on_ranks
from aclmpi.app.running.objects import as_file, plain
from aclmpi.app.running.summary import ensure_report
from aclmpi.app.serving import predict as prediction
from aclmpi.app.serving.models import Models
from aclmpi.config.loading import normalised
from aclmpi.data.names import column_key, one_yes_and_no, value_key
from aclmpi.data.table.cells import MISSING
from aclmpi.distributed.world import World, load_mpi
from aclmpi.errors import InputError, listing
from aclmpi.methods.registry import answering
from aclmpi.plugins import Code
from aclmpi.storage.stored import StoredRun
from aclmpi.tasks.predictions import Predictions


class InvalidInput(InputError, ValueError):
    """scikit-learn expects a ValueError."""


class _Folder:
    """A run in a scratch folder, which goes when this object does. A pickle has its files."""

    def __init__(self) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="aclmpi-")
        self.path = Path(self._scratch.name, "run")

    def __del__(self) -> None:
        self._scratch.cleanup()

    def __reduce__(self) -> tuple[Any, ...]:
        files = (path for path in self.path.rglob("*") if path.is_file())
        return _Folder, (), {str(f.relative_to(self.path)): f.read_bytes() for f in files}

    def __setstate__(self, files: dict[str, bytes]) -> None:
        for name, data in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(data)


@contextmanager
def _as_value_error() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InvalidInput(str(error)) from error.__cause__


class _Estimator(BaseEstimator):
    _task: str

    def __init__(
        self,
        client: str | int | None = None,
        method: Any = "auto",
        ranks: int = 1,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        self.client, self.method, self.ranks, self.config = client, method, ranks, config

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

    def fit(self, X: Any, y: Any) -> Self:
        self.__dict__.pop("groups_", None)
        if y is None:
            raise InvalidInput(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        if not isinstance(self.ranks, int | np.integer) or self.ranks < 1:
            raise InvalidInput(f"ranks is {self.ranks!r}. Give a whole number from 1 up.")
        frame = self._frame(X, reset=True)
        check_consistent_length(frame, targets := self._targets(y))
        self._client, label = self._client_column(frame), _new_name(frame, getattr(y, "name", None))
        keys: dict[str, Any] = {"label": label, "client": self._client, "task": self._task}
        if not isinstance(X, pd.DataFrame):  # an array has no identifiers to leave out
            keys["numeric"] = list(
                frame.select_dtypes("number").columns.drop(self._client, "ignore")
            )
        frame = self._with_client(frame).assign(**{label: targets})
        self._folder, self._objects = _Folder(), dict[str, Any]()
        with _as_value_error():
            config = normalised(self.config or {}, "config")
            methods = config.get("methods", [])
            methods = methods.replace(",", " ").split() if isinstance(methods, str) else methods
            config["methods"] = [*(m for m in methods if m != self.method), self.method]
            self._method = plain(config, self._objects)["methods"][-1]
            if fixed := config.get("data", {}).keys() & {"path", "label", "client", "event"}:
                raise InputError(
                    f"config: data.{min(fixed)} comes from X, y and client. Remove it."
                )
            config["data"] = keys | config.get("data", {}) | {"path": frame}
            self._run(config)
        self._describe(frame[self._client])
        return self

    def _run(self, config: dict[str, Any]) -> None:
        watched = "ipykernel" in sys.modules
        if self.ranks > 1:
            run_on_ranks(config, self._folder.path, int(self.ranks), watched)
        else:
            alone = World(load_mpi().COMM_SELF)
            run_here(config, self._folder.path, False, alone, Console(watched, True), False)

    def _describe(self, clients: pd.Series) -> None:
        models = self._models()
        run, method = models.run, answering(models.run, self._method)
        found, groups = run.methods[method], run.groups(method).tolist()
        given = {models.find(_spelt(value)): value for value in clients.unique().tolist()}
        names = pd.Index([given.get(name, name) for name in run.clients], name=self._client)
        columns = {"group": groups, "training examples": run.label_counts.sum(1)}
        columns |= {name: np.array(m["per_client"], float) for name, m in found["metrics"].items()}
        self.scores_ = pd.DataFrame(columns, names)
        self.groups_ = dict(zip(names.tolist(), groups, strict=True))
        _warn(run.results["notes"])

    def _models(self) -> Models:
        return Models(StoredRun(self._folder.path), code=Code(self._objects))

    def _frame(self, X: Any, reset: bool) -> pd.DataFrame:
        if isinstance(X, pd.DataFrame):
            validate_data(self, X, reset=reset, skip_check_array=True)
        else:
            # Only where a column names the clients may it have words.
            kind = None if self.client is not None else "numeric"
            least = {"ensure_min_samples": 2 if reset else 1, "ensure_all_finite": False}
            X = pd.DataFrame(
                validate_data(self, X, reset=reset, dtype=kind, **least)
            ).infer_objects()
        names = getattr(self, "feature_names_in_", [f"x{i}" for i in range(X.shape[1])])
        return X.set_axis(list(names), axis=1).reset_index(drop=True)

    def _client_column(self, frame: pd.DataFrame) -> str:
        if self.client is None:
            return _new_name(frame, "client")
        if (
            isinstance(self.client, int | np.integer)
            and -frame.shape[1] <= self.client < frame.shape[1]
        ):
            return frame.columns[self.client]
        if self.client not in list(frame.columns):
            raise InvalidInput(
                f"client is {self.client!r}, and X has the columns {listing(frame.columns, 20)}. "
                "Name one of them, or give its position."
            )
        return str(self.client)

    def _with_client(self, frame: pd.DataFrame) -> pd.DataFrame:
        return frame if self._client in frame else frame.assign(**{self._client: "all"})

    def _targets(self, y: Any) -> np.ndarray:
        raise NotImplementedError

    def _predictions(self, X: Any) -> Predictions:
        check_is_fitted(self)
        frame = self._with_client(self._frame(X, reset=False))
        with _as_value_error(), as_file(frame) as path:
            found = prediction.predict(self._models(), path, None, self._method, strangers=True)
        _warn(found.notes)
        return found

    def _repr_html_inner(self) -> str:
        scores = (
            self.scores_.to_html(max_rows=40, float_format="%.3f")
            if hasattr(self, "groups_")
            else ""
        )
        return super()._repr_html_inner() + scores

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        bundle = super()._repr_mimebundle_(**options)
        return bundle | {"text/html": self._repr_html_inner()} if "text/html" in bundle else bundle


class Classifier(ClassifierMixin, _Estimator):
    """Finds which clients should train together, and predicts by each client's model.

    `client` is the column of X that names the client, or its position. `ranks` above 1 starts an
    MPI job. `config` has further config keys. As on the command line, `data.test_share` of each
    client's rows is held out for `scores_`. `groups_` has each client's group.
    """

    _task = "classification"

    def _targets(self, y: Any) -> np.ndarray:
        y = column_or_1d(check_array(y, ensure_2d=False, dtype=None, input_name="y"), warn=True)
        check_classification_targets(y)
        self.classes_, numbers = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise InvalidInput("y has only one class. Give examples of two classes or more.")
        # A table would take some labels for one another, or for missing ones.
        keys = [value_key(_spelt(label)) for label in self.classes_.tolist()]
        clear = len({*keys} - {*MISSING}) == len(keys) and not one_yes_and_no(
            dict.fromkeys(keys, 1)
        )
        self._keys = keys if clear else [str(number) for number in range(len(keys))]
        labels = [_spelt(label) for label in self.classes_.tolist()] if clear else self._keys
        return np.array(labels, object)[numbers]

    def predict_proba(self, X: Any) -> np.ndarray:
        found = self._predictions(X)
        known = [value_key(str(label)) for label in found.classes]
        chances = found.probabilities[:, [known.index(key) for key in self._keys]].astype(float)
        return chances / chances.sum(1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]


class Regressor(RegressorMixin, _Estimator):
    """As `Classifier`, for a number."""

    _task = "regression"

    def _targets(self, y: Any) -> np.ndarray:
        return column_or_1d(check_array(y, ensure_2d=False, dtype=float, input_name="y"), warn=True)

    def predict(self, X: Any) -> np.ndarray:
        return self._predictions(X).columns["prediction"]


def _spelt(value: Any) -> str:
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _new_name(frame: pd.DataFrame, wanted: object) -> str:
    name = wanted if isinstance(wanted, str) and column_key(wanted) else "target"
    while column_key(name) in map(column_key, frame.columns):
        name += "'"
    return name


def _warn(notes: list[str]) -> None:
    for note in notes:
        if note.startswith(("Warning", "Left out")):
            warnings.warn(note.removeprefix("Warning: "), stacklevel=4)
