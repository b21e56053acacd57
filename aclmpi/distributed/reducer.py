"""Sums of tensors over the ranks, by the best route that every rank has."""

import ctypes
import os
import socket
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from aclmpi.distributed.world import World

# NCCL's own limit is 10 minutes, which a teammate's round can pass. A failed rank aborts the job.
PATIENCE = timedelta(days=7)


def choose_route(gpu_ids: list[str | None], nccl: bool, cuda_aware: bool) -> str:
    """`gpu_ids` has each rank's GPU, or None. NCCL cannot serve two ranks on one GPU."""
    if None in gpu_ids or len(gpu_ids) == 1:
        return "host"
    if nccl and len(set(gpu_ids)) == len(gpu_ids):
        return "nccl"
    return "cuda-mpi" if cuda_aware else "host"


def by_host(route: str, blocking: bool) -> bool:
    """A CUDA-aware Open MPI takes no device buffers in its non-blocking reductions."""
    return route == "host" or (route == "cuda-mpi" and not blocking)


def mpi_is_cuda_aware(world: World) -> bool:
    if os.environ.get("MPICH_GPU_SUPPORT_ENABLED") == "1":
        return True
    vendor, release = world.mpi.get_vendor()
    # Before version 5, Open MPI says how it was built, and not whether CUDA is in use.
    if vendor == "Open MPI" and release[0] < 5:
        return False
    library = ctypes.CDLL(world.mpi.__file__)
    query = getattr(library, "MPIX_Query_cuda_support", None)
    return bool(query and query())


def connect(world: World, device: torch.device) -> "Reducer":
    """Collective: a reducer over all ranks."""
    on_gpu = device.type == "cuda"
    gpu = str(torch.cuda.get_device_properties(device).uuid) if on_gpu else None
    nccl = on_gpu and torch.distributed.is_available() and torch.distributed.is_nccl_available()
    found = world.allgather((gpu, nccl, on_gpu and mpi_is_cuda_aware(world)))
    gpus, nccls, awares = zip(*found, strict=True)
    route = choose_route(list(gpus), all(nccls), all(awares))
    if world.broadcast(os.environ.get("ACLMPI_REDUCE") == "host"):
        route = "host"
    reducer = Reducer(world, device, route)
    if route == "nccl":
        reducer.join_process_group("nccl")
    return reducer


