"""Formats the log lines. Parsers written for Megatron's lines depend on every space here."""

import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from megatron_lite.config import Config
from megatron_lite.state import Evaluation, Step
from megatron_lite.telemetry.window import LogWindow

# The parts of a run's wall time: the stopwatch's name for each, and the summary line's.
PHASES = {"startup": "start-up", "train": "training", "eval": "evaluation", "checkpoint": "saving"}
_TIME_FORMAT = "%Y-%m-%d %H:%M:%S.%f"


def format_rate(value: float, decimals: int) -> str:
    """Format a rate with no exponent. Below 10, keep three digits, so that it never reads 0."""
    if 0 < value < 10:
        decimals = 2 - math.floor(math.log10(value))
    return f"{value:.{decimals}f}"


def perplexity(loss: float) -> float:
    """exp(loss), with the loss capped at 20 as in Megatron."""
    return math.exp(min(loss, 20))


def mtp_loss_names(config: Config) -> dict[str, str]:
    """For each MTP depth, its loss's key in records, and Megatron's name for it."""
    return {f"mtp_{j}_loss": f"mtp_{j} loss" for j in range(1, config.model.mtp_num_layers + 1)}


def iteration_line(
    config: Config,
    step: Step,
    window: LogWindow,
    batch_size: int,
    params_norm: float | None,
    now: datetime,
) -> str:
    tflops, loss = window.tflops_per_gpu(config.layout.world_size), window.loss
    fields = [
        f"iteration {step.iteration:8d}/{config.training.train_iters or 0:8d}",
        f"consumed samples: {step.consumed_samples:12d}",
        f"elapsed time per iteration (ms): {1000 * window.seconds / window.steps:.1f}",
    ]
    if config.logging.log_throughput and tflops is not None:
        fields.append(f"throughput per GPU (TFLOP/s/GPU): {format_rate(tflops, 1)}")
    fields += [f"learning rate: {step.lr:.6E}", f"global batch size: {batch_size:5d}"]
    if loss is not None and not math.isnan(loss):
        fields.append(f"lm loss: {loss:.6E}")
    keys = (*config.metric_names, *(step.routing.losses if step.routing else ()))
    names = {key: key for key in keys}
    for key, name in (names | mtp_loss_names(config)).items():
        if (mean := window.metrics[key]) is not None and not math.isnan(mean):
            fields.append(f"{name}: {mean:.6E}")
    fields += [f"{name}: {mean:.6E}" for name, mean in window.hook_metrics.items()]
    fields.append(f"loss scale: {step.loss_scale:.1f}")
    if step.grad_norm is not None:
        fields.append(f"grad norm: {step.grad_norm:.3f}")
    if step.num_zeros is not None:
        fields.append(f"num zeros: {step.num_zeros:.1f}")
    if params_norm is not None:
        fields.append(f"params norm: {params_norm:.3f}")
    fields += [
        f"number of skipped iterations: {window.skipped:3d}",
        f"number of nan iterations: {window.nan_steps:3d}",
    ]
    return f" [{now:{_TIME_FORMAT}}]" + "".join(f" {field} |" for field in fields)


def hook_metrics_line(iteration: int, metrics: Mapping[str, float]) -> str:
    """For those logged outside a step. It avoids the phrases that Megatron's parsers match."""
    return f" metrics | step {iteration} |" + "".join(
        f" {k}: {v:.6E} |" for k, v in metrics.items()
    )


def validation_lines(result: Evaluation, final: bool) -> str:
    where = f"iteration {result.iteration}"
    if final:
        where += f" on {split_name(result.split)} set"
    line = f" validation loss at {where} | lm loss value: {result.loss:.6E} | "
    line += "".join(f"{name}: {value:.6E} | " for name, value in _beside(result, "lm loss PPL"))
    rule = "-" * (len(line) + 1)
    return f"{rule}\n{line}\n{rule}"


