"""`data.expect`: stopping a run whose clients are not the ones that the user has named."""

from collections import Counter

from aclmpi.config import DataConfig
from aclmpi.data.names import value_key
from aclmpi.errors import InputError, listing

MAX_NAMED_CLIENTS = 20


def check_expected_clients(names: list[str], config: DataConfig) -> None:
    """Refuse clients other than just those of `data.expect`, in any order and usual spelling."""
    if not config.expect:
        return
    missing = _without_match(config.expect, names, match_case=config.match_case)
    unexpected = _without_match(names, config.expect, match_case=config.match_case)
    problems = []
    if missing:
        problems.append(f"lacks {listing(missing, MAX_NAMED_CLIENTS)}")
    if unexpected:
        problems.append(f"also has {listing(unexpected, MAX_NAMED_CLIENTS)}")
    if problems:
        raise InputError(
            f"The clients are not those of data.expect: the data {', and '.join(problems)}. "
            "Check that every client's host is in the job and has its files, or correct the list."
        )


def _without_match(names: list[str], others: list[str], *, match_case: bool) -> list[str]:
    """Return the names that are left once each of `others` has claimed one of its spellings."""
    unclaimed = Counter(value_key(name, match_case=match_case) for name in others)
    left = []
    for name in names:
        key = value_key(name, match_case=match_case)
        if unclaimed[key] > 0:
            unclaimed[key] -= 1
        else:
            left.append(name)
    return left
