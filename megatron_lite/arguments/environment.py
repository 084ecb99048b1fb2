"""Reads the rank, world size and master address from torchrun's or srun's environment."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from megatron_lite.errors import ConfigError

# SLURM numbers its batch, extern and interactive steps from here up. They are not tasks of srun.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class Launch:
    """This process's place in its job. The defaults describe a single process."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    master_addr: str | None = None
    master_port: int | None = None
    launcher_hosts_store: bool = False  # torchrun does; elsewhere rank 0 must
    restart: int = 0  # torchrun's restart count, which keeps each attempt's store keys apart


def read_launch(environ: Mapping[str, str] = os.environ) -> Launch:
    # torchrun's workers inherit the SLURM variables of their launcher, so RANK is checked first.
    if environ.get("RANK"):
        return _from_torchrun(environ)
    if _env_int(environ, "SLURM_STEP_ID", _FIRST_SPECIAL_STEP) < _FIRST_SPECIAL_STEP:
        return _from_srun(environ)
    if _env_int(environ, "WORLD_SIZE", 1) > 1:
        raise ConfigError(
            f"WORLD_SIZE is {environ['WORLD_SIZE']} but RANK is not set; start the job with "
            "torchrun or srun, or unset WORLD_SIZE to run one process."
        )
    return Launch()


def available_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def first_host(nodelist: str) -> str:
    """`gpu[07-09,12],cpu1` gives `gpu07`. Containers often have no `scontrol` to ask."""
    host = re.sub(r"\[(\d+)[\d,-]*\]", r"\1", nodelist).partition(",")[0]
    if not re.fullmatch(r"[\w.-]+", host):
        raise ConfigError(f"SLURM's node list {nodelist!r} names no host; set MASTER_ADDR.")
    return host


def _from_torchrun(environ: Mapping[str, str]) -> Launch:
    rank, world_size = _rank_and_size(environ, "RANK", "WORLD_SIZE")
    return Launch(
        rank,
        world_size,
        _env_int(environ, "LOCAL_RANK", _env_int(environ, "SLURM_LOCALID", rank)),
        _env_int(environ, "LOCAL_WORLD_SIZE", _tasks_on_this_node(environ)),
        environ.get("MASTER_ADDR") or None,
        _master_port(environ),
        environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        _env_int(environ, "TORCHELASTIC_RESTART_COUNT", 0),
    )


def _from_srun(environ: Mapping[str, str]) -> Launch:
    tasks = "SLURM_STEP_NUM_TASKS" if environ.get("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
    rank, world_size = _rank_and_size(environ, "SLURM_PROCID", tasks)
    if world_size == 1:
        return Launch()
    nodes = environ.get("SLURM_STEP_NODELIST") or environ.get("SLURM_JOB_NODELIST", "")
    # Jobs and steps that share a node must not share a port.
    offset = 17 * _env_int(environ, "SLURM_JOB_ID", 0) + _env_int(environ, "SLURM_STEP_ID")
    return Launch(
        rank,
        world_size,
        _env_int(environ, "SLURM_LOCALID"),
        _tasks_on_this_node(environ),
        environ.get("MASTER_ADDR") or first_host(nodes),
        _master_port(environ) or 20000 + offset % 10000,
    )


def _rank_and_size(environ: Mapping[str, str], rank_name: str, size_name: str) -> tuple[int, int]:
    rank, size = _env_int(environ, rank_name), _env_int(environ, size_name)
    if rank >= size:
        raise ConfigError(f"{rank_name}={rank} must be less than {size_name}={size}.")
    return rank, size


def _master_port(environ: Mapping[str, str]) -> int | None:
    if not environ.get("MASTER_PORT"):
        return None
    port = _env_int(environ, "MASTER_PORT")
    if not 0 < port <= 65535:
        raise ConfigError(f"MASTER_PORT={port} is not a port; choose one from 1024 to 65535.")
    return port


def _tasks_on_this_node(environ: Mapping[str, str]) -> int:
    """Pick this node's task count out of SLURM's list for all nodes, such as `8(x3),4`."""
    node = _env_int(environ, "SLURM_NODEID", 0)
    counts = environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    for tasks, repeats in re.findall(r"(\d{1,9})(?:\(x(\d{1,9})\))?", counts):
        node -= int(repeats or 1)
        if node < 0:
            return int(tasks)
    return 1


def _env_int(environ: Mapping[str, str], name: str, default: int | None = None) -> int:
    text = environ.get(name, "").strip()
    if re.fullmatch(r"[0-9]{1,18}", text):
        return int(text)
    if text:
        raise ConfigError(f"{name}={text!r} in the environment must be a whole number, 0 or more.")
    if default is None:
        raise ConfigError(
            f"{name} is not set, though other variables say that this is one rank of a job; "
            "set it, or start the job with torchrun or srun."
        )
    return default
