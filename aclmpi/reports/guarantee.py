"""A private run's promise, in plain words."""

from typing import Any

from aclmpi.config.schema import DataConfig, PrivacyConfig
from aclmpi.storage.stored import StoredRun


def guarantee(run: StoredRun) -> list[str]:
    """Return the sentences that state a run's differential privacy, or none if it has none."""
    privacy, data = run.config.privacy, run.config.data
    if not privacy:
        return []
    account = run.results["privacy"]
    spent = max(account["epsilon"])  # by the client that spent the most

    subject = "This run is" if run.trained else "A run of this config would be"
    epsilon = spent if run.trained else privacy.epsilon
    lines = [
        f"{subject} differentially private at ε = {epsilon:.3g} and δ = {privacy.delta:g}: "
        f"adding or removing {_protected_unit(privacy, data)} changes the chance of any outcome "
        "by at most a factor of exp(ε), plus δ.",
        *_assumptions(privacy, data),
        _budget_shares(account["ledger"], trained=run.trained),
    ]
    if not run.trained:
        lines.append(f"This plan has itself spent ε = {spent:.3g}, which a run adds to.")

    lost = sum(len(entry["lost"]) for entry in account["ledger"])
    if lost:
        lines.append(
            f"{lost} step(s) were lost in a crash. They stay spent, and were not repeated."
        )
    return lines


def _protected_unit(privacy: PrivacyConfig, data: DataConfig) -> str:
    """Return that by which two neighbouring data sets differ."""
    if privacy.unit == "client":
        return "one whole client's training data"
    if data.subject:
        return f"one {data.subject}'s training rows"
    return "one training example"


def _assumptions(privacy: PrivacyConfig, data: DataConfig) -> list[str]:
    """Return the sentences that say who is trusted, and what is not protected."""
    lines = []
    if privacy.known == "from-data":
        lines.append(
            "The schema came from the data: ranges, categories, classes, words and the scaling are "
            "taken as public, and are not protected."
        )
    lines.append(f"That protects it from {_untrusted_parties(privacy, data)}.")
    if data.subject and not data.client:
        lines.append(f"A {data.subject} at several clients is protected at each, and the ε add up.")
    lines.append(
        "Public by assumption: the clients' names and sizes, the column names and the schema. "
        "Test examples are not protected, nor are the scores that they give."
    )
    return lines


def _untrusted_parties(privacy: PrivacyConfig, data: DataConfig) -> str:
    if privacy.unit == "client":
        return "whoever gets the run folder. The ranks are trusted, and see each client's updates"
    if data.about_source.dealt or data.client:
        return "whoever gets the run folder, but not from the ranks: each reads all clients' rows"
    return "other ranks and whoever gets the run folder. A client trusts the rank that hosts it"


def _budget_shares(ledger: list[dict[str, Any]], *, trained: bool) -> str:
    shares = ", ".join(f"{entry['release']} {entry['share']:.0%}" for entry in ledger)
    verb = "went" if trained else "would go"
    return f"The budget {verb} to: {shares}."
