"""Fitting assignments onto ranks, once the size of each one's team is settled."""

from dataclasses import dataclass

import numpy as np

from aclmpi.distributed.teams import Ranks
from aclmpi.engine.scheduling.schedule import Assignment, Duration, Stage

# A model is handed over only if each rank then has it so long, and the stage ends so much sooner.
MIN_SECONDS = 0.25
MIN_SHARE = 0.02

# The assignments of each team in one stage.
TeamQueues = dict[Ranks, list[Assignment]]


@dataclass(frozen=True, kw_only=True)
class Unplaced:
    """An assignment to place. Unless it is pinned, its `ranks` only say how many it takes."""

    assignment: Assignment
    home: int  # a rank that has some of its data
    stride: int | None  # it can be handed over at multiples of this step


def pack(unplaced: list[Unplaced], ranks: int, duration: Duration) -> list[Stage]:
    """Return stages in which teams go side by side, and single ranks fill up the last."""
    for_teams = [each.assignment for each in unplaced if each.assignment.team_size > 1]
    for_single_ranks = [each for each in unplaced if each.assignment.team_size == 1]
    stages = _place_teams(for_teams, ranks, duration)
    last = stages.pop() if stages else Stage([])
    stages.append(_fill_stage(last, for_single_ranks, ranks, duration))
    return [stage for stage in stages if stage.assignments]


def _place_teams(assignments: list[Assignment], ranks: int, duration: Duration) -> list[Stage]:
    """Return stages for the assignments of several ranks: the pinned first, then the largest."""
    stages: list[TeamQueues] = []
    for assignment in sorted(assignments, key=lambda each: (not each.pinned, -each.team_size)):
        open_stages = stages if assignment.pinned else stages[-1:]
        for queues in open_stages:
            team = _find_team(queues, assignment, ranks, duration)
            if team is not None:
                queues.setdefault(team, []).append(assignment._replace(ranks=team))
                break
        else:
            stages.append({assignment.ranks: [assignment]})
    return [Stage([each for queue in queues.values() for each in queue]) for queues in stages]


def _find_team(
    queues: TeamQueues, assignment: Assignment, ranks: int, duration: Duration
) -> Ranks | None:
    """Return the ranks that can take an assignment in a stage, or None if there are none."""
    taken = {rank for team in queues for rank in team}
    if assignment.pinned:
        fits = assignment.ranks in queues or taken.isdisjoint(assignment.ranks)
        return assignment.ranks if fits else None
    if ranks - len(taken) >= assignment.team_size:
        free = [rank for rank in range(ranks) if rank not in taken]
        return tuple(free[: assignment.team_size])
    same_size = [team for team in queues if len(team) == assignment.team_size]
    return min(same_size, key=lambda team: sum(map(duration, queues[team])), default=None)


def _fill_stage(stage: Stage, unplaced: list[Unplaced], ranks: int, duration: Duration) -> Stage:
    """Return the stage with the work of single ranks added, cut up only where that pays."""
    if ranks == 1:
        return Stage([each.assignment for each in unplaced])
    pinned = [each.assignment for each in unplaced if each.assignment.pinned]
    free = [each for each in unplaced if not each.assignment.pinned]
    loads = Stage(stage.assignments + pinned).ends(ranks, duration)

    whole = Stage(stage.assignments + pinned + _deal_out(free, loads, duration))
    beginnings, rest = _wrap_around(free, loads, duration)
    cut_up = Stage(stage.assignments + beginnings + pinned + rest)

    whole_seconds = whole.ends(ranks, duration).max()
    saved = whole_seconds - cut_up.ends(ranks, duration).max()
    return cut_up if _is_worth_a_handover(saved, whole_seconds) else whole


def _is_worth_a_handover(seconds: float, whole_seconds: float) -> bool:
    return seconds > max(MIN_SECONDS, MIN_SHARE * whole_seconds)


def _water_level(loads: np.ndarray, work: float) -> float:
    """Return when all would end, if `work` could be poured over ranks that have these loads."""
    ranks_used = np.arange(1, len(loads) + 1)
    levels = (work + np.sort(loads).cumsum()) / ranks_used
    return float(levels.min())


def _deal_out(unplaced: list[Unplaced], loads: np.ndarray, duration: Duration) -> list[Assignment]:
    """Place whole assignments, longest first: at home if there is room, else on the lightest."""
    loads = loads.copy()
    seconds = np.array([duration(each.assignment) for each in unplaced])
    level = _water_level(loads, seconds.sum())
    placed = [each.assignment for each in unplaced]
    for index in np.argsort(-seconds, kind="stable"):
        home = unplaced[index].home
        lightest = int(loads.argmin())
        room_at_home = loads[home] <= max(level - seconds[index], loads[lightest])
        rank = home if room_at_home else lightest
        loads[rank] += seconds[index]
        placed[index] = placed[index]._replace(ranks=(rank,))
    return placed


def _wrap_around(
    unplaced: list[Unplaced], loads: np.ndarray, duration: Duration
) -> tuple[list[Assignment], list[Assignment]]:
    """Fill rank after rank by McNaughton's rule. Return the cut-off beginnings, and the rest.

    A model that does not fit on a rank is begun at once by the next, and finished last by this one.
    """
    loads = loads.copy()
    queue = sorted(unplaced, key=lambda each: each.home)
    queue.reverse()  # it is taken from its end
    work_left = sum(duration(each.assignment) for each in queue)
    beginnings = []
    rest = []
    for rank in range(len(loads)):
        is_last_rank = rank == len(loads) - 1
        level = np.inf if is_last_rank else _water_level(loads[rank:], work_left)
        while queue and loads[rank] < level:
            room = level - loads[rank]
            whole = queue[-1].assignment
            seconds = duration(whole)
            cut = _handover_step(queue[-1], room, duration)
            if cut is None and room < seconds / 2:
                break
            queue.pop()
            work_left -= seconds
            loads[rank] += seconds
            if cut is None:
                rest.append(whole._replace(ranks=(rank,)))
                continue
            beginning = whole._replace(ranks=(rank + 1,), last=cut, successor=rank)
            beginnings.append(beginning)
            rest.append(whole._replace(ranks=(rank,), first=cut))
            loads[rank + 1] += duration(beginning)
    return beginnings, rest


def _handover_step(unplaced: Unplaced, room: float, duration: Duration) -> int | None:
    """Return the step from which the rest takes about `room` seconds. None if no cut pays."""
    whole = unplaced.assignment
    seconds = duration(whole)
    excess = seconds - room
    if not unplaced.stride or not _is_worth_a_handover(min(room, excess), seconds):
        return None
    # The last scoring comes after any cut, so the pace is taken without the last step.
    steps = max(whole.steps - 1, 1)
    pace = duration(whole._replace(last=whole.first + steps)) / steps
    cut = round((whole.first + excess / pace) / unplaced.stride) * unplaced.stride
    return cut if whole.first < cut < whole.last else None
