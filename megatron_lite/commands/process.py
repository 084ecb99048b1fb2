"""Process-wide settings for training. Commands apply them; importing the package never does."""

import ctypes
import os
import platform
from collections.abc import Mapping
from contextlib import suppress

from megatron_lite.arguments.environment import Launch, available_cpus
from megatron_lite.config import ParallelConfig

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def tune_allocator() -> None:
    """Make glibc keep the memory that it frees. Elsewhere this does nothing.

    By default each large tensor is a new mmap that is unmapped when freed, so every step pays
    a page fault for every 4 KiB of its activations.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)  # never


def tune_scheduler() -> None:
    """Use Linux's SCHED_BATCH, so that threads started later do not preempt others on waking.

    gloo's I/O thread spins on a lock whose holder it has just preempted. Where ranks take up all
    the cores, that can cost more than the communication itself.
    """
    if hasattr(os, "SCHED_BATCH"):
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def environment_for(
    layout: ParallelConfig, launch: Launch, environ: Mapping[str, str]
) -> dict[str, str]:
    """Environment variables to set before torch is imported. The user's own values are kept."""
    defaults = {
        "TORCH_FR_BUFFER_SIZE": environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE", "2000"),
        "TORCH_FR_DUMP_TEMP_FILE": environ.get(
            "TORCH_NCCL_DEBUG_INFO_TEMP_FILE", "nccl_trace_rank_"
        ),
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "3",
    }
    # With one queue, kernels start in the order of their launch, so a collective overlaps what
    # follows. But ZeRO-2 and 3 queue one behind another, which would hold up the next layer too.
    if not layout.shards_grads:
        defaults["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    if launch.local_world_size > 1:
        threads = threads_per_rank(launch, environ, available_cpus(), os.cpu_count() or 1)
        defaults["OMP_NUM_THREADS"] = str(threads)
    changes = {name: value for name, value in defaults.items() if name not in environ}
    # torchrun fills in 1, which aborts the communicators before the flight recorder is dumped.
    if "TORCHELASTIC_RUN_ID" in environ and environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") == "1":
        changes["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "3"
    return changes


def threads_per_rank(launch: Launch, environ: Mapping[str, str], allowed: int, machine: int) -> int:
    """OMP_NUM_THREADS for one rank. By default every rank would start a thread for each core."""
    ranks = max(1, launch.local_world_size)
    # srun either binds each task to its own CPUs, or lets all tasks share the job's.
    per_task = environ.get("SLURM_CPUS_PER_TASK", "")
    on_node = environ.get("SLURM_CPUS_ON_NODE", "")
    shared = int(on_node) if on_node.isdecimal() else allowed
    share = int(per_task) if per_task.isdecimal() else shared // ranks
    return max(1, min(share, allowed, machine // ranks))
