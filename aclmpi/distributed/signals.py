"""A scheduler's warning, kept until the ranks can stop together; or else the end of this rank."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from aclmpi.distributed.launch import launcher

# The seconds that a signal may wait. Outside training there is no checkpoint to wait for.
OUTSIDE_TRAINING = {signal.SIGTERM: 5.0, signal.SIGUSR1: 5.0}
IN_TRAINING = {signal.SIGTERM: 20.0}
WHILE_SAVING: dict[signal.Signals, float] = {}


class StopRequests:
    def __init__(self) -> None:
        self.received: list[int] = []
        self.limits, self.since = OUTSIDE_TRAINING, 0.0

    @contextmanager
    def waiting(self, limits: dict[signal.Signals, float]) -> Iterator[None]:
        before, self.limits = self.limits, limits
        try:
            yield
        finally:
            self.since, self.limits = time.monotonic(), before


@contextmanager
def stop_requests() -> Iterator[StopRequests]:
    """Of each SIGTERM or SIGUSR1 that arrives inside the block."""
    stop = StopRequests()
    if threading.current_thread() is not threading.main_thread():
        yield stop
        return
    before = {n: signal.signal(n, lambda n, _: stop.received.append(n)) for n in OUTSIDE_TRAINING}
    # Python runs no handler during a collective or a solver, but it does write to this socket.
    ours, theirs = socket.socketpair()
    theirs.setblocking(False)
    earlier = signal.set_wakeup_fd(theirs.fileno())
    threading.Thread(target=_watch, args=(ours, stop), daemon=True).start()
    try:
        yield stop
    finally:
        signal.set_wakeup_fd(earlier)
        theirs.close()
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _watch(wake: socket.socket, stop: StopRequests) -> None:
    arrivals: dict[int, float] = {}
    with wake:
        while True:
            try:
                if not (numbers := wake.recv(64)):
                    return
                arrivals = dict.fromkeys(numbers, time.monotonic()) | arrivals
                wake.settimeout(0.1)
            except TimeoutError:
                pass
            for number, seconds in stop.limits.items():
                if number in arrivals:
                    waited = time.monotonic() - max(arrivals[number], stop.since)
                    # Rank 0 goes first, so that the message appears once.
                    if waited > seconds + 1.5 * bool((launcher() or (0, 0, 0))[2]):
                        _leave(number)


def _leave(number: signal.Signals) -> None:
    print(
        f"aclmpi: Stopped by {number.name}, with no new checkpoint. What was saved is intact: "
        "repeat the command to go on (a run with --resume).",
        file=sys.stderr,
        flush=True,
    )
    time.sleep(0.1)  # a launcher drops output that it has not forwarded yet
    os._exit(1)
