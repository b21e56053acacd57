"""A scheduler's warning, kept until the ranks can stop together; or else the end of this rank."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from aclmpi.distributed.launch import FORWARDING_SECONDS, ROOT_HEAD_START, launcher

# The seconds that each signal may wait before the rank leaves. A signal that is not listed waits
# for as long as it takes. Outside training there is no checkpoint to wait for.
OUTSIDE_TRAINING = {signal.SIGTERM: 5.0, signal.SIGUSR1: 5.0}
IN_TRAINING = {signal.SIGTERM: 20.0}
WHILE_SAVING: dict[signal.Signals, float] = {}

WATCH_SECONDS = 0.1


class StopRequests:
    """The signals that have asked this rank to stop, and how long each may be kept waiting."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self.limits = OUTSIDE_TRAINING
        self.limits_since = 0.0

    @contextmanager
    def waiting(self, limits: dict[signal.Signals, float]) -> Iterator[None]:
        """Apply other limits inside the block. After it, a signal's wait starts again."""
        limits_before = self.limits
        self.limits = limits
        try:
            yield
        finally:
            self.limits_since = time.monotonic()
            self.limits = limits_before


@contextmanager
def stop_requests() -> Iterator[StopRequests]:
    """Give the record of each SIGTERM or SIGUSR1 that arrives inside the block."""
    requests = StopRequests()
    if threading.current_thread() is not threading.main_thread():
        yield requests  # only the main thread may handle signals
        return

    def record(number: int, frame: object) -> None:
        requests.received.append(number)

    handlers_before = {number: signal.signal(number, record) for number in OUTSIDE_TRAINING}
    # Python runs no handler during a collective or a solver, but it does write to this socket.
    reading_end, writing_end = socket.socketpair()
    writing_end.setblocking(False)
    wakeup_before = signal.set_wakeup_fd(writing_end.fileno())
    threading.Thread(target=_watch, args=(reading_end, requests), daemon=True).start()
    try:
        yield requests
    finally:
        signal.set_wakeup_fd(wakeup_before)
        writing_end.close()
        for number, handler in handlers_before.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _watch(signals: socket.socket, requests: StopRequests) -> None:
    """End the process once a signal has waited past its limit. Return when the socket closes."""
    first_arrivals: dict[int, float] = {}
    with signals:
        while True:
            try:
                numbers = signals.recv(64)
            except TimeoutError:
                pass
            else:
                if not numbers:
                    return
                for number in numbers:
                    first_arrivals.setdefault(number, time.monotonic())
                signals.settimeout(WATCH_SECONDS)
            _leave_if_overdue(first_arrivals, requests)


def _leave_if_overdue(first_arrivals: dict[int, float], requests: StopRequests) -> None:
    launch = launcher()
    delay = ROOT_HEAD_START if launch and launch.rank else 0.0
    for number, limit in requests.limits.items():
        if number not in first_arrivals:
            continue
        waited = time.monotonic() - max(first_arrivals[number], requests.limits_since)
        if waited > limit + delay:
            print(
                f"aclmpi: Stopped by {number.name}, with no new checkpoint. What was saved is "
                "intact: repeat the command to go on (a run with --resume).",
                file=sys.stderr,
                flush=True,
            )
            time.sleep(FORWARDING_SECONDS)
            os._exit(1)
