"""Checkpoints, signals and failures, among teams that run at their own pace.

No rank waits for another team until somebody wants a meeting. Rank 0 then calls everyone by
mail, each team pauses at its next step, and all decide together.
"""

import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from aclmpi.distributed.mailbox import Mailbox, mailbox
from aclmpi.distributed.signals import IN_TRAINING, WHILE_SAVING, StopRequests
from aclmpi.distributed.world import World
from aclmpi.engine.recording.progress import Snapshot
from aclmpi.engine.recording.recorder import Recorder
from aclmpi.errors import RunError


class Call(NamedTuple):
    """To a meeting."""


class Handover(NamedTuple):
    """A model for the receiver to go on with."""

    snapshot: Snapshot


class Coordinator:
    mail: Mailbox

    def __init__(
        self, world: World, recorder: Recorder | None, stop: StopRequests, checkpoint_seconds: float
    ) -> None:
        """Rank 0 has the `recorder`."""
        self.world, self.recorder, self.stop = world, recorder, stop
        self.checkpoint_seconds = checkpoint_seconds
        self.waiting: dict[str, dict[int, Snapshot]] = {}  # handed over, and not yet taken up
        self.failure: RunError | None = None
        self.stage_over, self._called, self._expected = False, False, 0

    @contextmanager
    def connected(self) -> Iterator["Coordinator"]:
        """Collective."""
        with self.stop.waiting(IN_TRAINING), mailbox(self.world, self._receive) as self.mail:
            yield self

    def begin_stage(self, reports: int) -> None:
        """It is over when so many more assignments have ended, counted on each of their ranks."""
        self._expected += reports
        self.stage_over = False

    def hand_over(self, snapshot: Snapshot, to: int) -> None:
        self.mail.post(to, Handover(snapshot), len(snapshot.data))

    def wants_meeting(self) -> bool:
        self.mail.poll()
        if self._called or self.stop.received or self.failure:
            return True
        if not (recorder := self.recorder):
            return False
        return bool(recorder.failure or self._all_ended(recorder) or self._checkpoint_due(recorder))

    def meet(self, snapshots: Iterable[Snapshot] = ()) -> None:
        """Collective. `snapshots`, of the work that is paused, is read only for a checkpoint."""
        world, recorder = self.world, self.recorder
        for rank in range(1, world.size) if recorder else [0] * (not self._called):
            self.mail.post(rank, Call())
        self.mail.flush()
        self._called, verdict = False, None
        if recorder:
            recorder.read_clocks()
            verdict = self._all_ended(recorder), self._checkpoint_due(recorder)
        failure = self.failure or (recorder.failure if recorder else None)
        failures, signals, verdicts = zip(
            *world.allgather((failure, max(self.stop.received, default=0), verdict)), strict=True
        )
        failure, number = next(filter(None, failures), None), max(signals)
        self.stage_over, due = verdicts[0]
        if (due or number) and not failure:
            with self.stop.waiting(WHILE_SAVING):
                self._checkpoint(snapshots)
        if recorder:
            recorder.announce()
        if failure := failure or world.broadcast(recorder.failure if recorder else None):
            raise failure
        if number:
            where = world.broadcast(recorder.folder.path if recorder else None)
            raise RunError(
                f"Stopped by {signal.Signals(number).name}, with a checkpoint in {where}. "
                "Repeat the command to go on (a run with --resume)."
            )

    def _checkpoint(self, snapshots: Iterable[Snapshot]) -> None:
        if self.recorder:
            self.recorder.checkpoints.discard_draft()
        waiting = [snapshot for own in self.waiting.values() for snapshot in own.values()]
        for source in (snapshots, waiting):
            for snapshot in source:
                self.mail.post(0, snapshot, len(snapshot.data))
        self.mail.flush()
        if self.recorder:
            self.recorder.commit()

    def _all_ended(self, recorder: Recorder) -> bool:
        return recorder.ended == self._expected and not self.stage_over

    def _checkpoint_due(self, recorder: Recorder) -> bool:
        age = time.perf_counter() - recorder.saved_at
        return age >= self.checkpoint_seconds or bool(recorder.newly_finished())

    def _receive(self, message: Any) -> None:
        if isinstance(message, Call):
            self._called = True
        elif isinstance(message, Handover):
            snapshot = message.snapshot
            self.waiting.setdefault(snapshot.job, {})[snapshot.number] = snapshot
        elif self.recorder:
            self.recorder.take(message)
