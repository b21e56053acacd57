"""The ranks of a job, and the few verbs by which they talk.

Every method is collective: all ranks call it, in the same order.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from aclmpi.distributed.aggregator import Aggregator
from aclmpi.distributed.launch import check_launch
from aclmpi.errors import InputError, RunError

T = TypeVar("T")

# MPI counts in 32-bit integers, so longer messages travel in pieces.
CHUNK_BYTES = 2**30


def load_mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"No MPI library could be loaded ({str(error).splitlines()[0]}). "
            "Load your site's MPI module, or run 'pip install mpich'."
        ) from None
    return MPI


class World:
    sealed = False  # see sealed.py

    def __init__(self, comm: Any = None) -> None:
        self.mpi = load_mpi()
        from mpi4py.util import pkl5

        if comm is None:
            comm = self.mpi.COMM_WORLD
            check_launch(comm.size, self.mpi.get_vendor()[0])
        self.comm = comm
        self.objects = pkl5.Intracomm(comm)
        self.rank: int = comm.rank
        self.size: int = comm.size
        self.is_root = self.rank == 0
        self.chunk_bytes = CHUNK_BYTES
        self.aggregator = Aggregator(self)

    @property
    def public(self) -> "World":
        """For what is no secret even under privacy."""
        return self

    def broadcast(self, value: T, root: int = 0) -> T:
        return value if self.size == 1 else self.objects.bcast(value, root)

    def allgather(self, value: T) -> list[T]:
        return [value] if self.size == 1 else self.objects.allgather(value)

    def gather(self, value: T) -> list[T]:
        """Empty on all but rank 0."""
        return [value] if self.size == 1 else self.objects.gather(value) or []

    def exchange(self, values: list[T]) -> list[T]:
        """`values[r]` goes to rank r. Returns what each rank sent here."""
        return values if self.size == 1 else self.objects.alltoall(values)

    def chunks(self, array: np.ndarray) -> list[np.ndarray]:
        """Views that together cover a contiguous array, each short enough for one message."""
        flat = array.reshape(-1)
        length = max(1, self.chunk_bytes // array.itemsize)
        return [flat[start : start + length] for start in range(0, flat.size, length)]

    def sum(self, array: np.ndarray) -> np.ndarray:
        """Replace `array` by its sum over the ranks, and return it."""
        return self._reduce(array, self.mpi.SUM)

    def max(self, array: np.ndarray) -> np.ndarray:
        return self._reduce(array, self.mpi.MAX)

    def start_max(self, array: np.ndarray) -> tuple[np.ndarray, Any]:
        """As `max`, for a short array, which holds the result once the request is complete."""
        return array, self.comm.Iallreduce(self.mpi.IN_PLACE, array, self.mpi.MAX)

    def _reduce(self, array: np.ndarray, operation: Any) -> np.ndarray:
        if self.size > 1:
            packed = array if array.flags.c_contiguous else array.copy()
            for chunk in self.chunks(packed):
                self.comm.Allreduce(self.mpi.IN_PLACE, chunk, operation)
            if packed is not array:
                array[...] = packed
        return array

    def gather_rows(self, rows: np.ndarray, owners: np.ndarray) -> np.ndarray | None:
        """On rank 0, the array whose row i comes from rank `owners[i]`; None elsewhere."""
        if self.size == 1:
            return rows
        shape = rows.shape[1:]
        width = int(np.prod(shape))
        whole = np.empty((len(owners), *shape), rows.dtype) if self.is_root else None
        length = max(1, min(self.chunk_bytes, 2**25) // max(1, width * rows.itemsize))
        sent = 0
        for start in range(0, len(owners), length):
            block = owners[start : start + length]
            counts = np.bincount(block, minlength=self.size)
            mine = np.ascontiguousarray(rows[sent : sent + counts[self.rank]])
            sent += len(mine)
            if whole is None:
                self.comm.Gatherv(mine, None)
            else:
                arrived = np.empty((len(block), *shape), rows.dtype)
                self.comm.Gatherv(mine, (arrived, counts * width))
                whole[start + np.argsort(block, kind="stable")] = arrived
        return whole

    def allgather_rows(self, rows: np.ndarray, owners: np.ndarray) -> np.ndarray:
        """As `gather_rows`, with the result on every rank."""
        whole = self.gather_rows(rows, owners)
        if self.size == 1:
            return rows
        if whole is None:
            whole = np.empty((len(owners), *rows.shape[1:]), rows.dtype)
        for chunk in self.chunks(whole):
            self.comm.Bcast(chunk)
        return whole

    def rest(self) -> None:
        """A barrier that leaves the core to the ranks that still work; MPI's own spins."""
        request, began = self.comm.Ibarrier(), time.monotonic()
        while not request.Test():
            if time.monotonic() - began > 0.002:
                time.sleep(0.001)

    @contextmanager
    def agreement(self) -> Iterator[None]:
        """Raise on every rank the RunError that any meets in the block, which must not talk."""
        failure = None
        try:
            yield
        except RunError as error:
            failure = error
        if self.size > 1:
            self.rest()
        for rank, found in enumerate(self.allgather(failure and failure.withheld())):
            if found is None:
                continue
            if failure and rank == self.rank and failure.told_here is None:
                failure.told_here = None if found.told_here is None else True
            raise failure if failure and failure.told_here else found

    def on_root(self, work: Callable[[], T]) -> T:
        """Call `work` on rank 0 alone. Every rank gets its result, or its RunError."""
        result: Any = None
        with self.agreement():
            if self.is_root:
                result = work()
        return self.broadcast(result)

    @contextmanager
    def split(self, part: int | None) -> Iterator["World | None"]:
        """The world of the ranks that name the same `part`; None for those that name none."""
        comm = self.comm.Split(self.mpi.UNDEFINED if part is None else part, self.rank)
        if part is None:
            yield None
            return
        world = World(comm)
        world.chunk_bytes = self.chunk_bytes
        world.aggregator = self.aggregator.for_world(world)
        try:
            yield world
        finally:
            comm.Free()

    @contextmanager
    def first(self, count: int) -> Iterator["World | None"]:
        """The world of the first `count` ranks. The others get None, and sleep until it ends."""
        with self.split(0 if self.rank < count else None) as inside, self.agreement():
            yield inside

    def on_this_host(self, value: T) -> tuple[int, list[T]]:
        """This rank's place among the ranks of its host, and the `value` of each of them."""
        host = self.comm.Split_type(self.mpi.COMM_TYPE_SHARED, self.rank)
        place, values = host.rank, host.allgather(value)
        host.Free()
        return place, values
