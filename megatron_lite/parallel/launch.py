"""Start-up of a rank: choosing its device, and checking CUDA's settings."""

import os
import socket
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_lite.arguments.environment import Launch
from megatron_lite.config import Config, ParallelConfig
from megatron_lite.errors import ConfigError


def uses_gpus(config: Config) -> bool:
    return _wants_gpus(config) and torch.cuda.is_available()


def choose_device(config: Config, launch: Launch) -> torch.device:
    """Set and return this rank's GPU, or else the CPU. Also applies `--deterministic-mode`."""
    if config.kernels.deterministic_mode:
        # Each library reads its variable once, when it is first used.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        os.environ.setdefault("NCCL_ALGO", "Ring")
        os.environ["NVTE_ALLOW_NONDETERMINISTIC_ALGO"] = "0"
        os.environ["TORCHINDUCTOR_DETERMINISTIC"] = "1"
        # `use_deterministic_algorithms` does the same, but takes seconds to import the compiler.
        torch.set_deterministic_debug_mode("error")
    if not uses_gpus(config):
        _check_no_gpu_is_lost(config)
        return torch.device("cpu")
    device = torch.device("cuda", gpu_index(launch, torch.cuda.device_count()))
    torch.cuda.set_device(device)
    return device


def overlap_warnings(
    layout: ParallelConfig, device: torch.device, environ: Mapping[str, str]
) -> list[str]:
    """Megatron's scripts export a setting for TP that keeps ZeRO-2 and 3 from overlapping."""
    has_one_queue = device.type == "cuda" and environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1"
    if not (has_one_queue and layout.shards_grads and layout.dp * layout.cp > 1):
        return []
    return [
        "WARNING: with CUDA_DEVICE_MAX_CONNECTIONS=1, layers may wait for the collectives of "
        f"ZeRO-{2 + layout.shards_params} instead of overlapping them; unset the variable"
    ]


def gpu_index(launch: Launch, visible: int) -> int:
    if launch.local_rank < visible:
        return launch.local_rank
    if visible == 1 and not launch.launcher_hosts_store:
        return 0  # srun can make only its own GPU visible to each task
    raise ConfigError(
        f"local rank {launch.local_rank} has no GPU: {socket.gethostname()} shows {visible}. Start "
        f"at most {visible} ranks on each node, or give --distributed-backend gloo to use the CPU."
    )


def lost_gpu(environ: Mapping[str, str], has_cuda: bool, has_device_files: bool) -> str | None:
    """For a rank to which CUDA shows no GPU: the evidence that it should have one, if any."""
    visible = environ.get("CUDA_VISIBLE_DEVICES")
    if not has_cuda or visible in ("", "-1", "NoDevFiles"):
        return None  # the CPU was chosen, by the build of torch or by hiding the GPUs
    if environ.get("SLURM_GPUS_ON_NODE", "0") not in ("", "0"):
        return "SLURM gave the job GPUs there"
    if has_device_files and (visible or "SLURM_JOB_ID" not in environ):
        return "it has NVIDIA device files"
    return None


def _check_no_gpu_is_lost(config: Config) -> None:
    """Refuse to fall back to the CPU on a host that has GPUs which CUDA cannot use."""
    if not _wants_gpus(config):
        return
    has_device_files = any(Path("/dev").glob("nvidia[0-9]*"))
    if evidence := lost_gpu(os.environ, torch.backends.cuda.is_built(), has_device_files):
        raise ConfigError(
            f"CUDA finds no GPU on {socket.gethostname()}, though {evidence}. Check nvidia-smi "
            "and CUDA_VISIBLE_DEVICES, or choose the CPU with --distributed-backend gloo."
        )


def _wants_gpus(config: Config) -> bool:
    if dist.is_initialized() and "nccl" not in dist.get_backend():
        return False
    return config.cluster.distributed_backend == "nccl"
