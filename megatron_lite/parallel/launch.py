"""Start-up of a rank: choosing its device, and the rendezvous with the other ranks."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from megatron_lite.arguments.environment import Launch
from megatron_lite.config import Config
from megatron_lite.errors import ConfigError, Error, TrainingError
from megatron_lite.parallel.barrier import StoreBarrier
from megatron_lite.parallel.failure import mark_reported, print_stderr, was_reported

_EXIT_WAIT_SECONDS = 10


def uses_gpus(config: Config) -> bool:
    if dist.is_initialized() and "nccl" not in dist.get_backend():
        return False
    return config.cluster.distributed_backend == "nccl" and torch.cuda.is_available()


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
        return torch.device("cpu")
    device = torch.device("cuda", gpu_index(launch, torch.cuda.device_count()))
    torch.cuda.set_device(device)
    return device


def gpu_index(launch: Launch, visible: int) -> int:
    if launch.local_rank < visible:
        return launch.local_rank
    if visible == 1 and not launch.launcher_hosts_store:
        return 0  # srun can make only its own GPU visible to each task
    raise ConfigError(
        f"local rank {launch.local_rank} has no GPU: {socket.gethostname()} shows {visible}. Start "
        f"at most {visible} ranks on each node, or give --distributed-backend gloo to use the CPU."
    )


def join_job(launch: Launch, timeout: float, own_error: Error | None = None) -> StoreBarrier:
    """Rendezvous with all ranks. If any passes `own_error`, rank 0 prints it and all raise it."""
    store = _open_store(launch, timeout)
    # A store can outlive a run: it may be torchrun's, or that of the caller's process group.
    runs = dist.PrefixStore(f"megatron_lite/{launch.restart}", store)
    run = runs.add(f"joined/{launch.rank}", 1)
    barrier = StoreBarrier(dist.PrefixStore(f"run{run}", runs), launch.rank, launch.world_size)
    try:
        failure = barrier.wait(own_error, timeout)
    except TimeoutError:
        ranks = range(launch.world_size)
        absent = next((rank for rank in ranks if runs.add(f"joined/{rank}", 0) < run), 0)
        raise TrainingError(
            f"rank {absent} did not join the job within {timeout:g} s. Check that it started, or "
            "raise --distributed-timeout-minutes."
        ) from None
    except dist.DistError:
        raise TrainingError(
            "the host of rank 0 left before all ranks had joined the job."
        ) from None
    if failure is None:
        return barrier
    if launch.rank == 0 and not (own_error and was_reported(own_error)):
        print_stderr(f"error: {failure}")
    # A launcher ends all ranks when the first exits, so wait until the message is printed.
    with suppress(TimeoutError, dist.DistError):
        barrier.wait(timeout=_EXIT_WAIT_SECONDS)
        barrier.leave(_EXIT_WAIT_SECONDS)
    mark_reported(failure)
    raise failure


def network_advice(device: torch.device) -> str:
    variable = "NCCL_SOCKET_IFNAME" if device.type == "cuda" else "GLOO_SOCKET_IFNAME"
    with suppress(OSError):
        names = ", ".join(name for _, name in socket.if_nameindex()[:12])
        variable += f" (now {os.environ.get(variable) or 'not set'}; this host has {names})"
    debug = " NCCL_DEBUG=INFO shows what NCCL tried." if device.type == "cuda" else ""
    return (
        f"On every node, set {variable} to the network interface that reaches the other nodes, "
        f"and let them connect to it on any port.{debug}"
    )


@contextmanager
def explain_connection_errors(device: torch.device) -> Iterator[None]:
    """Say what to set when a process group cannot be made."""
    try:
        yield
    except (dist.DistStoreError, torch.OutOfMemoryError):
        raise  # the first means that a peer did not come, which a roll call will name
    except RuntimeError as error:
        cause = " ".join(str(error).split("Exception raised from")[0].split())
        backend = "NCCL" if device.type == "cuda" else "gloo"
        kind = ConfigError if "Unable to find" in cause else TrainingError  # no such interface
        raise kind(
            f"{backend} cannot connect the ranks: {cause}\n{network_advice(device)}"
        ) from error


def _open_store(launch: Launch, timeout: float) -> dist.Store:
    """Connect to the job's store. Rank 0 hosts it, unless torchrun or an existing group does."""
    if dist.is_initialized():
        assert dist.group.WORLD is not None
        store: dist.Store = dist.group.WORLD.get_group_store()
        return store
    address, port = launch.master_addr, launch.master_port
    if not address or not port:
        missing = "MASTER_PORT" if address else "MASTER_ADDR"
        raise ConfigError(
            f"a job of {launch.world_size} ranks needs {missing} in its environment; set it, or "
            "start the job with torchrun or srun."
        )
    hosting = launch.rank == 0 and not launch.launcher_hosts_store
    try:
        if hosting:
            _start_store_server(address, port)
        return dist.TCPStore(address, port, timeout=timedelta(seconds=timeout))
    except (dist.DistError, OSError) as error:
        raise ConfigError(
            f"rank {launch.rank} cannot {'listen on' if hosting else 'reach'} {address}:{port} "
            f"({str(error).splitlines()[0]}). MASTER_ADDR must name the host of rank 0, and "
            "MASTER_PORT a port that is free there."
        ) from None


@cache
def _start_store_server(address: str, port: int) -> dist.Store:
    """Cached until the process exits: a fast rank may reconnect for a second run at any time."""
    # By default torch listens on all interfaces, even for a job on one machine.
    local = address == "localhost" or address.startswith("127.")
    listener = socket.create_server((address, port)).detach() if local else None
    return dist.TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener
    )
