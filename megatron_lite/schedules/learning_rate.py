"""Megatron's learning-rate and weight-decay schedules, as functions of the samples trained on.

Where the batch size varies and the lengths are in iterations, every update counts as
`samples_per_iteration` samples, which gives each iteration the rates of a run with a fixed batch.
"""

import math
from dataclasses import dataclass

from megatron_lite.config import Config, ScheduleConfig
from megatron_lite.errors import ConfigError
from megatron_lite.schedules.batch_size import samples_after


@dataclass(frozen=True)
class Rates:
    lr: float
    embedding_lr: float  # of the word embedding and the output matrix
    weight_decay: float


@dataclass(frozen=True)
class ScheduleLengths:
    """The schedule's lengths, in samples. `decay` includes the warm-up and WSD's final decay."""

    run: int
    decay: int
    warmup: float
    wsd_decay: int


def rates_at(config: Config, schedule_samples: int) -> Rates:
    """The learning rates and weight decay after updates on `schedule_samples` samples."""
    schedule, lengths = config.schedule, schedule_lengths(config)
    lr = embedding_lr = _lr_at(schedule, lengths, schedule_samples, schedule.lr, schedule.min_lr)
    if schedule.decoupled_lr is not None:
        max_lr, min_lr = schedule.decoupled_lr, _decoupled_min_lr(schedule)
        embedding_lr = _lr_at(schedule, lengths, schedule_samples, max_lr, min_lr)
    return Rates(lr, embedding_lr, _weight_decay_at(schedule, lengths, schedule_samples))


def check_schedule(config: Config) -> list[str]:
    """Refuse an inconsistent schedule, and return warnings about a doubtful one.

    Call it again after converting epochs to iterations.
    """
    schedule = config.schedule
    if schedule.min_lr > schedule.lr:
        raise ConfigError(f"--min-lr {schedule.min_lr:g} is above --lr {schedule.lr:g}; lower it.")
    if schedule.lr_warmup_init > schedule.lr:
        raise ConfigError(
            f"--lr-warmup-init {schedule.lr_warmup_init:g} is above --lr {schedule.lr:g}; lower it."
        )
    if schedule.decoupled_lr is not None and _decoupled_min_lr(schedule) > schedule.decoupled_lr:
        raise ConfigError(
            f"--decoupled-lr {schedule.decoupled_lr:g} is below its minimum of "
            f"{_decoupled_min_lr(schedule):g}; give a lower --decoupled-min-lr."
        )
    wsd_length = schedule.lr_wsd_decay_iters or schedule.lr_wsd_decay_samples
    if schedule.lr_decay_style == "WSD" and not wsd_length:
        raise ConfigError(
            "--lr-decay-style WSD needs the length of its final decay; add --lr-wsd-decay-iters, "
            "or --lr-wsd-decay-samples in a run given in samples."
        )
    if not config.training.train_iters:
        return []
    lengths = schedule_lengths(config)
    if lengths.warmup >= lengths.decay:
        unit, size = "samples", 1
        if schedule.lr_warmup_iters:
            unit, size = "iters", _iteration_size(config)
        raise ConfigError(
            f"--lr-warmup-{unit} {lengths.warmup / size:.0f} must be less than the "
            f"{lengths.decay // size} {unit} over which the learning rate decays; shorten the "
            f"warm-up, or give a longer --lr-decay-{unit}."
        )
    return _tail_warnings(config, lengths) if schedule.lr_decay_style == "WSD" else []


def schedule_lengths(config: Config) -> ScheduleLengths:
    schedule, training = config.schedule, config.training
    batch, iterations = _iteration_size(config), training.train_iters or 0
    run = iterations * batch
    if not schedule.samples_per_iteration:
        run = training.train_samples or samples_after(training, iterations)
    decay = schedule.lr_decay_samples or (schedule.lr_decay_iters or 0) * batch or run
    warmup: float = schedule.lr_warmup_samples or schedule.lr_warmup_iters * batch
    if schedule.lr_warmup_fraction is not None:
        warmup = schedule.lr_warmup_fraction * decay
    wsd_decay = schedule.lr_wsd_decay_samples or (schedule.lr_wsd_decay_iters or 0) * batch
    return ScheduleLengths(run, decay, warmup, wsd_decay)


def _iteration_size(config: Config) -> int:
    return config.schedule.samples_per_iteration or config.training.global_batch_size


def _tail_warnings(config: Config, lengths: ScheduleLengths) -> list[str]:
    unit, size = "samples", 1
    if config.schedule.lr_wsd_decay_iters:
        unit, size = "iters", _iteration_size(config)
    tail = f"WARNING: WSD's tail, --lr-wsd-decay-{unit} {lengths.wsd_decay // size},"
    run, start = f"the run of {lengths.run // size} {unit}", lengths.decay - lengths.wsd_decay
    if start < lengths.warmup:
        room = f"the {int(lengths.decay - lengths.warmup) // size} {unit} after the warm-up"
        return [
            f"{tail} is longer than {run if lengths.wsd_decay > lengths.run else room}, so the "
            "rate never stays at --lr, and skips the start of the tail; shorten the tail"
        ]
    if start >= lengths.run or lengths.wsd_decay > lengths.run:
        return [
            f"{tail} spans {unit} {start // size} to {lengths.decay // size}, so {run} ends "
            f"before the rate has decayed; if that is not meant, shorten --lr-decay-{unit}"
        ]
    return []


def _lr_at(
    schedule: ScheduleConfig, lengths: ScheduleLengths, now: int, max_lr: float, min_lr: float
) -> float:
    style: str = schedule.lr_decay_style
    if lengths.warmup > 0 and now <= lengths.warmup:
        return schedule.lr_warmup_init + (max_lr - schedule.lr_warmup_init) * now / lengths.warmup
    if style == "constant":
        return max_lr
    if now > lengths.decay:
        return min_lr
    if style == "inverse-square-root":
        return max(min_lr, max_lr * math.sqrt(max(lengths.warmup, 1) / max(now, 1)))
    start = lengths.warmup
    if style == "WSD":
        style, start = schedule.lr_wsd_decay_style, lengths.decay - lengths.wsd_decay
    if now <= start:
        return max_lr
    progress = (now - start) / (lengths.decay - start)
    return min_lr + (max_lr - min_lr) * _decay_factor(style, progress)


def _weight_decay_at(schedule: ScheduleConfig, lengths: ScheduleLengths, now: int) -> float:
    start, end = schedule.start_weight_decay, schedule.end_weight_decay
    if schedule.weight_decay_incr_style == "constant" or now >= lengths.run:
        return end
    return end - (end - start) * _decay_factor(schedule.weight_decay_incr_style, now / lengths.run)


def _decay_factor(style: str, progress: float) -> float:
    """Falls from 1 to 0 as progress goes from 0 to 1."""
    if style == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    if style == "exponential":
        return 2 * math.pow(0.5, progress) - 1
    if style == "minus_sqrt":
        return 1 - math.sqrt(progress)
    return 1 - progress


def _decoupled_min_lr(schedule: ScheduleConfig) -> float:
    return schedule.min_lr if schedule.decoupled_min_lr is None else schedule.decoupled_min_lr
