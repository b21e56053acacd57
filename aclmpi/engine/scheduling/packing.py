"""Fitting assignments onto ranks, once the size of each one's team is settled."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from aclmpi.distributed.teams import Ranks
from aclmpi.engine.scheduling.schedule import Assignment, Stage

# A model is handed over only if each rank then has it so long, and the stage ends so much sooner.
MIN_SECONDS = 0.25
MIN_SHARE = 0.02

Duration = Callable[[Assignment], float]


class Unit(NamedTuple):
    """An assignment to place. Unless it is pinned, its `ranks` only say how many it takes."""

    assignment: Assignment
    home: int  # the rank that has some of its data
    stride: int | None  # it can be handed over at multiples of this step


def pack(units: list[Unit], ranks: int, duration: Duration) -> list[Stage]:
    """Teams go side by side where they fit. Single ranks fill up the last stage."""
    stages: list[dict[Ranks, list[Assignment]]] = []
    shared = [unit.assignment for unit in units if len(unit.assignment.ranks) > 1]
    for assignment in sorted(shared, key=lambda a: (not a.pinned, -len(a.ranks))):
        for teams in stages if assignment.pinned else stages[-1:]:
            if team := _room(teams, assignment, ranks, duration):
                break
        else:
            stages.append(teams := {})
            team = assignment.ranks
        teams.setdefault(team, []).append(assignment._replace(ranks=team))
    listed = [[a for own in teams.values() for a in own] for teams in stages] or [[]]
    single = [unit for unit in units if len(unit.assignment.ranks) == 1]
    last = _filled(listed.pop(), single, ranks, duration)
    return [stage for stage in (*map(Stage, listed), last) if stage.assignments]


def _room(
    teams: dict[Ranks, list[Assignment]], assignment: Assignment, ranks: int, duration: Duration
) -> Ranks | None:
    used, size = set[int]().union(*teams), len(assignment.ranks)
    if assignment.pinned:
        fits = assignment.ranks in teams or used.isdisjoint(assignment.ranks)
        return assignment.ranks if fits else None
    if ranks - len(used) >= size:
        return tuple(rank for rank in range(ranks) if rank not in used)[:size]
    alike = (team for team in teams if len(team) == size)
    return min(alike, key=lambda team: sum(map(duration, teams[team])), default=None)


def _filled(teams: list[Assignment], units: list[Unit], ranks: int, duration: Duration) -> Stage:
    if ranks == 1:
        return Stage([unit.assignment for unit in units])
    pinned = [unit.assignment for unit in units if unit.assignment.pinned]
    free = [unit for unit in units if not unit.assignment.pinned]
    loads = Stage(teams + pinned).ends(ranks, duration)
    whole = Stage(teams + pinned + _dealt(free, loads.copy(), duration))
    begun, rest = _wrapped(free, loads, duration)
    parted = Stage(teams + begun + pinned + rest)
    plain, even = (stage.ends(ranks, duration).max() for stage in (whole, parted))
    return parted if plain - even > max(MIN_SECONDS, MIN_SHARE * plain) else whole


def _level(loads: np.ndarray, work: float) -> float:
    """When all would end, if `work` could be poured over the ranks."""
    return float(((work + np.sort(loads).cumsum()) / np.arange(1, len(loads) + 1)).min())


def _dealt(units: list[Unit], loads: np.ndarray, duration: Duration) -> list[Assignment]:
    """Longest first, each to its home if there is room, and else to the lightest rank."""
    seconds = np.array([duration(unit.assignment) for unit in units])
    level, places = _level(loads, seconds.sum()), {}
    for i in np.argsort(-seconds, kind="stable"):
        home, lightest = units[i].home, int(loads.argmin())
        places[i] = home if loads[home] <= max(level - seconds[i], loads[lightest]) else lightest
        loads[places[i]] += seconds[i]
    return [unit.assignment._replace(ranks=(places[i],)) for i, unit in enumerate(units)]


def _wrapped(
    units: list[Unit], loads: np.ndarray, duration: Duration
) -> tuple[list[Assignment], list[Assignment]]:
    """McNaughton's rule: fill rank after rank. A model that does not fit is begun at once by the
    next rank, and finished last by this one. Returns those beginnings, and all the rest."""
    queue = sorted(units, key=lambda unit: unit.home)[::-1]
    work, loads = sum(duration(unit.assignment) for unit in queue), loads.copy()
    begun, rest = [], []
    for rank in range(len(loads)):
        level = _level(loads[rank:], work) if rank < len(loads) - 1 else np.inf
        while queue and (room := level - loads[rank]) > 0:
            whole, _, stride = queue[-1]
            seconds, cut = duration(whole), whole.first
            if stride and min(room, seconds - room) > max(MIN_SECONDS, MIN_SHARE * seconds):
                cut = _cut(whole, stride, seconds - room, duration)
            parts = whole.first < cut < whole.last
            if not parts and room < seconds / 2:
                break
            queue.pop()
            work -= seconds
            rest.append(whole._replace(ranks=(rank,), first=cut if parts else whole.first))
            loads[rank] += seconds
            if parts:
                begun.append(whole._replace(ranks=(rank + 1,), last=cut, successor=rank))
                loads[rank + 1] += duration(begun[-1])
    return begun, rest


def _cut(whole: Assignment, stride: int, seconds: float, duration: Duration) -> int:
    """The step that is reached in about `seconds`. The last scoring comes after any of them."""
    steps = max(whole.last - whole.first - 1, 1)
    pace = duration(whole._replace(last=whole.first + steps)) / steps
    return round((whole.first + seconds / pace) / stride) * stride
