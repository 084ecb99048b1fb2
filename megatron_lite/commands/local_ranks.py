"""Run a function on real ranks of this machine, which start in a fraction of a second.

Ranks are forked from a server that has imported torch once. They rendezvous through a file, and
use NCCL if there is a GPU for each, or else gloo over loopback.
"""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.context import ForkServerContext
from pathlib import Path
from typing import Any, TypeVar

from megatron_lite.commands.process import tune_scheduler
from megatron_lite.errors import Error, TrainingError

T = TypeVar("T")

PRELOADED = ["torch._dynamo", "megatron_lite.api"]  # imported once, by the fork server


def fork_server() -> ForkServerContext:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    return context


def run_on_ranks(
    world_size: int, function: Callable[..., T], *args: Any, timeout: float = 300
) -> list[T]:
    """Return `function(*args)` from each rank. The first failure kills all ranks and is raised."""
    with tempfile.TemporaryDirectory() as name:
        folder, call = Path(name), partial(function, *args)
        shared = (world_size, folder, dict(os.environ), call)
        ranks = [
            fork_server().Process(target=_rank_main, args=(rank, *shared))
            for rank in range(world_size)
        ]
        for process in ranks:
            process.start()
        try:
            running = {process.sentinel: rank for rank, process in enumerate(ranks)}
            deadline = time.monotonic() + timeout
            while running:
                ended = wait(list(running), max(0, deadline - time.monotonic()))
                if not ended:
                    raise TrainingError(f"ranks {list(running.values())} ran past {timeout} s")
                for rank in [running.pop(sentinel) for sentinel in ended]:  # type: ignore[arg-type]
                    ranks[rank].join()
                    if code := ranks[rank].exitcode:
                        reports = "".join(p.read_text() for p in sorted(folder.glob("*.error")))
                        raise TrainingError(f"rank {rank} exited with status {code}\n{reports}")
        finally:
            for process in ranks:
                process.kill()
                process.join()
        # These are our own children's results, in a folder that only this user can write to.
        return [pickle.loads((folder / f"{r}.result").read_bytes()) for r in range(world_size)]


def join_local_job(rank: int, world_size: int, folder: Path, environ: dict[str, str]) -> None:
    """Make this freshly forked process one rank of a job whose ranks share `folder`."""
    # A forked rank inherits the fork server's environment, not the caller's current one.
    os.environ.clear()
    os.environ.update(environ, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    on_gpus = torch.cuda.device_count() >= world_size
    if on_gpus:
        torch.cuda.set_device(rank)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if world_size > 1:
        tune_scheduler()
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname()[0] == "Darwin" else "lo")
        dist.init_process_group(
            "nccl" if on_gpus else "gloo",
            init_method=(folder / "store").as_uri(),
            rank=rank,
            world_size=world_size,
            timeout=timedelta(minutes=5),
        )


def _rank_main(
    rank: int, world_size: int, folder: Path, environ: dict[str, str], function: Callable[[], Any]
) -> None:
    import torch.distributed as dist

    try:
        join_local_job(rank, world_size, folder, environ)
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function()))
        if world_size > 1:
            dist.barrier()  # a rank that left early would break its peers' last messages
    except BaseException as error:
        is_explained = isinstance(error, Error)
        report = f"{type(error).__name__}: {error}\n" if is_explained else traceback.format_exc()
        (folder / f"{rank}.error").write_text(f"rank {rank}: {report}")
        os._exit(1)
