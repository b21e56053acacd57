"""Writes patients.csv and new-patients.csv beside this file, for patients.yaml.

They are scikit-learn's diabetes table (Efron, Hastie, Johnstone and Tibshirani, 2004). It names no
hospitals, so age bands stand in for the clients.
"""

from pathlib import Path

import pandas as pd
from sklearn.datasets import load_diabetes

table = load_diabetes(as_frame=True, scaled=False).frame.rename(columns={"target": "progression"})
table.insert(
    0, "band", pd.cut(table["age"], [0, 39, 49, 59, 99], labels=["young", "40s", "50s", "old"])
)
here = Path(__file__).parent
table[:-2].to_csv(here / "patients.csv", index=False)
table[-2:].drop(columns="progression").to_csv(here / "new-patients.csv", index=False)
