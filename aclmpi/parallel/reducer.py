"""Sums of tensors over the ranks, by the best route that every rank has."""

import ctypes
import os
import socket
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from aclmpi.parallel.world import World


def choose_route(gpu_ids: list[str | None], nccl: bool, cuda_aware: bool) -> str:
    """`gpu_ids` has each rank's GPU, or None. NCCL cannot serve two ranks on one GPU."""
    if None in gpu_ids or len(gpu_ids) == 1:
        return "host"
    if nccl and len(set(gpu_ids)) == len(gpu_ids):
        return "nccl"
    return "cuda-mpi" if cuda_aware else "host"


def mpi_is_cuda_aware(world: World) -> bool:
    if os.environ.get("MPICH_GPU_SUPPORT_ENABLED") == "1":
        return True
    library = ctypes.CDLL(world.mpi.__file__)
    query = getattr(library, "MPIX_Query_cuda_support", None)
    return bool(query and query())


class Reducer:
    """Collective throughout. Keeps the seconds spent communicating and waiting."""

    def __init__(self, world: World, device: torch.device) -> None:
        self.world, self.device = world, device
        self.communication = self.waiting = 0.0
        self.time_waiting = False  # costs a barrier for each sum
        self._pending: list[Callable[[], object]] = []
        self._requests: list[Any] = []
        self._pinned: dict[tuple[int, int, torch.dtype], Tensor] = {}
        on_gpu = device.type == "cuda"
        gpu = str(torch.cuda.get_device_properties(device).uuid) if on_gpu else None
        nccl = on_gpu and torch.distributed.is_available() and torch.distributed.is_nccl_available()
        found = world.allgather((gpu, nccl, on_gpu and mpi_is_cuda_aware(world)))
        gpus, nccls, awares = zip(*found, strict=True)
        self.route = choose_route(list(gpus), all(nccls), all(awares))
        if world.broadcast(os.environ.get("ACLMPI_REDUCE") == "host"):
            self.route = "host"
        if self.route == "nccl":
            self.join_process_group("nccl")

    def join_process_group(self, backend: str) -> None:
        """Start torch.distributed, with MPI to tell the ranks where rank 0 listens."""
        dist, world = torch.distributed, self.world
        host = world.broadcast(os.environ.get("MASTER_ADDR") or socket.gethostname())
        store = None
        if world.is_root:
            store = dist.TCPStore(host, 0, world.size, True, wait_for_workers=False)
        port = world.broadcast(store.port if store else 0)
        store = store or dist.TCPStore(host, port, world.size, False)
        dist.init_process_group(backend, store=store, rank=world.rank, world_size=world.size)
        self.route = backend

    def close(self) -> None:
        if self.route not in ("host", "cuda-mpi"):
            torch.distributed.destroy_process_group()

    def sum(self, tensor: Tensor) -> None:
        """Replace `tensor` by its sum over the ranks."""
        self._wait_for_all()
        self._start(tensor, blocking=True)
        self._finish()

    def start_sum(self, tensor: Tensor) -> None:
        """Begin a sum that `finish` completes. MPI advances it only during these calls."""
        self._start(tensor, blocking=False)

    def finish(self) -> None:
        self._wait_for_all()
        self._finish()

    def _wait_for_all(self) -> None:
        if self.time_waiting and self.world.size > 1:
            if self.device.type == "cuda":
                torch.cuda.synchronize()
            began = time.perf_counter()
            self.world.comm.Barrier()
            self.waiting += time.perf_counter() - began

    def _start(self, tensor: Tensor, blocking: bool) -> None:
        if self.world.size == 1 or tensor.numel() == 0:
            return
        began = time.perf_counter()
        buffer = self._stage(tensor)
        if self.route not in ("host", "cuda-mpi"):
            self._pending.append(torch.distributed.all_reduce(buffer, async_op=True).wait)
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
        self.communication += time.perf_counter() - began

    def _finish(self) -> None:
        began = time.perf_counter()
        if self._requests:
            self.world.mpi.Request.Waitall(self._requests)
        for complete in self._pending:
            complete()
        self._requests, self._pending = [], []
        if self.time_waiting and self.device.type == "cuda":
            torch.cuda.synchronize()
        self.communication += time.perf_counter() - began

    def _stage(self, tensor: Tensor) -> Tensor:
        """`tensor` itself where the route can read it, else a copy that it can."""
        dtype = torch.float32 if tensor.dtype in (torch.bfloat16, torch.float16) else tensor.dtype
        if not (tensor.is_cuda and self.route == "host"):
            return tensor.to(dtype).contiguous()
        key = (len(self._pending), tensor.numel(), dtype)
        if key not in self._pinned:
            self._pinned[key] = torch.empty(tensor.numel(), dtype=dtype, pin_memory=True)
        return self._pinned[key].view(tensor.shape).copy_(tensor, non_blocking=True)

    def release(self) -> None:
        """Give up the pinned buffers, whose sizes suit only the models just trained."""
        self._pinned.clear()
