"""Messages between ranks that work at their own pace. Neither side waits for the other."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from aclmpi.distributed.world import NAP_SECONDS, SPIN_SECONDS, World

# A sender waits once this much is on its way, and a receiver takes in so many at a time.
MAX_UNSENT_BYTES = 2**28
MAX_ARRIVING = 8
# While a message moves, a waiting rank looks this often.
BUSY_NAP_SECONDS = 0.0001


class _Leaving(NamedTuple):
    request: Any
    size: int


class _Arriving(NamedTuple):
    request: Any
    source: int


class Mailbox:
    """One rank's post. It hands each message that arrives to `receive`.

    MPI moves a message only during these calls. Messages may overtake each other.
    """

    def __init__(self, world: World, receive: Callable[[Any], None]) -> None:
        self.world = world
        self.receive = receive
        self.bytes_sent = 0
        self._sent_to = np.zeros(world.size, np.int64)
        self._received_from = np.zeros(world.size, np.int64)
        self._leaving: list[_Leaving] = []
        self._arriving: list[_Arriving] = []

    def post(self, to: int, message: object, size: int = 0) -> None:
        """Send a message to a rank, which may be this one. `size` is the bytes of a large one."""
        if to == self.world.rank:
            self.receive(message)
            return
        self._leaving.append(_Leaving(self.world.objects.isend(message, to), size))
        self._sent_to[to] += 1
        self.bytes_sent += size
        self.wait(lambda: sum(leaving.size for leaving in self._leaving) <= MAX_UNSENT_BYTES)

    def poll(self) -> bool:
        """Hand what has arrived to `receive`. Return whether anything is still moving."""
        if self.world.size == 1:
            return False
        self._forget_delivered()
        self._accept_new()
        while self._hand_over_complete():
            self._accept_new()
        return bool(self._leaving or self._arriving)

    def wait(self, condition: Callable[[], object]) -> None:
        """Keep the mail moving until `condition` holds, and leave the core to those who work."""
        began = time.monotonic()
        while not condition():
            is_moving = self.poll()
            if time.monotonic() - began > SPIN_SECONDS:
                time.sleep(BUSY_NAP_SECONDS if is_moving else NAP_SECONDS)

    def flush(self) -> None:
        """Deliver everything that was posted before. Every rank must call it."""
        if self.world.size == 1:
            return
        self.wait(self.world.comm.Ibarrier().Test)
        expected = np.empty_like(self._sent_to)
        self.world.comm.Alltoall(self._sent_to, expected)
        self.wait(lambda: (self._received_from >= expected).all() and not self._leaving)

    def _forget_delivered(self) -> None:
        undelivered = []
        for leaving in self._leaving:
            is_delivered, _ = leaving.request.test()
            if not is_delivered:
                undelivered.append(leaving)
        self._leaving = undelivered

    def _accept_new(self) -> None:
        status = self.world.mpi.Status()
        while len(self._arriving) < MAX_ARRIVING:
            announced = self.world.objects.improbe(status=status)
            if announced is None:
                return
            self._arriving.append(_Arriving(announced.irecv(), status.source))

    def _hand_over_complete(self) -> bool:
        """Give `receive` each message that is complete. Return whether there was any."""
        complete = []
        incomplete = []
        for arriving in self._arriving:
            is_complete, message = arriving.request.test()
            if is_complete:
                complete.append((arriving.source, message))
            else:
                incomplete.append(arriving)
        # First, since `receive` may post, and so poll again.
        self._arriving = incomplete
        for source, message in complete:
            self._received_from[source] += 1
            self.receive(message)
        return bool(complete)


@contextmanager
def mailbox(world: World, receive: Callable[[Any], None]) -> Iterator[Mailbox]:
    """Give a mailbox with a communicator of its own. Every rank must enter it."""
    with world.split(0) as own_world:
        assert own_world
        yield Mailbox(own_world, receive)
