"""Megatron's learning-rate and weight-decay schedules, as functions of a clock in samples."""

import math
from dataclasses import dataclass

from megatron_lite.config import Config, ScheduleConfig
from megatron_lite.errors import ConfigError


@dataclass(frozen=True)
class Rates:
    lr: float
    embedding_lr: float  # of the word embedding and the output matrix
    weight_decay: float


@dataclass(frozen=True)
class ScheduleLengths:
    """In samples. The decay's length includes the warm-up and the tail."""

    run: int
    decay: int
    warmup: float
    wsd_decay: int


def rates_at(config: Config, schedule_samples: int) -> Rates:
    """The rates of the update that follows so many samples' worth of updates."""
    schedule, lengths = config.schedule, schedule_lengths(config)
    lr = embedding_lr = _lr(schedule, lengths, schedule_samples, schedule.lr, schedule.min_lr)
    if schedule.decoupled_lr is not None:
        peak, floor = schedule.decoupled_lr, _decoupled_floor(schedule)
        embedding_lr = _lr(schedule, lengths, schedule_samples, peak, floor)
    return Rates(lr, embedding_lr, _weight_decay(schedule, lengths, schedule_samples))


def check_schedule(config: Config) -> None:
    """Refuse a schedule that cannot be followed. Call it again once epochs have become steps."""
    schedule = config.schedule
    if schedule.min_lr > schedule.lr:
        raise ConfigError(f"--min-lr {schedule.min_lr:g} is above --lr {schedule.lr:g}; lower it.")
    if schedule.lr_warmup_init > schedule.lr:
        raise ConfigError(
            f"--lr-warmup-init {schedule.lr_warmup_init:g} is above --lr {schedule.lr:g}; lower it."
        )
    if schedule.decoupled_lr is not None and _decoupled_floor(schedule) > schedule.decoupled_lr:
        raise ConfigError(
            f"--decoupled-lr {schedule.decoupled_lr:g} is below its floor of "
            f"{_decoupled_floor(schedule):g}; give a lower --decoupled-min-lr."
        )
    if schedule.lr_decay_style == "WSD" and not (
        schedule.lr_wsd_decay_iters or schedule.lr_wsd_decay_samples
    ):
        raise ConfigError(
            "--lr-decay-style WSD needs the length of its tail; add --lr-wsd-decay-iters, or "
            "--lr-wsd-decay-samples in a run given in samples."
        )
    if not config.training.train_iters:
        return
    lengths = schedule_lengths(config)
    if lengths.warmup >= lengths.decay:
        unit, size = "samples", 1
        if schedule.lr_warmup_iters:
            unit, size = "iters", config.training.global_batch_size
        raise ConfigError(
            f"--lr-warmup-{unit} {lengths.warmup / size:.0f} must be less than the "
            f"{lengths.decay // size} {unit} over which the learning rate decays; shorten the "
            f"warm-up, or give a longer --lr-decay-{unit}."
        )


def schedule_lengths(config: Config) -> ScheduleLengths:
    schedule, training = config.schedule, config.training
    batch = training.global_batch_size
    run = training.train_samples or (training.train_iters or 0) * batch
    decay = schedule.lr_decay_samples or (schedule.lr_decay_iters or 0) * batch or run
    warmup: float = schedule.lr_warmup_samples or schedule.lr_warmup_iters * batch
    if schedule.lr_warmup_fraction is not None:
        warmup = schedule.lr_warmup_fraction * decay
    tail = schedule.lr_wsd_decay_samples or (schedule.lr_wsd_decay_iters or 0) * batch
    return ScheduleLengths(run, decay, warmup, tail)


def _lr(
    schedule: ScheduleConfig, lengths: ScheduleLengths, now: int, peak: float, floor: float
) -> float:
    style: str = schedule.lr_decay_style
    if lengths.warmup > 0 and now <= lengths.warmup:
        return schedule.lr_warmup_init + (peak - schedule.lr_warmup_init) * now / lengths.warmup
    if style == "constant":
        return peak
    if now > lengths.decay:
        return floor
    if style == "inverse-square-root":
        return max(floor, peak * math.sqrt(max(lengths.warmup, 1) / max(now, 1)))
    start = lengths.warmup
    if style == "WSD":
        style, start = schedule.lr_wsd_decay_style, lengths.decay - lengths.wsd_decay
    if now <= start:
        return peak
    return floor + (peak - floor) * _share_left(style, (now - start) / (lengths.decay - start))


def _weight_decay(schedule: ScheduleConfig, lengths: ScheduleLengths, now: int) -> float:
    start, end = schedule.start_weight_decay, schedule.end_weight_decay
    if schedule.weight_decay_incr_style == "constant" or now >= lengths.run:
        return end
    return end - (end - start) * _share_left(schedule.weight_decay_incr_style, now / lengths.run)


def _share_left(style: str, progress: float) -> float:
    """Falls from 1 to 0 as progress goes from 0 to 1."""
    if style == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    if style == "exponential":
        return 2 * math.pow(0.5, progress) - 1
    if style == "minus_sqrt":
        return 1 - math.sqrt(progress)
    return 1 - progress


def _decoupled_floor(schedule: ScheduleConfig) -> float:
    return schedule.min_lr if schedule.decoupled_min_lr is None else schedule.decoupled_min_lr