class Reducer:
    """Collective throughout. Keeps the seconds spent communicating or waiting, and the bytes
    that a rank must send: 2 (n − 1) / n of a tensor, for a sum over n ranks."""

    def __init__(
        self, world: World, device: torch.device, route: str = "host", group: Any = None
    ) -> None:
        self.world, self.device, self.route, self.group = world, device, route, group
        self.communication = self.bytes_sent = 0.0
        self._pending: list[Callable[[], object]] = []
        self._requests: list[Any] = []
        self._pinned: dict[tuple[int, int, torch.dtype], Tensor] = {}

    @property
    def by_torch(self) -> bool:
        return self.route not in ("host", "cuda-mpi")

    def join_process_group(self, backend: str) -> None:
        """Start torch.distributed, with MPI to tell the ranks where rank 0 listens."""
        dist, world = torch.distributed, self.world
        host = world.broadcast(os.environ.get("MASTER_ADDR") or socket.gethostname())
        store = None
        if world.is_root:
            store = dist.TCPStore(host, 0, world.size, True, wait_for_workers=False)
        port = world.broadcast(store.port if store else 0)
        store = store or dist.TCPStore(host, port, world.size, False)
        if dist.is_initialized():  # by a run that ended in an error
            dist.destroy_process_group()
        dist.init_process_group(
            backend, store=store, rank=world.rank, world_size=world.size, timeout=PATIENCE
        )
        self.route = backend

    def close(self) -> None:
        """Only after success: NCCL waits here for all ranks, so a failed one would not abort."""
        if self.by_torch:
            torch.distributed.destroy_process_group()

    def sum(self, tensor: Tensor) -> None:
        """Replace `tensor` by its sum over the ranks."""
        self._start(tensor, blocking=True)
        self.finish()

    def start_sum(self, tensor: Tensor) -> None:
        """Begin a sum that `finish` completes. MPI advances it only during these calls."""
        self._start(tensor, blocking=False)

    def scatter_sum(self, slices: Sequence[Tensor], scratch: Tensor) -> None:
        """Reduce-scatter: rank r's `slices[r]` becomes the sum of all ranks' `slices[r]`.

        This and `gather_slices` go pair by pair, since the libraries' own copy every slice once
        more, and take 1.7 times as long between two ranks.
        """
        began, own = time.perf_counter(), slices[self.world.rank]
        for to, source in self._pairs():
            arriving = scratch[: len(own)]
            self.world.comm.Sendrecv(slices[to].numpy(), to, 0, arriving.numpy(), source)
            own += arriving
            self.bytes_sent += slices[to].nbytes
        self.communication += time.perf_counter() - began

    def gather_slices(self, slices: Sequence[Tensor]) -> None:
        """Allgather: every rank gets rank r's `slices[r]`."""
        began, own = time.perf_counter(), slices[self.world.rank]
        for to, source in self._pairs():
            self.world.comm.Sendrecv(own.numpy(), to, 0, slices[source].numpy(), source)
            self.bytes_sent += own.nbytes
        self.communication += time.perf_counter() - began

    def _pairs(self) -> list[tuple[int, int]]:
        rank, size = self.world.rank, self.world.size
        return [((rank + step) % size, (rank - step) % size) for step in range(1, size)]

    def _start(self, tensor: Tensor, blocking: bool) -> None:
        if self.world.size == 1 or tensor.numel() == 0:
            return
        began = time.perf_counter()
        buffer = self._stage(tensor, blocking)
        if self.by_torch:
            started = torch.distributed.all_reduce(buffer, group=self.group, async_op=True)
            self._pending.append(started.wait)
        else:
            if tensor.is_cuda:
                torch.cuda.current_stream().synchronize()  # MPI knows nothing of streams
                began = time.perf_counter()
            mpi, comm = self.world.mpi, self.world.comm
            length = max(1, self.world.chunk_bytes // buffer.element_size())
            for chunk in buffer.view(-1).split(length):
                message = chunk if chunk.is_cuda else chunk.numpy()
                if blocking:
                    comm.Allreduce(mpi.IN_PLACE, message)
                else:
                    self._requests.append(comm.Iallreduce(mpi.IN_PLACE, message))
            if self._requests:
                mpi.Request.Testall(self._requests)
        if buffer is not tensor:
            self._pending.append(lambda: tensor.copy_(buffer, non_blocking=True))
        self.bytes_sent += 2 * buffer.nbytes * (1 - 1 / self.world.size)
        self.communication += time.perf_counter() - began

    def finish(self) -> None:
        began = time.perf_counter()
        if self._requests:
            self.world.mpi.Request.Waitall(self._requests)
        for complete in self._pending:
            complete()
        self._requests, self._pending = [], []
        self.communication += time.perf_counter() - began

    def _stage(self, tensor: Tensor, blocking: bool) -> Tensor:
        """`tensor` itself where the route can read it, else a copy that it can."""
        dtype = torch.float32 if tensor.dtype in (torch.bfloat16, torch.float16) else tensor.dtype
        if not (tensor.is_cuda and by_host(self.route, blocking)):
            return tensor.to(dtype).contiguous()
        key = (len(self._pending), tensor.numel(), dtype)
        if key not in self._pinned:
            self._pinned[key] = torch.empty(tensor.numel(), dtype=dtype, pin_memory=True)
        return self._pinned[key].view(tensor.shape).copy_(tensor, non_blocking=True)

    def release(self) -> None:
        """Give up the pinned buffers, whose sizes suit only the models just trained."""
        self._pinned.clear()
