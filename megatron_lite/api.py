"""Starting a run from Python, with the same flags as on the command line."""

import shlex
import time
from collections.abc import Mapping, Sequence
from functools import partial

from megatron_lite import training
from megatron_lite.arguments.environment import read_launch
from megatron_lite.arguments.parse import Invocation, parse
from megatron_lite.clock import Clock
from megatron_lite.config import PretrainConfig, RecipeConfig, SftConfig
from megatron_lite.data.sft.streams import UserSet
from megatron_lite.errors import ConfigError
from megatron_lite.hooks import TrainingHooks
from megatron_lite.planner.memory_warnings import memory_warnings
from megatron_lite.recipes import build_workload, sft
from megatron_lite.run import WorkloadBuilder
from megatron_lite.telemetry.console import root_logger_at
from megatron_lite.telemetry.listing import list_settings
from megatron_lite.telemetry.run_start import mark_outputs, mark_start
from megatron_lite.telemetry.streams import flush_safely_at_exit, guard_streams

CommandLine = str | Sequence[object]


def pretrain(
    flags: CommandLine, *, hooks: Sequence[TrainingHooks] = (), clock: Clock = time.perf_counter
) -> None:
    """Run what `pretrain_gpt.py FLAGS` runs, as this process's rank of the job.

    `flags` is a list of words, or one string that is split as a shell would split it. `clock`
    gives the seconds behind every logged time and rate. Failures raise `megatron_lite.Error`.
    """
    run_invocation(_parse_flags(flags, PretrainConfig), hooks, clock)


def finetune(
    flags: CommandLine,
    *,
    hooks: Sequence[TrainingHooks] = (),
    valid_sets: Mapping[str, UserSet] | None = None,
    clock: Clock = time.perf_counter,
) -> None:
    """As `pretrain`, for `finetune_sft.py`. `valid_sets` are your own named validation sets."""
    builder = partial(sft.build_workload, valid_sets=valid_sets)
    run_invocation(_parse_flags(flags, SftConfig), hooks, clock, builder)


def run_invocation(
    invocation: Invocation,
    hooks: Sequence[TrainingHooks] = (),
    clock: Clock = time.perf_counter,
    builder: WorkloadBuilder = build_workload,
) -> None:
    config, level = invocation.config, invocation.config.logging.logging_level
    notes = [*invocation.notes, *memory_warnings(config, invocation.hints)]
    mark_outputs(config.logging.metrics_file, config.logging.tensorboard_dir)
    flush_safely_at_exit()
    with guard_streams("stdout", "stderr"), root_logger_at(level):
        listing = list_settings(invocation.settings, invocation.changed, level)
        training.pretrain(config, builder, hooks, clock, notes, listing)


def _parse_flags(flags: CommandLine, recipe: type[RecipeConfig]) -> Invocation:
    argv = shlex.split(flags) if isinstance(flags, str) else [str(word) for word in flags]
    mark_start(argv)
    invocation = parse(argv, recipe=recipe, world_size=read_launch().world_size)
    if invocation.dry_run or invocation.show_batch is not None:
        raise ConfigError("--dry-run and --show-batch start no run; give them to the command.")
    return invocation
