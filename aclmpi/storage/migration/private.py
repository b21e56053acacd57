"""Private runs of format 2, whose folders give away more than their ε allows."""

from typing import Any

Document = dict[str, Any]

# Since format 3, a run that protects whole clients shows only this one.
ALL_CLIENTS = "all clients"

TEST_EXAMPLES = (
    "Warning: an earlier aclmpi began this private run, and its folder gives away more than ε "
    "allows. scores.npz, records.npz and checkpoints/ have each test example's outcome and "
    "prediction, and report.html and tensorboard/ are drawn from them. test_rows.csv names the "
    "test rows, which in a sorted file also reveals the labels of training rows. Before you share "
    "the folder, delete those six, and write the report again with 'aclmpi report'. Predictions "
    "still work then, though those of a number have no intervals."
)
CLIENTS_CHECKPOINTS = (
    "Warning: an earlier aclmpi began this private run, and its folder gives away more than ε "
    "allows. checkpoints/ has each test example's outcome and prediction, and tensorboard/ the "
    "exact test scores. Delete both before you share the folder."
)
WHAT_REMAINS = (
    "No deletion mends the rest. run.json has each client's exact numbers of examples, and "
    "plan.npz their shares.{names} results.json has exact test scores, and notes that may quote a "
    "cell or a path.{schema} One added row could also change how others were split or read, which "
    "ε did not count. For the full guarantee, train again, and share only the new folder."
)
NAMES = " run.json and results.json name the clients that took part."
SCHEMA_FROM_DATA = (
    " Under schema: from-data, run.json also has scales and categories from exact sums and "
    "counts, and the notes may give such counts."
)


def trust_of(unit: str) -> str:
    """Return the value of `privacy.trust` by which a run that protects this `unit` worked."""
    return "ranks" if unit == "client" else "host"


def migrate_private_record(record: Document) -> None:
    """Add the warnings to a private run's run.json, and drop its digests, which were its sizes."""
    privacy = record["config"]["privacy"]
    by_client = protects_clients(record)
    remains = WHAT_REMAINS.format(
        names=NAMES if by_client else "",
        schema=SCHEMA_FROM_DATA if privacy["schema"] == "from-data" else "",
    )
    record["warnings"] = [CLIENTS_CHECKPOINTS if by_client else TEST_EXAMPLES, remains]
    if by_client:
        _merge_clients_of_record(record)
    record["digests"] = [""] * len(record["clients"])


def protects_clients(record: Document) -> bool:
    """Return whether the run with this run.json has `privacy.unit: client`."""
    privacy = record["config"].get("privacy")
    return bool(privacy) and privacy["unit"] == "client"


def migrate_ledger(ledger: Document) -> None:
    """Add to a ledger, or to its copy in the results, that no test row was ever released."""
    ledger["trust"] = trust_of(ledger["unit"])
    ledger["test_ledger"] = []


def merge_clients_of_results(results: Document) -> None:
    """Make one client of those in results.json. They shared a model, and had no own scores."""
    results["clients"] = [ALL_CLIENTS]
    del results["privacy"]["epsilon"][1:]
    for method in results["methods"].values():
        for entry in (method, *method.get("metrics", {}).values()):
            for key in entry.keys() & {"groups", "per_client", "intervals"}:
                del entry[key][1:]


def _merge_clients_of_record(record: Document) -> None:
    """Make one client of those in run.json, whose size is their number."""
    count = len(record["clients"])
    strata = len(record["label_counts"][0])
    even_counts = [len(range(stratum, count, strata)) for stratum in range(strata)]
    record["clients"] = [ALL_CLIENTS]
    record["units"] = [float(count)]
    record["label_counts"] = [even_counts]
    record["test_sizes"] = [sum(record["test_sizes"])]
    record["architectures"] = [0]
