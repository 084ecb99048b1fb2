"""The flags that tell --dry-run which GPU to plan for."""

from argparse import ArgumentTypeError
from collections.abc import Iterable
from dataclasses import dataclass

from megatron_lite.arguments.flag import Flag, Flags
from megatron_lite.arguments.parser import shorten
from megatron_lite.arguments.values import Float
from megatron_lite.config import KernelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.spec.gpus import GPUS, Gpu, find_gpu


@dataclass(frozen=True)
class GpuName:
    """A short name such as h100, or the one that nvidia-smi prints. The value is the table's."""

    metavar: str = "NAME"

    def __call__(self, word: str) -> str:
        if gpu := find_gpu(word):
            return gpu.name
        raise ArgumentTypeError(
            f"{shorten(word)!r} is not known; choose from {_names(GPUS)}, or "
            "give only its memory, with --gpu-memory-gb"
        )


TARGET_GPU = (
    Flag("--gpu", GpuName(), "with --dry-run: plan for this GPU's memory, and print the step time, "
         "days and GPU-hours on it", ours=True),
    Flag("--assumed-mfu", Float(positive=True, maximum=1), "the share of its peak behind those "
         "times (default 0.4; 0.3 of FP8's peak)", needs="--gpu", ours=True),
    Flag("--gpu-memory-gb", Float(positive=True, maximum=1e6), "with --dry-run: say whether the "
         "job fits in X GiB per GPU, and list the best layouts that do (default --gpu's)",
         ours=True),
)  # fmt: skip


def check_needs_dry_run(flags: Flags, planning: bool) -> None:
    if not planning and (given := flags.present(*(flag.name for flag in TARGET_GPU))):
        raise ConfigError(f"{given[0]} goes only with --dry-run; add that flag.")


def gpu_from_flags(flags: Flags, kernels: KernelConfig) -> Gpu | None:
    if (gpu := find_gpu(flags.gpu or "")) and not gpu.peak_tflops(kernels):
        raise ConfigError(
            f"--gpu {gpu.name} has no FP8; leave --fp8-format out, or choose from "
            f"{_names(each for each in GPUS if each.fp8)}."
        )
    if gpu and kernels.fp8 and kernels.fp8.recipe not in gpu.fp8_recipes:
        raise ConfigError(
            f"--gpu {gpu.name} cannot run --fp8-recipe {kernels.fp8.recipe}; choose from "
            f"{', '.join(gpu.fp8_recipes)}."
        )
    return gpu


def _names(gpus: Iterable[Gpu]) -> str:
    return ", ".join(sorted(gpu.name for gpu in gpus))
