"""`data.memory`: examples beyond it are spooled, and every result is as it is in memory."""

import errno
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import (
    ACLMPI,
    blobs,
    execute,
    largest_difference,
    read_json,
    save_client,
    save_config,
    write_clients,
)

import aclmpi
from aclmpi.app.cli import main
from aclmpi.config import load_config
from aclmpi.data import budget, spool
from aclmpi.data.spool import Spool, SpooledInputs, concatenate_inputs
from aclmpi.engine.inputs import ReadAhead

MIB = 2**20
SPOOLED = "too large for data.memory"
CPU = torch.device("cpu")


def test_spooled_rows_are_those_of_the_array():
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(40, 3, 4, 5), dtype=np.uint8).transpose(0, 2, 3, 1)
    floats = rng.random((7, 4, 5, 3), np.float32)
    spooled = Spool().append(images)
    for rows in (slice(5, 20), slice(0), rng.random(40) < 0.5, rng.integers(40, size=90)):
        np.testing.assert_array_equal(np.asarray(spooled[rows]), images[rows], strict=True)
    joined = concatenate_inputs([floats, spooled[::3], Spool().append(floats)])
    assert isinstance(joined, SpooledInputs)
    expected = np.concatenate([floats, images[::3], floats])
    np.testing.assert_array_equal(np.asarray(joined), expected, strict=True)


