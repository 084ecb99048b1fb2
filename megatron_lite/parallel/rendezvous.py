"""The rendezvous: ranks meet at the job's key-value store, and learn who is missing."""

import json
import math
import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from megatron_lite.arguments.environment import Launch
from megatron_lite.config import ClusterConfig
from megatron_lite.errors import ConfigError, Error, TrainingError
from megatron_lite.parallel.barrier import StoreBarrier
from megatron_lite.parallel.failure import mark_reported, name_ranks, print_stderr, was_reported

_EXIT_WAIT_SECONDS = 10
_WARN_AFTER_SECONDS = 60


@contextmanager
def rendezvous(cluster: ClusterConfig, launch: Launch) -> Iterator[StoreBarrier]:
    """Join the job. After a clean run, keep the store open until every rank is done with it."""
    if launch.world_size == 1:
        yield StoreBarrier()
        return
    timeout, flag = min(
        (60 * cluster.distributed_timeout_minutes, "--distributed-timeout-minutes"),
        (cluster.startup_timeout_seconds, "--startup-timeout-seconds"),
    )
    warn_after = min(_WARN_AFTER_SECONDS, cluster.hang_timeout_seconds)
    barrier = join_job(launch, timeout, flag=flag, warn_after=warn_after)
    yield barrier
    barrier.leave(timeout)


def join_job(
    launch: Launch,
    timeout: float,
    own_error: Error | None = None,
    flag: str = "--distributed-timeout-minutes",
    warn_after: float = math.inf,
) -> StoreBarrier:
    """Wait for all ranks. If one is missing or passes `own_error`, all raise, and one prints."""

    def warn(missing: str) -> None:
        print_stderr(
            f"warning: after {warn_after:g} s, the job still waits for {missing} to join. It "
            f"gives up after {timeout:g} s ({flag})."
        )

    def warn_of_store() -> None:
        if launch.rank == 1 or launch.local_rank == 0:
            warn(f"rank 0 at {launch.master_addr}:{launch.master_port}")

    def warn_of_ranks() -> None:
        with suppress(dist.DistError):
            if (absent := _absent(store, launch)) and store.add("warned", 1) == 1:
                warn(name_ranks(absent))

    def give_up() -> Error:
        if mismatch:
            return mismatch
        absent = _absent(store, launch)
        return TrainingError(
            f"{name_ranks(absent) if absent else 'a rank'} did not join the job within "
            f"{timeout:g} s. Check that every node started, with ranks of its own and the same "
            f"MASTER_ADDR and MASTER_PORT, or raise {flag}."
        )

    with _timer(warn_after, timeout, warn_of_store):
        shared = _open_store(launch, timeout)
    try:
        # A store can outlive a run: it may be torchrun's, or that of the caller's process group.
        runs = dist.PrefixStore(f"megatron_lite/{launch.restart}", shared)
        store: Any = dist.PrefixStore(f"run{runs.add(f'joined/{launch.rank}', 1)}", runs)
        store.append("present", f"{launch.rank} ")
        store.add("num-present", 1)
        barrier = StoreBarrier(store, launch.rank, launch.world_size)
        mismatch = _world_size_mismatch(store, launch)
        with _timer(warn_after, timeout, warn_of_ranks):
            failure = barrier.wait(mismatch or own_error, 0 if mismatch else timeout, give_up)
        if failure is None and store.add("num-present", 0) < launch.world_size:
            failure = ConfigError(
                f"an older version of megatron_lite runs on {name_ranks(_absent(store, launch))}; "
                "install the same one on every node."
            )
        if failure:
            printed = bool(own_error and was_reported(own_error))
            _fail_together(failure, store, launch.rank, printed)
    except dist.DistError:
        raise TrainingError(
            "the host of rank 0 left before all ranks had joined the job."
        ) from None
    return barrier


def backend_name(device: torch.device) -> str:
    return "NCCL" if device.type == "cuda" else "gloo"


def network_advice(backend: str) -> str:
    variable = f"{backend.upper()}_SOCKET_IFNAME"
    with suppress(OSError):
        names = ", ".join(name for _, name in socket.if_nameindex()[:12])
        variable += f" (now {os.environ.get(variable) or 'not set'}; this host has {names})"
    debug = " NCCL_DEBUG=INFO shows what NCCL tried." if backend == "NCCL" else ""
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
        backend = backend_name(device)
        kind = ConfigError if "Unable to find" in cause else TrainingError  # no such interface
        raise kind(
            f"{backend} cannot connect the ranks: {cause}\n{network_advice(backend)}"
        ) from error


def _present(store: dist.Store) -> list[int]:
    return sorted(map(int, store.get("present").split()))


def _absent(store: dist.Store, launch: Launch) -> set[int]:
    return set(range(launch.world_size)).difference(_present(store))


def _world_size_mismatch(store: dist.Store, launch: Launch) -> Error | None:
    """An error if ranks disagree on the world size. Checked first, as no barrier would pass."""
    own = [launch.world_size, f"rank {launch.rank} on {socket.gethostname()}"]
    size, first = json.loads(store.compare_set("world-size", "", json.dumps(own)))
    if size == launch.world_size:
        return None
    return ConfigError(
        f"WORLD_SIZE is {own[0]} for {own[1]}, and {size} for {first}; start every node with the "
        "same number of nodes and of ranks on each."
    )


def _fail_together(failure: Error, store: dist.Store, rank: int, printed: bool) -> NoReturn:
    present = _present(store)
    if rank == present[0] and not printed:
        print_stderr(f"error: {failure}")
    # A launcher ends all ranks when the first exits, so wait until the message is printed.
    leaving = StoreBarrier(dist.PrefixStore("leaving", store), present.index(rank), len(present))
    with suppress(TimeoutError, dist.DistError):
        leaving.wait(timeout=_EXIT_WAIT_SECONDS)
        leaving.leave(_EXIT_WAIT_SECONDS)
    mark_reported(failure)
    raise failure


@contextmanager
def _timer(seconds: float, timeout: float, function: Callable[[], None]) -> Iterator[None]:
    """Call `function` if the block still runs after `seconds`, unless its timeout comes first."""
    timer = threading.Timer(seconds, function)
    timer.daemon = True
    if seconds < timeout:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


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
            f"({str(error).splitlines()[0]}). {'' if hosting else 'Check that rank 0 started. '}"
            "MASTER_ADDR must name the host of rank 0, and MASTER_PORT a port that is free there."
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
