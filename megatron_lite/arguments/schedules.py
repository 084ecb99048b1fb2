"""Parses the flags for the run's length, batch sizes, learning rate and weight decay."""

import re
from dataclasses import replace
from itertools import pairwise

from megatron_lite.arguments.flag import Flags
from megatron_lite.arguments.parser import shorten
from megatron_lite.arguments.values import BATCH
from megatron_lite.config import ScheduleConfig, TrainingConfig
from megatron_lite.errors import ConfigError
from megatron_lite.schedules.batch_size import all_batch_sizes, iterations_for_samples

_SCHEDULE_ENTRY = re.compile(r"(\d{1,20}(?:\.\d*)?(?:e\d{1,2})?)([KMBT]?):(\d{1,9})", re.IGNORECASE)
_SUFFIXES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
_LENGTH_FLAG_PREFIXES = ("--train", "--lr-decay", "--lr-warmup", "--lr-wsd-decay")


def training_from_flags(flags: Flags, seq_length: int, dp: int) -> TrainingConfig:
    micro = flags.micro_batch_size or 1
    training = flags.to_config(
        TrainingConfig,
        seq_length=seq_length,
        micro_batch_size=micro,
        global_batch_size=flags.global_batch_size or micro * dp,
        step_batch_size_schedule=_step_schedule(flags.step_batch_size_schedule, seq_length),
        iterations_to_skip=tuple(sorted(set(flags.iterations_to_skip))),
    )
    _check_rampup(training)
    if training.train_samples:
        iterations = iterations_for_samples(training, training.train_samples)
        if not iterations:
            raise ConfigError(
                f"--train-samples {training.train_samples} is less than one global batch; give "
                f"{training.global_batch_size} or more."
            )
        return replace(training, train_iters=iterations)
    if training.step_batch_size_schedule and not flags.global_batch_size:
        flags.notes.append(
            "WARNING: as in Megatron, the sample order takes an iteration to be "
            f"micro-batch size x DP = {micro * dp} samples, whatever "
            "--step-batch-size-schedule says, and so depends on the layout; give "
            "--global-batch-size, or lengths in samples"
        )
    if training.train_iters is None and training.train_epochs is None:
        if flags.recipe.default_epochs and not training.skip_train:
            return replace(training, train_epochs=flags.recipe.default_epochs)
        return replace(training, train_iters=0)
    return training


def schedule_from_flags(flags: Flags, training: TrainingConfig) -> ScheduleConfig:
    _check_units(flags)
    start, end = _weight_decay_range(flags)
    # --lr is optional in a dry run: pick a value that passes the schedule's checks.
    lr = max(flags.min_lr, flags.lr_warmup_init) if flags.lr is None else flags.lr
    sizes = all_batch_sizes(training)
    counts_updates = sizes != [training.global_batch_size] and not _lengths_in(flags, "samples")
    return flags.to_config(
        ScheduleConfig,
        lr=lr,
        start_weight_decay=start,
        end_weight_decay=end,
        samples_per_iteration=sizes[-1] if counts_updates else None,
    )


def _step_schedule(words: tuple[str, ...], seq_length: int) -> tuple[tuple[int, int], ...]:
    steps = []
    for entry in re.findall(r"""[^\s,'"]+""", " ".join(words)):
        match = _SCHEDULE_ENTRY.fullmatch(entry)
        if not match or not 1 <= int(match[3]) <= BATCH.maximum:
            raise ConfigError(
                f"--step-batch-size-schedule has the entry {shorten(entry)!r}; write TOKENS:BATCH, "
                f"with a batch from 1 to {BATCH.maximum}, as in `0:16 2.4B:320`."
            )
        tokens = int(float(match[1]) * _SUFFIXES[match[2].upper()])
        steps.append((tokens // seq_length, int(match[3])))
    if words and (not steps or steps[0][0]):
        raise ConfigError("--step-batch-size-schedule must start at 0 tokens, as in `0:16 1B:32`.")
    if any(earlier >= later for (earlier, _), (later, _) in pairwise(steps)):
        raise ConfigError(
            f"the thresholds of --step-batch-size-schedule must rise, each by at least one sample "
            f"of {seq_length} tokens; in samples they are {[samples for samples, _ in steps]}."
        )
    return tuple(steps)


def _check_rampup(training: TrainingConfig) -> None:
    if not training.rampup_batch_size:
        return
    start, increment, _ = training.rampup_batch_size
    final = training.global_batch_size
    if start > final or (final - start) % increment:
        reached = start + max(0, final - start) // increment * increment
        raise ConfigError(
            f"--rampup-batch-size cannot get from {start} to --global-batch-size {final} in steps "
            f"of {increment}; change the ramp, or end it at {reached} or {reached + increment}."
        )


def _lengths_in(flags: Flags, unit: str) -> list[str]:
    return [name for stem in _LENGTH_FLAG_PREFIXES if flags.given.get(name := f"{stem}-{unit}")]


def _check_units(flags: Flags) -> None:
    iters, samples = _lengths_in(flags, "iters"), _lengths_in(flags, "samples")
    if iters and samples:
        raise ConfigError(
            f"{iters[0]} counts iterations and {samples[0]} counts samples; give the lengths of "
            "the run and of its schedule in one unit."
        )
    counted = [name for name in iters + samples if name.startswith("--lr-warmup")]
    if counted and flags.lr_warmup_fraction is not None:
        raise ConfigError(f"--lr-warmup-fraction and {counted[0]} cannot go together; keep one.")


def _weight_decay_range(flags: Flags) -> tuple[float, float]:
    style = flags.weight_decay_incr_style
    ends = flags.present("--start-weight-decay", "--end-weight-decay")
    if style == "constant":
        if ends:
            raise ConfigError(
                f"{ends[0]} needs --weight-decay-incr-style linear or cosine; a constant decay is "
                "set by --weight-decay."
            )
        return flags.weight_decay, flags.weight_decay
    if len(ends) < 2:
        raise ConfigError(
            f"--weight-decay-incr-style {style} needs --start-weight-decay and --end-weight-decay."
        )
    if flags.start_weight_decay > flags.end_weight_decay:
        raise ConfigError(
            f"{flags.as_typed('--start-weight-decay')} is above "
            f"{flags.as_typed('--end-weight-decay')}; the decay can only rise."
        )
    if "--weight-decay" in flags.given:
        flags.notes.append(f"--weight-decay has no effect with --weight-decay-incr-style {style}")
    return flags.start_weight_decay, flags.end_weight_decay