@pytest.mark.parametrize("room", [0, 9, 25, 1000])
def test_reading_ahead_gives_the_right_rows_whatever_was_expected(room):
    rng = np.random.default_rng(room)
    ends = np.cumsum(rng.integers(1, 12, 20))
    clients = [range(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    x = rng.random((ends[-1], 2))
    inputs = ReadAhead(Spool().append(x), CPU, held_bytes=room * x[0].nbytes)

    def draw():
        return [clients[number] for number in rng.permutation(20)[:6]]

    upcoming = draw()
    for _ in range(50):
        drawn, upcoming = (upcoming if rng.random() < 0.8 else draw()), draw()
        inputs.expect(drawn + upcoming)
        for together in (drawn[:3], drawn[3:4], drawn[4:] if rng.random() < 0.8 else draw()):
            inputs.turn_to(together)
            for rows in (np.concatenate(together), rng.integers(len(x), size=3)):
                np.testing.assert_array_equal(inputs.take(torch.from_numpy(rows)), x[rows])


@pytest.fixture
def wide():
    """Twelve clients of 2 MiB in all, in two groups."""
    write_clients("clients", sizes=range(60, 84, 2), shifts=[0, 1] * 6, width=256)
    data = {"source": "arrays", "path": "clients"}
    return {"data": data, "train": {"steps": 20}, "fed": {"rounds": 4, "share": 0.25}}


def limited(config, memory="1 MiB"):
    return config | {"data": config["data"] | {"memory": memory}}


def assert_same_in_and_out_of_memory(config):
    whole = aclmpi.run(config, "whole")
    spooled = aclmpi.run(limited(config), "spooled")
    assert SPOOLED in str(spooled["notes"]) and SPOOLED not in str(whole["notes"])
    assert largest_difference("whole", "spooled") == 0
    assert read_json("whole/run.json")["digests"] == read_json("spooled/run.json")["digests"]
    for name, results in whole["methods"].items():
        assert spooled["methods"][name]["metrics"] == results["metrics"]


def test_arrays_train_the_same_models_in_steps_and_in_rounds(wide):
    methods = ["auto", "local", "fedavg", "ifca", "scaffold", "fedhenn"]
    assert_same_in_and_out_of_memory(wide | {"methods": methods, "plan": {"groups": 2}})


@pytest.mark.parametrize(
    "keys",
    [
        {"data": {"evaluate": "validation"}},
        {"data": {"test_share": 0}},
        {"disclosure": {"min_count": 5}},
    ],
)
def test_other_splits_and_disclosure_go_with_it(wide, keys):
    config = wide | keys | {"data": wide["data"] | keys.get("data", {}), "methods": "centralized"}
    assert_same_in_and_out_of_memory(config)


def test_a_number_gets_the_same_blend_and_intervals():
    rng = np.random.default_rng(0)
    for client in range(8):
        x = rng.normal(size=(600, 24)).astype(np.float32)
        y = x[:, 0] + np.exp(x[:, 1] / 2) * rng.normal(size=600)
        save_client("clients", client, (x[:400], y[:400]), (x[400:], y[400:]))
    data = {"source": "arrays", "path": "clients"}
    config = {"data": data, "methods": ["auto", "linear"], "train": {"steps": 5}}
    assert_same_in_and_out_of_memory(config)
    assert "checked only for copies" in str(read_json("spooled/results.json")["notes"])


def test_images_are_read_in_pieces_though_one_client_exceeds_the_budget():
    rng = np.random.default_rng(0)
    for client, label, number in np.ndindex(2, 2, 20):
        Path(f"d/{client}/{label}").mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(100, size=(12, 12, 3), dtype=np.uint8) + np.uint8(150 * label)
        Image.fromarray(pixels).save(f"d/{client}/{label}/{number}.png")
    data = {"source": "images", "path": "d", "image_size": 96}
    config = {"data": data, "model": "mlp", "methods": ["centralized", "fedavg"]}
    assert_same_in_and_out_of_memory(config | {"train": {"steps": 3}, "fed": {"rounds": 2}})


def test_a_dataset_trains_the_same_models():
    x, y = map(torch.from_numpy, blobs(np.random.default_rng(0), 600, width=512))
    data = {"train": torch.utils.data.TensorDataset(x, y), "clients": 3}
    config = {"data": data, "methods": ["centralized", "fedavg"]}
    assert_same_in_and_out_of_memory(config | {"train": {"steps": 5}, "fed": {"rounds": 2}})


def test_a_validation_has_the_same_scores(wide):
    config = save_config(wide | {"methods": "centralized"})
    for out, overrides in {"whole": [], "spooled": ["data.memory=1MiB"]}.items():
        words = ["validate", config, *overrides, "--by", "client", "--folds", "2", "--out", out]
        assert main(words) == 0
    whole, spooled = (read_json(out, "results.json")["methods"] for out in ("whole", "spooled"))
    assert spooled["centralized"]["metrics"] == whole["centralized"]["metrics"]


def test_two_ranks_borrow_clients_into_their_spools(wide):
    config = wide | {"methods": ["fedavg", "auto"]}
    aclmpi.run(config, "whole")
    execute(ACLMPI, "run", save_config(limited(config)), "--out", "spooled", ranks=2)
    assert SPOOLED in str(read_json("spooled/results.json")["notes"])
    assert largest_difference("whole", "spooled") < 1e-4


def test_a_round_trains_on_what_was_read_ahead(wide, monkeypatch):
    real = ReadAhead.turn_to
    were_expected = []

    def watched(inputs, clients):
        were_expected.append(clients[0] in [reading.rows for reading in inputs._readings])
        real(inputs, clients)
        assert (inputs._place_of_row[np.concatenate(clients)] >= 0).all()
        were_expected.append(len(inputs._readings) > len(clients))  # the next round has begun

    monkeypatch.setattr(ReadAhead, "turn_to", watched)
    aclmpi.run(limited(wide) | {"methods": "fedavg"}, "r")
    assert len(were_expected) >= 8 and all(were_expected)


def test_the_arrays_in_memory_stay_within_the_budget():
    write_clients("clients", sizes=[300] * 48, shifts=[0, 1] * 24, width=2048)  # 150 MiB
    config = {"data": {"source": "arrays", "path": "clients"}, "methods": "fedavg"}
    config |= {"fed": {"rounds": 3, "share": 0.5, "epochs": 1}}
    aclmpi.run(config, "imports")
    tracemalloc.start()
    aclmpi.run(limited(config, "32 MiB"), "r")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 8 * MIB < peak < 32 * MIB


def test_without_the_key_the_free_memory_decides(wide, monkeypatch):
    monkeypatch.setattr(budget, "free_bytes", lambda: MIB)
    assert SPOOLED in str(aclmpi.run(wide | {"methods": "centralized"}, "r")["notes"])


def test_a_run_resumes_under_another_budget(wide):
    config = wide | {"methods": "centralized"}
    first = aclmpi.run(config, "r")
    assert aclmpi.run(limited(config), "r", resume=True) == first


@pytest.mark.parametrize(
    ("written", "size"), [("2 GiB", 2**31), ("500MB", 5 * 10**8), ("1.5G", 15 * 10**8), (MIB, MIB)]
)
def test_a_size_is_written_as_people_do(wide, written, size):
    assert load_config(limited(wide, written)).data.memory == size


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"memory": 4}, "with its unit, such as 4 GiB"),
        ({"memory": "lots"}, "with its unit, such as 4 GiB"),
        ({"source": "digits", "path": None}, "'memory' has no effect with source 'digits'"),
    ],
)
def test_a_budget_that_cannot_be_meant_is_refused(wide, change, words):
    with pytest.raises(aclmpi.InputError, match=words):
        load_config({"data": limited(wide)["data"] | change})


def test_privacy_refuses_it_by_name(wide):
    privacy = {"epsilon": 5, "schema": "from-data"}
    with pytest.raises(aclmpi.InputError, match=r"Under privacy, data\.memory"):
        aclmpi.run(limited(wide) | {"privacy": privacy, "methods": "centralized"}, "r")


def test_a_file_too_large_to_read_within_the_budget_is_refused(wide):
    write_clients("clients", sizes=[1000], shifts=[0], width=256)
    with pytest.raises(aclmpi.InputError, match=r"c0\.npz holds 2 MiB.* data\.memory of 4 MiB"):
        aclmpi.run(limited(wide), "r")


def test_a_full_disk_gets_one_clear_error(wide, monkeypatch):
    class Full:
        def tell(self):
            return 0

        def write(self, content):
            raise OSError(errno.ENOSPC, "No space left on device")

        def close(self):
            pass

    monkeypatch.setattr(spool.tempfile, "TemporaryFile", lambda **_: Full())
    with pytest.raises(aclmpi.InputError, match=r"No space left on device\. Set TMPDIR"):
        aclmpi.run(limited(wide), "r")
