"""onnxruntime, in a process that cannot import aclmpi or torch, against `predict`."""

import pickle
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from outcomes import config_for, sites
from pandas.api.types import is_numeric_dtype
from support import execute, save_client

import aclmpi
from aclmpi.app.cli import main

ELSEWHERE = """
import pickle, sys
sys.modules.update(aclmpi=None, torch=None)
import onnxruntime
session = onnxruntime.InferenceSession("m.onnx")
(output,) = session.get_outputs()
pickle.dump({output.name: session.run(None, pickle.load(open("in", "rb")))[0]}, open("out", "wb"))
"""


def exported(client, inputs):
    assert main(["export", "r", "m.onnx", "--client", client]) == 0
    Path("in").write_bytes(pickle.dumps(inputs))
    execute(sys.executable, "-c", ELSEWHERE)
    return pickle.loads(Path("out").read_bytes())


@pytest.mark.parametrize(
    ("task", "output", "keys"),
    [
        (
            "classification",
            "probabilities",
            {"methods": "centralized", "train": {"label_prior": True}},
        ),
        ("regression", "prediction", {"methods": "auto", "train": {"steps": 15}}),
        ("survival", "risk", {"privacy": {"epsilon": 50, "schema": "from-data"}}),
    ],
)
def test_a_table_from_its_raw_columns(task, output, keys):
    frame, rng = sites(task, shifts=(0, 2, 1, 3)), np.random.default_rng(0)
    frame["street"] = rng.choice(["Große Straße", "Île (a+b)", "3", "", "m²"], len(frame))
    frame["smoker"] = rng.choice(["yes", "no"], len(frame))
    frame.loc[::7, "x0"] = np.nan
    aclmpi.run(config_for(frame, task, data={"missing": [-999]}, **keys), "r")
    streets = [" GROSSE  strasse", "Große Straße", unicodedata.normalize("NFD", "ÎLE (A+B)")]
    streets += ["3.0", "n/a", "", "M2", "m²", "unseen", "-999"]
    new = frame[frame.columns.drop(["site", "truth", "y", "died"], "ignore")].head(10).copy()
    new = new.assign(street=streets, smoker=["TRUE", "0", "Yes", "no", "maybe"] * 2)
    new.loc[1:4, "x1"] = np.nan, -999, 1e4, -30
    inputs = {
        name: column.to_numpy(np.float32 if is_numeric_dtype(column) else object)
        for name, column in new.items()
    }
    said = aclmpi.predict("r", pd.DataFrame(inputs), "s1")
    expected = said.probabilities if said.classes else said.columns[output]
    np.testing.assert_allclose(exported("s1", inputs)[output], expected, atol=1e-5, rtol=0)


def test_images_in_the_layout_and_the_units_of_the_training_data(arrays):
    rng = np.random.default_rng(0)
    for client in range(6):
        part = rng.integers(256, size=(12, 3, 22, 22), dtype=np.uint8), np.arange(12) % 3
        save_client("clients", f"c{client}", part, part)
    arrays["data"]["crop"] = 20
    aclmpi.run(arrays | {"model": "lenet"}, "r")
    found = exported("c5", {"x": part[0].astype(np.float32)})["probabilities"]
    np.testing.assert_allclose(
        found, aclmpi.predict("r", "clients/c5.npz", "c5").probabilities, atol=1e-5
    )
    assert str(Path(aclmpi.__file__).parent).encode() not in Path("m.onnx").read_bytes()


def test_what_cannot_be_exported_is_named(arrays, capsys, monkeypatch):
    command = ["export", "r", "m.onnx", "--client", "c0"]
    aclmpi.run(arrays | {"model": "own_models:Branching"}, "r")
    assert main(command) == 2 and "export the model own_models:Branching" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    monkeypatch.delitem(sys.modules, "aclmpi.app.serving.export.tracing")  # it imported onnxscript
    assert main(command) == 2 and 'pip install ".[onnx]"' in capsys.readouterr().err
    frame = sites("regression").assign(note="some words")
    aclmpi.run(
        config_for(frame, "regression", data={"text": "note"}, methods="centralized"), "text"
    )
    assert main(["export", "text", "m.onnx", "--client=s0"]) == 2
    assert "column 'note'" in capsys.readouterr().err and not Path("m.onnx").exists()
