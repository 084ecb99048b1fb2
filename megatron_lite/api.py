"""Starting a run from Python, with the same flags as on the command line."""

import shlex
import time
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from functools import partial
from typing import Any

from megatron_lite import training
from megatron_lite.arguments.environment import read_launch
from megatron_lite.arguments.parse import Invocation, parse
from megatron_lite.clock import Clock
from megatron_lite.config import Config, Extensions, PretrainConfig, RecipeConfig, SftConfig
from megatron_lite.data.sft.streams import UserSet
from megatron_lite.data.user_dataset import UserDataset
from megatron_lite.data.user_objective import Loss
from megatron_lite.data.workload import Workload
from megatron_lite.errors import ConfigError
from megatron_lite.hooks import TrainingHooks
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.failure import no_second_report
from megatron_lite.planner.memory_warnings import memory_warnings
from megatron_lite.recipes import build_workload, sft, user_data
from megatron_lite.run import WorkloadBuilder
from megatron_lite.state import RunResult
from megatron_lite.telemetry.console import root_logger_at
from megatron_lite.telemetry.listing import list_settings
from megatron_lite.telemetry.run_start import mark_outputs, mark_start
from megatron_lite.telemetry.streams import flush_safely_at_exit, guard_streams
from megatron_lite.user_code import Extension, describe_value

CommandLine = str | Sequence[object]


def pretrain(
    flags: CommandLine,
    *,
    hooks: Sequence[TrainingHooks] = (),
    spec: Callable[..., Any] | None = None,
    loss: Loss | Callable[..., Any] | None = None,
    optimizer: Callable[..., Any] | None = None,
    train_data: Any = None,
    valid_sets: Mapping[str, Any] | None = None,
    clock: Clock = time.perf_counter,
) -> RunResult:
    """Run what `pretrain_gpt.py FLAGS` runs, as this process's rank of the job.

    `flags` is a list of words, or one string that is split as a shell would split it. `spec`,
    `loss` and `optimizer` are the objects that the flags of those names would import. `train_data`
    and each of the named `valid_sets` have a length and an index. `clock` gives the seconds behind
    every logged time and rate. Failures raise `megatron_lite.Error`.
    """
    _check_collections(hooks, valid_sets)
    passed = _extensions(train_data, spec=spec, loss=loss, optimizer=optimizer)
    invocation = _parse_flags(flags, PretrainConfig, passed)
    return run_invocation(invocation, hooks, clock, partial(_build_workload, valid_sets))


def finetune(
    flags: CommandLine,
    *,
    hooks: Sequence[TrainingHooks] = (),
    spec: Callable[..., Any] | None = None,
    loss: Loss | Callable[..., Any] | None = None,
    optimizer: Callable[..., Any] | None = None,
    train_data: Any = None,
    valid_sets: Mapping[str, UserSet] | None = None,
    clock: Clock = time.perf_counter,
) -> RunResult:
    """As `pretrain`, for `finetune_sft.py`. Rows are conversations, and a set may be a stream."""
    _check_collections(hooks, valid_sets)
    passed = _extensions(train_data, spec=spec, loss=loss, optimizer=optimizer)
    invocation = _parse_flags(flags, SftConfig, passed)
    return run_invocation(invocation, hooks, clock, partial(_build_workload, valid_sets))


def run_invocation(
    invocation: Invocation,
    hooks: Sequence[TrainingHooks] = (),
    clock: Clock = time.perf_counter,
    builder: WorkloadBuilder = build_workload,
) -> RunResult:
    config, level = invocation.config, invocation.config.logging.logging_level
    notes = [*invocation.notes, *memory_warnings(config, invocation.hints)]
    mark_outputs(config.logging.metrics_file, config.logging.tensorboard_dir)
    flush_safely_at_exit()
    with guard_streams("stdout", "stderr"), root_logger_at(level), no_second_report():
        listing = list_settings(invocation.settings, invocation.changed, level)
        return training.pretrain(config, builder, hooks, clock, notes, listing)


def _build_workload(
    valid_sets: Mapping[str, Any] | None, config: Config, parallel: ParallelContext
) -> Workload:
    """By the run's recipe, since --sft selects fine-tuning in `pretrain` too."""
    if not config.recipe.packs_samples:
        return user_data.pretraining_workload(valid_sets or {}, config, parallel)
    from_files = partial(sft.build_workload, valid_sets=valid_sets)
    return user_data.finetuning_workload(from_files, config, parallel)


def _check_collections(hooks: object, valid_sets: Any) -> None:
    if not isinstance(hooks, Iterable):
        raise ConfigError(f"hooks= is {describe_value(hooks)}; give a list, as in hooks=[hook].")
    is_empty = valid_sets is None or (isinstance(valid_sets, Sized) and not len(valid_sets))
    if not (is_empty or hasattr(valid_sets, "items")):
        raise ConfigError(
            f"valid_sets= is {describe_value(valid_sets)}; give each set a name, as in "
            'valid_sets={"mine": rows}.'
        )


def _extensions(train_data: Any, **code: object) -> Extensions:
    given = {
        kind: Extension.of(f"{kind}=", each) for kind, each in code.items() if each is not None
    }
    for kind, extension in given.items():
        if isinstance(extension.target, str):
            raise ConfigError(f"{kind}= takes the object itself; give its name to --{kind}.")
    if train_data is not None:
        given["train_data"] = Extension.of("train_data=", UserDataset("train_data", train_data))
    return Extensions(**given)


def _parse_flags(flags: CommandLine, recipe: type[RecipeConfig], passed: Extensions) -> Invocation:
    argv = shlex.split(flags) if isinstance(flags, str) else [str(word) for word in flags]
    mark_start(argv)
    invocation = parse(argv, recipe=recipe, world_size=read_launch().world_size, passed=passed)
    if invocation.dry_run or invocation.show_batch is not None:
        raise ConfigError("--dry-run and --show-batch start no run; give them to the command.")
    return invocation
