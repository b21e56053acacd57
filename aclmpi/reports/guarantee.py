"""A private run's promise, in plain words."""

from aclmpi.config.schema import PUBLIC_SOURCES
from aclmpi.storage.stored import StoredRun


def guarantee(run: StoredRun) -> list[str]:
    """Nothing for a run without privacy."""
    if not (config := run.config.privacy):
        return []
    data, found = run.config.data, run.results["privacy"]
    unit = f"one {data.subject}'s training rows" if data.subject else "one training example"
    unit = "one whole client's training data" if config.unit == "client" else unit
    epsilon = max(found["epsilon"]) if run.trained else config.epsilon
    lines = [
        f"{'This run is' if run.trained else 'A run of this config would be'} differentially "
        f"private at ε = {epsilon:.3g} and δ = {config.delta:g}: adding or removing {unit} "
        "changes the chance of any outcome by at most a factor of exp(ε), plus δ."
    ]
    if config.known == "from-data":
        lines.append(
            "The schema came from the data: ranges, categories, classes, words and the scaling are "
            "taken as public, and are not protected."
        )
    if config.unit == "client":
        whom = "whoever gets the run folder. The ranks are trusted, and see each client's updates"
    elif data.source in PUBLIC_SOURCES or data.client:
        whom = "whoever gets the run folder, but not from the ranks: each reads all clients' rows"
    else:
        whom = "other ranks and whoever gets the run folder. A client trusts the rank that hosts it"
    lines.append(f"That protects it from {whom}.")
    if data.subject and not data.client:
        lines.append(f"A {data.subject} at several clients is protected at each, and the ε add up.")
    lines.append(
        "Public by assumption: the clients' names and sizes, the column names and the schema. "
        "Test examples are not protected, nor are the scores that they give."
    )
    shares = ", ".join(f"{entry['release']} {entry['share']:.0%}" for entry in found["ledger"])
    lines.append(f"The budget {'went' if run.trained else 'would go'} to: {shares}.")
    if not run.trained:
        lines.append(
            f"This plan has itself spent ε = {max(found['epsilon']):.3g}, which a run adds to."
        )
    if lost := sum(len(entry["lost"]) for entry in found["ledger"]):
        lines.append(
            f"{lost} step(s) were lost in a crash. They stay spent, and were not repeated."
        )
    return lines
