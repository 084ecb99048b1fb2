"""The training commands: parse the flags, set up this rank's process, and run the recipe."""

import atexit
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from megatron_lite.arguments.environment import Launch, read_launch
from megatron_lite.arguments.parse import parse
from megatron_lite.commands.process import environment_for, tune_allocator, tune_scheduler
from megatron_lite.config import Config, RecipeConfig
from megatron_lite.errors import Error, UserError
from megatron_lite.parallel.failure import mark_reported, print_stderr, was_reported
from megatron_lite.supervision.processes import exit_now, startup_deadline
from megatron_lite.supervision.signals import SignalHandler, stop_signals

_JOIN_TIMEOUT_SECONDS = 30  # how long a rank with a user error waits for the others to start


def run_job(argv: Sequence[str], recipe: type[RecipeConfig]) -> int:
    launch, signals = read_launch(), SignalHandler()
    try:
        with startup_deadline(launch.rank) as limit:
            invocation = parse(argv, recipe=recipe, world_size=launch.world_size, limit_time=limit)
        if not invocation.dry_run and invocation.show_batch is None:
            with prepared_process(invocation.config, launch, signals):
                from megatron_lite import api

                api.run_invocation(invocation)
            return 0
    except Exception as error:
        return exit_code_of(error, launch)
    if launch.rank != 0:
        return 0
    if invocation.show_batch is None:
        from megatron_lite.commands.dry_run import dry_run

        dry_run(invocation)
    else:
        from megatron_lite.commands.show_batch import show_batch

        show_batch(invocation.config, invocation.show_batch)
    return 0


@contextmanager
def prepared_process(config: Config, launch: Launch, signals: SignalHandler) -> Iterator[None]:
    """Set this rank's process up, import torch, and catch the stop signals during the block."""
    os.environ.update(environment_for(config.layout, launch, os.environ))
    signums = stop_signals(config.cluster)
    # Importing torch can take minutes on a shared file system, and a signal may come meanwhile.
    with signals.catching(signums):
        with startup_deadline(launch.rank) as limit:
            limit(config.cluster.startup_timeout_seconds)
            import_module("megatron_lite.api")
            from megatron_lite.parallel.launch import uses_gpus

            on_gpus = uses_gpus(config)  # a broken driver can block
        if not on_gpus:
            tune_allocator()
            if launch.world_size > 1:
                tune_scheduler()
        yield
    for signum in signums:  # a late signal must not kill a process that is exiting cleanly
        atexit.register(signal.signal, signum, signal.SIG_IGN)


def exit_code_of(error: Exception, launch: Launch) -> int:
    """The exit code after an error that the job has printed once. Any other is raised again."""
    if isinstance(error, UserError) and launch.world_size > 1 and not was_reported(error):
        _report_to_all_ranks(launch, error)
    if not was_reported(error):
        raise error
    code = error.exit_code if isinstance(error, Error) else 1
    if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
        atexit.register(exit_now, code)  # destroying a failed job's process groups can block
    return code


def _report_to_all_ranks(launch: Launch, error: UserError) -> None:
    """Report an error from before the rendezvous: print it once, and leave no rank waiting."""
    if launch.rank == 0:
        print_stderr(f"error: {error}")
        mark_reported(error)
    if launch.master_addr is None and "torch" not in sys.modules:
        return  # neither an address nor a process group: there is no way to reach them
    from megatron_lite.parallel.rendezvous import join_job

    try:
        join_job(launch, _JOIN_TIMEOUT_SECONDS, error)
    except (Error, RuntimeError) as outcome:
        if was_reported(outcome):
            mark_reported(error)
