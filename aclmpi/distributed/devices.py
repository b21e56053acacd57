"""Each rank's share of its host: a GPU by local rank, and its part of the cores."""

import ctypes
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import threadpoolctl
import torch

from aclmpi.distributed.world import World
from aclmpi.errors import InputError


def usable_cores() -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def thread_share(mine: frozenset[int], everyones: Sequence[frozenset[int]]) -> int:
    """This rank's cores, divided among the ranks that may run on them."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdigit() and int(asked) > 0:
        return int(asked)
    return max(1, len(mine) // sum(bool(mine & theirs) for theirs in everyones))


def pick_device(wanted: str, local_rank: int, gpus: int) -> torch.device:
    """Ask for GPUs by node: `--gpus-per-task` hides the neighbours' GPUs, which NCCL needs."""
    if wanted == "cuda" and gpus == 0:
        raise InputError(
            "train.device is cuda, but PyTorch sees no GPU. Ask the scheduler for one, "
            "or set train.device=cpu."
        )
    if wanted == "cpu" or gpus == 0:
        return torch.device("cpu")
    return torch.device("cuda", local_rank % gpus)


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


@contextmanager
def claim_device(world: World, wanted: str, threads: int | None = None) -> Iterator[torch.device]:
    """Collective. The caller's thread count and random state come back afterwards."""
    local_rank, cores = world.on_this_host(usable_cores())
    threads = threads or thread_share(usable_cores(), cores)
    with world.agreement():
        gpus = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
        device = pick_device(wanted, local_rank, gpus)
        if device.type == "cuda":
            capability = torch.cuda.get_device_capability(device)
            if problem := unsupported_gpu(capability, torch.cuda.get_arch_list()):
                raise InputError(problem)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    _keep_freed_memory()
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    # An unused weight's momentum decays into denormal numbers, which many CPUs crawl through.
    torch.set_flush_denormal(True)
    try:
        with (
            exact_cuda() if device.type == "cuda" else nullcontext(),
            threadpoolctl.threadpool_limits(threads, "blas"),
            torch.random.fork_rng([device] if device.type == "cuda" else []),
        ):
            yield device
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(before)


@contextmanager
def exact_cuda() -> Iterator[None]:
    """By default, cuDNN rounds fp32 to TF32, and may sum in another order each time."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        with torch.backends.cudnn.flags(True, False, deterministic=True, allow_tf32=False):
            yield
    finally:
        torch.set_float32_matmul_precision(before)


def unsupported_gpu(capability: tuple[int, int], built_for: Sequence[str]) -> str | None:
    """Why PyTorch has no code for a GPU, if so. `built_for` is as ["sm_75", "compute_120"]."""
    oldest = min((int(re.sub(r"\D", "", name)) for name in built_for), default=0)
    if 10 * capability[0] + capability[1] >= oldest or any("gfx" in name for name in built_for):
        return None
    return (
        f"This GPU has compute capability {capability[0]}.{capability[1]}, and this PyTorch needs "
        f"{oldest / 10:.1f}. Install a build for an older CUDA (see pytorch.org), or set "
        "train.device=cpu."
    )


def _keep_freed_memory() -> None:
    """Stop glibc returning each step's activations to the kernel, to fault them in again."""
    trim_threshold, mmap_threshold = -1, -3
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(mmap_threshold, 2**25)
        mallopt(trim_threshold, 2**28)
