"""Runs on neighbouring data sets differ only in the ledger's releases, each within its bound."""

import json
import pickle
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from dp_accounting import get_epsilon_gaussian
from leaks import LEAKS
from neighbours import CASES, EPSILON
from support import TESTS, execute

RANKS = 2
ROUNDING = 1e-3


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """By case and leak: for each larger data set, each rank's records of the smaller and of it."""
    folder = tmp_path_factory.mktemp("neighbours")
    jobs = [(name, None) for name in CASES] + [(leak.case, name) for name, leak in LEAKS.items()]
    with chdir(folder):
        Path("jobs.json").write_text(json.dumps(jobs))
        script = TESTS / "privacy/recorded.py"
        execute(sys.executable, script, "jobs.json", ranks=RANKS, env={"ACLMPI_DATA": "home"})
        by_rank = [pickle.loads(Path(f"records.{rank}").read_bytes()) for rank in range(RANKS)]
    pairs = {}
    for job in jobs:
        smaller, *larger = zip(*(records[job] for records in by_rank), strict=True)
        pairs[job] = [(smaller, each) for each in larger]
    return pairs


def separations(smaller, larger):
    """For each release: its name, the noise that the ledger claims, and how many deviations of
    the noise that was really to be added lie between the two runs' exact sums."""
    for place, entry in enumerate(smaller[0]["releases"]):
        ours, theirs = ([rank["releases"][place] for rank in run] for run in (smaller, larger))
        changes = [b["sums"] - a["sums"] for a, b in zip(ours, theirs, strict=True)]
        variances = [release["deviations"] ** 2 for release in theirs]
        if any(release["only_total_is_protected"] for release in theirs):
            changes, variances = [sum(changes)], [sum(variances)]
        squares = sum(
            (change**2 / np.maximum(variance, 1e-300)).sum()
            for change, variance in zip(changes, variances, strict=True)
        )
        yield entry["name"], entry["noise"], np.sqrt(squares)


def breaches(name, smaller, larger):
    """Everything by which the two runs break the promise, each as "kind: detail"."""
    found = []
    ours, theirs = smaller[0]["files"], larger[0]["files"]
    found += [f"file: {file}" for file in ours | theirs if ours.get(file) != theirs.get(file)]
    if name != "clients":  # whose ranks are trusted with each other's clients' names
        for a, b in zip(smaller, larger, strict=True):
            found += [f"message: {message[:300]}" for message in a["sent"] ^ b["sent"]]

    def outline(run):
        return [[(each["name"], each["sums"].shape) for each in rank["releases"]] for rank in run]

    if outline(smaller) != outline(larger):
        return [*found, "releases: the runs make different ones"]
    precision = {"training": 0.0, "test": 0.0}
    changed_sides = set()
    for release, noise, separation in separations(smaller, larger):
        side = "test" if release.startswith("scores") and name != "clients" else "training"
        precision[side] += noise**-2
        if separation * noise > 1 + ROUNDING:
            found.append(f"bound: {release} differs by {separation * noise:.2f} times its own")
        if separation * noise > ROUNDING:
            changed_sides.add(side)
    if len(changed_sides) > 1:
        found.append("sides: one unit changes releases of both training and test rows")
    for side, total in precision.items():
        if total and get_epsilon_gaussian(total**-0.5, 1e-5) > EPSILON * (1 + ROUNDING):
            found.append(f"budget: the {side} rows' releases pass ε")
    return found


@pytest.mark.parametrize("name", CASES)
def test_neighbours_differ_only_in_releases_and_within_their_bounds(recorded, name):
    case = CASES[name]
    for smaller, larger in recorded[name, None]:
        for run in (smaller, larger):
            errors = [error for error in run[0]["errors"] if error != "Cut short."]
            assert len(errors) == case.fails, errors
            assert len(run[1]["sent"]) > 3
            assert case.fails or any(file.endswith("results.json") for file in run[0]["files"])
        assert breaches(name, smaller, larger) == []


def test_the_further_units_do_move_releases_of_both_sides_up_to_their_bounds(recorded):
    """Or the test above would hold of any program that ignored them."""
    largest = {}
    for name in ("folder of tables", "subjects", "arrays", "clients"):
        for pair in recorded[name, None]:
            for release, noise, separation in separations(*pair):
                key = name, release.rpartition(": ")[2].removesuffix(" by client")
                largest[key] = max(largest.get(key, 0), separation * noise)
        assert largest[name, "gradients"] > 0.7 and largest[name, "scores"] > 0.3, largest


def test_an_error_is_told_only_on_the_rank_that_has_the_client(recorded):
    for name, detail in (("bad cell", "line 12"), ("damaged image", "z.png")):
        ((smaller, _),) = recorded[name, None]
        assert detail in smaller[1]["errors"][0]
        assert smaller[0]["errors"] == [
            "Rank 1 cannot use a client's data. The cause is shown only there."
        ]


@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_that_is_put_back_is_found(recorded, name):
    leak = LEAKS[name]
    ((smaller, larger),) = recorded[leak.case, name]
    found = breaches(leak.case, smaller, larger)
    assert any(breach.startswith(leak.shows_as) for breach in found), found
