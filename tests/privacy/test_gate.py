"""Nothing of a training example gets past the mechanisms, and a crash spends nothing twice."""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from outcomes import FEATURES, KEYS, sites
from PIL import Image
from support import TESTS, blobs, execute, read_json, save_client, save_config, write_clients
from tables import DATA, patients, save

import aclmpi
from aclmpi.distributed.aggregator import Leak
from aclmpi.privacy import vault
from aclmpi.privacy.accounting import Release, epsilon_of

SCHEMA = {"x": [-4, 6], "y": [0, 1, 2]}


def neighbours():
    """Configs, each with two folders of data that differ in one extreme training example."""
    configs = {}
    for variant, extreme in (("one", False), ("other", True)):
        for task in ("regression", "survival"):
            frame = sites(task, rows=40).drop(columns="truth")
            frame = frame.assign(
                kind="p", patient=frame.index // 2, part=np.tile(["train"] * 30 + ["test"] * 10, 4)
            )
            if extreme:
                frame.loc[0, ["x0", "x1", "y", "kind"]] = 1e9, np.nan, 1e7, "a secret"
            data = {"path": task, "test_column": "part", "subject": "patient"} | KEYS[task]
            if task == "survival":
                data["path"], data["client"] = "survival/all.csv", "site"
            Path(f"{task}-{variant}").mkdir()
            own = frame.groupby("site") if task == "regression" else [("all", frame)]
            for name, rows in own:
                rows.drop(columns=["site"] * (name != "all")).to_csv(
                    f"{task}-{variant}/{name}.csv", index=False
                )
            schema = dict.fromkeys(FEATURES, (-3, 3)) | {"kind": ["p", "q"], "y": [0, 400]}
            configs[task] = {
                "data": data,
                "methods": ["auto", "aclc"],
                "privacy": {"schema": schema},
            }
        for unit in ("example", "client"):
            write_clients(f"{unit}-{variant}")
            x, y = blobs(np.random.default_rng(1), 50)
            x[0], y[0] = (1e20, 2) if extreme else (0, 0)
            save_client(f"{unit}-{variant}", "c3", (x, y), (x[1:], y[1:]))
            configs[unit] = {"data": {"source": "arrays", "path": unit}, "fed": {"rounds": 4}}
            configs[unit]["privacy"] = {"schema": SCHEMA, "unit": unit}
        for site, part, i in np.ndindex(2, 2, 4):
            odd = extreme and (site, part, i) == (1, 0, 0)
            folder = Path(f"images-{variant}/s{site}", ("train", "test")[part], "pq"[i % 2 or odd])
            folder.mkdir(parents=True, exist_ok=True)
            Image.new("L", (90 if odd else 9, 9), 255 if odd else i).save(folder / f"{i}.png")
    configs["example"]["methods"] = ["auto", "local", "centralized", "personalized", "aclmm"]
    configs["images"] = {"data": {"source": "images", "path": "images"}, "model": "lenet"}
    configs["images"]["privacy"] = {"schema": {"y": ["p", "q"]}}
    for name, config in configs.items():
        config["privacy"]["epsilon"], config["train"] = 20, {"steps": 3}
        yield save_config(json.loads(json.dumps(config)), f"{name}.yaml")


def contents(folder):
    def timeless(value):
        if isinstance(value, dict):
            return {key: timeless(item) for key, item in value.items() if key != "seconds"}
        return value

    found = {}
    for path in Path(folder).rglob("*.*"):
        name = str(path.relative_to(folder))
        if path.suffix == ".json":
            found[name] = timeless(read_json(path))
        elif path.suffix == ".npz":
            found[name] = {key: value.tobytes() for key, value in np.load(path).items()}
        else:
            found[name] = path.stat().st_size if "tfevents" in name else path.read_bytes()
    return found


def test_with_the_mechanisms_held_equal_no_message_and_no_file_differs():
    configs = list(neighbours())
    execute(sys.executable, TESTS / "privacy/recorded.py", *configs, ranks=2)
    for name in (Path(config).stem for config in configs):
        one, other = (contents(f"{name}-{variant}-run") for variant in ("one", "other"))
        assert len(one) > 8 and one.keys() == other.keys()
        assert [file for file in one if one[file] != other[file]] == [], name
        for rank in () if name == "client" else (0, 1):  # that unit trusts the ranks
            one, other = (
                pickle.loads(Path(f"{name}-{v}.{rank}").read_bytes()) for v in ("one", "other")
            )
            assert len(one) > 20 and [message[:300] for message in one ^ other] == [], name


def test_a_later_feature_can_neither_send_while_loading_nor_find_the_examples(arrays, monkeypatch):
    from aclmpi.data.sources import arrays as source
    from aclmpi.methods import baselines

    def forgetful_plan(statistics):
        seen.append(len(statistics.federation.train.x) + len(statistics.federation.train.y))
        return baselines.centralized(statistics)

    seen, arrays["privacy"] = [], {"epsilon": 1, "schema": SCHEMA}
    monkeypatch.setitem(vars(baselines.CENTRALIZED), "plan", forgetful_plan)
    aclmpi.run(arrays)
    assert seen == [0]
    monkeypatch.setattr(source, "load", lambda config, seed, world, given: world.sum(np.ones(1)))
    with pytest.raises(Leak):
        aclmpi.run(arrays)


@pytest.mark.parametrize("unit", ["example", "client"])
def test_a_run_that_is_killed_again_and_again_stays_within_its_budget(arrays, monkeypatch, unit):
    class Killed(BaseException):
        pass

    def counting(sums, deviations):
        seen.append(sums)
        if len(seen) in (1, 8, 12):  # while scaling, and twice in training
            raise Killed
        return real(sums, deviations)

    seen, real = [], vault.noised
    monkeypatch.setattr(vault, "noised", counting)
    del arrays["methods"]
    arrays |= {"privacy": {"epsilon": 3, "unit": unit, "schema": SCHEMA}, "fed": {"rounds": 20}}
    for _ in range(3):
        with pytest.raises(Killed):
            aclmpi.run(arrays, "r", resume=True)
    with pytest.raises(aclmpi.InputError, match=r"privacy\.epsilon was 3"):
        aclmpi.run(arrays | {"privacy": arrays["privacy"] | {"epsilon": 9}}, "r", resume=True)
    ledger = [
        Release(**entry) for entry in aclmpi.run(arrays, "r", resume=True)["privacy"]["ledger"]
    ]
    assert sum(release.count for release in ledger) == len(seen)
    assert 2.99 < epsilon_of(ledger, 1e-5) <= 3
    assert ledger[0].release == "means (lost 1)" and len(ledger[-1].lost) == 2
    assert "2 step(s) were lost" in Path("r/report.html").read_text()


def test_a_bad_cell_is_not_quoted():
    rows = patients()
    rows[4][2] = "a secret"
    save(rows)
    schema = {"age": [18, 99], "dose": [-1, 5], "région": ["Ost"], "smoker": ["yes", "no"]}
    with pytest.raises(aclmpi.InputError, match="line 6: column 'dose' has '…'"):
        aclmpi.run(
            {
                "data": DATA,
                "privacy": {"epsilon": 1, "schema": schema | {"outcome": ["ill", "well"]}},
            }
        )