def named_dataset_line(result: Evaluation) -> str:
    """The line for one of several datasets. It avoids the phrases that Megatron's parsers match."""
    beside = "".join(f"{name} {value:.6E} | " for name, value in _beside(result, "perplexity"))
    return (
        f" {split_name(result.split)} set {result.dataset} | step {result.iteration} | "
        f"loss {result.loss:.6E} | {beside}"
        f"{result.samples} samples | {result.loss_tokens} target tokens |"
    )


def _beside(result: Evaluation, perplexity_name: str) -> list[tuple[str, float]]:
    """A loss that has metrics of its own is no mean cross-entropy, and so has no perplexity."""
    return list(result.metrics.items()) or [(perplexity_name, perplexity(result.loss))]


def split_name(split: str) -> str:
    return "validation" if split == "valid" else split


def datetime_line(what: str, now: datetime) -> str:
    return f"[{what}] datetime: {now:{_TIME_FORMAT}} "


def memory_line(rank: int, iteration: int, sizes: Sequence[int]) -> str:
    names = ("allocated", "max allocated", "reserved", "max reserved")
    fields = (f" | {name}: {size / 2**20:.2f}" for name, size in zip(names, sizes, strict=False))
    return f"[Rank {rank}] (after {iteration} iterations) memory (MB)" + "".join(fields)


def summary_line(record: Mapping[str, Any]) -> str:
    times = ", ".join(f"{label} {record[f'{phase}_s']:.1f} s" for phase, label in PHASES.items())
    goodput = "unknown" if record["goodput"] is None else f"{record['goodput']:.1%}"
    return (
        f"{record['status']} in {record['wall_s']:.1f} s: {times} | goodput {goodput} | "
        f"peak memory {record['peak_memory_bytes'] / 2**30:.2f} GiB"
    )


def timer_block(seconds: Mapping[str, Sequence[float]], option: str) -> str | None:
    """Megatron's timer block, in ms, from each timer's seconds by rank. Zeros are left out."""
    rows = []
    for name, of_ranks in seconds.items():
        times = {rank: 1000 * time for rank, time in enumerate(of_ranks) if time > 0}
        if not times:
            continue
        label, least, most = f"    {name + ' ':.<48}", min(times.values()), max(times.values())
        if option == "all":
            rows += [f"  {name}:", *(f"     rank {r:2d}: {ms:.2f}" for r, ms in times.items())]
        elif option == "max":
            rows.append(f"{label}: {most:.2f}")
        else:
            rows.append(f"{label}: ({least:.2f}, {most:.2f})")
    heading = {"all": "times", "max": "max time", "minmax": "(min, max) time"}[option]
    return "\n".join([f"{heading} across ranks (ms):", *rows]) if rows else None


def straggler_lines(
    readings: Mapping[tuple[str, str], Sequence[float]],
    etpt: Sequence[float | None],
    count: int,
    now: datetime,
) -> list[str]:
    """Megatron's straggler lines: the min and max over ranks of each (name, unit), and of Etpt."""
    ranked = sorted((value, rank) for rank, value in enumerate(etpt) if value is not None)
    if not ranked:
        return []
    prefix = "INFO:megatron.core.utils:"
    line = f"{prefix}[{now:%Y-%m-%d %H:%M:%S}]"
    for (name, unit), values in readings.items():
        for end, value in (("Mn", min(values)), ("Mx", max(values))):
            line += f" | {end}{name}/Rnk: {value:.2f}{unit}/{values.index(value)}"
    for end, (value, rank) in (("Mn", ranked[0]), ("Mx", ranked[-1])):
        line += f" | {end}Etpt/Rnk: {format_rate(value, 2)}TF/{rank}"
    if not 1 < count < len(etpt):
        return [line]

    def listed(pairs: Sequence[tuple[float, int]]) -> str:
        return "".join(f" {format_rate(value, 2)}/{rank}," for value, rank in pairs)

    return [
        line,
        f"{prefix}^^^^ Bottom {count} Ranks with lowest  Etpt(TF):{listed(ranked[:count])}",
        f"{prefix}^^^^ Top    {count} Ranks with highest Etpt(TF):{listed(ranked[-count:])}",
    ]
