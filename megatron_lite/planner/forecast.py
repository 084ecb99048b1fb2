"""A run's tokens, and its time and GPU-hours on a named GPU at an assumed MFU."""

from dataclasses import dataclass

from megatron_lite.config import Config
from megatron_lite.planner.steps import flops_per_step, largest_batch
from megatron_lite.schedules.batch_size import all_batch_sizes, samples_after
from megatron_lite.spec.gpus import Gpu, precision_name

# FP8 doubles the peak, and speeds up only the layers' matrix products.
DEFAULT_MFU, DEFAULT_FP8_MFU = 0.4, 0.3


@dataclass(frozen=True)
class Forecast:
    gpu: Gpu
    peak_tflops: float
    mfu: float
    step_seconds: float  # at the largest batch size
    run_seconds: float | None  # None where the data decides the run's length
    gpu_hours: float | None


def forecast(config: Config, gpu: Gpu, mfu: float | None) -> Forecast:
    """MFU is that of whole steps, as in the log, so it covers bubbles and recomputation."""
    mfu = mfu or (DEFAULT_FP8_MFU if config.kernels.fp8 else DEFAULT_MFU)
    peak, gpus = gpu.peak_tflops(config.kernels), config.layout.world_size
    assert peak, "the parser refuses a GPU that lacks the precision"
    step = flops_per_step(config) / (gpus * peak * 1e12 * mfu)
    _, samples = run_length(config)
    run = samples and step * samples / largest_batch(config)
    return Forecast(gpu, peak, mfu, step, run or None, run * gpus / 3600 or None)


def run_length(config: Config) -> tuple[int, int]:
    """The steps and samples of training, or of scoring one set; 0 where the flags do not say."""
    training, evaluation = config.training, config.evaluation
    if training.skip_train:
        return evaluation.steps, evaluation.steps * evaluation.global_batch_size
    steps = training.train_iters or 0
    return steps, samples_after(training, steps)


def length_facts(config: Config) -> dict[str, str]:
    training, (steps, samples) = config.training, run_length(config)
    if not samples:
        flag = "--eval-steps" if training.skip_train else "--train-iters"
        by_data = training.skip_train or training.train_epochs
        return {"total tokens": "set by the data; " * bool(by_data) + f"give {flag} to plan them"}
    tokens = f"{_at_most(config)}{samples * config.sample_length:,} in {steps:,} steps"
    return {"total tokens": tokens + ", for each set" * training.skip_train}


def time_facts(config: Config, times: Forecast) -> dict[str, str]:
    is_ramped = len(all_batch_sizes(config.training)) > 1 and not config.training.skip_train
    facts = {
        "assumed MFU": f"{100 * times.mfu:.3g}% of {times.peak_tflops:g} TFLOP/s, the dense "
        f"{precision_name(config.kernels)} peak of one {times.gpu.name} (--assumed-mfu)",
        "step time": f"{'at most ' * config.recipe.packs_samples}{_figure(times.step_seconds)} s"
        + " at the largest batch" * is_ramped,
    }
    if times.run_seconds and times.gpu_hours:
        days, hours = _figure(times.run_seconds / 86_400), _figure(times.gpu_hours)
        scope = "for each set" if config.training.skip_train else "without evaluation and saves"
        scope += ", or the reference pass" * (config.recipe.sequences_per_sample > 1)
        facts["run time"] = f"{_at_most(config)}{days} days, {hours} GPU-hours, {scope}"
    return facts


def _at_most(config: Config) -> str:
    """Conversations are shorter than --seq-length, and a set can be smaller than --eval-steps."""
    return "at most " if config.recipe.packs_samples or config.training.skip_train else ""


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
