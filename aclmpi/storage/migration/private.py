"""Private runs of format 2, whose folders give away more than their ε allows."""

from typing import Any

Document = dict[str, Any]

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
    "No deletion mends the rest. run.json has each client's exact numbers of examples{names}, "
    "and plan.npz their shares. results.json has exact test scores, and notes that may quote a "
    "cell or a path.{schema} One added row could also change how others were split or read, which "
    "ε did not count. For the full guarantee, train again, and share only the new folder."
)
NAMES = ", and with results.json and plan.json it shows which clients took part"
SCHEMA_FROM_DATA = (
    " Under schema: from-data, run.json also has scales and categories from exact sums and "
    "counts, and the notes may give such counts."
)


def migrate_private_record(record: Document) -> None:
    """Add the warnings to a private run's run.json, and drop the digests, which were sizes."""
    privacy = record["config"]["privacy"]
    by_client = privacy["unit"] == "client"
    remains = WHAT_REMAINS.format(
        names=NAMES if by_client else "",
        schema=SCHEMA_FROM_DATA if privacy["schema"] == "from-data" else "",
    )
    record["warnings"] = [CLIENTS_CHECKPOINTS if by_client else TEST_EXAMPLES, remains]
    record["digests"] = [None] * len(record["clients"])
