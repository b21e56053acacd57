"""One rank's failure ends the whole job: MPI by itself would leave the others waiting."""

import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from aclmpi.distributed.world import World
from aclmpi.errors import RunError
from aclmpi.memory import exhaustion_explained
from aclmpi.text import printable

MEETING_SECONDS = 3.0


@contextmanager
def guard(world: World) -> Iterator[None]:
    """Let a RunError through if every rank raised one; abort the job on any other failure."""
    if world.size == 1:
        with exhaustion_explained():
            yield
        return
    meeting = world.comm.Dup()
    try:
        with exhaustion_explained():
            yield
    except RunError as error:
        request, began = meeting.Ibarrier(), time.monotonic()
        while not request.Test():
            if time.monotonic() - began > MEETING_SECONDS:
                _abort(world, f"aclmpi: rank {world.rank}: {error}", error.exit_code)
            time.sleep(0.002)
        meeting.Free()
        raise
    except KeyboardInterrupt:
        _abort(world, "aclmpi: interrupted.", 1)
    except BaseException:
        _abort(world, f"aclmpi: rank {world.rank} failed:\n{traceback.format_exc()}", 1)
    meeting.Free()


def _abort(world: World, message: str, code: int) -> NoReturn:
    # Where many ranks fail alike, rank 0's abort arrives before the others repeat its message.
    time.sleep(0 if world.is_root else 1.5)
    print(printable(message), file=sys.stderr, flush=True)
    time.sleep(0.1)  # a launcher drops output that it has not forwarded yet
    world.comm.Abort(code)
    os._exit(code)  # MPICH's Abort can return
