"""A config with only `data`, beside scikit-learn's logistic regression on the same split.

    mpirun -n 2 python benchmarks/own_tables.py HEART_CSV HAR_CSV

The regressions have their own preprocessing, and C is chosen by cross-validation on the
training rows. One is pooled, with the client as a feature; the other is fitted per client.
"""

import sys
import warnings

import numpy as np
import pandas as pd
from harness import run, table
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from aclmpi.tasks.scores import mean_and_spread, mean_gain, per_client


def regression_hits(train: pd.DataFrame, test: pd.DataFrame, label: str) -> pd.Series:
    words = [c for c in train if c != label and not pd.api.types.is_numeric_dtype(train[c])]
    numbers = [c for c in train if c != label and c not in words]
    imputer = SimpleImputer(add_indicator=True, keep_empty_features=True)
    prepare = make_column_transformer(
        (make_pipeline(imputer, StandardScaler()), numbers),
        (OneHotEncoder(handle_unknown="ignore"), words),
    ).fit(train)
    grid = {"C": [0.01, 0.1, 1, 10, 100]}
    model = GridSearchCV(
        LogisticRegression(max_iter=300), grid, cv=KFold(3, shuffle=True, random_state=0)
    )
    model.fit(prepare.transform(train), train[label])
    return model.predict(prepare.transform(test)) == test[label]


def row(name: str, path: str, label: str, client: str) -> list[str]:
    frame = pd.read_csv(path).drop(columns="id", errors="ignore").astype({client: str})
    scores: dict[str, list[np.ndarray]] = {}
    sizes = []
    for seed in range(3):
        found = run({"seed": seed, "data": {"path": path, "label": label, "client": client}})
        test = frame.loc[[line - 2 for line in found["test_lines"]]]
        train = frame.drop(test.index)
        alone = [
            regression_hits(train[train[client] == c], own, label)
            for c, own in test.groupby(client)
        ]
        hits = found["hits"] | {
            "pooled": regression_hits(train, test, label).to_numpy(),
            "alone": pd.concat(alone)[test.index].to_numpy(),
        }
        sizes.append(found["test_sizes"])
        for method in ("local", "centralized", "pooled", "alone", "auto"):
            scores.setdefault(method, []).append(hits[method])
    means = {
        m: [per_client(h, n).mean() for h, n in zip(all_hits, sizes, strict=True)]
        for m, all_hits in scores.items()
    }
    best = max((m for m in means if m != "auto"), key=lambda m: np.mean(means[m]))
    gain, margin = np.mean(list(map(mean_gain, scores["auto"], scores[best], sizes)), 0)
    return [name, *map(mean_and_spread, means.values()), f"{100 * gain:+.1f} ± {100 * margin:.1f}"]


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # of rare classes in small folds
    sets = [("heart", sys.argv[1], "num", "dataset"), ("HAR", sys.argv[2], "activity", "subject")]
    headers = [
        "Data",
        "local",
        "centralized",
        "Regression, pooled",
        "Regression, per client",
        "auto",
        "To the best",
    ]
    table(headers, (row(*each) for each in sets))
