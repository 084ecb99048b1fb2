"""What `pretrain` and `sft` share: one rank's way from its flags to its exit code."""

import atexit
import os
import signal
import sys
from collections.abc import Sequence

from megatron_lite.arguments.environment import Launch, read_launch
from megatron_lite.arguments.parse import Invocation, parse
from megatron_lite.commands.process import environment_for, tune_allocator, tune_scheduler
from megatron_lite.config import RecipeConfig
from megatron_lite.errors import Error, UserError
from megatron_lite.parallel.failure import mark_reported, print_stderr, was_reported
from megatron_lite.supervision.processes import exit_now
from megatron_lite.supervision.signals import SignalHandler, stop_signals

_TELLING_SECONDS = 30  # how long a rank with a mistake waits for the others to start


def run_job(argv: Sequence[str], recipe: type[RecipeConfig]) -> int:
    launch, signals = read_launch(), SignalHandler()
    try:
        invocation = parse(argv, recipe=recipe, world_size=launch.world_size)
        if not invocation.dry_run and invocation.show_batch is None:
            _train(invocation, launch, signals)
            return 0
    except Exception as error:
        if isinstance(error, UserError) and launch.world_size > 1 and not was_reported(error):
            _tell_the_others(launch, error)
        if not was_reported(error):
            raise
        code = error.exit_code if isinstance(error, Error) else 1
        if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
            atexit.register(exit_now, code)  # closing the groups of a broken job can block
        return code
    if launch.rank == 0:
        _inspect(invocation)
    return 0


def _train(invocation: Invocation, launch: Launch, signals: SignalHandler) -> None:
    os.environ.update(environment_for(launch, os.environ))
    numbers = stop_signals(invocation.config.cluster)
    # Importing torch can take minutes on a shared file system, and a warning may come meanwhile.
    with signals.catching(numbers):
        from megatron_lite import api
        from megatron_lite.parallel.launch import uses_gpus

        if not uses_gpus(invocation.config):
            tune_allocator()
            if launch.world_size > 1:
                tune_scheduler()
        api.train(invocation)
    for number in numbers:  # a late one must not turn a clean exit into a death by signal
        atexit.register(signal.signal, number, signal.SIG_IGN)


def _inspect(invocation: Invocation) -> None:
    if invocation.show_batch is None:
        from megatron_lite.commands.dry_run import dry_run

        dry_run(invocation)
    else:
        from megatron_lite import api
        from megatron_lite.commands.show_batch import show_batch

        show_batch(invocation.config, api.recipe_for(invocation.config), invocation.show_batch)


def _tell_the_others(launch: Launch, mistake: UserError) -> None:
    """Have a mistake made before the ranks met printed once, and leave no rank waiting."""
    if launch.rank == 0:
        print_stderr(f"error: {mistake}")
        mark_reported(mistake)
    if launch.master_addr is None and "torch" not in sys.modules:
        return  # neither an address nor a process group: there is no way to reach them
    from megatron_lite.parallel.launch import join_job

    try:
        join_job(launch, _TELLING_SECONDS, mistake)
    except (Error, RuntimeError) as outcome:
        if was_reported(outcome):
            mark_reported(mistake)
