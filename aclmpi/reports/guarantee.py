"""What a run promises its clients, in plain words: differential privacy, or disclosure control."""

from dataclasses import dataclass
from typing import Any

from aclmpi.config import DataConfig
from aclmpi.config.schema import PrivacyConfig
from aclmpi.storage.stored import StoredRun

LAUNCHER_CAVEAT = "whoever starts the job, since MPI runs that person's code on every host"
NOISE_MEANING = "A score's noise is given as one standard deviation."


@dataclass(frozen=True, kw_only=True)
class Guarantee:
    """The sentences on what a run protects. A run that guards nothing has none."""

    warnings: list[str]  # on what the folder gives away
    promise: list[str]
    small_print: list[str]

    def lines(self) -> list[str]:
        """Return all the sentences, as the console shows them."""
        return [*self.warnings, *self.promise, *self.small_print]


def state_guarantee(run: StoredRun) -> Guarantee:
    """Return what a run or a plan promises, to whom, and what it leaves uncovered."""
    config = run.config
    warnings = run.record["warnings"]
    promise: list[str] = []
    small_print: list[str] = []
    if config.privacy and warnings:
        promise = [_broken_promise(config.privacy)]
        small_print = _spending(run)
    elif config.privacy:
        promise = _privacy_promise(run, config.privacy)
        small_print = [*_privacy_limits(config.privacy, config.data), *_spending(run)]
    elif config.disclosure:
        promise = _disclosure_promise(config.disclosure.min_count)
        small_print = _disclosure_limits(config.disclosure.min_count, config.data)
    return Guarantee(warnings=warnings, promise=promise, small_print=small_print)


def has_noisy_scores(run: StoredRun) -> bool:
    """Return whether a run's scores were released with noise, as a private run promises."""
    return bool(run.config.privacy) and not run.record["warnings"]


def _broken_promise(privacy: PrivacyConfig) -> str:
    """Return what is left to say of a private run whose folder comes with warnings."""
    return (
        f"This run added noise for ε = {privacy.epsilon:.3g} and δ = {privacy.delta:g}, but its "
        "folder as a whole is not differentially private."
    )


def _privacy_promise(run: StoredRun, privacy: PrivacyConfig) -> list[str]:
    """Return the sentences that say what is protected, how well, and from whom."""
    data = run.config.data
    subject = "This run is" if run.trained else "A run of this config would be"
    epsilon = _spent_epsilon(run) if run.trained else privacy.epsilon
    lines = [
        f"{subject} differentially private at ε = {epsilon:.3g} and δ = {privacy.delta:g}: "
        f"adding or removing {_protected_unit(privacy, data)} changes the chance of any outcome "
        "by at most a factor of exp(ε), plus δ.",
        f"That protects it from {_untrusted_parties(privacy, data, run.config.trust)}.",
    ]
    if privacy.known == "from-data":
        lines.append(
            "The schema came from the data, and is not protected: the columns' kinds, scales, "
            "percent signs and whether they have missing values; the categories, classes and "
            "words; and the longest time and text."
        )
    return lines


def _protected_unit(privacy: PrivacyConfig, data: DataConfig) -> str:
    """Return that by which two neighbouring data sets differ."""
    if privacy.unit == "client":
        return "one whole client, with its training and test examples,"
    if data.subject:
        return f"all rows of one {data.subject} in one file, for training or for testing,"
    return "one example, for training or for testing,"


def _untrusted_parties(privacy: PrivacyConfig, data: DataConfig, trust: str | None) -> str:
    folder = "whoever gets the run folder"
    if _every_rank_reads_all(data):
        return f"{folder}, but not from the ranks: each reads all clients' rows"
    if privacy.unit == "client":
        return f"{folder}. The ranks are trusted, and see each client's updates"
    if trust == "ranks":
        return f"{folder}. The ranks are trusted, and noise is added once to each of their sums"
    return f"other ranks and {folder}. A client trusts the rank that hosts it, which adds its noise"


def _every_rank_reads_all(data: DataConfig) -> bool:
    """Return whether the clients come from one file, or from one public set."""
    return not data.about_source.needs_path or bool(data.client)


def _privacy_limits(privacy: PrivacyConfig, data: DataConfig) -> list[str]:
    """Return the sentences that say what is taken as public, and what is not covered."""
    public = "the columns' names, the folders' layout, the schema and an example's shape"
    if privacy.unit == "client":
        lines = [
            f"Public by assumption: the config, {public}.",
            f"No client's name is stored. Their number, unless the config has it, and all scores "
            f"are noisy. {NOISE_MEANING}",
        ]
    else:
        lines = [
            f"Public by assumption: the config, the clients' names, {public}.",
            f"All sizes and scores are noisy. {NOISE_MEANING}",
        ]
    if data.subject and not data.client and privacy.unit == "example":
        lines.append(f"A {data.subject} at several clients is protected at each, and the ε add up.")
    lines.append(
        f"Not covered: {LAUNCHER_CAVEAT}; timings; whether a run fails on bad input; attacks on "
        "floating-point noise; and anyone who can read the network. "
        "Every other run or plan on this data spends an ε of its own, and the files must not "
        "change before a run is resumed."
    )
    return lines


def _spent_epsilon(run: StoredRun) -> float:
    """Return the ε of the client that has spent the most."""
    return max(run.results["privacy"]["epsilon"])


def _spending(run: StoredRun) -> list[str]:
    """Return the sentences that say where the budget went."""
    account = run.results["privacy"]
    shares = _list_shares(account["ledger"])
    if run.trained:
        lines = [f"The budget went to: {shares}."]
    else:
        lines = [
            f"The budget would go to: {shares}.",
            f"This plan has itself spent ε = {_spent_epsilon(run):.3g}, which a run adds to.",
        ]
    if account["test_ledger"] and not run.config.anonymous:
        lines.append(
            "An example is either for training or for testing, so the test examples' own budget "
            f"does not add to that. It went to: {_list_shares(account['test_ledger'])}."
        )
    elif account["test_ledger"]:
        lines.append("The rest went to the scores.")

    lost = sum(len(entry["lost"]) for entry in account["ledger"])
    if lost:
        lines.append(
            f"{lost} step(s) were lost in a crash. They stay spent, and were not repeated."
        )
    return lines


def _list_shares(ledger: list[dict[str, Any]]) -> str:
    return ", ".join(f"{entry['release']} {entry['share']:.0%}" for entry in ledger)


def _disclosure_promise(min_count: int) -> list[str]:
    return [
        "No single row's outcome, prediction, line or identifier was sent to another rank or "
        f"stored, and every count of rows shown or stored is either 0 or at least {min_count}.",
        "This is no mathematical guarantee: a gradient or a model's weight may be a sum over very "
        "few rows, and totals can be compared. For one, use privacy.",
    ]


def _disclosure_limits(min_count: int, data: DataConfig) -> list[str]:
    lines = [
        f"Counts below {min_count} are rounded to 0 or {min_count}, so sizes are not exact, and a "
        f"client with fewer than {min_count} test examples has no score."
    ]
    if _every_rank_reads_all(data):
        lines.append("Every rank reads all clients' rows, since they come from one source.")
    lines.append(f"It does not protect from {LAUNCHER_CAVEAT}.")
    return lines
