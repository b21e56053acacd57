"""One rank's failure ends the whole job: MPI by itself would leave the others waiting."""

import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from aclmpi.distributed.launch import FORWARDING_SECONDS, ROOT_HEAD_START
from aclmpi.distributed.world import World
from aclmpi.errors import RunError
from aclmpi.memory import exhaustion_explained
from aclmpi.text import printable

# How long a rank with a RunError waits for the others to have one too.
MEETING_SECONDS = 3.0


@contextmanager
def guard(world: World) -> Iterator[None]:
    """Let a RunError through if every rank raised one; abort the job on any other failure."""
    if world.size == 1:
        with exhaustion_explained():
            yield
        return
    # A communicator of its own, since the other ranks may be inside any collective.
    meeting = world.comm.Dup()
    try:
        with exhaustion_explained():
            yield
    except RunError as error:
        if not _all_ranks_arrive(meeting):
            _abort(world, f"aclmpi: rank {world.rank}: {error}", error.exit_code)
        meeting.Free()
        raise
    except KeyboardInterrupt:
        _abort(world, "aclmpi: interrupted.", 1)
    except BaseException:
        _abort(world, f"aclmpi: rank {world.rank} failed:\n{traceback.format_exc()}", 1)
    meeting.Free()


def _all_ranks_arrive(meeting: Any) -> bool:
    request = meeting.Ibarrier()
    deadline = time.monotonic() + MEETING_SECONDS
    while not request.Test():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True


def _abort(world: World, message: str, exit_code: int) -> NoReturn:
    if not world.is_root:
        time.sleep(ROOT_HEAD_START)
    print(printable(message), file=sys.stderr, flush=True)
    time.sleep(FORWARDING_SECONDS)
    world.comm.Abort(exit_code)
    os._exit(exit_code)  # MPICH's Abort can return
