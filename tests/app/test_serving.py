"""Every kind of client gets its own module, whichever kind of model its group has."""

import numpy as np
import pytest
from tables import DATA, patients, save

import aclmpi


@pytest.mark.parametrize("pooling", ["partial", "groups"])
def test_a_table_of_trained_and_joined_clients_gets_what_each_would_alone(pooling):
    trained, joined = ["Nord", "Süd"], ["Ost", "West"]
    save(patients(120, trained))
    config = {"data": DATA, "methods": ["auto"], "plan": {"pooling": pooling}}
    aclmpi.run(config | {"train": {"steps": 10}}, "r")
    save(patients(80, trained + joined, contrary=["West"], seed=1), path="new.csv")
    for name in joined:
        record = aclmpi.join("r", "new.csv", name)
        assert bool(record["weights"]) == (pooling == "partial")

    together = aclmpi.predict("r", "new.csv")
    alone = {name: aclmpi.predict("r", "new.csv", name).probabilities for name in trained + joined}
    for name, probabilities in alone.items():
        rows = np.array(together.clients) == name
        assert rows.any()
        np.testing.assert_allclose(together.probabilities[rows], probabilities[rows], atol=1e-6)
    if pooling == "partial":
        assert np.abs(alone["Ost"] - alone["West"]).max() > 0.01
