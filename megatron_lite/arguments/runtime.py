"""Parses the flags for kernels, the optimizer, checkpoints, logging and timeouts."""

from dataclasses import fields

from megatron_lite.arguments.flag import Flags
from megatron_lite.arguments.precision import main_grads_dtype
from megatron_lite.config import (
    CheckpointConfig,
    ClusterConfig,
    Fp8Config,
    KernelConfig,
    LoggingConfig,
    OptimizerConfig,
)
from megatron_lite.errors import ConfigError
from megatron_lite.formats.resume import same_folder

HANG_TIMEOUT_FRACTION = 0.8  # of the distributed timeout, so the stuck rank is named first
LONG_WORK_FACTOR, MIN_LONG_WORK_SECONDS = 10, 60  # start-up's and a save's limit, in hang timeouts


def kernels_from_flags(flags: Flags) -> KernelConfig:
    fp8 = None
    if flags.fp8_format:
        if flags.transformer_impl == "local":
            raise ConfigError(
                "--fp8-format cannot go with --transformer-impl local; FP8 runs through "
                "--transformer-impl transformer_engine."
            )
        fp8 = Fp8Config(*(flags.values[f"fp8_{field.name}"] for field in fields(Fp8Config)))
        if flags.first_last_layers_bf16 and fp8.recipe == "delayed":
            raise ConfigError(
                "--first-last-layers-bf16 cannot go with --fp8-recipe delayed, which is the "
                "default; choose tensorwise, blockwise or mxfp8."
            )
    dtype = "bfloat16" if flags.bf16 else "float16" if flags.fp16 else "float32"
    backend = flags.attention_backend
    if backend not in ("auto", "flash", "fused"):  # such as Megatron's unfused and local
        flags.notes.append(
            f"ignoring {flags.as_typed('--attention-backend')}, which never changes the maths; the "
            "backends here are auto, flash and fused"
        )
        backend = "auto"
    return flags.to_config(KernelConfig, dtype=dtype, fp8=fp8, attention_backend=backend)


def optimizer_from_flags(flags: Flags) -> OptimizerConfig:
    if flags.fp16 and not flags.loss_scale and flags.min_loss_scale > flags.initial_loss_scale:
        raise ConfigError(
            f"--min-loss-scale {flags.min_loss_scale:g} is above --initial-loss-scale "
            f"{flags.initial_loss_scale:g}; lower it."
        )
    return flags.to_config(
        OptimizerConfig,
        loss_scale=flags.loss_scale if flags.fp16 else None,
        main_grads_dtype=main_grads_dtype(flags),
    )


def checkpoint_from_flags(flags: Flags) -> CheckpointConfig:
    if flags.save and not flags.save_interval and flags.recipe.needs_save_interval:
        raise ConfigError("--save needs --save-interval, the iterations between checkpoints.")
    retain, interval = flags.save_retain_interval, flags.save_interval
    if retain and interval and retain % interval:
        raise ConfigError(
            f"--save-retain-interval {retain} is not a multiple of --save-interval {interval}; "
            f"use {retain + -retain % interval}."
        )
    reading = flags.present("--ckpt-step", "--use-checkpoint-args")
    if reading and not (flags.load or flags.pretrained_checkpoint or flags.lora_adapter):
        raise ConfigError(f"{reading[0]} needs a checkpoint to read; add --load.")
    if flags.ckpt_format:
        flags.notes.append(
            f"{flags.as_typed('--ckpt-format')}: checkpoints are written in megatron_lite's own "
            "format, which loads under any layout"
        )
    upcycles = flags.moe_use_upcycling and flags.load and not same_folder(flags.load, flags.save)
    return flags.to_config(CheckpointConfig, finetune=bool(flags.finetune or upcycles))


def logging_from_flags(flags: Flags, world_size: int) -> LoggingConfig:
    if flags.profile and flags.profile_step_end <= flags.profile_step_start:
        raise ConfigError(
            f"--profile-step-end {flags.profile_step_end} must be above --profile-step-start "
            f"{flags.profile_step_start}."
        )
    if flags.profile and max(flags.profile_ranks, default=0) >= world_size:
        raise ConfigError(
            f"{flags.as_typed('--profile-ranks')} names a rank that does not exist; the last is "
            f"{world_size - 1}."
        )
    scalars = [name for name in flags.given if name.endswith("-to-tensorboard")]
    scalars += flags.present("--tensorboard-log-interval")
    if scalars and not (flags.tensorboard_dir or flags.wandb_project):
        flags.notes += [f"{name} has no effect without --tensorboard-dir" for name in scalars]
    return flags.to_config(LoggingConfig)


def cluster_from_flags(flags: Flags) -> ClusterConfig:
    timeout = 60 * flags.distributed_timeout_minutes
    hang = flags.hang_timeout_seconds or HANG_TIMEOUT_FRACTION * timeout
    if hang >= timeout:
        flags.notes.append(
            f"--hang-timeout-seconds {hang:g} is not below the distributed timeout of {timeout:g} "
            "s, which will end a stuck collective first; raise --distributed-timeout-minutes"
        )
    long_work = max(LONG_WORK_FACTOR * hang, MIN_LONG_WORK_SECONDS)
    return flags.to_config(
        ClusterConfig,
        hang_timeout_seconds=hang,
        startup_timeout_seconds=flags.startup_timeout_seconds or long_work,
        save_timeout_seconds=flags.save_timeout_seconds or long_work,
    )
