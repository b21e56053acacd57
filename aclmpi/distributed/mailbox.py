"""Messages between ranks that work at their own pace. Neither side waits for the other."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from aclmpi.distributed.world import World

# A sender waits once this much is on its way, and a receiver takes in so many at a time.
MAX_UNSENT_BYTES = 2**28
MAX_ARRIVING = 8


class Mailbox:
    """MPI moves a message only during these calls. Messages may overtake each other."""

    def __init__(self, world: World, receive: Callable[[Any], None]) -> None:
        self.world, self.receive = world, receive
        self.bytes_sent = 0
        self._sent, self._received = np.zeros((2, world.size), np.int64)
        self._leaving: list[tuple[Any, int]] = []
        self._arriving: list[tuple[Any, int]] = []

    def post(self, to: int, message: object, size: int = 0) -> None:
        """`size` is the bytes of a large message."""
        if to == self.world.rank:
            self.receive(message)
            return
        self._leaving.append((self.world.objects.isend(message, to), size))
        self._sent[to] += 1
        self.bytes_sent += size
        self.wait(lambda: sum(size for _, size in self._leaving) <= MAX_UNSENT_BYTES)

    def poll(self) -> bool:
        """Hand what has arrived to `receive`. Returns whether anything is still moving."""
        self._leaving = [entry for entry in self._leaving if not entry[0].test()[0]]
        status, changed = self.world.mpi.Status(), self.world.size > 1
        while changed:
            while len(self._arriving) < MAX_ARRIVING:
                if (found := self.world.objects.improbe(status=status)) is None:
                    break
                self._arriving.append((found.irecv(), status.source))
            tested = [(entry, *entry[0].test()) for entry in self._arriving]
            self._arriving = [entry for entry, whole, _ in tested if not whole]
            changed = len(self._arriving) < len(tested)
            for (_, source), whole, message in tested:
                if whole:
                    self._received[source] += 1
                    self.receive(message)
        return bool(self._leaving or self._arriving)

    def wait(self, condition: Callable[[], object]) -> None:
        """Keep the mail moving until `condition` holds, and leave the core to those who work."""
        began = time.monotonic()
        while not condition():
            moving = self.poll()
            if time.monotonic() - began > 0.002:
                time.sleep(0.0001 if moving else 0.001)

    def flush(self) -> None:
        """Collective: deliver everything that was posted before."""
        if self.world.size > 1:
            self.wait(self.world.comm.Ibarrier().Test)
            expected = np.empty_like(self._sent)
            self.world.comm.Alltoall(self._sent, expected)
            self.wait(lambda: (self._received >= expected).all() and not self._leaving)


@contextmanager
def mailbox(world: World, receive: Callable[[Any], None]) -> Iterator[Mailbox]:
    """Collective. It has a communicator of its own, so it sees no other message."""
    with world.split(0) as own:
        assert own
        yield Mailbox(own, receive)
