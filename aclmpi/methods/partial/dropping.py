"""Which members are not worth their other folds, as the first fold shows."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from aclmpi.distributed.aggregator import Aggregator
from aclmpi.methods.partial.member import STRIDED_FOLDS, BlendRows, TrainedMember
from aclmpi.methods.partial.shares import Mixes, compare_mixes

# What each member's first trial model holds out.
TRIAL_FOLD = STRIDED_FOLDS[0]


@dataclass(frozen=True, kw_only=True)
class Hurdle:
    """By how much a member must raise the first fold's log likelihood, to go on training."""

    per_row: float
    # Where the fold is too small to tell, this decides: a member below 0 stays, one above goes.
    in_all: float


def find_idle_members(
    members: Mapping[str, TrainedMember],
    hurdles: Mapping[str, Hurdle],
    rows: BlendRows,
    aggregator: Aggregator,
) -> list[str]:
    """Return the keys of the members that fail their hurdles. Every rank must call it."""
    is_held = np.isin(rows.rows.folds, TRIAL_FOLD)
    keys = []
    outputs = []
    for key, member in members.items():
        keys += [key] * len(member.predictors)
        outputs += [predictor.out_of_fold[is_held] for predictor in member.predictors]
    out_of_fold = torch.from_numpy(np.stack(outputs, 2))
    mixes = compare_mixes(
        out_of_fold, rows.rows.y[torch.from_numpy(is_held)], rows.data.task, aggregator
    )
    return drop_in_turn(mixes, np.array(keys), hurdles)


def drop_in_turn(mixes: Mixes, keys: np.ndarray, hurdles: Mapping[str, Hurdle]) -> list[str]:
    """Return the members to drop. Each, in the order of `hurdles`, meets those that are left.

    `keys` names the member of each predictor. A member without a hurdle always stays.
    """
    dropped: list[str] = []
    for key, hurdle in hurdles.items():
        loss_with = mixes.least_loss(without=np.isin(keys, dropped))
        loss_without = mixes.least_loss(without=np.isin(keys, [*dropped, key]))
        if loss_without - loss_with < hurdle.in_all + hurdle.per_row * mixes.row_count:
            dropped.append(key)
    return dropped
